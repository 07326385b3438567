"""One system test's own DAG, connection, fault proxy and job script."""

import itertools
import json
import re
import shutil
import signal
import textwrap
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest

from airflow_sky.client.proto import jobs_pb2
from airflow_sky.jobs.owner import Owner
from tests.support.grpc_proxy import GrpcProxy
from tests.support.proxy import Proxy
from tests.support.raw import Raw
from tests.support.waiting import wait_for

ENDED = ("success", "failed", "skipped", "upstream_failed")
RUN_ID = "run"
EXAMPLES = Path(__file__).parents[2] / "dags_examples"
both_modes = pytest.mark.parametrize("deferrable", [False, True], ids=["blocking", "deferred"])
VARIANTS = ("managed-blocking", "managed-deferred", "skylet-blocking", "skylet-deferred")
WITH_CLUSTERS = (*VARIANTS, "cluster-blocking", "cluster-deferred")
_COMPAT = "airflow.providers.common.compat.sdk"
_DAG = """\
import datetime
from {sdk} import DAG, Variable, task
from airflow_sky.operators import *
from airflow_sky.sensors import *

defaults = {{"sky_conn_id": {name!r}, "poll_interval": 2, "retry_delay": datetime.timedelta(seconds=1)}}
with DAG({dag_id!r}, default_args=defaults, **{options!r}):
{body}
"""


def matrix(names, *rows, core=(), variants=VARIANTS):
    """Run a test for each row in each variant. Those that are not named in `core` are left to `make test-full`."""
    cases = []
    for row, variant in itertools.product(rows or [()], variants):
        values = (*row, variant) if isinstance(row, tuple) else (row, variant)
        label = " ".join(map(str, values))
        cases.append(pytest.param(*values, id=label, marks=() if label in core else pytest.mark.full))
    assert set(core) <= {case.id for case in cases}
    return pytest.mark.parametrize((*names.split(), "variant"), cases)


