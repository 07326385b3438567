"""Lays a task's uploads out in a folder on this machine, which stands for a node's home."""

from __future__ import annotations

import posixpath
from pathlib import Path

from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.files import WORKDIR
from airflow_sky.spec.model import Document

ROOT = "root"  # the folder that stands for the top of the node's disk


def local_path(home: Path, written: str) -> Path:
    """Return the place of a node's path."""
    path = posixpath.join("" if written.startswith("~") else WORKDIR, written)
    return home / (path[2:] if path.startswith("~") else ROOT + path)


def lay_out(task: Document, bundle: Bundle, home: Path) -> None:
    """Copy a task's workdir and its local mounts."""
    local_path(home, WORKDIR).mkdir(parents=True, exist_ok=True)
    mapping = task.get("file_mounts_mapping", {})
    for target, source in {WORKDIR: task.get("workdir"), **task.get("file_mounts", {})}.items():
        if isinstance(source, str) and source in mapping:
            is_into = target.endswith("/") and mapping[source] in bundle.contents.checksums
            bundle.copy(mapping[source], local_path(home, target) / (posixpath.basename(mapping[source]) * is_into))
