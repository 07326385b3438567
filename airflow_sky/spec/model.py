"""A job's definition, checked and with its overrides applied."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from airflow_sky.errors import SkyConfigError

Document = dict[str, Any]


@dataclass(frozen=True)
class Spec:
    header: Document  # what a pipeline or a group says of itself, less its name
    tasks: list[Document] = field(repr=False)

    @property
    def secrets(self) -> list[str]:
        return [value for task in self.tasks for value in _secrets(task).values() if isinstance(value, str)]

    @property
    def digest(self) -> str:
        """Tells whether two tries would run the same thing. A secret that was rotated between them does not count."""
        tasks = [task | {"secrets": sorted(_secrets(task))} for task in self.tasks]
        return hashlib.sha256(yaml.safe_dump([self.header, *tasks], sort_keys=False).encode()).hexdigest()[:12]

    def to_yaml(self, name: str, metadata: Mapping[str, str]) -> str:
        """The text of a launch. Only a header names a job, and any key that it does not expect makes it a task."""
        tasks = [task | {"_metadata": {**(task.get("_metadata") or {}), **metadata}} for task in self.tasks]
        return yaml.safe_dump_all([{"name": name, **self.header}, *tasks], sort_keys=False)

    def to_pool_yaml(self, workers: int | None) -> str:
        """The text of a pool. The server ignores a number of workers that is sent beside it."""
        if len(self.tasks) > 1:
            raise SkyConfigError("A pool is described by one YAML document, not by a pipeline.")
        task = self.tasks[0] if workers is None else self.tasks[0] | {"pool": {"workers": workers}}
        if "pool" not in task:
            raise SkyConfigError("A pool needs `workers`, or a `pool:` section in its YAML.")
        return yaml.safe_dump(task, sort_keys=False)


def _secrets(task: Document) -> Mapping[str, Any]:
    secrets = task.get("secrets")
    return secrets if isinstance(secrets, dict) else {}
