"""Installs a function's requirements, once for each machine, on top of the packages that its Python already has."""

from __future__ import annotations

import contextlib
import hashlib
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
from typing import Iterator, NamedTuple
from urllib.parse import unquote, urlsplit

from .installers import InstallError, index_urls, install
from .machine import built_once, find_uv

_OPTION = re.compile(r"(--editable|--find-links|--requirement|--constraint|-[efrc])[\s=]*(.*)")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
PINNED = re.compile(r"[0-9a-f]{40}|\.whl(#|\?|$)|-\d+(\.\w+)+\.tar\.gz$")


class Source(NamedTuple):
    """A path or a URL among requirements."""

    place: str
    is_local: bool
    is_search: bool  # it is where to look for packages, and no package itself


def sources_of(requirements: str) -> Iterator[Source]:
    """Yield the paths and URLs that the lines of a requirements file name, other than indexes."""
    for written in requirements.replace("\\\n", "").splitlines():
        line = re.sub(r"(^|\s)#.*|\s--(hash|config-settings)\b.*|;\s.*|;\w+\s*[=<>!].*", "", written).strip()
        option = _OPTION.fullmatch(line)
        if line.startswith("-") and not option:
            continue
        named = re.fullmatch(r"[\w.-]+\s*(?:\[[^]]*\])?\s*@\s*(.*)", option[2] if option else line)
        place = re.sub(r"\[[\w, .-]*\]$", "", (named[1] if named else option[2] if option else line).strip("'\""))
        is_search = bool(option and option[1] in ("-f", "--find-links"))
        if place.startswith("file:"):
            yield Source(unquote(urlsplit(place).path), True, is_search)
        elif "://" in place:
            yield Source(place, False, is_search)
        elif option or named or "/" in place or place.startswith(".") or place.endswith(_ARCHIVES):
            yield Source(place, True, is_search)


def environment(requirements: str, constraints: str, python_version: str, indexes: list[object]) -> Path | None:
    """Return the programs of a virtual environment that has the requirements, or None if this Python will do.

    A pool's worker keeps the environment between jobs, unless there is no telling whether a requirement has changed.
    """
    is_ours = ".".join(map(str, sys.version_info)).startswith(f"{python_version}.") or not python_version
    if is_ours and not requirements:
        return None
    versions = list(map(_version_of, sources_of(f"{requirements}\n{constraints}")))

    def build(folder: Path) -> None:
        print("Installing the function's requirements.", flush=True)
        below = _on_top_of_this_python(folder) if is_ours else _with_another_python(folder, python_version)
        for name, text in (("requirements.txt", requirements), ("constraints.txt", constraints)):
            (folder / name).write_text(text, encoding="utf-8")
        if requirements:
            wanted = ["-r", str(folder / "requirements.txt"), "-c", str(folder / "constraints.txt")]
            python = str(folder / "bin" / "python")
            install(python, wanted, index_urls(), lambda: _shown_to_uv(folder, below), None in versions)

    try:
        if None in versions:
            build(folder := Path(__file__).parents[2] / "environment")  # it goes with the call's folder
            return folder / "bin"
        texts = map(os.path.expandvars, (requirements, constraints))
        recipe = [*texts, "" if is_ours else python_version, json.dumps(indexes), *filter(None, versions)]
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
        install(sys.executable, ["--quiet", "--target", str(folder), name], index_urls())

    sys.path.append(str(built_once("libraries", name, build)[0]))
    importlib.invalidate_caches()


def _version_of(source: Source) -> str | None:
    """Return what stands for a source's content today, which is empty if its name does, or None if nothing does."""
    place = os.path.expandvars(source.place)
    if source.is_local:
        path = Path(place).expanduser()
        if not (source.is_search or path.name.endswith(_ARCHIVES)) or not path.exists():
            return None
        return " ".join(map(_hash, sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]))
    if source.is_search or PINNED.search(place):
        return ""
    return _commit_of(place[4:].partition("#")[0]) if place.startswith("git+") else None


def _hash(path: Path) -> str:
    digest = hashlib.sha256(os.fsencode(path.name))
    with open(path, "rb") as file:
        if path.suffix == ".whl":  # the end of a zip has a checksum of each file, and a wheel can have gigabytes
            import zipfile

            with contextlib.suppress(zipfile.BadZipFile):
                digest.update(ascii([(it.filename, it.CRC) for it in zipfile.ZipFile(file).infolist()]).encode())
        else:
            for piece in iter(lambda: file.read(1 << 20), b""):
                digest.update(piece)
    return digest.hexdigest()


def _commit_of(url: str) -> str | None:
    """Return what a git branch or tag points at. Nothing is shown, as the URL may hold a token."""
    path, _, ref = urlsplit(url).path.partition("@")
    repository = url[: url.rindex("@")] if ref and path else url
    command, env = ["git", "ls-remote", "--", repository, ref or "HEAD"], {**os.environ, "GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if done.stdout and not done.returncode else None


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
