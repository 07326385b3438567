"""A real MLflow server on loopback, in an environment of its own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from airflow_sky.sandbox.environment import cache_directory
from tests.support.waiting import free_port, wait_for


class Mlflow:
    def __init__(self, url):
        self.url, self._http = url, httpx.Client(base_url=f"{url}/api/2.0/mlflow", timeout=60)

    def runs(self):
        found = self._http.post("/experiments/search", json={"max_results": 10}).raise_for_status().json()
        ids = [it["experiment_id"] for it in found["experiments"]]
        return self._http.post("/runs/search", json={"experiment_ids": ids}).json().get("runs", [])

    def steps(self):
        return {it["step"] for it in self._history("loss")}

    def starts(self):
        return len(self._history("first_step"))

    def _history(self, name):
        asked = ({"run_id": it["info"]["run_id"], "metric_key": name, "max_results": 9999} for it in self.runs())
        return [
            it
            for params in asked
            for it in self._http.get("/metrics/get-history", params=params).json().get("metrics", [])
        ]


@contextmanager
def mlflow_server(folder):
    home, port, uv = cache_directory() / "mlflow", free_port(), Path(sys.executable).with_name("uv")
    if not (home / "bin/mlflow").exists():
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, home], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", home / "bin/python", "mlflow>=3,<4"], check=True)
    command = [home / "bin/mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    with open(folder / "mlflow.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True)
    mlflow = Mlflow(f"http://127.0.0.1:{port}")

    def answers():
        assert server.poll() is None, (folder / "mlflow.log").read_text()
        with suppress(httpx.HTTPError):
            return mlflow.runs() == []

    try:
        wait_for(answers, "MLflow", 300, 1)
        yield mlflow
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
