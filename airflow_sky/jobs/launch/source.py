"""Finds a job's definition: in a file, at a URL, or as given."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from airflow_sky.client.download import download, is_url, label
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log, describe_error
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.background import background
from airflow_sky.spec.load import Overrides, load_spec
from airflow_sky.spec.model import Spec
from airflow_sky.spec.parse import LARGEST_FILE
from airflow_sky.spec.reading import read_env_file, read_file


def find_spec(
    yaml_file: Any,
    spec: Any,
    overrides: Overrides,
    log: Log,
    *,
    folder: str | Path = ".",
    base_dir: Any = None,
    env_file: Any = None,
    render: Callable[[str, str], str] | None = None,
    kind: str = "job",
) -> Spec:
    """Load a job's spec from ``yaml_file`` or from ``spec``, and log what is probably wrong in it.

    A relative path in an argument starts at ``folder``. ``render`` takes a file's text and its name.
    """
    if (yaml_file is None) == (spec is None):
        raise SkyConfigError("Give either yaml_file or spec.")
    base = None if base_dir is None else _path("base_dir", base_dir, folder)
    overrides = replace(overrides, workdir_base=Path(folder).absolute())
    if env_file is not None:
        overrides = replace(overrides, env_file=read_env_file(*_read("env_file", env_file, folder, log)[:2]))
    if yaml_file is None:
        found = load_spec(spec, overrides, base_dir=base or Path(folder).absolute(), kind=kind)
    else:
        data, origin, beside = _read("yaml_file", yaml_file, folder, log)
        as_template = (lambda text: render(text, origin)) if render else None
        found = load_spec(data, overrides, origin=origin, base_dir=base or beside, render=as_template, kind=kind)
    for warning in map(Masker(found.secrets), found.warnings):
        log.warning("%s", warning)
    return found


def _read(name: str, file: Any, folder: str | Path, log: Log) -> tuple[bytes, str, Path | None]:
    """Read a path, a URL or an ``ObjectStoragePath``. Return its content, its name, and its folder if it is local."""
    if getattr(file, "protocol", None) in ("", "file", "local"):
        file = file.path
    if hasattr(file, "protocol"):
        return _read_object(file), str(file), None
    if is_url(file):
        with background() as loop:
            return loop.run(lambda: download(file, LARGEST_FILE, log)), label(file), None
    if isinstance(file, str) and file.startswith(("s3://", "gs://")):
        raise SkyConfigError(f"For a file in a bucket, give {name} as an ObjectStoragePath.")
    return read_file(path := _path(name, file, folder)), str(path), path.parent


def _read_object(file: Any) -> bytes:
    try:
        with file.open("rb") as stream:
            return bytes(stream.read(LARGEST_FILE + 1))
    except (FileNotFoundError, IsADirectoryError):
        raise SkyConfigError(f"{file} cannot be read: there is no such file.") from None
    except Exception as error:  # each store has errors of its own, and any may pass
        raise SkyError(f"{file} cannot be read: {describe_error(error)}") from None


def _path(name: str, value: Any, folder: str | Path) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or {"\n", "\0"} & {*str(value).strip()}:
        advice = " A task that is written in the DAG goes in spec." if name == "yaml_file" else ""
        raise SkyConfigError(f"{name} must be a path.{advice}")
    return Path(folder, os.path.expanduser(value)).absolute()
