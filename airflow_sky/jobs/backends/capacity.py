"""Reads how many GPUs the Kubernetes contexts of an API server have, and how many of those are free."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import anyio

from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError, SkyProtocolError

_PATIENCE = 20.0
# In SkyPilot's descriptions of resources, "1x[H100:8, L4:1]" or "1x(gpus=H100:8, ...)".
_KIND = re.compile(r"(?<![\w.-])(?!CPU:)([A-Za-z][\w.-]*):\d")


class Gpus(NamedTuple):
    """One context's GPUs of one kind. Pods that are not SkyPilot's hold some too."""

    context: str
    kind: str
    total: int
    free: int
    most_on_a_node: int


async def read_gpus(client: RestClient) -> list[Gpus]:
    """List the GPUs of each context that our workspace may use."""
    reply = await client.call("/realtime_kubernetes_gpu_availability", {}, "count the GPUs on Kubernetes")
    try:
        return [
            Gpus(str(context), str(kind), int(total), int(free), int(max(counts, default=0)))
            for context, kinds in reply or ()
            for kind, counts, total, free in kinds
        ]
    except (TypeError, ValueError):
        raise SkyProtocolError("SkyPilot's count of GPUs could not be read.") from None


def kinds_in(resources: str | None) -> set[str]:
    """Return the kinds of accelerator in a description of resources, in upper case."""
    return {kind.upper() for kind in _KIND.findall(resources or "")}


def describe_free(gpus: Sequence[Gpus], kinds: set[str]) -> str | None:
    """Say how many of those kinds are free. SkyPilot gives -1 if it may not list the pods."""
    counts = [f"{it.free} of {it.total} {it.kind} in context {it.context}" for it in gpus if _is_told(it, kinds)]
    return f"Free GPUs: {', '.join(counts)}" if counts else None


async def free_gpus(client: RestClient, resources: str | None) -> str | None:
    """Say how many of the GPUs in a description of resources are free, if that can be read soon."""
    if kinds := kinds_in(resources):
        with anyio.move_on_after(_PATIENCE), contextlib.suppress(SkyError):
            return describe_free(await read_gpus(client), kinds)
    return None


def _is_told(gpus: Gpus, kinds: set[str]) -> bool:
    return gpus.kind.upper() in kinds and gpus.free >= 0
