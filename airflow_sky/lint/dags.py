"""Loads DAGs as Airflow does, and finds our tasks in them with the lines that define them."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from airflow_sky.compat import conf, load_dags, module_since
from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import is_installed
from airflow_sky.lint.findings import ERROR, Finding
from airflow_sky.operators._base import SkyBaseOperator

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_UP_TO_THE_ERROR = re.compile(r'\A(?s:.*)^  File ".*\n(?: .*\n)*', re.MULTILINE)


def find_tasks(path: str) -> tuple[list[tuple[Any, Finding]], list[Finding]]:
    """Return each task of ours with its place, and an error for each file that cannot be imported."""
    if not os.path.exists(path := os.path.abspath(path)):
        raise SkyConfigError(f"There is no file or folder {path}.")
    dags_folder = conf.get("core", "dags_folder", fallback="")
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    folder = dags_folder if dags_folder and Path(path).is_relative_to(dags_folder) else folder
    sys.path.append(folder)
    with _noting_places() as places:
        bag = load_dags(path, folder)
    if not (bag.dags or bag.import_errors):
        raise SkyConfigError(f"There is no DAG in {path}.")
    tasks = [
        (task, Finding(file, line, ERROR, "", dag.dag_id, task.task_id))
        for dag in bag.dags.values()
        for task in dag.tasks
        for file, line in [places.get(id(task), (dag.fileloc, 1))]
        if (isinstance(kind := getattr(task, "operator_class", None), type) and issubclass(kind, SkyBaseOperator))
        or isinstance(task, SkyBaseOperator)
    ]
    return tasks, [_import_error(os.path.join(folder, file), text) for file, text in bag.import_errors.items()]


@contextlib.contextmanager
def _noting_places() -> Iterator[dict[int, tuple[str, int]]]:
    """Note, by each task's id, the line of the user's own code that has added it to its DAG. Airflow keeps none."""
    dag_class = module_since((3, 0), "airflow.sdk", "airflow.models.dag").DAG
    add_task, places = dag_class.add_task, dict[int, tuple[str, int]]()

    def noting(dag: Any, task: Any) -> None:
        frame = inspect.currentframe()
        while frame and not _is_users(frame, task):
            frame = frame.f_back
        if frame:
            places.setdefault(id(task), (frame.f_code.co_filename, frame.f_lineno))
        add_task(dag, task)

    dag_class.add_task = noting
    try:
        yield places
    finally:
        dag_class.add_task = add_task


def _is_users(frame: FrameType, task: Any) -> bool:
    file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
    is_own = package in ("airflow", "airflow_sky") or file.startswith("<") or frame.f_locals.get("self") is task
    return not (is_own or is_installed(file))


def _import_error(file: str, text: str) -> Finding:
    lines = [int(line) for name, line in _FRAME.findall(text) if name == file]
    said = " ".join(_UP_TO_THE_ERROR.sub("", text).split())
    return Finding(file, lines[-1] if lines else 1, ERROR, f"The file cannot be imported: {said}")
