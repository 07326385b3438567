"""What a task does about its checkpoint, its partial outputs and its cluster. Its jobs really run, in bash."""

from datetime import timedelta

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.compat import TaskKey, state
from airflow_sky.debug.replay import Replay
from airflow_sky.decorators._operator import sky_task
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.support import tasks
from tests.support.local_jobs import run_jobs_here

COUNT = "n=$(( $(cat ~/ckpt/n 2>/dev/null || echo 0) + 1 )); echo $n | tee ~/out > ~/ckpt/n; echo try $n; exit 3"


@pytest.fixture(autouse=True)
def _xcoms(monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)


def job(kind=SkyJobOperator, **options):
    return kind(task_id="task", dag=DAG("dag"), **{"spec": {"run": COUNT}, **options})


def test_a_clear_resumes_on_other_hardware_and_not_with_other_code_or_data(sky_fake, monkeypatch, tmp_path):
    run_jobs_here(monkeypatch, tmp_path)
    (data := tmp_path / "data").write_text("a")
    tries = iter(range(1, 10))

    def cleared(**options):
        number, options = next(tries), {"checkpoint": "~/ckpt", "inputs": {"~/data": f"file://{data}"}, **options}
        with pytest.raises(SkyJobFailedError) as raised:
            tasks.execute(job(**options), run_id="run", try_number=number, max_tries=number - 1)
        return str(raised.value)

    first = cleared(outputs={"out": "~/out"})
    assert ("Its last checkpoint is from" in first, "/0/partial.files. `airflow-sky get`" in first) == (True, True)
    assert "try 2" in cleared(sky_resources={"accelerators": "H100:8"}, max_cost=5)
    assert "afresh: since the checkpoint of try 2, env RATE changed" in cleared(envs={"RATE": 1})
    assert "resumes from the checkpoint of try 3" in cleared(envs={"RATE": 2}, ignore_changes=["RATE"])
    data.write_text("other")
    assert "input ~/data changed" in cleared(envs={"RATE": 2})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"checkpoint": "~/sky_workdir"}, "has the job's code"),
        ({"checkpoint": "~/a/b", "inputs": {"~/a": "s3://b/a"}}, "would overwrite each other"),
        ({"checkpoint": "/ckpt", "sky_pool": "gpus"}, "other jobs on the same machine would see"),
        ({"checkpoint": "$HOME/ckpt"}, "are not expanded"),
        ({"checkpoint": ["~/a"]}, "must name a file or a folder"),
        ({"checkpoint": "a", "spec": [{"execution": "parallel"}, {"run": "a"}, {"run": "b"}]}, "A job group cannot"),
        ({"kind": SkyClusterJobOperator, "cluster": "warm", "keep_on_failure": 60}, "needs down=True"),
        ({"kind": SkyClusterJobOperator, "idle_minutes": -1, "keep_on_failure": 60}, "idle_minutes=-1"),
        (
            {"kind": SkyClusterJobOperator, "keep_on_failure": 60, "wait_for_completion": False, "checkpoint": None},
            "wait",
        ),
        ({"kind": SkyClusterJobOperator, "keep_on_failure": "1h"}, "must be a timedelta"),
    ],
)
def test_what_is_refused_before_a_launch(sky_fake, options, problem):
    with pytest.raises(AirflowFailException, match=problem):
        tasks.execute(job(**options))
    assert sky_fake.launches == []


@pytest.mark.parametrize(
    ("ending", "max_tries", "is_kept"),
    [
        ({"exit_code": 3}, 0, True),
        ({"status": "FAILED_SETUP"}, 0, True),
        ({"exit_code": 3}, 1, False),
        ({"exit_code": 99}, 0, False),
        ({"status": "CANCELLED"}, 0, False),
        ({}, 0, False),
    ],
)
def test_a_cluster_is_kept_only_if_its_task_fails_for_good(sky_fake, ending, max_tries, is_kept):
    sky_fake.script("task", **ending)
    task, said = job(SkyClusterJobOperator, keep_on_failure=timedelta(hours=1), skip_on_exit_code=99), ""
    try:
        tasks.execute(task, run_id="kept", max_tries=max_tries)
    except (AirflowSkipException, SkyJobFailedError) as error:
        said = str(error)
    record = state.xcom_get(TaskKey("dag", "kept", "task", -1), "_sky_job")
    assert ("is kept until" in said, "kept_until" in record, "unsettled" in record) == (is_kept, is_kept, False)


def test_a_key_in_the_tasks_own_envs_is_not_kept_for_debugging(sky_fake):
    envs = {"HF_TOKEN": "planted-secret", "DB": "postgres://me:planted-secret@host", "TOKEN_LIMIT": "512"}
    tasks.execute(job(spec={"run": "true", "envs": envs}), run_id="keys")
    replay = Replay.unpack(state.xcom_get(TaskKey("dag", "keys", "task", -1), "_sky_replay")["packed"])
    assert ("planted" in str(replay), replay.secrets) == (False, {"DB": None, "HF_TOKEN": None})
    assert replay.stages[0]["envs"]["TOKEN_LIMIT"] == "512"


@pytest.mark.parametrize(
    "given", [{"cluster": "own", "keep_on_failure": None}, {"cluster": None, "keep_on_failure": 5}]
)
def test_none_in_the_decorator_overrides_default_args(given):
    with DAG("dag", default_args={"cluster": "warm", "keep_on_failure": 60}):
        made = sky_task(lambda: None, task_id="task", **given)().operator
    assert {name: getattr(made, name) for name in given} == given
