"""Checks a store's URL, and the arguments ``inputs``, ``outputs``, ``checkpoint`` and ``cache``."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.folders import overlap
from airflow_sky.remote.store_urls import OUTPUT_NAME, RETURN_VALUE, StoreUrl
from airflow_sky.spec.files import WORKDIR, Inputs, StopRule

MOST_INPUTS = 10_000


@dataclass(frozen=True)
class FileOptions:
    """What a job takes from the store and leaves there. Its paths are checked with its plan, and its URLs read then."""

    inputs: Mapping[str, object]
    outputs: Mapping[str, str]
    checkpoint: object
    cache_version: str | None
    reads_result: bool
    stop_early: StopRule | None = None


def read_cache_version(given: object, waits: bool) -> str | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, str | int | float) or not str(given).strip():
        raise SkyConfigError(f'cache must be a version such as "v1", or None for no cache, not {given!r}.')
    if not waits:
        raise SkyConfigError("cache needs to see the job succeed, so it does not go with wait_for_completion=False.")
    return str(given)


def read_store(url: Any, where: str) -> StoreUrl:
    """Read the URL of a store. The error does not repeat it, as it may hold a key."""
    place = StoreUrl.parse(url.strip()) if isinstance(url, str) else None
    if place is None or not url.strip().isprintable() or re.search(r"[?#]|(^|/)\.\.?(/|$)", place.key):
        raise SkyConfigError(
            f"{where} must be a URL such as s3://bucket/folder, gs://bucket/folder or file:///mnt/folder, with no key "
            "or options in it. To name an AWS connection, which can have an endpoint_url, write s3://conn_id@bucket."
        )
    return place


def read_outputs(given: Mapping[Any, Any], shared: bool) -> dict[str, str]:
    if RETURN_VALUE in given:
        raise SkyConfigError(f"The output name {RETURN_VALUE} is reserved.")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(OUTPUT_NAME, name):
            raise SkyConfigError(
                f"outputs maps names to paths, as in {{'model': '~/out'}}. A name starts with a letter and has up to "
                f"100 letters, digits, _ and -, which {str(name)[:120]!r} does not."
            )
    return {name: _path(path, f"The path of output {name}", shared) for name, path in given.items()}


def read_checkpoint(given: object, inputs: Iterable[object], shared: bool) -> str:
    """Check the path of a checkpoint's folder. A restore replaces all that is there, so it must be the job's own."""
    path = _path(given, "checkpoint", shared)
    if f"{WORKDIR}/".startswith(f"{path}/"):
        raise SkyConfigError(f"checkpoint is {path}, which has the job's code. Name a folder inside it, or beside it.")
    for other in (_path(it, "A key of inputs", shared) for it in inputs):
        if overlap((it, _from_home(it)) for it in (path, other)):
            raise SkyConfigError(
                f"checkpoint {path} and the input {other} would overwrite each other. Fetch the input to another path, "
                "and have the program start from it when the checkpoint's folder is empty."
            )
    return path


def read_inputs(given: Mapping[Any, Any], shared: bool, locate: Callable[[StoreUrl], StoreUrl]) -> Inputs:
    """Check the argument ``inputs``, and return what goes to each path. A list's items go to ``0``, ``1`` and so on."""
    paths = [_path(path, "A key of inputs", shared) for path in given]
    if both := overlap((path, _from_home(path)) for path in paths):
        raise SkyConfigError(f"The inputs {both[0]} and {both[1]} would overwrite each other.")
    found = Inputs()
    for path, value in zip(paths, given.values(), strict=True):
        for inner, place in _places(path, value):
            found[inner] = place and locate(place)
            if len(found) > MOST_INPUTS:
                raise SkyConfigError(f"inputs has over {MOST_INPUTS:,} URLs. Give the URL of a folder that holds them.")
    found.lists = [path for path in paths if path not in found]
    return found


def _places(path: str, value: Any) -> Iterator[tuple[str, StoreUrl | None]]:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = list(value)  # a mapped task's outputs are read one by one as they are asked for
        if not items:
            yield path, None
        # In Airflow's own list, a mapped task that has failed or skipped itself is None. It leaves a gap.
        has_gaps = type(value).__module__.startswith("airflow.") and any(it is not None for it in items)
        for index, item in enumerate(items):
            yield from () if has_gaps and item is None else _places(f"{path}/{index}", item)
        return
    if value is None or value in ("", "None"):
        raise SkyConfigError(f"Input {path} has no URL. Check that the task before it declares an output of that name.")
    text = str(value) if isinstance(value, str) or hasattr(value, "protocol") else ""  # as an ObjectStoragePath has
    line = re.sub(r"[\r\n]\s*\Z", "", text.lstrip())  # a name may end in a space, which the store's listing shows
    if not (place := StoreUrl.parse(line) or StoreUrl.parse(line.rstrip())):
        raise SkyConfigError(
            f"Input {path} must be an s3://, gs:// or file:/// URL with no key in it, or a list of those. "
            "For a local file, use file_mounts."
        )
    yield path, place


def _from_home(path: str) -> str:
    return posixpath.join("" if path.startswith("~/") else WORKDIR, path)


def _path(given: object, what: str, shared: bool) -> str:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    path = posixpath.normpath(text)
    if not text.isprintable() or "://" in text or ".." in text.split("/") or path.strip("/") in ("", ".", "~"):
        raise SkyConfigError(f"{what} must name a file or a folder on the node, such as ~/data, without `..` in it.")
    if re.search(r"[$*]|^~[^/]", path):
        raise SkyConfigError(f"{what} is {path}, but variables, wildcards and ~user are not expanded.")
    if shared and path.startswith("/"):
        raise SkyConfigError(
            f"{what} is {path}, which other jobs on the same machine would see. "
            "On a pool or a shared cluster, use a path under ~ or one that is relative to the workdir."
        )
    return path
