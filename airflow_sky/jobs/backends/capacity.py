"""Reads how many GPUs the Kubernetes contexts of an API server have, and how many of those are free."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from airflow_sky.client.patience import ask_briefly
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyProtocolError
from airflow_sky.jobs.backends.hardware import Hardware

_PATIENCE = 20.0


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
    return {it.accelerator.upper() for it in Hardware.candidates(resources) if it.accelerator}


def describe_free(gpus: Sequence[Gpus], kinds: set[str]) -> str | None:
    """Say how many of those kinds are free. SkyPilot gives -1 if it may not list the pods."""
    told = (it for it in gpus if it.kind.upper() in kinds and it.free >= 0)
    counts = [f"{it.free} of {it.total} {it.kind} in context {it.context}" for it in told]
    return f"Free GPUs: {', '.join(counts)}" if counts else None


async def free_gpus(client: RestClient, kinds: set[str]) -> str | None:
    """Say how many of those kinds are free, if that can be read soon."""
    return describe_free(await ask_briefly(lambda: read_gpus(client), _PATIENCE) or [], kinds) if kinds else None
