"""Reads the files that define a task, also from inside a zipped DAG."""

from __future__ import annotations

import io
import os
import zipfile
from pathlib import Path

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec import parse


def read_file(path: Path) -> bytes:
    """Read a file, up to one byte more than a task file may have."""
    try:
        if found := in_zip(path):
            with zipfile.ZipFile(found[0]) as archive, archive.open(found[1]) as member:
                return member.read(parse.LARGEST_FILE + 1)
        with path.open("rb") as file:
            return file.read(parse.LARGEST_FILE + 1)
    except KeyError:
        raise SkyConfigError(f"{path} cannot be read: the zip has no such file.") from None
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise SkyConfigError(f"{path} cannot be read: {getattr(error, 'strerror', error)}.") from None


def in_zip(path: Path, or_itself: bool = False) -> tuple[Path, str] | None:
    """Return the zip that a path leads into, and its name in there."""
    path = Path(os.path.abspath(path))
    for archive in (path, *path.parents) if or_itself else path.parents:
        if archive.suffix.lower() == ".zip" and os.path.isfile(archive):
            return archive, path.relative_to(archive).as_posix()
    return None


def read_env_file(data: bytes, origin: str) -> dict[str, str]:
    """Read a dotenv file. ``${NAME}`` stands for an earlier line's value, never for a variable of the worker's."""
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    found: dict[str, str] = {}
    budget = parse.LARGEST_FILE
    for line in parse_stream(io.StringIO(parse.decode(data, origin), newline=None)):
        text = line.original.string
        where = f"{origin}, line {line.original.line + text[: len(text) - len(text.lstrip())].count(chr(10))}"
        if line.error or (line.key and line.value is None):
            raise SkyConfigError(f"{where}: a line of an env file is NAME=value.")
        values = []
        for part in parse_variables(line.value or ""):
            if (name := getattr(part, "name", None)) and name not in found and getattr(part, "default", None) is None:
                raise SkyConfigError(f"{where}: no earlier line sets {name[:80]}. The worker's variables are not read.")
            values.append(part.resolve(found))
        if (budget := budget - sum(map(len, values))) < 0:
            raise SkyConfigError(f"{where}: the file expands past the limit of {parse.LARGEST_FILE:,} characters.")
        found |= {line.key: "".join(values)} if line.key else {}
    return found
