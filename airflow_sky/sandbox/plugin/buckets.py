"""Stands a local folder in for each bucket that a task mounts. All jobs of a sandbox see the same folders."""

from __future__ import annotations

import re
import shlex
import string
from pathlib import Path
from typing import Any

from sky import exceptions

from .layout import Layout
from .runner import copy

_URL = re.compile(r"[a-z][a-z0-9]*://(.+)")


def with_local_buckets(task: dict[str, Any]) -> dict[str, Any]:
    """Return the task without its bucket mounts, and with commands at the start of its ``setup`` that make them."""
    mounts = task.get("file_mounts")
    if not isinstance(mounts, dict):
        return task
    sections = (task.get(name) for name in ("envs", "secrets"))
    variables = {name: value for it in sections if isinstance(it, dict) for name, value in it.items() if value}
    kept, commands = {}, []
    for target, mount in mounts.items():
        if isinstance(mount, dict) or _URL.match(_expand(mount, variables)):
            commands.append(
                _mount(str(target), mount if isinstance(mount, dict) else {"source": mount, "mode": "COPY"}, variables)
            )
        else:
            kept[target] = mount
    if not commands:
        return task
    return task | {"file_mounts": kept, "setup": f"{{ {' && '.join(commands)}; }} || exit; {task.get('setup') or ''}"}


def _mount(target: str, mount: dict[str, Any], variables: dict[str, Any]) -> str:
    source = mount.get("source") or []
    url = _URL.match(_expand(source, variables)) if isinstance(source, str) else None
    folder = _folder(url[1] if url else _expand(mount.get("name") or "", variables), target)
    if not url:
        _upload(source, folder)
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
    there = "~/" + shlex.quote((target[2:] if target.startswith("~/") else f"sky_workdir/{target}").rstrip("/"))
    here, parent = shlex.quote(str(folder)), f'mkdir -p "$(dirname {there})"'
    say = f"echo {shlex.quote(f'The sandbox has the bucket for {target} in {folder}')}"
    if str(mount.get("mode") or "MOUNT").upper() != "COPY":
        return f"{say} && {parent} && ln -sfnT {here} {there}"
    return f"{say} && {parent} && cp -rT {here} {there}"


def _folder(name: str, target: str) -> Path:
    parts = [part for part in name.split("/") if part]
    if not parts or ".." in parts:
        raise exceptions.NotSupportedError(f"The bucket for {target} needs a `name` or a URL, without `..` in it.")
    return Layout.current().buckets.joinpath(*parts)


def _upload(source: Any, folder: Path) -> None:
    """Fill a bucket from the task's upload. A task that is only being validated still has its client's paths."""
    for path in map(Path, source if isinstance(source, list) else [source]):
        if path.is_relative_to(Layout.current().root) and path.exists():
            copy(path, folder if path.is_dir() and not isinstance(source, list) else folder / path.name)


def _expand(text: Any, variables: dict[str, Any]) -> str:
    return string.Template(str(text)).safe_substitute(variables)
