"""What the commands that use Airflow's connections have in common."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_sky.compat.state import Database


class Stderr:
    """A log for a person at a terminal."""

    def info(self, message: str, /, *args: Any) -> None:
        print(message % args, file=sys.stderr, flush=True)

    warning = info


def add_team(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--team", help="the team whose connections to use")


@contextmanager
def with_airflow(team: str | None = None) -> Iterator[Database]:
    """Give a context to import Airflow in. Airflow then reads connections from its database, and logs to stderr."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")  # as `airflow connections` does
    with redirect_stdout(sys.stderr):
        from airflow_sky.compat.state import Database

        with (airflow := Database(team)).connections():
            yield airflow
