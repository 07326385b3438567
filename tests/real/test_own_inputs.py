"""A job on a machine that others use reads its own inputs and keeps its own code, on the real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import DAG, ObjectStoragePath

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.support.tasks import execute
from tests.support.waiting import wait_for

TRAIN = """from pathlib import Path
root = Path(__file__).resolve().parents[1]
(root / "own_out").write_text("{name} read " + (root / "own_data/x").read_text())"""


@pytest.fixture
def files(proxy, connect, tmp_path):
    (tmp_path / "store/input").mkdir(parents=True)
    (tmp_path / "store/input/x").write_text("the input")
    connect("skypilot_default", conn_type="skypilot", host=proxy.url, extra={"store": f"file://{tmp_path}/store"})
    return {"inputs": {"own_data": f"file://{tmp_path}/store/input"}, "outputs": {"out": "own_out"}, "poll_interval": 1}


def workdir(folder):
    for name, text in {"own_src/train.py": TRAIN.format(name=folder.name), "own_data/x": "the sample"}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    return str(folder)


def output_of(task):
    return ObjectStoragePath(execute(task)["outputs"]["out"]).read_text()


def test_two_jobs_on_a_cluster_run_their_own_code_on_their_own_input(files, warm_cluster, tmp_path):
    def run(name, first):
        spec = {"workdir": workdir(tmp_path / name), "run": f"{first}; python3 own_src/train.py"}
        return output_of(SkyClusterJobOperator(task_id=name, dag=DAG("dag"), cluster="warm", spec=spec, **files))

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(run, "slow", f"touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.2; done")
        try:
            wait_for(lambda: (tmp_path / "started").exists() or slow.done(), "the first job to start")
            assert run("quick", "true") == "quick read the input"
        finally:
            (tmp_path / "go").touch()
        assert slow.result() == "slow read the input"


@pytest.mark.full
@pytest.mark.parametrize("way", ["workdir", "file_mounts", "with outputs"])
def test_a_job_that_has_waited_does_not_run_a_later_jobs_file(files, warm_cluster, tmp_path, way):
    def run(name, first="true"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "own.sh").write_text(f"touch own_out; echo ::sky-result::{len(name)}")
        upload = {"file_mounts": {"own.sh": f"{folder}/own.sh"}} if way == "file_mounts" else {"workdir": str(folder)}
        spec, more = upload | {"setup": first, "run": "bash own.sh"}, files if way == "with outputs" else {}
        return execute(
            SkyClusterJobOperator(task_id=name + way[0:2], dag=DAG("dag"), cluster="warm", spec=spec, **more)
        )

    wait = f"touch {tmp_path}/started; until [ -e {tmp_path}/go ]; do sleep 0.2; done"
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(run, "early", wait)
        try:
            wait_for(lambda: (tmp_path / "started").exists() or early.done(), "the first job's setup")
            assert run("late")["result"] == 4
        finally:
            (tmp_path / "go").touch()
        with pytest.raises(SkyJobFailedError, match=r"upload has replaced this job's sky_workdir/own\.sh"):
            early.result()


@pytest.mark.full
def test_code_that_a_pools_setup_has_cloned_reads_the_jobs_input(files, raw, tmp_path):
    raw.apply_pool("own", setup=f"cp -r {workdir(tmp_path / 'clone')} ~/repo")
    files |= {"inputs": {"~/repo/own_data": files["inputs"]["own_data"]}, "outputs": {"out": "~/repo/own_out"}}
    try:
        spec = {"run": "cd ~/repo && python3 -m own_src.train"}
        task = SkyJobOperator(task_id="task", dag=DAG("dag"), sky_pool="own", spec=spec, **files)
        assert output_of(task) == "clone read the input"
    finally:
        raw.call("/jobs/pool_down", pool_names=["own"])
