"""Runs SkyPilot's commands on a node and copies its files, in place of SSH and rsync."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from sky import exceptions
from sky.utils import command_runner

from .layout import Layout
from .nodes import Node

_UNREACHABLE = 255  # What ssh returns, and SkyPilot takes for a lost machine.


def localise(node: Node, text: str) -> str:
    """Point the scripts that SkyPilot keeps in a machine's /tmp at the node's own folder. Twice is harmless."""
    return re.sub(r"(?<![\w-])/tmp(?=/sky_(?:setup|git_clone)_)", lambda _: str(node.tmp), text)


def copy(source: Path, target: Path) -> None:
    """Copy a file, or a folder's contents, over whatever the target already holds."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            copy(child, target / child.name)
    elif source != target:
        target = target / source.name if target.is_dir() and not target.is_symlink() else target
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def copy_or_fail(source: str | Path, target: str | Path) -> None:
    """Run `copy`, and raise the error that SkyPilot expects from a failed rsync."""
    try:
        copy(Path(source).expanduser().resolve(), Path(target).expanduser().resolve())
    except OSError as error:
        code = exceptions.RSYNC_FILE_NOT_FOUND_CODE if isinstance(error, FileNotFoundError) else 1
        raise exceptions.CommandError(code, f"copy {source} {target}", str(error), None) from error


class NodeRunner(command_runner.LocalProcessCommandRunner):  # type: ignore[misc]
    """SkyPilot's command runner for one node of the sandbox."""

    def __init__(self, name: str, index: int = 0) -> None:
        super().__init__()
        self._node = Node(Layout.current(), name, index)
        self.node = (name, self._node.role) if index else (name,)

    def run(self, cmd: str | list[str], **options: Any) -> Any:
        if not self._node.address:
            return (_UNREACHABLE, "", self._gone) if options.get("require_outputs") else _UNREACHABLE
        command = localise(self._node, cmd if isinstance(cmd, str) else " ".join(cmd))
        env = [f"{name}={value}" for name, value in self._node.environment().items()]
        options["source_bashrc"] = False  # It would be the server's.
        line = shlex.join(["exec", "env", "-i", "-C", str(self._node.home), *env, "/bin/bash", "-c", command])
        result = super().run(line, **options)
        if result and not self._node.address:
            return (_UNREACHABLE, *result[1:]) if isinstance(result, tuple) else _UNREACHABLE
        return result

    def rsync(self, source: str, target: str, *, up: bool, **options: Any) -> None:
        if not self._node.address:
            raise exceptions.CommandError(_UNREACHABLE, f"copy {source} {target}", self._gone, None)
        if up:
            copy_or_fail(source, self._path(target))
        else:
            copy_or_fail(self._path(source), target)

    @property
    def _gone(self) -> str:
        return f"The sandbox node {self._node.name} is gone."

    def _path(self, remote: str) -> Path:
        relative = localise(self._node, os.fspath(remote)).removeprefix("~/")
        path = Path(os.path.normpath(self._node.home / relative))
        if not path.is_relative_to(self._node.disk):
            raise exceptions.NotSupportedError(f"The sandbox cannot use {remote}, which is outside the node's home.")
        return path
