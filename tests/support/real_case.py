"""One real test's own connection, user, proxy and log, so that it can run beside others, in this process."""

import json
import os
import threading
import uuid
from concurrent.futures import Future

from airflow.sdk import DAG

from airflow_sky.operators import SkyJobOperator
from tests.support.proxy import Proxy
from tests.support.raw import Raw
from tests.support.tasks import execute
from tests.support.virtual_time import Recorder
from tests.support.waiting import wait_for

FOR_LONG = "for _ in $(seq 400); do sleep 1; done"


class RealCase:
    def __init__(self, title, sandbox):
        self.title, self.sandbox, self.name = title, sandbox, f"t{uuid.uuid4().hex[:7]}"
        self.raw, self.proxy, self.log = Raw(sandbox.status().url), Proxy(sandbox.status().url), Recorder()
        self.connect()

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.proxy.close()
        if live := [row["job_id"] for row in self.rows() if not row["end_at"]]:
            self.raw.call("/jobs/cancel", job_ids=live)
        if error:
            print(f"--- the log of {self.title}\n" + "\n".join(line[:400] for line in self.log.lines[-60:]))

    def connect(self, **extra):
        fields = {"conn_type": "skypilot", "host": self.proxy.url, "extra": {"user_id": self.name, **extra}}
        os.environ[f"AIRFLOW_CONN_{self.name.upper()}"] = json.dumps(fields)

    def run(self, spec, kind=SkyJobOperator, try_number=1, max_tries=0, run_id="run", **options):
        """Run one try of the case's task. A `spec` that is text is a command."""
        spec = {"spec": {"run": spec} if isinstance(spec, str) else spec} if spec else {}
        options = {"sky_conn_id": self.name, "poll_interval": 2, **spec, **options}
        task = self.log(kind(task_id="task", dag=DAG("dag"), retries=max_tries, **options))
        return execute(task, run_id=f"{self.name}-{run_id}", try_number=try_number, max_tries=max_tries)

    def start(self, spec, **options):
        """Run the try beside the test. If that fails first, the try must not keep the process from ending."""

        def run():
            try:
                running.set_result(self.run(spec, **options))
            except BaseException as error:
                running.set_exception(error)

        running = Future()
        threading.Thread(target=run, daemon=True).start()
        return running

    def rows(self):
        """The rows of this case's managed jobs, oldest first, read past the proxy."""
        rows = self.raw.call("/jobs/queue/v2", all_users=True, user_match=self.name)["jobs"]
        return sorted(rows, key=lambda row: (row["job_id"], row["task_id"]))

    def report(self):
        """The rows of SkyPilot's own cost report for this case's user."""
        return [row for row in self.raw.call("/cost_report", days=1) if row["user_hash"] == self.name]

    def preempt(self, recoveries=0):
        """Take the machines of the newest job, once it runs after so many recoveries."""
        wanted = {"status": "RUNNING", "recovery_count": recoveries}.items()
        wait_for(lambda: any(wanted <= row.items() for row in self.rows()), "the job to run", interval=2)
        [cluster] = [row["name"] for row in self.report() if row["status"] == "UP"]
        self.sandbox.preempt(cluster)
