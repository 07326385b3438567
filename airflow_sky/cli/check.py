"""``airflow-sky check``: tries a connection, and says what to fix."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from airflow_sky.airflow_api.console import Stderr, with_airflow


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the ``check`` subcommand."""
    parser = commands.add_parser("check", help="try a connection, and say what to fix")
    parser.add_argument("--conn-id", default="skypilot_default", help="a skypilot or skylet connection")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    findings: list[tuple[str, str]] = []
    with with_airflow():
        _check(args.conn_id, lambda label, text: findings.append((label, text)))
    for label, text in findings:
        print(f"{label + ':':<12}{text}")
    return int(any(label == "Fix" for label, _ in findings))


def _check(conn_id: str, report: Callable[[str, str], None]) -> None:
    from airflow_sky.airflow_api import settings
    from airflow_sky.airflow_api.arguments import text
    from airflow_sky.cli._diagnose import diagnose
    from airflow_sky.connections.connector import Connector
    from airflow_sky.connections.reader import extras
    from airflow_sky.errors import SkyError
    from airflow_sky.hooks import SkyletHook
    from airflow_sky.jobs.backends.base import BackendRef

    try:
        connection = Connector(BackendRef(conn_id, conn_type=None)).connection()
        skylet_id = conn_id if connection.conn_type == "skylet" else text(extras(connection).get("controller_conn_id"))
        if connection.conn_type != "skylet":
            prices = extras(connection).get("prices")
            Connector(BackendRef(conn_id)).call(lambda client: diagnose(client, prices, report), Stderr())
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


def _check_store(url: object, conn_id: str, report: Callable[[str, str], None]) -> None:
    from airflow_sky.errors import SkyError
    from airflow_sky.remote.transfer import TransferError
    from airflow_sky.store.access import try_store
    from airflow_sky.store.arguments import read_store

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
