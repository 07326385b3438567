"""``airflow-sky check``: tries a connection, and says what to fix."""

from __future__ import annotations

import argparse

from airflow_sky.airflow_api.console import add_team, with_airflow


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("check", help="try a connection, and say what to fix")
    parser.add_argument("--conn-id", default="skypilot_default", help="a skypilot or skylet connection")
    add_team(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    findings: list[tuple[str, str]] = []
    with with_airflow(args.team):
        from airflow_sky.cli._diagnose import check

        check(args.conn_id, lambda label, text: findings.append((label, text)))
    for label, text in findings:
        print(f"{label + ':':<12}{text}")
    return int(any(label == "Fix" for label, _ in findings))
