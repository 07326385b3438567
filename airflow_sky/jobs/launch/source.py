"""Finds a job's definition: in a file, at a URL, or as given."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from airflow_sky.client.download import download, is_url, label
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.background import background
from airflow_sky.spec.load import Overrides, load_spec, read_file
from airflow_sky.spec.model import Spec
from airflow_sky.spec.parse import LARGEST_FILE


def find_spec(
    yaml_file: Any,
    spec: Any,
    overrides: Overrides,
    log: Log,
    *,
    folder: str | Path = ".",
    base_dir: Any = None,
    render: Callable[[str, str], str] | None = None,
    pool: bool = False,
) -> Spec:
    """Load a job's spec from ``yaml_file``, which is a path or a URL, or from ``spec``.

    A relative ``yaml_file`` or ``base_dir`` starts at ``folder``. ``render`` takes a file's text and its name.
    """
    if (yaml_file is None) == (spec is None):
        raise SkyConfigError("Give either yaml_file or spec.")
    base = None if base_dir is None else _path("base_dir", base_dir, folder)
    if yaml_file is None:
        return load_spec(spec, overrides, base_dir=base or Path(folder).absolute(), pool=pool)
    if is_url(yaml_file):
        with background() as loop:
            origin, data = label(yaml_file), loop.run(lambda: download(yaml_file, LARGEST_FILE, log))
    else:
        path = _path("yaml_file", yaml_file, folder)
        origin, data, base = str(path), read_file(path), base or path.parent
    as_template = (lambda text: render(text, origin)) if render else None
    return load_spec(data, overrides, origin=origin, base_dir=base, render=as_template, pool=pool)


def _path(name: str, value: Any, folder: str | Path) -> Path:
    if not isinstance(value, str | os.PathLike) or "\n" in str(value).strip() or not str(value).strip():
        raise SkyConfigError(f"{name} must be a path. A task that is written in the DAG goes in spec.")
    return Path(folder, os.path.expanduser(value)).absolute()
