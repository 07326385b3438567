"""A task's workdir, mounts and volumes: expands their variables, and finds the local files among them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from airflow_sky.spec.bundle import Source
from airflow_sky.spec.parse import Parsed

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

    def __init__(self, base_dir: Path | None) -> None:
        self._base_dir = base_dir
        self.sources: dict[tuple[Path, bool], Source] = {}

    def resolve(self, task: Parsed, envs: Mapping[str, str], secrets: Mapping[str, str]) -> None:
        """Expand the variables in a task's mounts, and collect its local sources.

        Secrets are left for the server to expand, so that they stay out of the copy of the task that it shows.
        """
        values, mapping = task.values, {}
        values.pop("file_mounts_mapping", None)
        for key in ("workdir", "file_mounts", "volumes"):
            if key in values:
                values[key] = expand(values[key], {name: text for name, text in envs.items() if name not in secrets})
        for holder, key, path in _sources(task):
            if not isinstance(holder[key], str) or not holder[key].strip():
                raise task.error(f"`{'.'.join(path)}` must be a path or a URL.", *path)
            full = expand(holder[key], secrets)
            if _REMOTE.match(full) and path != ("workdir",):
                holder[key] = holder[key] if _REMOTE.match(holder[key]) else full
            else:
                holder[key] = re.sub("^/+", "/", holder[key])  # the server takes //name for a URL
                mapping[holder[key]] = self._local(full, task, path).name
        if mapping:
            values["file_mounts_mapping"] = mapping

    def _local(self, written: str, task: Parsed, path: tuple[str, ...]) -> Source:
        if "://" in written:
            raise task.error("this is neither a local path nor a bucket. A git workdir is given as `url:`.", *path)
        if self._base_dir is None:
            raise task.error("a task file from a URL may name local files only if base_dir is given.", *path)
        local, folder = Path(os.path.abspath(self._base_dir / os.path.expanduser(written))), path == ("workdir",)
        # A bucket's list of sources keeps each one's last name. The workdir's differs from one checkout to the next.
        name = str(len(self.sources)) + ("" if folder else f"/{local.name or 'root'}")
        return self.sources.setdefault((local, folder), Source(local, name, task.where(*path), folder))


def _sources(task: Parsed) -> Iterator[tuple[Any, Any, tuple[str, ...]]]:
    """Yield each source as a container and its key there, with the keys that lead to its line."""
    if "workdir" in task.values and not isinstance(task.values["workdir"], dict):
        yield task.values, "workdir", ("workdir",)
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
