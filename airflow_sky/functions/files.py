"""Gathers the files that go with a function, and points its constants at their copies."""

from __future__ import annotations

import io
import os
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.data import Surroundings
from airflow_sky.functions.folders import LocalFile
from airflow_sky.functions.kept import Keeper
from airflow_sky.functions.objects import Objects
from airflow_sky.remote.encoding import tagged
from airflow_sky.remote.values import texts_in
from airflow_sky.spec.sensitive import Sensitive
from airflow_sky.spec.shell import REMOTE_PACKAGE

_FINDS_FILES = {"__file__", "__path__", "__spec__", "getfile", "getsourcefile"}
_FINDS_MODULES = {"__import__", "find_spec", "import_module"}
_LISTS_FILES = {"glob", "iglob", "iter_modules", "iterdir", "listdir", "rglob", "scandir", "walk", "walk_packages"}
_LOOKS_FOR_FILES = _LISTS_FILES | {"exists", "is_dir", "is_file", "isdir", "isfile"}


class ShippedFiles:
    """The local modules, their packages' data and the included files, by their names under the call's folder.

    :param values: The encoded constants and arguments, among which may be paths.
    """

    def __init__(self, objects: Objects, included: Sequence[LocalFile], values: Any) -> None:
        self._folders, self._modules = folders, modules = objects.folders, objects.modules
        self._starts = tuple({start for it in folders.folders for start in (it.path, os.path.realpath(it.path))})
        for file in included:
            modules.include(file)
        self.contents = {file.shipped: file.read() for file in included}
        if included:
            real = {os.path.realpath(it.path): len(self.contents[it.shipped]) for it in included}
            Sensitive().check(real, "include", "Leave that out of `include`.", in_folder=True)
        self.kept: dict[str, Any] = {}
        self.left_out: list[str] = []  # the files that a value names, and that are not shipped
        for name, (file, source) in modules.shipped.items():
            if file.handle.is_file():
                self.contents[file.shipped] = file.read()
            if source:
                keeper = Keeper(name, source, modules, objects.holds_secret)
                text = keeper.rewrite()
                self.kept |= keeper.kept
                if text != source.text:
                    self.contents[file.shipped] = _encoded(text, self.contents[file.shipped])
        has_paths = any(text.startswith(self._starts) for text in texts_in([values, self.kept]))
        self._finds_files = has_paths or bool(modules.mentions & _FINDS_FILES)
        is_everywhere = self._finds_files or bool(modules.mentions & _FINDS_MODULES)
        self._around = Surroundings(folders, self._packages(), self._sent(), is_everywhere)
        self.contents |= self._around.take_data(modules.texts, objects.holds_secret)
        self._known = self._sent()
        self.placeholders = set(self._placeholders())
        self._check_searches()

    @property
    def listed(self) -> list[str]:
        """The files that stay behind, if the code may list their names."""
        return sorted(self.placeholders) if self._modules.mentions & _LISTS_FILES else []

    def generated(self) -> dict[str, bytes]:
        """Return the stand-ins for Airflow's modules."""
        packages = sorted(_with_folders(name.replace(".", "/") for name in self._modules.stand_ins))
        return {
            f"modules/{it}/__init__.py": f"from {REMOTE_PACKAGE}.airflow_stubs import *".encode() for it in packages
        }

    def relocated(self, node: Any, is_argument: bool = False) -> Any:
        """Return an encoded value in which each path to the DAG's own files leads to the job's copy or placeholder."""
        if isinstance(node, list):
            return [self.relocated(it, is_argument) for it in node]
        if isinstance(node, dict):
            return {key: self.relocated(it, is_argument) for key, it in node.items()}
        if not (isinstance(node, str) and node.startswith(self._starts) and "\0" not in node):
            return node
        if not (file := self._folders.find(node)) or (is_argument and file.shipped.count("/") < 2):
            return node
        kind = "shipped"
        if file.shipped not in self._known:
            if not file.exists():
                return node
            self._leave_out(file)
            kind = "unsent" if is_argument else kind
        return tagged(kind, file.shipped + "/" * node.endswith("/"))

    def _leave_out(self, file: LocalFile) -> None:
        self.left_out.append(file.path)
        is_unlisted = any(f"{it}/" in self.placeholders for it in _with_folders([os.path.dirname(file.shipped)]))
        if is_unlisted and not file.flaw:
            self.placeholders.add(file.shipped + "/" * file.handle.is_dir())

    def _packages(self) -> Iterator[LocalFile]:
        for file, _ in self._modules.shipped.values():
            if (folder := self._folders.find(file.path.removesuffix("/__init__.py"))) and folder.handle.is_dir():
                yield folder

    def _sent(self) -> set[str]:
        file = self._folders.find(self._modules.dag_file) if self._modules.dag_file else None
        return _with_folders([*self.contents, *(it.shipped for it in filter(None, [file, *self._folders.folders]))])

    def _placeholders(self) -> Iterator[str]:
        """Name them. That of a top-level module must not hide the job's own, so it goes last on the path."""
        roots = {it.shipped for it in self._folders.roots}
        for name in self._around.files:
            root, _, module = name.removesuffix("/__init__.py").rpartition("/")
            if root not in roots or not name.endswith(".py"):
                yield name
            elif self._modules.mentions & _FINDS_MODULES:
                yield f"modules/{module.removesuffix('.py')}.py"
        yield from (f"{name}/" for name in self._around.closed)

    def _check_searches(self) -> None:
        """Refuse code that looks for files in what it names beside the DAG, if that is not sent."""
        if not (self._finds_files and self._modules.mentions & _LOOKS_FOR_FILES):
            return
        names = {part for text in self._modules.texts for part in text.split("/")}
        for folder in (it for it in self._around.closed.values() if it.name in names):
            raise SkyConfigError(f"The function looks for files in {folder.path}. Add {folder.name!r} to `include`.")
        sent = {it.rpartition("/")[2] for it in self._known} | {".env"}
        for first in sorted({text.strip("/").partition("/")[0] for text in self._modules.texts} - sent):
            is_name = first.strip(". ") and first.isprintable()
            file = self._folders.find(f"{os.path.dirname(self._modules.dag_file)}/{first}") if is_name else None
            if file and file.exists():
                raise SkyConfigError(f"The function looks for files in {file.path}. Add {first!r} to `include`.")


def _with_folders(names: Iterable[str]) -> set[str]:
    return {"/".join(parts[:at]) for parts in (it.split("/") for it in names) for at in range(1, len(parts) + 1)}


def _encoded(text: str, original: bytes) -> bytes:
    return text.encode(tokenize.detect_encoding(io.BytesIO(original).readline)[0])