class Case:
    def __init__(self, name, airflow, sandbox, folder):
        self.name, self.airflow, self.sandbox, self.folder = name, airflow, sandbox, folder
        self.sky_url = sandbox.status().url
        self.raw, self.proxy = Raw(self.sky_url), Proxy(self.sky_url)
        self.connect(name, conn_type="skypilot", host=self.proxy.url)
        self.skylet, self.cluster, self.run_id = None, None, RUN_ID
        self.listened_to = False
        self._sdk = "airflow.sdk" if airflow.version == (3, 0) else _COMPAT  # its own common-compat has no such module

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.release()
        self.proxy.close()
        if self.skylet:
            self.skylet.close()
        if self.cluster and self.cluster in self.sandbox.status().clusters:
            self.raw.call("/down", cluster_name=self.cluster)
        if error:
            print(f"--- task logs of {self.name}\n{self.log(None)[-12000:]}")

    def connect(self, conn_id, **fields):
        self.airflow.add_connection(conn_id, **fields)

    def with_store(self):
        extra = json.dumps({"store": f"file://{self.airflow.home}/store"})
        fields = {"connection_id": self.name, "conn_type": "skypilot", "host": self.proxy.url, "extra": extra}
        self.airflow.api("PATCH", f"/connections/{self.name}", fields)
        return self

    def put_in_vault(self, name, value):
        """Give the secrets backend a connection or a Variable, and return its file."""
        (path := self.airflow.home / "vault" / name).write_text(value)
        return path

    def require_token(self, token):
        """Have the proxy refuse any token that is not in the returned list, and give the connection this one."""
        tokens = [token]
        self.proxy.admits = lambda exchange: exchange.headers["Authorization"] in [f"Bearer {it}" for it in tokens]
        self.set_token(token)
        return tokens

    def set_token(self, token):
        fields = {"connection_id": self.name, "conn_type": "skypilot", "host": self.proxy.url, "password": token}
        self.airflow.api("PATCH", f"/connections/{self.name}", fields)

    # The job

    def job_name(self):
        return Owner.of_any_try("tests", (self.name, self.run_id, "job", -1), self.airflow.identity()["id"]).job_name()

    def script(self, before="", after="", hold=False):
        """A command that records each time it runs and, with `hold`, waits for `release`."""
        wait = f"for _ in $(seq 2400); do [ -e {self.folder}/released ] && break; sleep 0.5; done" if hold else ""
        record = f'echo "job $SKYPILOT_MANAGED_JOB_ID" >> {self.folder}/runs'
        return "\n".join(filter(None, [record, before, wait, after]))

    def release(self):
        (self.folder / "released").touch()

    @property
    def runs(self):
        """How often the command has run, less the repeats that SkyPilot's controller made within one managed job."""
        path = self.folder / "runs"
        lines = path.read_text().splitlines() if path.exists() else []
        by_job = Counter(line.removeprefix("job ") for line in lines if re.fullmatch(r"job \d+", line))
        return len(lines) - sum(
            min(count - 1, self._launches_timed_out(job)) for job, count in by_job.items() if count > 1
        )

    def _launches_timed_out(self, job_id):
        """On a busy machine the controller gives up on its own launch after 5 s and sends another. Both may run."""
        log = self.sandbox.directory / f"run/home/sky_logs/jobs_controller/{job_id}.log"
        return log.read_text().count("Failed to launch a cluster with error: requests.exceptions.ReadTimeout")

    def wait_for_runs(self, count=1):
        wait_for(lambda: self.runs >= count, f"run {count} of the job's command")

    def jobs(self):
        """The first row of each of this DAG's jobs, oldest first, read past the proxy and without our client."""
        body = {"all_users": True, "name_match": self.name.replace("_", "-")[:35]}
        rows = self._cluster_rows() if self.skylet or self.cluster else self.raw.call("/jobs/queue/v2", **body)["jobs"]
        owners = [(row, json.loads((row["metadata"] or {}).get("airflow_sky", "{}"))) for row in rows]
        mine = [row | {"owner": owner} for row, owner in owners if owner.get("dag_id") == self.name]
        return sorted((row for row in mine if row["task_id"] == 0), key=lambda row: row["job_id"])

    def _cluster_rows(self):
        with grpc.insecure_channel(self.sandbox.status().clusters[self.cluster or "warm"]) as channel:
            request = jobs_pb2.GetJobQueueRequest(all_jobs=True).SerializeToString()
            reply = channel.unary_unary("/jobs.v1.JobsService/GetJobQueue")(request, timeout=60)
        for job in jobs_pb2.GetJobQueueResponse.FromString(reply).jobs:
            status = jobs_pb2.JobStatus.Name(job.status).removeprefix("JOB_STATUS_")
            yield {
                "job_id": job.job_id,
                "task_id": 0,
                "status": status,
                "end_at": job.end_at,
                "metadata": json.loads(job.metadata),
            }

    def expect(self, state, runs, *statuses):
        """How the task ended, how often the job's command ran, and how each job ended."""
        assert self.wait_for_end() == state
        self.wait_for_statuses(*statuses)
        assert self.runs == runs

    def statuses(self):
        return [job["status"] for job in self.jobs()]

    def wait_for_statuses(self, *expected, timeout=120):
        seen = []
        with suppress(AssertionError):
            wait_for(lambda: seen.append(self.statuses()) or seen[-1] == list(expected), "", timeout, interval=2)
        assert seen[-1] == list(expected)

    # The DAG

    def start(self, operator="SkyJobOperator", dag=None, **arguments):
        """Run a DAG of one task, called `job`."""
        self.start_dag(f"{operator}(task_id='job', **{arguments!r})", **(dag or {}))

    def use(self, variant):
        """Choose the operator and the mode for `run`, such as "skylet-deferred"."""
        self.deferrable = variant.endswith("deferred")
        if variant.startswith("skylet"):
            self.skylet = GrpcProxy(self.sandbox.status().clusters["warm"])
            self.connect(f"{self.name}_skylet", conn_type="skylet", host=self.skylet.address)
        elif variant.startswith("cluster"):
            self.cluster = f"own-{zlib.crc32(self.name.encode())}"
        return self

    def run(self, script, dag=None, **arguments):
        arguments = {"deferrable": self.deferrable, "logs": "off", **arguments}
        if self.skylet:
            self.start("SkyletJobOperator", dag, command=script, sky_conn_id=f"{self.name}_skylet", **arguments)
        elif self.cluster:
            self.start("SkyClusterJobOperator", dag, spec={"run": script}, cluster=self.cluster, **arguments)
        else:
            self.start(dag=dag, spec={"run": script}, **arguments)

    def wait_until_watching(self, runs=1):
        self.wait_for_runs(runs)
        self.wait_for_state("deferred" if self.deferrable else "running")
        wait_for(lambda: "is RUNNING" in self.log(attempt=self.column("try_number")), "the task to see its job run")

    def start_dag(self, body, trigger=True, dag_id=None, **options):
        dag_id, body = dag_id or self.name, textwrap.indent(textwrap.dedent(body), "    ")
        source = _DAG.format(
            name=self.name, dag_id=dag_id, sdk=self._sdk, options={"schedule": None} | options, body=body
        )
        (self.folder / "dag").write_text(source)
        (self.folder / "dag").rename(self.airflow.dags / f"{dag_id}.py")
        self.airflow.wait_for_dag(dag_id, f"{dag_id}.py")
        if trigger:
            self.trigger()

    def use_example(self, example):
        folder = self.airflow.dags / f"example_{example}"
        shutil.copytree(EXAMPLES / "tasks", folder / "tasks", dirs_exist_ok=True)
        (folder / f"{example}.py").write_text((EXAMPLES / f"{example}.py").read_text().replace(_COMPAT, self._sdk))
        self.name = f"sky_{example}"
        self.airflow.wait_for_dag(self.name, f"{folder.name}/{example}.py")

    def trigger(self, **conf):
        self.airflow.trigger(self.name, self.run_id, conf)

    def column(self, name, task="job", index=-1):
        statement = f"SELECT {name} FROM task_instance WHERE dag_id = %s AND task_id = %s AND map_index = %s"
        rows = self.airflow.sql(statement, self.name, task, index)
        return rows[0][0] if rows else None

    def state(self, task="job", index=-1):
        return self.column("state", task, index)

    def wait_for_state(self, *states, task="job", index=-1):
        return wait_for(lambda: (s := self.state(task, index)) in states and s, f"{task} to be {states}", 400, 0.5)

    def wait_for_end(self, task="job", index=-1):
        state = self.wait_for_state(*ENDED, task=task, index=index)
        self._hide_from_the_listener()
        return state

    def _hide_from_the_listener(self):
        """The scheduler's sweep would cancel a job that the task, its trigger or the reaper has failed to."""
        if self.airflow.version >= (3, 0) and not self.listened_to:
            ours = "dag_id = %s AND key = '_sky_job' AND jsonb_typeof(value) = 'object'"
            self.airflow.sql(f"UPDATE xcom SET value = value - 'owner', timestamp = now() WHERE {ours}", self.name)

    def xcom(self, key="return_value", task="job", index=-1):
        statement = "SELECT value FROM xcom WHERE dag_id = %s AND task_id = %s AND key = %s AND map_index = %s"
        rows = self.airflow.sql(statement, self.name, task, key, index)
        return self.airflow.xcom_value(rows[0][0]) if rows else None

    def task_api(self, method, path="", body=None, task="job"):
        return self.airflow.api(method, f"/dags/{self.name}/dagRuns/{RUN_ID}/taskInstances/{task}{path}", body)

    def mark(self, state):
        self.airflow.mark(self.name, self.run_id, "job", state)
        self._hide_from_the_listener()

    def wait_for_run(self, timeout=500):
        """A task that is cleared just as its run ends is never scheduled again."""
        ended = "SELECT state FROM dag_run WHERE dag_id = %s AND run_id = %s AND state IN ('success', 'failed')"
        return wait_for(lambda: self.airflow.sql(ended, self.name, self.run_id), "the run to end", timeout, 1)[0][0]

    def clear(self, *tasks):
        self.airflow.clear(self.name, self.run_id, list(tasks or ["job"]))

    def worker(self, task="job"):
        """The process that runs the task. Its parent is its supervisor."""
        return psutil.Process(wait_for(lambda: self.state(task) == "running" and self.column("pid", task), "a worker"))

    def signal_worker(self, how, task="job"):
        """SIGTERM goes to the supervisor, as on an eviction. SIGKILL goes to the task, as when memory runs out."""
        worker = self.worker(task)
        (worker if how == "SIGKILL" else worker.parent()).send_signal(signal.Signals[how])
        wait_for(lambda: not worker.is_running(), "the worker to end")

    # The task's log

    def records(self, task="job", attempt="*"):
        """What the task and its triggers logged, in order of time."""
        folder = self.airflow.home / "logs" / f"dag_id={self.name}" / f"run_id={self.run_id}"
        records = []
        for path in folder.glob(f"task_id={task or '*'}/**/attempt={attempt}.log*"):
            records += self.airflow.read_log(path)
        return sorted(records, key=lambda record: record.get("timestamp", ""))

    def log(self, task="job", attempt="*"):
        return "\n".join(
            "\n".join([str(record.get("event")), *self._errors(record)]) for record in self.records(task, attempt)
        )

    def error(self, task="job"):
        """The exception that failed the task's last try."""
        return wait_for(lambda: [e for r in self.records(task) for e in self._errors(r)[:1]], "an error", 30)[-1]

    def output(self, task="job", attempt="*"):
        """The lines that the job printed, as the task's log has them."""
        events = (str(record.get("event")) for record in self.records(task, attempt))
        lines = (line for event in events for line in event.split("\n"))
        return [line.partition(") ")[2] for line in lines if line.startswith("(") and "pid=" in line]

    def wait_for_log(self, text, task="job"):
        wait_for(lambda: text in self.log(task), f"{text!r} in the task's log", interval=1)

    @staticmethod
    def _errors(record):
        return [f"{error['exc_type']}: {error['exc_value']}" for error in record.get("error_detail") or []]
