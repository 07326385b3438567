"""``airflow-sky demo --ui``: a whole Airflow on loopback, until it is interrupted."""

from __future__ import annotations

import contextlib
import json
import logging
import secrets
import shlex
import sqlite3
import subprocess
import sys
import time
from typing import NoReturn

import httpx
import psutil

from airflow_sky.cli._own_airflow import OwnAirflow, say
from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server
from airflow_sky.errors import SkyError
from airflow_sky.jobs.background import background
from airflow_sky.sandbox import Sandbox
from airflow_sky.sandbox.plugin import ports

# A log server would listen on every interface. The last two start when the API server answers, or tasks would fail.
_PARTS = ("api-server", "dag-processor", "triggerer --skip-serve-logs", "scheduler --skip-serve-logs")
_START_SECONDS = 600


def serve(airflow: OwnAirflow, sandbox: Sandbox, sky_url: str) -> NoReturn:
    """Start Airflow's components, print how to log in, and run until interrupted."""
    with ports.reserved(8080) as port:  # only to choose one that is free
        url, password = f"http://127.0.0.1:{port}", secrets.token_urlsafe(12)
    _configure(airflow, port, url, password)
    say("Starting a cluster for the skylet example, and Airflow")
    airflow.env["AIRFLOW_CONN_SKYLET_DEFAULT"] = f"skylet://{_warm_cluster(sandbox, sky_url)}"
    parts: dict[str, subprocess.Popen[str]] = {}
    try:
        for part in _PARTS:
            name, *options = part.split()
            with open(airflow.home / f"{name}.log", "w") as log:
                parts[name] = airflow.start(name, *options, stdout=log, start_new_session=True)
            if name == "dag-processor":
                _await_api(airflow, parts, url)
        say(
            f"\nAirflow   {url}\nLogin     admin\nPassword  {password}\n\n"
            "The DAG sky_train_pipeline starts by itself. Open SkyPilot in the navigation, or a task's SkyPilot tab.\n"
            "To preempt a running job, take the cluster's name from its tab:\n"
            f"  {shlex.join([sys.argv[0], 'sandbox', 'preempt', '--dir', str(sandbox.directory)])} CLUSTER\n"
            "Ctrl-C stops everything and deletes it."
        )
        while True:
            _check(airflow, parts)
    finally:
        for process in parts.values():
            _end(process)


def _configure(airflow: OwnAirflow, port: int, url: str, password: str) -> None:
    (airflow.home / "passwords.json").write_text(json.dumps({"admin": password}))
    with contextlib.closing(sqlite3.connect(airflow.database)) as database:
        database.execute("PRAGMA journal_mode=WAL")  # with the timeout below, this lets four processes share SQLite
    airflow.env |= {
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{airflow.database}?timeout=120",
        "AIRFLOW__API__HOST": "127.0.0.1",
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__API__BASE_URL": url,
        "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(64),
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{url}/execution/",
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(airflow.home / "passwords.json"),
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "600",  # on a busy machine, the usual limits show as import errors
        "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "600",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    }


def _warm_cluster(sandbox: Sandbox, sky_url: str) -> str:
    client = RestClient(Server(sky_url), Identity(), logging.getLogger(__name__))
    with background(client.aclose) as loop:
        loop.run(lambda: client.call("/launch", {"task": "name: idle", "cluster_name": "warm"}, "start a cluster"))
    return sandbox.status().clusters["warm"]


def _await_api(airflow: OwnAirflow, parts: dict[str, subprocess.Popen[str]], url: str) -> None:
    give_up = time.monotonic() + _START_SECONDS
    while not _answers(url):
        _check(airflow, parts)
        if time.monotonic() > give_up:
            raise SkyError(f"Airflow did not answer at {url} within {_START_SECONDS} s.")


def _answers(url: str) -> bool:
    try:
        return httpx.get(f"{url}/api/v2/version", trust_env=False).is_success
    except httpx.TransportError:
        return False


def _check(airflow: OwnAirflow, parts: dict[str, subprocess.Popen[str]]) -> None:
    time.sleep(1)
    for name, process in parts.items():
        if process.poll() is not None:
            said = (airflow.home / f"{name}.log").read_text(errors="replace")
            raise SkyError(f"Airflow's {name} has stopped. Its output ends:\n{said[-3000:]}")


def _end(process: subprocess.Popen[str]) -> None:
    """Kill a process and its children. Nothing of this Airflow is kept, so nothing needs time to finish."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        parent.suspend()
        for each in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()
