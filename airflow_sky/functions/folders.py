"""The folders and zips that a DAG's own code is in, and the files of them that go to a job."""

from __future__ import annotations

import contextlib
import fnmatch
import importlib.util
import os
import posixpath
import sys
import sysconfig
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.values import LARGEST_CALL

_DEEPEST = 100  # folders
_LONGEST_NAME = 255  # bytes


class LocalFile(NamedTuple):
    """A file or a folder among a DAG's own."""

    path: str  # on the worker, also if it leads into a zip
    shipped: str  # in the job, under the call's folder
    handle: Path | zipfile.Path

    def __truediv__(self, name: str) -> LocalFile:
        return LocalFile(f"{self.path}/{name}", f"{self.shipped}/{name}", self.handle / name)

    @property
    def size(self) -> int:
        return self.handle.stat().st_size if isinstance(self.handle, Path) else len(self.read())

    def read(self) -> bytes:
        try:
            return self.handle.read_bytes()
        except OSError as error:
            raise SkyConfigError(f"{self.path} cannot be read: {error.strerror or 'there is no such file'}.") from None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def flaw(self) -> str | None:
        """Why a job could not have a file of this name."""
        names = self.shipped.split("/")[2:]
        if any("\ud800" <= it <= "\udfff" for it in self.shipped):
            return "its name is not UTF-8"
        if any(len(it.encode()) > _LONGEST_NAME for it in names):
            return f"its name is over {_LONGEST_NAME} bytes long"
        return f"it is over {_DEEPEST} folders deep" if len(names) > _DEEPEST else None

    def exists(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self.handle.exists()
        return False

    def children(self, hidden: bool = False) -> list[LocalFile]:
        """List a folder, without bytecode, and without hidden names unless they are asked for."""
        names = sorted(it.name for it in self.handle.iterdir()) if self.handle.is_dir() else []
        return [self / name for name in names if name != "__pycache__" and (hidden or not name.startswith("."))]

    def files(self, above: tuple[str, ...] = ()) -> Iterator[LocalFile]:
        """Yield this file, or the files in this folder. ``above`` are the real paths of the folders on the way."""
        if self.handle.is_file() or self.shipped.count("/") > _DEEPEST + 1:
            yield self
        elif (real := os.path.realpath(self.path)) not in above:
            for child in self.children():
                yield from child.files((*above, real))


class CodeFolders:
    """The DAG's bundle, and any other folder whose modules count as its own."""

    def __init__(self, paths: Sequence[str]) -> None:
        found = dict.fromkeys(os.path.abspath(path) for path in paths if os.path.exists(path))
        self.folders = [
            LocalFile(path, f"files/{at}", zipfile.Path(path) if os.path.isfile(path) else Path(path))
            for at, path in enumerate(found)
        ]
        entries = (self.find(it) for it in (*sys.path, *found) if not is_installed(it))
        self.roots = list({it.path: it for it in entries if it}.values())  # where modules are looked for

    def find(self, path: str) -> LocalFile | None:
        """Return what a path of the worker's is, if it is in one of the folders. It need not exist."""
        for resolve in (os.path.abspath, os.path.realpath):  # git-sync puts a link in the way
            for folder in self.folders:
                if (whole := PurePath(resolve(path))).is_relative_to(base := resolve(folder.path)):
                    return folder / str(whole.relative_to(base)) if whole != PurePath(base) else folder
        return None

    def module(self, name: str) -> LocalFile | None:
        """Return a local module's file, or a namespace package's folder. Nothing is imported."""
        if not all(map(str.isprintable, name)) or len(name) > _LONGEST_NAME - 3 or not is_users_own(name, default=True):
            return None
        places = [root / name.replace(".", "/") for root in self.roots]
        files = (it for at in places for it in (at / "__init__.py", self.find(f"{at.path}.py")))
        return next((it for it in files if it and it.handle.is_file()), None) or next(
            (it for it in places if it.handle.is_dir()), None
        )

    def included(self, patterns: Sequence[str], start: str) -> list[LocalFile]:
        """Return the files that ``include`` names, from the folder ``start``."""
        found, size = {}, 0
        for pattern in patterns:
            try:
                files = list(self._matching(posixpath.normpath(posixpath.join(start, pattern)), pattern))
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                raise SkyConfigError(f"include has {_shown(pattern)}, which cannot be read: {cause}.") from None
            if not files:
                raise SkyConfigError(f"include has {pattern!r}, which matches no file from {start}.")
            for file in files:
                if file.flaw:
                    raise SkyConfigError(f"include has {_shown(file.path)}, which cannot be sent: {file.flaw}.")
                found[file.shipped], size = file, size + file.size
                if size > LARGEST_CALL:
                    raise SkyConfigError("The files of include are over 1 GB. Give such data in `inputs`.")
        return list(found.values())

    def _matching(self, path: str, pattern: str) -> Iterator[LocalFile]:
        fixed = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
        if not (base := self.find(fixed)):
            raise SkyConfigError(f"include has {pattern!r}, which is outside the DAG's bundle. Give it in `inputs`.")
        wanted = base.path + path[len(fixed) :].replace("**/", "*")
        for file in base.files():  # a folder among them is too deep to search
            if path == fixed or fnmatch.fnmatchcase(file.path, wanted.replace("[", "[[]")) or file.handle.is_dir():
                yield file


def _shown(path: str) -> str:
    """Return a path as text that is short, and that a log can hold."""
    return repr(path if len(path) < 200 else f"{path[:120]}...{path[-60:]}")


def is_installed(path: str) -> bool:
    """Return whether a path is in Python's own library, or among its installed packages."""
    whole = PurePath(os.path.abspath(path))
    is_among_packages = "site-packages" in whole.parts or "dist-packages" in whole.parts
    return is_among_packages or whole.is_relative_to(sysconfig.get_path("stdlib"))


def is_users_own(module: str, default: bool = False) -> bool:
    """Return whether a module is neither Python's own nor installed. ``default`` is for one that is nowhere."""
    if (top := module.partition(".")[0]) in sys.stdlib_module_names:
        return False
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):  # such as a DAG file's module, which may have no spec
        return top in sys.modules or default
    if spec is None:
        return default
    return not any(map(is_installed, [spec.origin] if spec.origin else spec.submodule_search_locations or ()))
