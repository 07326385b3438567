"""``airflow-sky service history``: the versions that a service has had."""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from airflow_sky.airflow_api.console import Stderr, add_team, with_airflow
from airflow_sky.errors import SkyNotFoundError

if TYPE_CHECKING:
    from airflow_sky.serving.history import Entry


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    own = commands.add_parser("service", help="look at a service").add_subparsers(required=True, metavar="COMMAND")
    parser = own.add_parser(
        "history",
        help="list a service's versions, with the run and the inputs of each",
        description="List a service's versions, newest first. Run it where Airflow's database can be reached.",
    )
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("--conn-id", default="skypilot_default", help="the connection to the service's server")
    add_team(parser)
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.set_defaults(run=_history)


def _history(args: argparse.Namespace) -> int:
    with with_airflow(args.team) as airflow:
        from airflow_sky.client.masking import Masker
        from airflow_sky.compat import TaskKey
        from airflow_sky.connections.connector import Connector
        from airflow_sky.jobs.backends.base import BackendRef
        from airflow_sky.serving.history import read_history

        url = Connector(BackendRef(args.conn_id)).api_client(Stderr(), Masker()).server.url
        known = read_history(airflow, args.name, url)
    if not known.entries:
        raise SkyNotFoundError(f"This Airflow has applied no service {args.name} on {url}.")
    kept = known.restorable()
    if args.json:
        fields = "version", "status", "at", "inputs", "check", "restores", "reason"
        rows = (
            {name: getattr(it, name) for name in fields}
            | dict(zip(TaskKey._fields, it.task or [None] * 4, strict=True))
            | {"can_roll_back": it.version in kept}
            for it in reversed(known.entries)
        )
        print(json.dumps(list(rows)))
    else:
        print("\n".join(line for it in reversed(known.entries) for line in _lines(it, it.version in kept)))
    return 0


def _lines(entry: Entry, is_kept: bool) -> Iterator[str]:
    who = "applied outside this history"
    if entry.task:
        dag_id, run_id, task_id, index = entry.task
        who = f"{dag_id}.{task_id}{f'[{index}]' * (index >= 0)} in run {run_id}"
    remarks = [entry.check and f"check {entry.check}", entry.restores and f"version {entry.restores} again"]
    remarks.append("can be brought back" if is_kept else None)
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(entry.at))
    said = ", ".join(filter(None, remarks))  # type: ignore[arg-type]
    yield f"{entry.version or '-':>3}  {entry.status:<11}  {when}  {who}{said and f' ({said})'}"
    yield from (f"     {path} <- {url}" for path, url in entry.inputs.items())
    if entry.reason:
        yield f"     {entry.reason}"
