"""The fan-out example on several machines: CeleryExecutor, two workers and two triggerers."""

import shutil
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.airflow import Airflow
from tests.support.environments import environment
from tests.support.postgres import database
from tests.support.waiting import free_port, wait_for

SHARDS = 12


@pytest.fixture
def celery(tmp_path, sky_sandbox, warm_cluster):
    assert shutil.which("redis-server"), "Redis is not installed: run `make programs-full`"
    port, programs = free_port(), environment("3.3", tmp_path / "env")
    with ExitStack() as stack:
        options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
        stack.callback(
            stack.enter_context(subprocess.Popen(["redis-server", *options], stdout=subprocess.DEVNULL)).kill
        )
        url = stack.enter_context(database())
        airflow = Airflow(tmp_path, url, sky_sandbox.status().url, warm_cluster, "celery", programs)
        stack.callback(airflow.down)
        airflow.env |= {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CORE__DAGS_FOLDER": str(airflow.dags),
            "AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(tmp_path / "logs"),
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{port}/0",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"redis://127.0.0.1:{port}/1",
            "AIRFLOW__CELERY__WORKER_CONCURRENCY": "2",
            "AIRFLOW__TRIGGERER__MAX_TRIGGER_TO_SELECT_PER_LOOP": "1",
            # How soon Airflow gives up on what the dead worker had started, or had only taken from the queue.
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "40",
            "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT": "90",
            "AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT_CHECK_INTERVAL": "10",
            "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "1",
        }
        airflow.up()
        airflow.start("second", "triggerer")
        for name in ("left", "right"):
            (tmp_path / name / "tmp").mkdir(parents=True)
            own = {
                "HOME": str(tmp_path / name),
                "AIRFLOW_HOME": str(tmp_path / name),
                "TMPDIR": f"{tmp_path}/{name}/tmp",
            }
            airflow.start(name, "worker", "--celery-hostname", f"{name}@localhost", **own)
        yield airflow


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_every_shard_runs_once_through_the_loss_of_a_worker_and_a_triggerer(new_case, celery):
    def is_a_shards_log(file):
        return "task_id=score" in file.path

    def busy():
        """A worker that is running a shard, and a triggerer that is watching another."""
        pids = {
            pid for (pid,) in celery.sql("SELECT pid FROM task_instance WHERE task_id = 'score' AND state = 'running'")
        }
        workers = [name for name in ("left", "right") if pids & {process.pid for process in celery.family(name)}]
        watching = [
            name for name in ("triggerer", "second") if any(map(is_a_shards_log, celery.processes[name].open_files()))
        ]
        return workers and watching and (workers[0], watching[0])

    with new_case("celery", celery) as case:
        case.use_example("batch_inference")
        case.run_id = "celery"
        case.trigger(shards=SHARDS)
        for name in wait_for(busy, "shards on a worker and on a triggerer", 600):
            celery.stop(name, signal.SIGKILL)

        assert case.wait_for_run(900) == "success"
        jobs = [job for job in case.jobs() if job["owner"]["deployment"] == "celery"]
        assert Counter((job["owner"]["map_index"], job["status"]) for job in jobs) == {
            (shard, "SUCCEEDED"): 1 for shard in range(SHARDS)
        }
        assert celery.sql("SELECT 1 FROM task_instance WHERE task_id = 'score' AND try_number > 1")
        assert case.raw.pools("inference") == []
