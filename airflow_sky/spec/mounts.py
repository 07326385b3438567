"""A task's workdir, mounts and volumes: expands their variables, and finds the local files among them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from airflow_sky.spec.bundle import Source
from airflow_sky.spec.parse import LARGEST_FILE, Parsed
from airflow_sky.spec.warnings import wrong_workdir

_VARIABLE = re.compile(r"\$\{?([a-zA-Z_]\w*)\}?", re.ASCII)
_REMOTE = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://[^/?#]")


def expand(value: Any, variables: Mapping[str, str]) -> Any:
    """Replace ``$NAME`` and ``${NAME}`` throughout a value. Unknown names stay as they are."""
    if isinstance(value, dict):
        return {expand(key, variables): expand(inner, variables) for key, inner in value.items()}
    if isinstance(value, list):
        return [expand(inner, variables) for inner in value]
    return _VARIABLE.sub(lambda found: variables.get(found[1], found[0]), value) if isinstance(value, str) else value


class Mounts:
    """Collects the local sources of a job's tasks. The server reads any source that is not mapped from its own disk."""

    def __init__(self, base_dir: Path | None, workdir_base: Path | None) -> None:
        """``workdir_base`` is where the workdir starts, if that is an argument and not the task's own."""
        self._base_dir, self._workdir_base, self._budget = base_dir, workdir_base, LARGEST_FILE
        self.sources: dict[tuple[Path, bool], Source] = {}
        self.warnings: list[str] = []

    def resolve(self, task: Parsed, envs: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        """Expand the variables in a task's mounts, and collect its local sources.

        Secrets are left for the server to expand, so that they stay out of the copy of the task that it shows.
        """
        values, mapping = task.values, {}
        values.pop("file_mounts_mapping", None)
        variables, visible = {**envs, **secrets}, {name: text for name, text in envs.items() if name not in secrets}
        keys = [key for key in ("workdir", "file_mounts", "volumes") if key in values]
        for key in keys:
            self._spend(values[key], variables, task, key)
        for holder, key, path in _sources(task):
            self._check_start(holder[key], variables, task, path)
        for key in keys:
            values[key] = expand(values[key], visible)
            self._spend(values[key], secrets, task, key)
        for holder, key, path in _sources(task):
            if not isinstance(holder[key], str) or not holder[key].strip():
                raise task.error(f"`{'.'.join(path)}` must be a path or a URL.", *path)
            if "\0" in (full := expand(holder[key], secrets)):
                raise task.error(f"`{path[0]}` has a path with a NUL in it.", *path)
            if _REMOTE.match(full) and path != ("workdir",):
                holder[key] = holder[key] if _REMOTE.match(holder[key]) else full
            else:
                holder[key] = re.sub("^/+", "/", holder[key])  # the server takes //name for a URL
                if path == ("workdir",) and self._workdir_base:  # a mount can have the same text, and another start
                    holder[key] = f"argument/{holder[key]}"
                mapping[holder[key]] = self._local(full, task, path).name
        if mapping:
            values["file_mounts_mapping"] = mapping

    def _spend(self, value: Any, variables: Mapping[str, str], task: Parsed, key: str) -> None:
        self._budget -= sum(len(variables.get(name, "")) for name in _VARIABLE.findall(str(value)))
        if self._budget < 0:
            raise task.error(f"with its variables expanded, `{key}` is past the limit of {LARGEST_FILE:,} bytes.", key)

    def _check_start(self, written: object, variables: Mapping[str, str], task: Parsed, path: tuple[str, ...]) -> None:
        """Refuse a source that an empty variable makes into nothing or the root, and warn if it makes it absolute."""
        if isinstance(written, str) and (found := _VARIABLE.match(written)) and variables.get(found[1]) == "":
            problem = f"`{'.'.join(path)}` starts with env {found[1]}, which is empty. Give it a value in `envs`."
            if not (rest := expand(written, variables)).strip("/ "):
                raise task.error(problem, *path)
            self.warnings += [f"{task.where(*path)}: {problem}"] if rest.startswith("/") else []

    def _local(self, written: str, task: Parsed, path: tuple[str, ...]) -> Source:
        if "://" in written:
            raise task.error("this is neither a local path nor a bucket. A git workdir is given as `url:`.", *path)
        folder = path == ("workdir",)
        if (base := (self._workdir_base if folder else None) or self._base_dir) is None:
            raise task.error("a task file from a URL may name local files only if base_dir is given.", *path)
        local = Path(os.path.abspath(base / os.path.expanduser(written)))
        if folder and not self._workdir_base:
            self.warnings += wrong_workdir(task, local)
        # A bucket's list of sources keeps each one's last name. The workdir's differs from one checkout to the next.
        name = str(len(self.sources)) + ("" if folder else f"/{local.name or 'root'}")
        where = "workdir" if folder and self._workdir_base else task.where(*path)
        is_key = path[:2] == ("service", "tls")  # a certificate's file may have the key too
        return self.sources.setdefault((local, folder), Source(local, name, where, folder, is_key))


def _sources(task: Parsed) -> Iterator[tuple[Any, Any, tuple[str, ...]]]:
    """Yield each source as a container and its key there, with the keys that lead to its line."""
    if "workdir" in task.values and not isinstance(task.values["workdir"], dict):
        yield task.values, "workdir", ("workdir",)
    if isinstance(service := task.values.get("service"), dict) and isinstance(tls := service.get("tls"), dict):
        yield from ((tls, key, ("service", "tls", key)) for key in ("keyfile", "certfile") if key in tls)
    mounts = task.values.get("file_mounts", {})
    if not isinstance(mounts, dict):
        raise task.error("`file_mounts` must map each path on the node to its source.", "file_mounts")
    for target, mount in mounts.items():
        path = ("file_mounts", str(target))
        if not isinstance(mount, dict):
            yield mounts, target, path
        elif isinstance(mount.get("source"), list):
            yield from ((mount["source"], index, path) for index in range(len(mount["source"])))
        elif mount.get("source") is not None:
            yield mount, "source", path
        else:
            mount.pop("source", None)
