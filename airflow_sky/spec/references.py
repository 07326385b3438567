"""Finds what a spec uses by name alone. Each such name can stand for other content tomorrow."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from airflow_sky.remote.packages import PINNED, sources_of
from airflow_sky.spec.buckets import mount_url
from airflow_sky.spec.model import Document, Spec
from airflow_sky.spec.resources import levels

# The kinds of reference, as messages name them. They are stored in a task's record and in a pool's metadata.
INPUT, COPIED, MOUNTED, VOLUME = "input", "the bucket copied to", "the bucket mounted at", "the volume"
GIT, IMAGE, POOL, CLUSTER, SECRET = "the git", "the image", "pool", "cluster", "the secret in"
REQUIREMENT = "the requirement"
OF_POOL = "its pool's"  # what a pool's version was made with, and without a look at its content
LIVE = (MOUNTED, VOLUME)  # a program reads these as they are now, and not as they were when its machine started

_FIXED_IMAGE = re.compile(r"ami-[0-9a-f]+|ocid1\.image\..+|.+@sha256:[0-9a-f]+")
_OWN_VOLUMES = {"name", "emptyDir", "ephemeral", "downwardAPI"}  # a pod's volume with no other key starts empty


class Reference(NamedTuple):
    kind: str
    name: str  # what the argument `ignore_changes` calls it
    address: str = ""  # where its content is, if that is anywhere that Airflow can look

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def references_of(spec: Spec) -> list[Reference]:
    """List what all of a spec's stages name, and its inputs."""
    inputs = spec.files.inputs if spec.files else {}
    found = [Reference(INPUT, path, str(place or "")) for path, place in inputs.items()]
    found += _in_config(spec.config)
    if spec.function:
        urls = [it.place for it in sources_of(spec.function.parts["requirements"]) if not (it.is_local or it.is_search)]
        found += [Reference(REQUIREMENT, url) for url in urls if not PINNED.search(url)]
    for index, task in enumerate(spec.tasks):
        if repository := spec.repositories.get(index):
            found.append(Reference(GIT, "workdir", repository.address))
        found += [*_mounts(task), *_in_resources(task.get("resources", {})), *_in_config(task.get("config"))]
    return [it for it in dict.fromkeys(found) if not (it.kind == IMAGE and _FIXED_IMAGE.fullmatch(it.address))]


def _mounts(task: Document) -> Iterator[Reference]:
    for target, mount in task.get("file_mounts", {}).items():
        if not isinstance(mount, dict):
            if mount not in task.get("file_mounts_mapping", {}):
                yield Reference(COPIED, str(target), mount)
        elif (url := mount_url(mount)) or mount.get("name"):  # otherwise it holds only an upload
            yield Reference(COPIED if str(mount.get("mode")).upper() == "COPY" else MOUNTED, str(target), url or "")
    for target, volume in _section(task, "volumes").items():
        if not isinstance(volume, dict) or volume.get("name"):  # otherwise it is made for the job
            yield Reference(VOLUME, str(target))
    yield from (Reference(VOLUME, str(it.get("path"))) for it in _items(task, "volume_mounts"))


def _in_resources(resources: Document) -> Iterator[Reference]:
    for level in levels(resources):
        image = level.get("image_id")
        for name in image.values() if isinstance(image, dict) else filter(None, [image]):
            yield Reference(IMAGE, str(name), str(name))
        yield from (Reference(VOLUME, str(it.get("path"))) for it in _items(level, "volumes") if it.get("name"))


def _in_config(config: object) -> Iterator[Reference]:
    """Yield the images and the volumes of each ``pod_config`` in SkyPilot's settings."""
    for key, value in config.items() if isinstance(config, dict) else ():
        if key != "pod_config":
            yield from _in_config(value)
            continue
        pod = _section(value, "spec")
        for container in (*_items(pod, "initContainers"), *_items(pod, "containers")):
            if image := container.get("image"):
                yield Reference(IMAGE, str(image), f"docker:{image}")
        yield from (Reference(VOLUME, str(it.get("name"))) for it in _items(pod, "volumes") if set(it) - _OWN_VOLUMES)


def _section(holder: object, key: str) -> Mapping[Any, Any]:
    return value if isinstance(holder, dict) and isinstance(value := holder.get(key), dict) else {}


def _items(holder: Mapping[str, Any], key: str) -> list[Document]:
    return [it for it in value if isinstance(it, dict)] if isinstance(value := holder.get(key), list) else []
