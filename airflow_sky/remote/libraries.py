"""Loads a store's library from a folder of our own, which nothing that the job installs or removes can change."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import Callable

from .installers import InstallError, install
from .machine import built_once
from .transfer import TransferError

_AWS_SERVICES = ("s3", "signin", "sso", "sso-oidc", "sts")  # the others are nine tenths of botocore
_AT_START = frozenset(sys.modules)


def provide(requirement: str, load: Callable[[], object]) -> None:
    """Have ``load`` import a library and try it: our copy of the image's, the image's, or else one that we install.

    The first step on a machine comes before any ``run``, and makes the copy.
    """

    def load_and_copy(folder: Path) -> None:
        _load(load)
        loaded.append(folder)
        _copy_loaded(folder)

    loaded: list[Path] = []
    with contextlib.suppress(Exception):
        folder, is_new = built_once("copies", requirement, load_and_copy)
        return None if is_new else _load(load, folder)
    try:
        return None if loaded else _load(load)  # it may be only the copy that has failed
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    _load(load, built_once("libraries", requirement, functools.partial(_install, requirement, problem))[0])


def _load(load: Callable[[], object], folder: Path | None = None) -> None:
    """Load from a folder alone, since a library also imports what it only may find, or else from the image."""
    path = sys.path[:]
    if folder:
        sys.path[:] = [*filter(_is_not_the_images, path), str(folder)]
    before = set(sys.modules)
    importlib.invalidate_caches()
    try:
        load()
    except Exception:
        for name in [it for it in sys.modules if it not in before and _package(it)]:
            del sys.modules[name]
        sys.path[:] = path
        raise
    sys.path += [it for it in path if it not in sys.path]


def _is_not_the_images(entry: str) -> bool:
    return entry == os.path.dirname(os.__file__) or entry.endswith(("/lib-dynload", ".zip"))


def _package(module: str) -> tuple[Path, Path] | None:
    """Return the outermost package of a module, and the folder that it was found in. None for Python's own."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        file = getattr(sys.modules.get(".".join(parts[:depth])), "__file__", None)
        if file:
            path = Path(file).parent if Path(file).stem == "__init__" else Path(file)
            return None if _is_not_the_images(str(path.parents[depth - 1])) else (path, path.parents[depth - 1])
    return None


def _copy_loaded(folder: Path) -> None:
    def unused(inner: str, names: list[str]) -> list[str]:
        is_services = inner.endswith(("/botocore/data", "/boto3/data"))
        return [it for it in names if is_services and "." not in it and it not in _AWS_SERVICES]

    found = {_package(name) for name in list(sys.modules) if name not in _AT_START}
    for package, root in filter(None, found):
        for path in filter(Path.exists, (package, Path(f"{package}.libs"))):  # a wheel's shared libraries
            target = folder / path.relative_to(root)
            target.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                shutil.copytree(path, target, ignore=unused, dirs_exist_ok=True)
            else:
                shutil.copy2(path, target)


def _install(requirement: str, problem: str, folder: Path) -> None:
    print(f"airflow-sky: installing {requirement}, once for this machine. The image gave {problem}", flush=True)
    try:
        install(sys.executable, ["--quiet", "--target", str(folder), requirement])
    except InstallError:
        advice = "Add it to the image, or install it in `setup`"
        raise TransferError(f"{requirement} could not be installed. {advice}") from None
