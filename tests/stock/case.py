"""One stock test's own connection, proxy, log and job script. Its operators run in this process."""

import contextlib
import json
import os
import threading
import uuid
from concurrent.futures import Future
from types import SimpleNamespace

from airflow.sdk import DAG

from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.stock.rig.control import PATIENCE
from tests.stock.rig.plugin import layout
from tests.support.airflow import Airflow
from tests.support.case import Case as SystemCase
from tests.support.postgres import database
from tests.support.proxy import Proxy
from tests.support.tasks import execute
from tests.support.virtual_time import Recorder
from tests.support.waiting import wait_for

INTERVAL = 5  # Each look at a managed job costs several SSH commands.


def shared_folder(name):
    """Make a folder that jobs can write to."""
    folder = layout.SHARED / name
    folder.mkdir()
    folder.chmod(0o777)
    return folder


@contextlib.contextmanager
def airflow_cases():
    """Start a real Airflow beside the rig, and give a function that makes a system test's case there."""
    server = SimpleNamespace(status=lambda: SimpleNamespace(url=layout.API_URL))
    with database() as url:
        airflow = Airflow(shared_folder(f"airflow_{uuid.uuid4().hex[:8]}"), url, layout.API_URL, skylet="127.0.0.1")
        try:
            airflow.up()
            # DAG ids are new each time, since a kept rig still has the jobs of earlier runs.
            yield lambda title: SystemCase(name := f"dag_{uuid.uuid4().hex[:8]}", airflow, server, shared_folder(name))
        finally:
            airflow.down()


def open_tunnel(rig, part, key):
    """Return the fields of an SSH connection to a cluster's head node, and its skylet's port."""
    address, port = rig.admit(part, key)
    extra = {"key_file": str(key), "no_host_key_check": True, "look_for_keys": False}
    return {"conn_type": "ssh", "host": address, "login": layout.USER, "extra": extra}, port


class Case:
    def __init__(self, title, rig):
        self.title, self.rig, self.raw = title, rig, rig.raw
        self.name = f"t{uuid.uuid4().hex[:7]}"  # The names of its managed jobs start with this.
        self.folder, self.proxy, self.log = shared_folder(self.name), Proxy(layout.API_URL), Recorder()
        self.conn_id = self.connect("api", conn_type="skypilot", host=self.proxy.url)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.release()
        self.proxy.close()
        if error:
            print(f"--- the log of {self.title}\n" + "\n".join(line[:400] for line in self.log.lines[-60:]))

    def connect(self, label, **fields):
        os.environ[f"AIRFLOW_CONN_{self.name}_{label}".upper()] = json.dumps(fields)
        return f"{self.name}_{label}"

    def connect_to_skylet(self, part):
        """Define a connection, through SSH, to the skylet of the cluster with `part` in its name."""
        ssh, port = open_tunnel(self.rig, part, self.folder / "key")
        return self.connect("skylet", conn_type="skylet", port=port, extra={"ssh_conn_id": self.connect("ssh", **ssh)})

    # Tasks

    def task(self, kind, **options):
        return kind(**self.defaults(kind) | options)

    def defaults(self, kind):
        options = {"task_id": "task", "dag": DAG("dag"), "sky_conn_id": self.conn_id}
        if kind is SkyJobOperator:
            return options | {"poll_interval": INTERVAL, "job_name_prefix": self.name}
        if kind is SkyClusterJobOperator:
            return options | {"poll_interval": 2}
        return options | ({"poke_interval": INTERVAL} if kind.__name__.endswith("Sensor") else {})

    def start(self, task, **where):
        """Run a task in a thread, which does not keep this process alive if the task is stuck."""
        future = Future()

        def work():
            try:
                future.set_result(execute(self.log(task), **where))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return Running(future)

    def run(self, kind, **options):
        return self.start(self.task(kind, **options)).result()

    def output(self):
        """The lines that jobs printed, as the task's log has them."""
        lines = self.log.text.split("\n")
        return [line.partition(") ")[2] for line in lines if line.startswith("(") and "pid=" in line]

    def sent(self, *routes):
        """The bodies of the requests to these routes of the API server."""
        return [exchange.json() for exchange in self.proxy.seen if exchange.route in routes]

    # Jobs

    def script(self, then="", hold=False):
        """A command that records the host of each run and, with `hold`, waits for `release`."""
        wait = f"for _ in $(seq {PATIENCE}); do [ -e {self.folder}/released ] && break; sleep 1; done" if hold else ""
        return "\n".join(filter(None, [f"hostname >> {self.folder}/runs", wait, then]))

    def release(self):
        (self.folder / "released").touch()

    @property
    def runs(self):
        path = self.folder / "runs"
        return path.read_text().split() if path.exists() else []

    @property
    def cluster(self):
        """The cluster that this case's task has launched on, or None before it has."""
        return next((body["cluster_name"] for body in self.sent("/launch")), None)

    def rows(self):
        """The rows of this case's managed jobs, oldest first, read past the proxy."""
        rows = self.raw.call("/jobs/queue/v2", all_users=True, name_match=self.name)["jobs"]
        return sorted(rows, key=lambda row: (row["job_id"], row["task_id"]))

    def wait_for(self, probe, what, *tasks):
        """Wait as `waiting.wait_for` does, but raise the error of any of these running tasks that fails meanwhile."""

        def check():
            for task in tasks:
                if task.future.done():
                    task.result()
            return probe()

        return wait_for(check, what, PATIENCE, 2)


class Running:
    def __init__(self, future):
        self.future = future

    def result(self):
        wait_for(self.future.done, "the task to end", PATIENCE)
        return self.future.result()
