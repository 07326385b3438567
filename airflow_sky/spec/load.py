"""Reads a task file, or a spec given in the DAG, and applies the operator's overrides."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.model import Document, Spec

_HEADER_KEYS = {"name", "execution", "primary_tasks", "termination_delay", "inter_connection"}


def load_spec(
    source: Path | str | Mapping[str, Any] | list[Mapping[str, Any]],
    *,
    envs: Mapping[str, Any] | None = None,
    secrets: Mapping[str, str] | None = None,
    resources: Mapping[str, Any] | None = None,
    num_nodes: int | None = None,
) -> Spec:
    origin = str(source) if isinstance(source, Path) else "spec"
    documents = _documents(source, origin)
    header = documents.pop(0) if len(documents) > 1 and set(documents[0]) <= _HEADER_KEYS else {}
    header.pop("name", None)
    for task in documents:
        _merge(
            task, "envs", {key: None if value is None else str(value) for key, value in (envs or {}).items()}, origin
        )
        _merge(task, "secrets", secrets, origin)
        _merge(task, "resources", resources, origin)
        if num_nodes is not None:
            task["num_nodes"] = num_nodes
        _check(task, origin)
    return Spec(header, [{key: value for key, value in task.items() if value is not None} for task in documents])


def _documents(source: Any, origin: str) -> list[Document]:
    try:
        if isinstance(source, Path | str):
            source = list(yaml.safe_load_all(source.read_bytes() if isinstance(source, Path) else source))
    except OSError as error:
        raise SkyConfigError(f"{origin} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SkyConfigError(f"{origin}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise SkyConfigError(f"{origin} is not YAML text.") from None
    documents = [document for document in (source if isinstance(source, list) else [source]) if document is not None]
    if not documents or not all(isinstance(document, Mapping) for document in documents):
        raise SkyConfigError(
            f"{origin} must hold a SkyPilot task, such as `run: echo hello`. A path goes in yaml_file."
        )
    return [copy.deepcopy(dict(document)) for document in documents]


def _merge(task: Document, section: str, overrides: Mapping[str, Any] | None, origin: str) -> None:
    if not overrides:
        return
    own = task.get(section) or {}
    if not isinstance(own, dict):
        raise SkyConfigError(f"{origin}: `{section}` must be a mapping for the operator to add to it.")
    task[section] = {**own, **overrides}


def _check(task: Document, origin: str) -> None:
    envs = task.get("envs")
    if unset := [key for key, value in envs.items() if value is None] if isinstance(envs, dict) else []:
        raise SkyConfigError(f"{origin}: env {unset[0]} has no value. Give it one in the file, or in `envs`.")
    mounts = task.get("file_mounts")
    sources = [task.get("workdir"), *(mounts.values() if isinstance(mounts, dict) else ())]
    for source in sources:
        source = source.get("source", source.get("url") and "a git workdir") if isinstance(source, dict) else source
        if source and "://" not in str(source):
            # Without an upload, SkyPilot would look for the path on the server's own disk.
            raise SkyConfigError(f"{origin}: {source} cannot be sent. Local files and git workdirs are not supported.")
