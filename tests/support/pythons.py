"""Other versions of Python, and packages to install there without an index."""

import os
import subprocess
import zipfile
from pathlib import Path

import uv


def find_python(version):
    """pyenv's if it has one. Otherwise uv finds one, or downloads it."""
    root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    if found := sorted(root.glob(f"versions/{version}.*/bin/python")):
        return found[-1]
    command = ["run", "--no-project", "--python", version, "python", "-c", "import sys; print(sys.executable)"]
    return Path(subprocess.check_output([uv.find_uv_bin(), *command], text=True, cwd="/").strip()).resolve()


def bare_python(version, folder, *wheels):
    """A virtual environment with only pip and these wheels, as a job's image might have."""
    subprocess.run([find_python(version), "-m", "venv", folder], check=True)
    for path in wheels:
        zipfile.ZipFile(path).extractall(next(folder.glob("lib/*/site-packages")))
    return folder / "bin" / "python"


def wheel(folder, name, needs=None):
    folder.mkdir(exist_ok=True)
    path, info = folder / f"{name}-1.0-py3-none-any.whl", f"{name}-1.0.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n" + (f"Requires-Dist: {needs}\n" if needs else "")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", 'VERSION = "1.0"\n')
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path
