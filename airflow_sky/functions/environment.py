"""A function's Python and packages: reads the arguments, and the requirements files that they name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import CodeFolders
from airflow_sky.remote.packages import sources_of
from airflow_sky.spec.model import Spec
from airflow_sky.spec.parse import decode
from airflow_sky.spec.reading import read_file

_OTHER_FILE = re.compile(r"\s*(-r|-c|--requirement|--constraint)[\s=]*(\S.*?)\s*(?:\s#.*)?")
_OLDEST_PYTHON = (3, 8)
_MAKES_FILES = re.compile(r"(?m)^(?!\s*(#|$|(sudo )?(apt|conda|echo|export|pip3? install|uv pip install)[^&;|>]*$))")
_ADVICE = "Give the project's folder as `workdir`, and the path from there. The DAG's own modules need no such line."


@dataclass(frozen=True)
class Environment:
    """What the job installs before it calls the function."""

    requirements: str
    constraints: str
    python_version: str
    indexes: Sequence[Sequence[Any]]  # host, login and password: each as text, or as {"secret": variable}
    secrets: dict[str, str]  # templates, by variable


def read_requirements(given: object, start: str, folders: CodeFolders) -> tuple[str, str]:
    """Return the requirements and the constraints, with the files that they name written out."""
    lines = [given] if isinstance(given, str | os.PathLike) else given or []
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str | os.PathLike) for line in lines):
        raise SkyConfigError("requirements must be a list such as ['numpy>=2'], or the path of a .txt file.")
    found: dict[bool, list[str]] = {False: [], True: []}

    def add(text: str, folder: str, is_constraint: bool, within: tuple[str, ...]) -> None:
        for line in text.splitlines():
            other = _OTHER_FILE.fullmatch(line)
            path = os.path.normpath(os.path.join(folder, other[2])) if other else ""
            is_the_nodes = other and ("://" in other[2] or (os.path.isabs(other[2]) and not os.path.exists(path)))
            if not other or is_the_nodes:
                found[is_constraint].append(line)
            elif path in within:
                raise SkyConfigError(f"The requirements file {path} includes itself.")
            else:
                has_constraints = is_constraint or other[1] in ("-c", "--constraint")
                add(_read(path), os.path.dirname(path), has_constraints, (*within, path))

    for line in map(os.fspath, lines):
        is_file = line.endswith(".txt") and "\n" not in line and not line.startswith("-")
        if is_file and os.path.isabs(line):
            _read(line)
        add(f"-r {line}" if is_file else line, start, False, ())
    for source in sources_of("\n".join([*found[False], *found[True]])):
        if source.is_local and os.path.isabs(source.place) and folders.find(source.place):
            raise SkyConfigError(f"requirements has {source.place}, which is on Airflow's worker. {_ADVICE}")
    return "\n".join(found[False]).strip(), "\n".join(found[True]).strip()


def check_local_paths(spec: Spec) -> None:
    """Refuse a requirement that is a relative path, unless the task's workdir has it or its `setup` may make it."""
    [task], parts = spec.tasks, spec.function.parts if spec.function else {}
    uploaded = task.get("file_mounts_mapping", {}).get(str(task.get("workdir")))
    workdir = next((it.path for it in spec.sources if it.name == uploaded), None)
    targets = [it.removeprefix("~/sky_workdir/") for it in task.get("file_mounts", {})]
    mounted = {os.path.normpath(it).partition("/")[0] for it in targets}
    for source in sources_of(f"{parts['requirements']}\n{parts['constraints']}"):
        path = os.path.normpath(source.place)
        if not source.is_local or path.startswith(("/", "~", "$")) or path.partition("/")[0] in mounted:
            continue
        if path.startswith("..") and mounted:
            continue
        if workdir and workdir.is_dir():
            ends = ("pyproject.toml", "setup.py") if os.path.isdir(workdir / path) and not source.is_search else ("",)
            is_there = not path.startswith("..") and any(os.path.exists(workdir / path / it) for it in ends)
        else:
            is_there = bool(task.get("workdir") or spec.repositories)
        if not (is_there or _MAKES_FILES.search(task.get("setup") or "")):
            raise SkyConfigError(f"requirements has the path {source.place!r}, which the job will not have. {_ADVICE}")


def read_python_version(given: object) -> str:
    if given is None:
        return ""
    if not isinstance(given, str) or not re.fullmatch(r"3(\.\d+){0,2}", given):  # the number 3.10 would be 3.1
        raise SkyConfigError(f"python_version must be text such as '3.12', not {given!r}.")
    if given != "3" and tuple(map(int, given.split("."))) < _OLDEST_PYTHON:
        raise SkyConfigError(f"python_version is {given}, and a function needs 3.8 or later.")
    return given


def _read(path: str) -> str:
    return decode(read_file(Path(path)), path)
