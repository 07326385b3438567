"""Finds out what a connection to an API server can do. It launches nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from airflow_sky.client.patience import answer_within
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyAuthError, SkyError
from airflow_sky.jobs.backends.capacity import read_gpus
from airflow_sky.jobs.cost.meter import Prices

_PATIENCE = 90.0
_NO_ANSWER = f"The server did not answer within {_PATIENCE:g} s."


async def diagnose(client: RestClient, prices: object, report: Callable[[str, str], None]) -> None:
    """Report the server, the user, the workspace and the GPUs of a connection, and raise if it does not work."""
    client.retry_timeout = 0
    with answer_within(_PATIENCE, _NO_ANSWER):
        info, asked = await client.info(), client.identity
        report("Server", f"SkyPilot {info.version} (API version {info.api_version}) at {client.server.url}")
        await client.get("/api/status", "list requests", {"limit": 1})  # the health route lets anyone in
        source = "named by the credentials" if info.authenticated else "on our word: the server authenticates nobody"
        source = f"whom service account {info.caller_id} impersonates" if info.acts_as else source
        report("User", f"{info.user_name} ({info.user_id}), {source}")
        if info.ignores(asked):
            report("Warning", "The credentials decide the user, so user_id and user_name need `impersonate`.")
        await _workspace(client, info.authenticated, report)
        with contextlib.suppress(ControllerIdle):  # a launch starts it
            await client.queue(wake=False, limit=1, fields=["job_id", "status"])
        Prices(prices)
    try:
        with answer_within(_PATIENCE, _NO_ANSWER):
            await _gpus(client, report)
    except SkyError as error:
        report("Warning", f"Its GPUs on Kubernetes could not be counted. {error}")


async def _gpus(client: RestClient, report: Callable[[str, str], None]) -> None:
    if "kubernetes" not in await client.enabled_clouds():
        return
    for it in (gpus := await read_gpus(client)):
        free = f"{it.free} of {it.total} {it.kind} free" if it.free >= 0 else f"{it.total} {it.kind}"
        report("GPUs", f"{free} in context {it.context}, with at most {it.most_on_a_node} on a node")
    if not gpus:
        report("GPUs", "none that SkyPilot knows, in any Kubernetes context")


async def _workspace(client: RestClient, authenticated: bool, report: Callable[[str, str], None]) -> None:
    asked = client.identity.workspace
    try:
        params = {"requested": asked} if asked else None
        answer = await client.get("/users/me/workspace", "find the workspace", params) if authenticated else None
    except SkyError:  # before SkyPilot 0.13
        answer = None
    if not isinstance(answer, dict):
        report("Workspace", asked or "the server's default")
        return
    names = {it: str((answer.get("names") or {}).get(it, it)) for it in answer.get("accessible") or ()}  # by id
    if answer.get("workspace") not in names:
        usable = ", ".join(names.values()) or "none"
        raise SkyAuthError(f"Set the connection's `workspace` to one that this user may launch in: {usable}.")
    report("Workspace", names[answer["workspace"]])
