"""Gathers the files that go with a function, and points its constants at their copies."""

from __future__ import annotations

import io
import os
import tokenize
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from airflow_sky.remote.encoding import tagged
from airflow_sky.remote.rebuild import MODULE
from airflow_sky.spec.function.folders import CodeFolders, LocalFile
from airflow_sky.spec.function.kept import with_kept_values
from airflow_sky.spec.function.modules import LocalModules
from airflow_sky.spec.shell import REMOTE_PACKAGE


class ShippedFiles:
    """The local modules and the included files, by their names under the call's folder."""

    def __init__(
        self,
        folders: CodeFolders,
        modules: LocalModules,
        included: Sequence[LocalFile],
        holds_secret: Callable[[Any], bool],
    ) -> None:
        self._folders, self._modules = folders, modules
        for file in included:
            modules.include(file)
        self.contents = {file.shipped: file.read() for file in included}
        self.kept: dict[str, Any] = {}
        self.left_out: list[str] = []  # the files that a constant names, and that are not shipped
        for name, (file, code) in modules.shipped.items():
            text, kept = with_kept_values(name, code.source, modules.mentions, holds_secret) if code else ("", {})
            self.kept |= kept
            if kept or file.handle.is_file():
                self.contents[file.shipped] = _encoded(text, file.read()) if kept else file.read()
        self.sent = _with_folders(self.contents)
        self.has_paths = False  # whether a constant leads into the job's copy of the bundle
        self._included = _with_folders(it.shipped for it in included) - {it.shipped for it in folders.folders}

    def generated(self) -> dict[str, bytes]:
        """Return the module that the job rebuilds the DAG file in, and the stand-ins for Airflow's."""
        files = {
            f"modules/{MODULE}.py": f"__import__('{REMOTE_PACKAGE}.rebuild').rebuild.current_call().fill(globals())"
        }
        for package in _with_folders(name.replace(".", "/") for name in sorted(self._modules.stand_ins)):
            files[f"modules/{package}/__init__.py"] = f"from {REMOTE_PACKAGE}.habits import *"
        return {name: text.encode() for name, text in sorted(files.items())}

    def relocated(self, node: Any, is_argument: bool = False) -> Any:
        """Return an encoded value in which each path to what is shipped leads to the job's copy."""
        known = self._included if is_argument else self.sent | self._beside_the_code()
        starts = tuple({start for it in self._folders.folders for start in (it.path, os.path.realpath(it.path))})

        def relocate(item: Any) -> Any:
            if isinstance(item, list):
                return [relocate(it) for it in item]
            if isinstance(item, dict):
                return {key: relocate(it) for key, it in item.items()}
            if not (isinstance(item, str) and item.startswith(starts) and (file := self._folders.find(item))):
                return item
            if file.shipped in known:
                self.has_paths = True
                return tagged("shipped", file.shipped + "/" * item.endswith("/"))
            self.left_out += [file.path] if file.handle.exists() and not is_argument else []
            return item

        return relocate(node) if known else node

    def _beside_the_code(self) -> set[str]:
        file = self._folders.find(self._modules.dag_file) if self._modules.dag_file else None
        return _with_folders([*([file.shipped] if file else ()), *(it.shipped for it in self._folders.folders)])


def _with_folders(names: Iterable[str]) -> set[str]:
    """Return the names, and every folder that they are in."""
    return {"/".join(parts[:at]) for parts in (it.split("/") for it in names) for at in range(1, len(parts) + 1)}


def _encoded(text: str, original: bytes) -> bytes:
    return text.encode(tokenize.detect_encoding(io.BytesIO(original).readline)[0])
