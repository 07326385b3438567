"""What the commands that use Airflow's connections have in common."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any


class Stderr:
    """A log for a person at a terminal."""

    def info(self, message: str, /, *args: Any) -> None:
        print(message % args, file=sys.stderr, flush=True)

    warning = info


def with_airflow() -> AbstractContextManager[Any]:
    """Return a context to import Airflow in. Airflow then reads connections from its database, and logs to stderr."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")  # as `airflow connections` does
    return redirect_stdout(sys.stderr)
