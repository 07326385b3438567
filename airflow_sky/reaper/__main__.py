"""The scheduler's own run of the reaper. It takes `Sweep`s as its input, and prints which of them are clean."""

from __future__ import annotations

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow_sky.airflow_api.console import Stderr, with_airflow

_AT_ONCE = 8
_PATIENCE, _LONGEST_RUN = 60, 300  # the scheduler starts another for what is left, and SkyPilot goes on meanwhile


def _sweep_all(asked: list[Any]) -> None:
    from airflow_sky.client.retry import describe_error
    from airflow_sky.compat.state import Database
    from airflow_sky.connections.connector import Connector
    from airflow_sky.jobs.backends.base import BackendRef
    from airflow_sky.reaper.leftovers import Sweep
    from airflow_sky.reaper.reap import Reaper

    def sweep_one(index: int) -> None:
        sweep, log = Sweep.decode(asked[index]), Stderr()
        try:
            with (airflow := Database(sweep.team)).connections():
                reaper = Reaper(True, airflow, log, sweep if sweep.tasks or sweep.pools else None)
                reaper.run(Connector(BackendRef.decode(sweep.target)))
        except Exception as error:
            name = sweep.target.get("conn_id")
            log.warning("Connection %r could not be swept for SkyPilot leftovers. %s", name, describe_error(error))
        else:
            if reaper.is_finished:
                os.write(1, f"\nclean {index}\n".encode())

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        threads.map(sweep_one, range(len(asked)))


if __name__ == "__main__":
    signal.alarm(_LONGEST_RUN)
    os.environ["AIRFLOW__SKYPILOT__RETRY_TIMEOUT"] = str(_PATIENCE)
    with with_airflow():
        _sweep_all(json.load(sys.stdin))
