"""A running Airflow on loopback: API server, scheduler, DAG processor and triggerer."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from cryptography.fernet import Fernet

from tests.support.postgres import query
from tests.support.statsd import StatsD
from tests.support.waiting import free_port, wait_for

_COMMANDS = {
    "api": ["api-server"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "dag-processor": ["dag-processor"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
    "worker": ["celery", "worker", "--skip-serve-logs"],
}

# Since 3.4, Airflow keeps a row for each try, and ties XComs to it. The tests' statements see only the latest try.
_ADDRESS = ", ".join(
    f"(SELECT {name} FROM latest.task_instance ti WHERE ti.id = task_instance_id) AS {name}"
    for name in ("dag_id", "run_id", "task_id", "map_index")
)
_LATEST_TRIES = f"""
CREATE SCHEMA IF NOT EXISTS latest;
CREATE OR REPLACE VIEW latest.task_instance AS
    SELECT *, region_index AS map_index FROM public.task_instance WHERE working_set;
CREATE OR REPLACE VIEW latest.xcom AS SELECT *, {_ADDRESS} FROM xcom_v2
"""


def version_in(programs):
    [found] = programs.parent.glob("lib/*/site-packages/apache_airflow-*.dist-info")
    return tuple(map(int, found.name.split("-")[1].split(".")[:2]))


class Airflow:
    parts = ("api", "scheduler", "dag-processor", "triggerer")

    def __init__(self, home, database, sky_url, skylet, deployment="tests", programs=None):
        self.programs = programs or Path(sys.executable).parent
        self.version = version_in(self.programs)
        self.home, self.database, self.dags = home, database, home / "dags"
        for folder in (self.dags, home / "config", home / "vault"):
            folder.mkdir()
        shutil.copy(Path(__file__).with_name("vault.py"), home / "config")
        self.processes, self.statsd = {}, StatsD()
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        (home / "store").mkdir(parents=True, exist_ok=True)
        store = {"store": f"file://{home}/store"}
        settings = {
            "core": {
                "executor": "LocalExecutor",
                "parallelism": 16,
                "load_examples": False,
                "dags_are_paused_at_creation": False,
                "simple_auth_manager_all_admins": True,
                "execution_api_server_url": f"{self.url}/execution/",
                "fernet_key": base64.urlsafe_b64encode(os.urandom(32)).decode(),
                "test_connection": "Enabled",
                "dagbag_import_timeout": 120,
            },
            "database": {"sql_alchemy_conn": database.replace("postgresql:", "postgresql+psycopg2:")},
            "api": {"host": "127.0.0.1", "port": port, "workers": 1, "base_url": self.url},
            "api_auth": {"jwt_secret": os.urandom(64).hex()},
            "dag_processor": {"refresh_interval": 1, "min_file_process_interval": 3600, "parsing_processes": 2},
            "scheduler": {"use_job_schedule": False, "scheduler_health_check_threshold": 300},
            "workers": {"min_heartbeat_interval": 2, "max_failed_heartbeats": 5},
            "triggerer": {"job_heartbeat_sec": 2, "triggerer_health_check_threshold": 20},
            "metrics": self.statsd.settings,
            "secrets": {"backend": "vault.Vault"},
            "skypilot": {"deployment": deployment},
        }
        if self.version < (3, 0):  # with StatsD on, its own check of names crashes each task whose id is not ASCII
            settings["metrics"] |= {"stat_name_handler": "builtins.str"}
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("GRPC_")},
            "AIRFLOW_HOME": str(home),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(home / "config")])),
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "AIRFLOW_CONN_SKYPILOT_DEFAULT": json.dumps({"conn_type": "skypilot", "host": sky_url, "extra": store}),
            "AIRFLOW_CONN_SKYLET_DEFAULT": f"skylet://{skylet}",
            **{
                f"AIRFLOW__{section.upper()}__{key.upper()}": str(value)
                for section, options in settings.items()
                for key, value in options.items()
            },
        }
        self._http = httpx.Client(base_url=self.url, timeout=120, limits=httpx.Limits(max_keepalive_connections=0))

    def up(self):
        self.command("db", "migrate")
        if self.version >= (3, 4):
            self.sql(_LATEST_TRIES)
        for name in self.parts:
            self.start(name)
        self.wait_for_api()

    def down(self):
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)
        self.statsd.close()

    def command(self, *arguments, program="airflow", **env):
        done = subprocess.run([self.programs / program, *arguments], env=self.env | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, name, kind=None, *arguments, **env):
        command = [self.programs / "airflow", *_COMMANDS[kind or name], *arguments]
        env["AIRFLOW_SKY_TEST_PART"] = kind or name
        with open(self.home / f"{name}.log", "ab") as log:
            self.processes[name] = psutil.Popen(
                command, env=self.env | env, stdout=log, stderr=log, start_new_session=True
            )

    def keep_schedules(self, request):
        """Run a second scheduler until the test ends. Only such a one makes runs for a schedule or for an asset."""
        self.sql("UPDATE dag SET is_paused = true WHERE dag_id IN ('sky_train_pipeline', 'sky_reaper')")
        self.start("planner", "scheduler", AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE="true")
        request.addfinalizer(lambda: self.stop("planner", signal.SIGTERM))

    def family(self, name):
        return [self.processes[name], *self.processes[name].children(recursive=True)]

    def stop(self, name, how):
        """SIGTERM goes to the main process, as from a service manager. SIGKILL goes to all, as when a node is lost."""
        family = self.family(name)
        if how != signal.SIGKILL:
            family[0].send_signal(how)
            family[0].wait(120)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.processes.pop(name).wait()

    def wait_for_api(self):
        def token():
            assert self.processes["api"].poll() is None, (self.home / "api.log").read_text()
            with suppress(httpx.TransportError):
                return self._http.get("/auth/token").json()["access_token"]

        self._http.headers["Authorization"] = f"Bearer {wait_for(token, 'the API server')}"

    def api(self, method, path, body=None, **params):
        response = self._http.request(method, f"/api/v2{path}", json=body, params=params)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def page(self, path):
        return self._http.get(path).raise_for_status().text

    def add_connection(self, conn_id, **fields):
        self.api("POST", "/connections", {"connection_id": conn_id, **fields})

    def set_variable(self, key, value):
        action = {"action": "create", "entities": [{"key": key, "value": value}], "action_on_existence": "overwrite"}
        self.api("PATCH", "/variables", {"actions": [action]})

    def identity(self):
        [(value,)] = self.sql("SELECT val FROM variable WHERE key = 'airflow_sky_id'")
        return json.loads(Fernet(self.env["AIRFLOW__CORE__FERNET_KEY"]).decrypt(value))

    def trigger(self, dag_id, run_id, conf):
        self.api("POST", f"/dags/{dag_id}/dagRuns", {"dag_run_id": run_id, "logical_date": None, "conf": conf})

    def clear(self, dag_id, run_id, tasks):
        body = {"dag_run_id": run_id, "task_ids": tasks, "dry_run": False, "only_failed": False}
        self.api("POST", f"/dags/{dag_id}/clearTaskInstances", body)

    def mark(self, dag_id, run_id, task, state):
        self.api("PATCH", f"/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task}", {"new_state": state})

    def xcom_value(self, stored):
        return stored

    def read_log(self, path):
        return [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("}\n")]

    def sql(self, statement, *values):
        return query(self.database, f"SET search_path = latest, public; {statement}", *values)

    def wait_for_dag(self, dag_id, file_name):
        def parsed():
            errors = self.sql("SELECT stacktrace FROM import_error WHERE filename LIKE %s", f"%{file_name}")
            assert not errors, errors[0][0]
            return self.sql("SELECT 1 FROM serialized_dag WHERE dag_id = %s", dag_id)

        wait_for(parsed, f"DAG {dag_id} to be parsed")
