"""What the scripts share.

With `--tiny`, each runs at a size that shows only that it still works. With `--grpc`, SkyPilot reaches its nodes by
gRPC, as the sandbox does by default. SkyPilot's own default starts a Python process for each call.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

IS_TINY, USES_GRPC = "--tiny" in sys.argv, "--grpc" in sys.argv
sys.argv = [it for it in sys.argv if it not in ("--tiny", "--grpc")]


def sized(full, tiny):
    return tiny if IS_TINY else full


def spread(values, unit="s"):
    return f"{statistics.median(values):.2f} {unit} (of {', '.join(f'{it:.2f}' for it in values)})"


@contextlib.contextmanager
def scratch():
    """A folder that is also this process's AIRFLOW_HOME."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"AIRFLOW_HOME": folder, "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR"}
        yield Path(folder)


@contextlib.contextmanager
def sandbox(root):
    from airflow_sky.sandbox import Sandbox

    box = Sandbox(root / "sky")
    try:
        box.up(grpc=USES_GRPC, port=0)
        yield box
    finally:
        box.down()


@contextlib.contextmanager
def scheduler(root, box, **modules):
    """A running Airflow that can import `modules`, with its own default for each setting that the tests hurry."""
    from tests.support.airflow import Airflow
    from tests.support.postgres import database

    with database() as url:
        (root / "airflow").mkdir()
        airflow = Airflow(root / "airflow", url, box.status().url, box.status().controller_skylet)
        for name in ("LOGGING__LOGGING_LEVEL", "WORKERS__MIN_HEARTBEAT_INTERVAL", "TRIGGERER__JOB_HEARTBEAT_SEC"):
            airflow.env.pop(f"AIRFLOW__{name}", None)
        for name, text in modules.items():
            (airflow.home / "config" / f"{name}.py").write_text(text)
        try:
            airflow.up()
            yield airflow
        finally:
            airflow.down()


def cpu_of(processes, folder=""):
    """The CPU time of those processes that work in a folder, and of the children that they have waited for."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4]) if process.cwd().startswith(str(folder)) else 0
    return total


def connect(conn_id, conn_type, host):
    os.environ[f"AIRFLOW_CONN_{conn_id.upper()}"] = json.dumps({"conn_type": conn_type, "host": host})


def start_ours(*arguments):
    return _start([sys.executable, HERE / "_ours.py", *arguments], os.environ)


def start_sdk(python, home, url, *arguments):
    env = {"HOME": home, "PATH": os.environ["PATH"], "SKYPILOT_API_SERVER_ENDPOINT": url}
    return _start([python, "-I", HERE / "_sdk.py", *arguments], env | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1"})


def wait_until_ready(process):
    assert "ready\n" in iter(process.stdout.readline, "")


def last_line(process):
    lines = process.stdout.read().splitlines()
    assert process.wait() == 0, lines
    return lines[-1]


def _start(command, env):
    return subprocess.Popen(list(map(str, command)), env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
