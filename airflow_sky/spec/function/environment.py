"""A function's Python and packages: reads the arguments, and the requirements files that they name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import decode
from airflow_sky.spec.reading import read_file

_OTHER_FILE = re.compile(r"\s*(-r|-c|--requirement|--constraint)[\s=]*(\S.*?)\s*(?:\s#.*)?")
_OLDEST_PYTHON = (3, 8)


@dataclass(frozen=True)
class Environment:
    """What the job installs before it calls the function."""

    requirements: str = ""
    constraints: str = ""
    python_version: str = ""
    indexes: Sequence[Sequence[Any]] = ()  # host, login and password: each as text, or as {"secret": variable}
    secrets: dict[str, str] = field(default_factory=dict)  # templates, by variable


def read_requirements(given: Any, start: str) -> tuple[str, str]:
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
                add(
                    _read(path),
                    os.path.dirname(path),
                    other[1] in ("-c", "--constraint") or is_constraint,
                    (*within, path),
                )

    for line in map(os.fspath, lines):
        is_file = line.endswith(".txt") and "\n" not in line and not line.startswith("-")
        if is_file and os.path.isabs(line):
            _read(line)
        add(f"-r {line}" if is_file else line, start, False, ())
    return "\n".join(found[False]).strip(), "\n".join(found[True]).strip()


def read_python_version(given: Any) -> str:
    """Check the argument ``python_version``."""
    if given is None:
        return ""
    if not isinstance(given, str) or not re.fullmatch(r"3(\.\d+){0,2}", given):  # the number 3.10 would be 3.1
        raise SkyConfigError(f"python_version must be text such as '3.12', not {given!r}.")
    if given != "3" and tuple(map(int, given.split("."))) < _OLDEST_PYTHON:
        raise SkyConfigError(f"python_version is {given}, and a function needs 3.8 or later.")
    return given


def _read(path: str) -> str:
    return decode(read_file(Path(path)), path)
