"""Saves outputs as a job does, and reads them back."""

import os
import time
from pathlib import Path

import pytest

from airflow_sky.remote.saving import Saving, Stage
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.remote.turns import Node

OUT = {"out": "~/out"}
buckets = pytest.mark.parametrize("kind", ["disk", *(pytest.param(it, marks=pytest.mark.full) for it in ("s3", "gcs"))])


def folder_with(node, files):
    folder = Path(node.folder, os.urandom(8).hex())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save(node, store, outputs, who=None, stage=(0, True), result="1"):
    paths = {name: it if isinstance(it, Path) else folder_with(node, it) for name, it in outputs.items()}
    own = Saving(Transfer(store, 0, print), Stage(node.execution / 0, 1, *stage), who or Node())
    return own.save(paths, time.time() + 60, [result])


def fetched(node, name, store=None):
    """Return the files that a later job would get, which has checked them against the manifest."""
    path = node.folder / os.urandom(8).hex()
    Transfer(store or Disk(), 0, print).fetch(node.execution / 0 / name, path)
    files = {str(it.relative_to(path)): it.read_text() for it in path.rglob("*") if it.is_file()}
    return path.read_text() if path.is_file() else files


def manifests(node):
    names = node.store.names(str(node.execution / 0))
    return [it.removesuffix(".manifest.json") for it in names if it.endswith(".manifest.json")]


def before_each_file(store, action):
    """Have a store call `action` with the name of each file of an output that it is about to write."""
    write = store.write

    def watched(key, content, once=False):
        if "/0/out/" in key:
            action(key.rpartition("/")[2])
        write(key, content, once)

    store.write = watched
    return store


def run_python_as(node, line):
    node.python = node.folder / "bin/python3"
    node.python.parent.mkdir()
    node.python.write_text(f"#!/bin/bash\n{line}\n")
    node.python.chmod(0o755)
