"""Describes what a job, a pool or a service is made of, by content: a hash for each of its parts."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_sky.spec.model import Document, Spec
from airflow_sky.spec.references import Reference

Parts = dict[str, str]  # hashes, by the words for what they are of


@dataclass(frozen=True)
class Description:
    """What a task is made of. No secret's value is in it.

    :param own: The parts that are sent, and those that say where to.
    :param contents: What each of its references stands for. For one that is unseen, that is new in each execution.
    :param unseen: Why a reference's content could not be seen.
    :param ignored: The names of which the user has said that their content does not matter.
    """

    own: Parts = field(default_factory=dict)
    contents: Mapping[Reference, str] = field(default_factory=dict)
    unseen: Mapping[Reference, str] = field(default_factory=dict)
    ignored: frozenset[str] = frozenset()

    @property
    def parts(self) -> Parts:
        """All of it. Stages can have a reference of the same name each."""
        named: dict[str, list[str]] = {}
        for reference, content in self.contents.items():
            named.setdefault(str(reference), []).append(content)
        return self.own | {name: hash_of(contents) for name, contents in named.items()}

    @property
    def doubts(self) -> list[Reference]:
        """The references whose content is not in it."""
        return [it for it in self.contents if it in self.unseen or it.name in self.ignored]

    def without_doubts(self) -> Description:
        doubts = set(self.doubts)
        return replace(self, contents={it: content for it, content in self.contents.items() if it not in doubts})

    def blind_spots(self) -> str:
        """Say what is unseen, why, and how to name it as not mattering."""
        causes = "; ".join(f"{reference} ({why})" for reference, why in self.unseen.items())
        names = list(dict.fromkeys(reference.name for reference in self.unseen))
        return f"Airflow cannot see a change in {causes}. If none can matter, pass ignore_changes={json.dumps(names)}."


def spec_values(spec: Spec) -> dict[str, Any]:
    """Return each part of a pinned spec but its secrets. An upload counts by its content, and not by its path."""
    uploads = spec.bundle.contents.digests if spec.bundle else {}
    values: dict[str, Any] = {"the pipeline's header": spec.header, "the number of stages": len(spec.tasks)}
    values |= {"sky_config": spec.config}
    for index, task in enumerate(spec.tasks):
        stage = f" of stage {index + 1}" if len(spec.tasks) > 1 else ""
        values |= {f"{name}{stage}": value for name, value in _task_values(task, spec, uploads)}
    parts = {**spec.function.parts, **spec.function.parts_of_try} if spec.function else {}
    return values | {f"the function's {name}": value for name, value in parts.items()}


def key_of(parts: Parts) -> str:
    return hash_of(sorted(parts.items()))


def hash_of(value: Any) -> str:
    """Return the hash of a JSON value. The order of a dict counts, as a program can see it."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def differences(before: Parts, now: Parts) -> list[str]:
    """Name the parts that were added, removed or changed."""
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def _task_values(task: Document, spec: Spec, uploads: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    content = {written: uploads[name] for written, name in task.get("file_mounts_mapping", {}).items()}

    def by_content(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"source": by_content(value.get("source"))}
        return [by_content(item) for item in value] if isinstance(value, list) else content.get(value, value)

    for key, value in task.items():
        if key == "envs":
            yield from ((f"env {name}", text) for name, text in value.items())
        elif key == "workdir":
            yield "the workdir", by_content(value)
        elif key == "file_mounts":
            yield from ((f"the mount {target}", by_content(mount)) for target, mount in value.items())
            yield "the order of the mounts", list(value)  # one can overwrite another
        elif key == "service" and isinstance(tls := value.get("tls"), dict):
            yield "tls", {name: by_content(tls[name]) for name in sorted(tls)}
            yield "`service`", value | {"tls": None}
        elif key not in ("file_mounts_mapping", "secrets") and not (key == "run" and spec.function):
            yield f"`{key}`", value
