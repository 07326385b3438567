"""The URLs of files in a store, and the store's layout. The layout is a stored format."""

from __future__ import annotations

import re
from typing import NamedTuple

OUTPUT_NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,99}"
RETURN_VALUE = "_return_value"  # the output that holds a function's DataFrames and large values
_URL = re.compile(r"(s3|gs)://(?:([^/@:]+)@)?([\w.-]+)(?:/(.*))?|(file)://(/.*)", re.DOTALL)
_OUTPUT = rf"(?:.*/)?runs/[^/]+/[^/]+/execution-[0-9a-f]{{16}}/\d+/{OUTPUT_NAME}(?:\.node-\d+)?"
_IN_OUTPUT = re.compile(rf"({_OUTPUT})(?:/(.+))?", re.DOTALL)


class StoreUrl(NamedTuple):
    """A file or a folder in a bucket or on a disk."""

    scheme: str
    bucket: str
    key: str  # on a disk, the absolute path
    conn_id: str = ""  # the Airflow connection that the URL names, as for `ObjectStoragePath`
    endpoint: str = ""
    region: str = ""

    @classmethod
    def parse(cls, url: str) -> StoreUrl | None:
        """Read an s3://, gs:// or file:// URL. Return None for any other text."""
        found = _URL.fullmatch(url)
        if not found:
            return None
        if found[5]:
            return cls("file", "", found[6].rstrip("/") or "/")
        return cls(found[1], found[3], (found[4] or "").rstrip("/"), found[2] or "")

    def __str__(self) -> str:
        if self.scheme == "file":
            return f"file://{self.key}"
        return f"{self.scheme}://{self.conn_id + '@' if self.conn_id else ''}{self.bucket}/{self.key}".rstrip("/")

    def __truediv__(self, name: object) -> StoreUrl:
        if name == "":
            return self
        return self._replace(key=f"{self.key.rstrip('/')}/{name}" if self.key else str(name))


def execution_folder(store: StoreUrl, dag_id: str, task_id: str, execution_id: str) -> StoreUrl:
    """Return the folder of one execution. It has a folder for each rank, with that job's outputs and results."""
    return _task_folder(store, dag_id, task_id) / f"execution-{execution_id}"


def checkpoint_folder(store: StoreUrl, dag_id: str, task_id: str, key: str) -> StoreUrl:
    """Return the folder of one task instance's checkpoints, which outlasts a clear. ``key`` is its owner's."""
    return _task_folder(store, dag_id, task_id) / f"checkpoints-{key}"


def metrics_folder(store: StoreUrl, dag_id: str, task_id: str, key: str) -> StoreUrl:
    """Return the folder of a task's metrics in one run, which has one for each map index. ``key`` is that of -1."""
    return _task_folder(store, dag_id, task_id) / f"metrics-{key}"


def _task_folder(store: StoreUrl, dag_id: str, task_id: str) -> StoreUrl:
    dag, task = (re.sub(r"^\.|/", "_", name) for name in (dag_id, task_id))
    return store / "runs" / dag / task


def partial_folder(launch: StoreUrl, rank: int | str) -> StoreUrl:
    """Return where a failed job leaves what there is of its outputs. No output can have that name."""
    return launch / rank / "partial.files"


def launch_folder(execution: StoreUrl, launch_id: str | None) -> StoreUrl:
    """Return the folder that takes an execution's place for one launch. Up to release 0.2.0, launches had no id."""
    return execution._replace(key=f"{execution.key.rpartition('-')[0]}-{launch_id}") if launch_id else execution


def of_node(output: str, rank: int) -> str:
    """Return the name of the output that has a node's files whose names a lower rank has taken."""
    return f"{output}.node-{rank}"


def result_file(folder: StoreUrl, rank: int | str, try_number: int, stage: int) -> StoreUrl:
    """Return where a stage's result is kept, for the job that this try has launched."""
    return folder / rank / f"result.{try_number}.{stage}.json"


def manifest_file(output: StoreUrl) -> StoreUrl:
    return output._replace(key=f"{output.key}.manifest.json")


def enclosing_output(place: StoreUrl) -> tuple[StoreUrl, str] | None:
    """Return the output that a place is or is in, with its name in there. Return None for any other place."""
    found = _IN_OUTPUT.fullmatch(place.key)
    return (place._replace(key=found[1]), found[2] or "") if found else None
