"""Installs a function's requirements, once for each machine, on top of the packages that its Python already has."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path
from typing import Iterator

from .installers import InstallError, install
from .machine import built_once, find_uv


def environment(requirements: str, constraints: str, python_version: str, indexes: list[object]) -> Path | None:
    """Return the programs of a virtual environment that has the requirements, or None if this Python will do.

    A pool's worker keeps the environment between jobs.
    """
    is_ours = ".".join(map(str, sys.version_info)).startswith(f"{python_version}.") or not python_version
    if is_ours and not requirements:
        return None

    def build(folder: Path) -> None:
        print("Installing the function's requirements.", flush=True)
        below = _on_top_of_this_python(folder) if is_ours else _with_another_python(folder, python_version)
        for name, text in (("requirements.txt", requirements), ("constraints.txt", constraints)):
            (folder / name).write_text(text, encoding="utf-8")
        if requirements:
            wanted = ["-r", str(folder / "requirements.txt"), "-c", str(folder / "constraints.txt")]
            install(str(folder / "bin" / "python"), wanted, lambda: _shown_to_uv(folder, below))

    try:
        recipe = [requirements, constraints, "" if is_ours else python_version, json.dumps(indexes)]
        folder, is_new = built_once("requirements", recipe, build)
    except (InstallError, subprocess.CalledProcessError) as error:
        sys.exit(f"The function's requirements could not be installed: {error}")
    if not is_new:
        print("The function's requirements are already installed on this machine.", flush=True)
    return folder / "bin"


def add_library(name: str) -> None:
    """Make a library importable that a value needs. It is installed apart from the function's own packages."""

    def build(folder: Path) -> None:
        print(f"airflow-sky: installing {name}, once for this machine.", file=sys.stderr, flush=True)
        install(sys.executable, ["--quiet", "--target", str(folder), name])

    sys.path.append(str(built_once("libraries", name, build)[0]))
    importlib.invalidate_caches()


def _on_top_of_this_python(folder: Path) -> list[str]:
    """Make the environment, and return the folders of the packages that it sees below its own."""
    bare = ["--without-pip"] if find_uv() or importlib.util.find_spec("pip") else []
    subprocess.run([sys.executable, "-m", "venv", *bare, str(folder)], check=True)
    # --system-site-packages would miss an image's packages if they are in a virtual environment themselves.
    below = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
    lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in below)
    (next(folder.glob("lib/*/site-packages")) / "zz-below.pth").write_text(lines)
    return below


def _with_another_python(folder: Path, version: str) -> list[str]:
    uv, python = find_uv(), shutil.which(f"python{version}")
    if uv:
        command = [uv, "venv", "--quiet", "--no-project", "--python", version, str(folder)]
    elif python:
        command = [python, "-m", "venv", str(folder)]
    else:
        raise InstallError(f"this machine has neither python{version} nor uv, which would fetch it.")
    if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise InstallError(f"Python {version} is not to be had on this machine. See above.")
    return []


@contextlib.contextmanager
def _shown_to_uv(folder: Path, below: list[str]) -> Iterator[None]:
    """List the packages below as installed, or uv would fetch another copy of an image's torch.

    Each entry owns no file but its own, so uv removes nothing of the image when it needs another version.
    """
    from importlib.metadata import distributions

    packages, entries = next(folder.glob("lib/*/site-packages")), {}
    for found in distributions(path=below):
        name, text = found.metadata["Name"], found.read_text("METADATA") or found.read_text("PKG-INFO")
        key = re.sub(r"[-_.]+", "_", name or "").lower()
        if key and text and key not in entries:
            entry = entries[key] = packages / f"{key}-{found.version}.dist-info"
            entry.mkdir()
            (entry / "METADATA").write_text(text, encoding="utf-8")
            (entry / "RECORD").write_text("".join(f"{entry.name}/{it},,\n" for it in ("METADATA", "RECORD", "BELOW")))
            (entry / "BELOW").touch()
    try:
        yield
    finally:
        for entry in entries.values():
            if os.path.exists(entry / "BELOW"):
                shutil.rmtree(entry)
