"""``airflow-sky demo``: an example DAG on a sandbox, in an Airflow of its own that is deleted afterwards."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from airflow_sky.cli._own_airflow import EXAMPLES, OwnAirflow, say
from airflow_sky.errors import SkyError

_DAG_ID = "sky_train_pipeline"
_MARK = "\t|\t"  # between a logger's name and its message


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("demo", help="run an example DAG on a real SkyPilot on this machine")
    parser.add_argument("--ui", action="store_true", help="keep a whole Airflow running, with every example")
    parser.set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> int:
    from airflow_sky.sandbox import Sandbox

    if args.ui and tuple(map(int, re.findall(r"\d+", found := version("apache-airflow"))[:3])) < (3, 1, 1):
        raise SkyError(f"The pages in the web UI need Airflow 3.1.1 or later, and this is {found}. Leave out --ui.")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory(prefix="sky-demo-") as folder:
        airflow, sandbox = OwnAirflow(Path(folder, "airflow")), Sandbox(Path(folder, "sky"), say)
        try:
            url = airflow.set_up(sandbox)
            if args.ui:
                from airflow_sky.cli._demo_ui import serve

                serve(airflow, sandbox, url)
            say(f"Running the DAG {_DAG_ID}, from {EXAMPLES}")
            succeeded = _run_dag(airflow)
            _print_table(_results(url))
        finally:
            sandbox.down()
    return 0 if succeeded else 1


def _run_dag(airflow: OwnAirflow) -> bool:
    """Run the DAG and show what its tasks log. The rest of Airflow's output is shown only if the run fails."""
    everything, current = [], None
    airflow.env["AIRFLOW__LOGGING__LOG_FORMAT"] = f"%(name)s{_MARK}%(message)s"
    with airflow.start("dags", "test", _DAG_ID) as run:
        try:
            for line in run.stdout or ():
                everything.append(line)
                logger, _, message = line.rstrip().partition(_MARK)
                if (task := message.partition("[DAG TEST] starting task_id=")[2].split(" ")[0]) and task != current:
                    current = task
                    say(f"\nTask {task}")
                elif "airflow_sky." in logger:
                    say(f"  {message}")
        except BaseException:
            run.kill()
            raise
    if run.returncode:
        print("\nThe DAG failed. Airflow's output ends:\n" + "".join(everything[-60:]), file=sys.stderr)
    return run.returncode == 0


def _results(url: str) -> list[list[str]]:
    """Return a row for each task, with what SkyPilot knows of its job."""
    import logging

    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.server import Identity, Server
    from airflow_sky.jobs.backends.managed import ManagedBackend
    from airflow_sky.jobs.background import background

    backend = ManagedBackend(RestClient(Server(url), Identity(), logging.getLogger(__name__)))
    with background(backend.aclose) as loop:
        jobs = loop.run(lambda: backend.search("", mine=False))
    return [
        [job.owner.task_id, str(job.job_id), str(job.user), job.pool or "-", job.status, _codes(job.exit_codes)]
        for job in sorted(jobs, key=lambda it: it.job_id)
        if job.owner
    ]


def _codes(codes: tuple[int, ...] | None) -> str:
    return ", ".join(map(str, codes)) if codes else "unknown"


def _print_table(rows: list[list[str]]) -> None:
    rows = [["TASK", "JOB", "USER", "POOL", "STATUS", "EXIT CODE"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("")
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
