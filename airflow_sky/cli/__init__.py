"""The ``airflow-sky`` command. Each subcommand has a module, which imports what it needs only when it runs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from airflow_sky import __version__
from airflow_sky.cli import check, debug, demo, lint, reap, render, sandbox, service, usage
from airflow_sky.errors import SkyError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="airflow-sky", description="Run SkyPilot jobs from Apache Airflow.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, sandbox, render, lint, check, debug, service, reap, usage):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = _parser().parse_args(argv)
    try:
        return int(args.run(args))
    except SkyError as error:
        print(f"airflow-sky: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
