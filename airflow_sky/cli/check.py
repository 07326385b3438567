"""``airflow-sky check``: tries a connection, and says what to fix."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from airflow_sky.cli._console import with_airflow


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
    from airflow_sky.cli._diagnose import diagnose
    from airflow_sky.errors import SkyError
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.hooks._connection import extras, find_connection
    from airflow_sky.runtime import settings
    from airflow_sky.runtime.arguments import text

    try:
        connection = find_connection(SkyHook, conn_id, "skypilot")
        skylet_id = conn_id if connection.conn_type == "skylet" else text(extras(connection).get("controller_conn_id"))
        if connection.conn_type != "skylet":
            SkyHook(conn_id).run_with_client(lambda client: diagnose(client, report))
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
    from airflow_sky.runtime.store import try_store
    from airflow_sky.spec.files import read_store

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
