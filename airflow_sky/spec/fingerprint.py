"""What a cache key is made of: a hash for each part of a job, and the parts whose content cannot be hashed."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.model import Document, Spec, secrets_of

Parts = dict[str, str]  # hashes, by the words for what they are of

_COMMIT = re.compile(r"[0-9a-f]{40}")
_RUN_VARIABLE = re.compile(r"AIRFLOW_CTX_\w+")


def spec_values(spec: Spec) -> dict[str, Any]:
    """Return each part of a spec, with its uploads' hashes in place of local paths, which differ between checkouts."""
    uploads = {source.name: Bundle([source], lambda _: None).digest() for source in spec.sources}
    values: dict[str, Any] = {"the pipeline's header": spec.header, "the number of stages": len(spec.tasks)}
    values |= {"sky_config": spec.config} if spec.config else {}
    for index, task in enumerate(spec.tasks):
        stage = f" of stage {index + 1}" if len(spec.tasks) > 1 else ""
        values |= {f"{name}{stage}": value for name, value in _task_values(task, spec, uploads)}
    parts = {**spec.function.parts, **spec.function.parts_of_try} if spec.function else {}
    return values | {f"the function's {name}": value for name, value in parts.items()}


def key_of(parts: Parts) -> str:
    """Return the cache key that these parts make."""
    return hash_of(sorted(parts.items()))


def hash_of(value: Any) -> str:
    """Return the hash of a JSON value. The order of a dict counts, as a program can see it."""
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:32]


def differences(before: Parts, now: Parts) -> list[str]:
    """Name the parts that were added, removed or changed."""
    return [name for name in {**now, **before} if before.get(name) != now.get(name)]


def unhashable(spec: Spec) -> list[str]:
    """Name what a job uses by name alone, so that it can change without changing the key."""
    found = []
    for index, task in enumerate(spec.tasks):
        for target, mount in task.get("file_mounts", {}).items():
            if isinstance(mount, dict) or mount not in task.get("file_mounts_mapping", {}):
                found.append(f"the bucket mounted at {target}")
        found += [f"the volume at {target}" for target in task.get("volumes") or ()]
        if (repository := spec.repositories.get(index)) and not _COMMIT.fullmatch(repository.ref or ""):
            found.append(f"the git branch or tag {repository.ref or 'HEAD'}")
        found += [f"the image {image}" for image in _images(task.get("resources")) if "@sha256:" not in image]
        scripts = (task.get("setup"), spec.function.call if spec.function else task.get("run"))
        found += [f"the variable {name}" for script in scripts for name in _RUN_VARIABLE.findall(script or "")]
    return list(dict.fromkeys(found))


def _task_values(task: Document, spec: Spec, uploads: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    content = {written: uploads[name] for written, name in task.get("file_mounts_mapping", {}).items()}

    def by_content(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"source": by_content(value.get("source"))}
        return [by_content(item) for item in value] if isinstance(value, list) else content.get(value, value)

    for key, value in task.items():
        if key == "envs":
            yield from ((f"env {name}", text) for name, text in value.items() if name not in spec.run_envs)
        elif key == "secrets":
            yield "the names of the secrets", sorted(secrets_of(task) or value)
        elif key == "workdir":
            yield "the workdir", by_content(value)
        elif key == "file_mounts":
            yield from ((f"the mount {target}", by_content(mount)) for target, mount in value.items())
        elif key != "file_mounts_mapping" and not (key == "run" and spec.function):
            yield f"`{key}`", value


def _images(resources: Any) -> Iterator[str]:
    if isinstance(resources, dict):
        image = resources.get("image_id")
        yield from map(str, image.values() if isinstance(image, dict) else filter(None, [image]))
        for choice in (*(resources.get("any_of") or ()), *(resources.get("ordered") or ())):
            yield from _images(choice)
