"""``airflow-sky lint``: checks every task of ours in a folder of DAGs."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys

from airflow_sky.airflow_api.console import Stderr, add_team, with_airflow


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("lint", help="check the SkyPilot tasks of DAGs, with no server and no database")
    parser.add_argument("path", metavar="PATH", help="a folder of DAGs, or one file")
    parser.add_argument("--strict", action="store_true", help="fail on a warning too")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--conn-id", metavar="ID", help="also ask this connection's server if it can run each task")
    add_team(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    os.environ["AIRFLOW__LOGGING__LOGGING_LEVEL"] = "CRITICAL"  # or each import error is logged too
    os.environ["AIRFLOW__CORE__DAGBAG_IMPORT_ERROR_TRACEBACK_DEPTH"] = "100"  # deep enough for the DAG's own line
    with with_airflow(args.team):
        from airflow_sky.lint.checks import Checker
        from airflow_sky.lint.dags import find_tasks
        from airflow_sky.lint.findings import ERROR, WARNING
        from airflow_sky.lint.server import validate

        (tasks, unloaded), checker = find_tasks(args.path), Checker()
        found = {*unloaded, *(finding for task, place in tasks for finding in checker.check(task, place))}
        found |= validate(args.conn_id, checker.plans, Stderr()) if args.conn_id else set()
    findings = [dataclasses.replace(it, file=it.file.removeprefix(os.getcwd() + os.sep)) for it in sorted(found)]
    if args.json:
        print(json.dumps({"tasks": len(tasks), "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    for it in () if args.json else findings:
        print(f"{it.file}:{it.line}: {it.severity}: {it.message}{f' [{it.dag_id}.{it.task_id}]' if it.task_id else ''}")
    errors, warnings = (sum(it.severity == severity for it in findings) for severity in (ERROR, WARNING))
    print(f"Tasks: {len(tasks)}. Errors: {errors}. Warnings: {warnings}.", file=sys.stderr)
    return int(bool(errors or (args.strict and warnings)))
