"""Installs a function's requirements, once for each machine, on top of the packages that its Python already has."""

from __future__ import annotations

import importlib.util
import shutil
import site
import subprocess
import sys
from pathlib import Path

from .machine import built_once


def environment(requirements: str) -> Path:
    """Return the folder of a virtual environment that has the requirements. A pool's worker keeps it between jobs."""
    try:
        folder, is_new = built_once("requirements", requirements, lambda folder: _build(folder, requirements))
    except subprocess.CalledProcessError as error:
        sys.exit(f"The function's requirements could not be installed (exit code {error.returncode}). See above.")
    if not is_new:
        print("The function's requirements are already installed on this machine.", flush=True)
    return folder


def _build(folder: Path, requirements: str) -> None:
    print("Installing the function's requirements.", flush=True)
    python = str(folder / "bin" / "python")
    uv = None if importlib.util.find_spec("pip") else shutil.which("uv")  # uv would not count the packages below
    bare = ["--without-pip"] if uv or importlib.util.find_spec("pip") else []
    subprocess.run([sys.executable, "-m", "venv", *bare, str(folder)], check=True)
    # --system-site-packages would miss an image's packages if they are in a virtual environment themselves.
    below = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "zz-below.pth").write_text("".join(f"import site; site.addsitedir({path!a})\n" for path in below))
    (folder / "requirements.txt").write_text(requirements, encoding="utf-8")
    if uv:
        install = [uv, "pip", "install", "--python", python]
    else:
        install = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--progress-bar=off"]
    subprocess.run([*install, "-r", str(folder / "requirements.txt")], check=True)
