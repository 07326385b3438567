"""``airflow-sky demo``: an example DAG on a sandbox, in an Airflow of its own that is deleted afterwards."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from airflow_sky.errors import SkyError

_DAG_ID = "sky_train_pipeline"
_EXAMPLES = Path(__file__).parents[1] / "_examples"
_MARK = "\t|\t"  # between a logger's name and its message


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    commands.add_parser("demo", help="run an example DAG on a real SkyPilot on this machine").set_defaults(run=_demo)


def _demo(args: argparse.Namespace) -> int:
    from airflow_sky.sandbox import Sandbox

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="sky-demo-") as folder:
        home, sandbox = Path(folder, "airflow"), Sandbox(Path(folder, "sky"), _say)
        env = _environment(home)
        try:
            _say("Creating Airflow's database")
            with _airflow(env, "db", "migrate") as migration:
                url = sandbox.up(port=0).url
                said, _ = migration.communicate()
            if migration.returncode:
                raise SkyError(f"Airflow could not create its database:\n{said[-3000:]}")
            env["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps({"conn_type": "skypilot", "host": url})
            _say(f"Running the DAG {_DAG_ID}, from {_EXAMPLES.resolve()}")
            succeeded = _run_dag(env)
            _print_table(_results(home, url))
        finally:
            sandbox.down()
    return 0 if succeeded else 1


def _environment(home: Path) -> dict[str, str]:
    """Nothing of the user's own Airflow is read or changed."""
    return {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__DAGS_FOLDER": str(_EXAMPLES.resolve()),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__LOGGING__LOG_FORMAT": f"%(name)s{_MARK}%(message)s",
        "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
        "AIRFLOW__SKYPILOT__DEPLOYMENT": "demo",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONWARNINGS": "ignore",
    }


def _airflow(env: dict[str, str], *arguments: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "airflow", *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _run_dag(env: dict[str, str]) -> bool:
    """Show what the tasks log. The rest of Airflow's output is shown only if the run fails."""
    everything, current = [], None
    with _airflow(env, "dags", "test", _DAG_ID) as run:
        try:
            for line in run.stdout or ():
                everything.append(line)
                logger, _, message = line.rstrip().partition(_MARK)
                if (task := message.partition("[DAG TEST] starting task_id=")[2].split(" ")[0]) and task != current:
                    current = task
                    _say(f"\nTask {task}")
                elif "airflow_sky." in logger:
                    _say(f"  {message}")
        except BaseException:
            run.kill()
            raise
    if run.returncode:
        print("\nThe DAG failed. Airflow's output ends:\n" + "".join(everything[-60:]), file=sys.stderr)
    return run.returncode == 0


def _results(home: Path, url: str) -> list[list[str]]:
    """What each task told Airflow, beside whom and where SkyPilot says its job ran."""
    import logging

    from airflow_sky.client.rest import RestClient
    from airflow_sky.client.server import Identity, Server
    from airflow_sky.jobs.background import background
    from airflow_sky.jobs.managed import ManagedSite

    with closing(sqlite3.connect(home / "airflow.db")) as database:
        stored = database.execute("SELECT task_id, key, value FROM xcom ORDER BY timestamp").fetchall()
    tasks: dict[str, dict[str, object]] = {}
    for task, key, value in stored:
        tasks.setdefault(task, {})[key] = json.loads(value) if isinstance(value, str | bytes) else value
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    site = ManagedSite(RestClient(Server(url), Identity(), logging.getLogger(__name__)))
    with background(site.aclose) as loop:
        jobs = loop.run(lambda: site.search("", mine=False))
    return [
        [task, str(job.job_id), str(job.user), job.pool or "-", str(xcom.get("status")), _codes(xcom.get("exit_codes"))]
        for task, xcom in tasks.items()
        for job in jobs
        if job.job_id == xcom.get("job_id")
    ]


def _codes(codes: object) -> str:
    return ", ".join(map(str, codes)) if isinstance(codes, list) else "unknown"


def _print_table(rows: list[list[str]]) -> None:
    rows = [["TASK", "JOB", "USER", "POOL", "STATUS", "EXIT CODE"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    _say("")
    for row in rows:
        _say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _say(message: str) -> None:
    print(message, flush=True)
