"""``airflow-sky reap``: the jobs that have outlived their tasks."""

from __future__ import annotations

import argparse
import json

from airflow_sky.airflow_api.console import Stderr, add_team, with_airflow


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "reap",
        help="list live jobs whose Airflow task has ended",
        description="List live jobs whose Airflow task has ended. Run it where Airflow's database can be reached.",
    )
    parser.add_argument("--conn-id", default="skypilot_default", help="a skypilot or skylet connection")
    add_team(parser)
    parser.add_argument("--cancel", action="store_true", help="also cancel them")
    parser.add_argument("--json", action="store_true", help="print them as JSON")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    with with_airflow(args.team) as airflow:
        from airflow_sky.connections.connector import Connector
        from airflow_sky.jobs.backends.base import BackendRef
        from airflow_sky.reaper.reap import reap

        found = reap(Connector(BackendRef(args.conn_id, conn_type=None)), args.cancel, airflow, Stderr())
    if args.json:
        print(json.dumps(found))
    return 0
