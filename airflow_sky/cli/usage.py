"""``airflow-sky usage``: accelerator-hours and cost, and how much of them was lost."""

from __future__ import annotations

import argparse
import csv
import json
import re
import sys
import time
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api.console import Stderr, add_team, with_airflow

if TYPE_CHECKING:
    from airflow_sky.jobs.cost.charges import Tenant

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_LONGEST = 3650 * 86_400
_RETRY_TIME = 30.0
_GROUPS = ("dag", "run", "task", "user", "pool")
_COLUMNS = {"": "In all", "failed_": "Failed tries", "recovery_": "Recoveries", "idle_": "Idle"}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("usage", help="show accelerator-hours and cost, and how much of them was lost")
    parser.add_argument("--conn-id", default="skypilot_default", help="a skypilot connection")
    add_team(parser)
    parser.add_argument("--since", default="24h", type=_seconds, help="such as 90m, 24h (the default), 7d or 2w")
    parser.add_argument("--by", default="dag", choices=_GROUPS, help="the default is dag")
    parser.add_argument(
        "--all-users", action="store_true", help="everyone's machines, not only the connection's user's"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print the rows as JSON")
    formats.add_argument("--csv", action="store_true", help="print the rows as CSV")
    parser.set_defaults(run=_run)


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text.strip().lower())
    if not found or not 0 < (seconds := float(found[1]) * _UNITS[found[2]]) <= _LONGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time such as 90m, 24h or 7d, up to ten years")
    return seconds


def _run(args: argparse.Namespace) -> int:
    with with_airflow(args.team):
        from airflow_sky.airflow_api import settings
        from airflow_sky.connections.gateway import OpenConnection
        from airflow_sky.hooks import SkyHook
        from airflow_sky.jobs.cost.usage import Item, grouped, read_usage, totals

        async def read(opened: OpenConnection) -> tuple[list[Item], str]:
            assert opened.meter is not None
            client = opened.meter.client
            client.retry_timeout = _RETRY_TIME
            await client.queue(wake=True, limit=1, fields=["job_id", "status"])
            return await read_usage(opened.meter, since, recorded=recorded), (await client.info()).user_id

        recorded = _recorded(since := time.time() - args.since)
        everyones, user = SkyHook(args.conn_id).connector().run(read, Stderr())
        items = [item for item in everyones if args.all_users or item.user == user]
        rows, total = grouped(items, args.by, settings.deployment()), {args.by: "Total", **totals(items)}
    if args.json:
        print(json.dumps(rows))
    elif args.csv:
        writer = csv.DictWriter(sys.stdout, list(total))
        writer.writeheader()
        writer.writerows(row | {args.by: _as_text_in_a_spreadsheet(row[args.by])} for row in rows)
    else:
        _print_table(args.by, rows, total)
    if len(items) < len(everyones):
        print("Other users have had machines too. --all-users includes them.", file=sys.stderr)
    return 0


def _recorded(since: float) -> list[Tenant]:
    from sqlalchemy.exc import SQLAlchemyError

    from airflow_sky.ui.tenants import read_tenants

    try:
        return read_tenants(since)
    except SQLAlchemyError as error:
        Stderr().warning(
            "Airflow's database could not be read (%s). Without it, the jobs of a cluster that has stopped or gone "
            "are unknown, and so is whether they failed.",
            type(error).__name__,
        )
        return []


def _as_text_in_a_spreadsheet(name: str) -> str:
    """Put an apostrophe before a name that a spreadsheet could take for a formula, a number, a date or a flag."""
    is_safe = re.match(r"[^\W\d]|\(\D", name) and not re.fullmatch(r"(?i)true|false|[a-z]{3,9}[-/ ]?\d[-/ \d]*", name)
    return name if is_safe else f"'{name}"


def _print_table(by: str, rows: list[dict[str, Any]], total: dict[str, Any]) -> None:
    lines = [[by.upper() if by == "dag" else by.title(), "Jobs", *_COLUMNS.values()]]
    for row in (*rows, total):
        name = row[by] if row[by].isprintable() else ascii(row[by])
        lines.append([name, str(row["jobs"]), *(_cell(row, prefix) for prefix in _COLUMNS)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    print("\nHours are accelerator-hours.")
    if total["has_estimates"]:
        print("~ In part an estimate, which goes by the time that jobs ran, or by the catalogue.")
    if total["has_unknown_prices"]:
        print("? Some machines have no price. Give those in the connection's extra `prices`.")


def _cell(row: dict[str, Any], prefix: str) -> str:
    from airflow_sky.jobs.cost.charges import in_dollars

    cost, hours = row[f"{prefix}cost"], row[f"{prefix}accelerator_hours"]
    if prefix and cost == hours == 0:
        return "-"
    money = "$?" if cost is None else in_dollars(cost)
    if cost is not None:
        money = "~" * row["has_estimates"] + money + "+?" * row["has_unknown_prices"]
    return f"{money} ({hours:,.2f} h)"
