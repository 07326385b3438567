"""Finds out what a connection can do. It launches nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.arguments import text
from airflow_sky.airflow_api.console import Stderr
from airflow_sky.client.patience import answer_within
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import RestClient
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.reader import extras
from airflow_sky.errors import SkyAuthError, SkyError
from airflow_sky.hooks import SkyletHook
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.backends.capacity import read_gpus
from airflow_sky.jobs.cost.meter import Prices
from airflow_sky.remote.transfer import TransferError
from airflow_sky.store.access import try_store
from airflow_sky.store.arguments import read_store

Report = Callable[[str, str], None]  # takes a label and a text

_PATIENCE = 90.0
_NO_ANSWER = f"The server did not answer within {_PATIENCE:g} s."


def check(conn_id: str, report: Report) -> None:
    """Report what works. What does not has the label "Fix"."""
    try:
        connection = Connector(BackendRef(conn_id, conn_type=None)).connection()
        skylet_id = conn_id if connection.conn_type == "skylet" else text(extras(connection).get("controller_conn_id"))
        if connection.conn_type != "skylet":
            prices = extras(connection).get("prices")
            Connector(BackendRef(conn_id)).call(lambda client: _check_server(client, prices, report), Stderr())
        if skylet_id:
            works, message = SkyletHook(skylet_id).test_connection()
            report("Skylet" if works else "Fix", message)
    except SkyError as error:
        connection = None
        report("Fix", str(error))
    if connection and connection.conn_type != "skylet":
        _check_store(extras(connection).get("store"), conn_id, report)
    if deployment := settings.deployment():
        report("Deployment", deployment)


def _check_store(url: object, conn_id: str, report: Report) -> None:
    if url is None:
        report("Store", "none. Set the connection's extra `store` to use outputs and the cache.")
        return
    try:
        try_store(store := read_store(url, f"The extra `store` of connection {conn_id!r}"))
    except SkyError as error:
        report("Fix", str(error))
    except TransferError as error:
        report("Fix", f"The store cannot be used from here: {error}. The cache and lost results need that.")
    else:
        report("Store", f"{store} can be written, listed and read from here. Nodes need access of their own.")


async def _check_server(client: RestClient, prices: object, report: Report) -> None:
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


async def _gpus(client: RestClient, report: Report) -> None:
    if "kubernetes" not in await client.enabled_clouds():
        return
    for it in (gpus := await read_gpus(client)):
        free = f"{it.free} of {it.total} {it.kind} free" if it.free >= 0 else f"{it.total} {it.kind}"
        report("GPUs", f"{free} in context {it.context}, with at most {it.most_on_a_node} on a node")
    if not gpus:
        report("GPUs", "none that SkyPilot knows, in any Kubernetes context")


async def _workspace(client: RestClient, authenticated: bool, report: Report) -> None:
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
