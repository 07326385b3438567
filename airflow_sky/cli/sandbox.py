"""``airflow-sky sandbox``: a real SkyPilot on this machine."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_sky.sandbox import Sandbox, SandboxStatus
    from airflow_sky.sandbox.plugin.conditions import Conditions


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("sandbox", help="run a real SkyPilot on this machine, with no cloud")
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--dir", type=Path, help="the sandbox's folder (default: `sandbox` in airflow-sky's cache)")
    common.add_argument("--json", action="store_true", help="print the result as JSON")

    up = verbs.add_parser("up", parents=[common], help="start the sandbox, or whatever part of it is not running")
    up.add_argument("--auth", action="store_true", help="refuse callers who have no token or password")
    up.add_argument("--no-grpc", action="store_true", help="reach nodes by shell commands, SkyPilot's slower default")
    up.add_argument("--port", type=int, help="the API server's port, if it is free")
    up.add_argument("--sky-version", metavar="VERSION", help="0.14.3 (the default), 0.14.1, 0.13.0 or 0.12.3")
    up.set_defaults(run=_up)
    status = verbs.add_parser("status", parents=[common], help="show where the sandbox listens, and what is set")
    status.set_defaults(run=_status)
    harden = verbs.add_parser("set", parents=[common], help="make machines slow or impossible to get, as on a cloud")
    harden.add_argument(
        "--provision-delay", type=float, metavar="SECONDS", help="how long a new cluster takes to appear; 0 undoes it"
    )
    stock = harden.add_mutually_exclusive_group()
    stock.add_argument(
        "--out-of-stock",
        action="append",
        metavar="ACCELERATOR",
        help="an accelerator that cannot be had; repeat it for several, which replace the earlier ones",
    )
    stock.add_argument(
        "--restock", action="store_const", const=[], dest="out_of_stock", help="put every accelerator back in stock"
    )
    harden.set_defaults(run=_set)
    preempt = verbs.add_parser("preempt", parents=[common], help="take a cluster away, as a cloud takes a spot VM")
    preempt.add_argument("cluster", metavar="CLUSTER", help="the name of a running cluster")
    preempt.set_defaults(run=_preempt)
    verbs.add_parser("down", parents=[common], help="end every process of the sandbox").set_defaults(run=_down)


def _open(args: argparse.Namespace) -> Sandbox:
    from airflow_sky.sandbox import Sandbox

    return Sandbox(args.dir, progress=lambda message: print(message, file=sys.stderr, flush=True))


def _up(args: argparse.Namespace) -> int:
    box = _open(args)
    return _show(args, box, box.up(auth=args.auth, grpc=not args.no_grpc, port=args.port, sky_version=args.sky_version))


def _status(args: argparse.Namespace) -> int:
    box = _open(args)
    return _show(args, box, box.status())


def _set(args: argparse.Namespace) -> int:
    from airflow_sky.sandbox.plugin import conditions
    from airflow_sky.sandbox.plugin.layout import Layout

    box = _open(args)
    box.set(provision_delay=args.provision_delay, out_of_stock=args.out_of_stock)
    now = conditions.load(Layout(box.directory))
    print(json.dumps(settings(now)) if args.json else _settings_in_words(now))
    return 0


def settings(now: Conditions | SandboxStatus) -> dict[str, object]:
    """Return the values that ``sandbox set`` controls, for JSON output."""
    return {"provision_delay": now.provision_delay, "out_of_stock": now.out_of_stock}


def _settings_in_words(now: Conditions | SandboxStatus) -> str:
    delay = f"{now.provision_delay:g} s" if now.provision_delay else "none"
    return f"Provision delay    {delay}\nOut of stock       {', '.join(now.out_of_stock) or 'nothing'}"


def _preempt(args: argparse.Namespace) -> int:
    _open(args).preempt(args.cluster)
    print(json.dumps({"preempted": args.cluster}) if args.json else f"Preempted {args.cluster}.")
    return 0


def _down(args: argparse.Namespace) -> int:
    box = _open(args)
    box.down()
    print(json.dumps({"down": str(box.directory)}) if args.json else f"The sandbox in {box.directory} is down.")
    return 0


def _show(args: argparse.Namespace, box: Sandbox, status: SandboxStatus) -> int:
    from airflow_sky.sandbox.plugin.layout import Layout

    layout = Layout(box.directory)
    connection = json.dumps({"conn_type": "skypilot", "host": status.url, "extra": {"store": status.store}})
    if status.token:
        print(f"The token is in {layout.token}, and admin's password in {layout.admin_password}", file=sys.stderr)
        connection = f"""{connection[:-1]}, "password": "'"$(cat {layout.token})"'"}}"""
    if args.json:
        where = {"url": status.url, "controller_skylet": status.controller_skylet, "clusters": status.clusters}
        print(json.dumps(where | {"store": status.store} | settings(status)))
        return 0
    clusters = ", ".join(f"{name} ({address})" for name, address in status.clusters.items())
    print(
        f"API server         {status.url}\n"
        f"Controller skylet  {status.controller_skylet}\n"
        f"Store              {status.store}\n"
        f"Clusters           {clusters or 'none'}\n"
        f"{_settings_in_words(status)}\n\n"
        "Jobs run on this machine, as you. Placement and hardware in `resources` are accepted and ignored.\n"
        "To point Airflow at the sandbox:\n"
        f"  export AIRFLOW_CONN_SKYPILOT_DEFAULT='{connection}'"
    )
    return 0
