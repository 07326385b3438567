"""Outputs, inputs, stored results and the cache, on the real server."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from airflow.sdk import DAG, ObjectStoragePath
from airflow.sdk import task as decorate
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.cli import main
from airflow_sky.errors import SkyJobFailedError, SkyTransferError, SkyUnavailableError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from tests.support.stores import NO_METADATA, gcs_server, s3_server
from tests.support.tasks import FROM_CACHE, execute
from tests.support.waiting import wait_for


@pytest.fixture
def store(proxy, connect, tmp_path):
    (folder := tmp_path / "store").mkdir()
    connect("skypilot_default", conn_type="skypilot", host=proxy.url, extra={"store": f"file://{folder}"})
    return folder


def job(run, **options):
    spec = {"run": run} if isinstance(run, str) else run
    return SkyJobOperator(task_id="task", dag=DAG("dag"), spec=spec, poll_interval=1, **options)


def on_cluster(run, cluster="warm", **options):
    options = {"cluster": cluster, "spec": {"run": run}, "ignore_changes": [cluster], **options}
    return SkyClusterJobOperator(task_id="task", dag=DAG("dag"), poll_interval=1, **options)


def launches(proxy):
    return sum(map(proxy.count, ("/jobs/launch", "/launch", "/exec")))


def test_a_cached_task_launches_nothing_and_a_miss_says_why(store, proxy, warm_cluster, logged):
    def train(**options):
        run = 'echo "$RATE" > ~/out; echo "::sky-result::[$RATE]"'
        return logged(on_cluster(run, outputs={"model": "~/out"}, cache="v1", **options))

    first = execute(train(envs={"RATE": 1}, deferrable=True), run_id="monday")
    assert (ObjectStoragePath(first["outputs"]["model"]).read_text(), first["result"]) == ("1\n", [1])
    requests = len(proxy.seen)
    assert execute(train(envs={"RATE": 1})) == first | FROM_CACHE
    assert (first["cached"], len(proxy.seen)) == (False, requests)
    assert "are those of run monday of dag.task" in logged.text
    assert execute(train(envs={"RATE": 2}))["result"] == [2]
    assert "Cache miss: env RATE changed since run monday" in logged.text


@pytest.mark.full
def test_what_makes_a_cached_task_run_again(store, proxy, warm_cluster, logged):
    def run(source, **where):
        task = on_cluster("cp -r ~/in ~/out", inputs={"~/in": source}, outputs={"copy": "~/out"}, cache="v1")
        return execute(logged(task), **where)

    def make(text):
        return execute(on_cluster(f"mkdir ~/a; echo {text} > ~/a/b", outputs={"a": "~/a"}))["outputs"]["a"]

    source, same = make("x"), make("x")
    first = run(source)
    assert (source != same, run(same)["cached"], run(make("y"))["cached"]) == (True, True, False)
    assert "Cache miss: input ~/in changed" in logged.text
    Path(first["outputs"]["copy"].removeprefix("file://"), "b").unlink()
    second = run(source, run_id="again")
    assert (second["cached"], "is gone" in logged.text) == (False, True)
    cleared = run(source, run_id="again", try_number=2, max_tries=1)
    assert (cleared["cached"], cleared["outputs"] != second["outputs"]) == (False, True)
    assert run(source)["outputs"] == cleared["outputs"]


@pytest.mark.full
def test_a_retry_and_the_job_of_an_earlier_try(store, proxy, raw, tmp_path, logged):
    """Each first try leaves its job running, as a worker that dies does."""

    def task(name, **options):
        run = f"until [ -e {tmp_path}/{name}$AIRFLOW_CTX_DAG_RUN_ID ]; do sleep 0.2; done; touch ~/out"
        usual = {"outputs": {"model": "~/out"}, "retries": 1, "ignore_changes": ["AIRFLOW_CTX_DAG_RUN_ID"]}
        return logged(job(run, **usual | options))

    def leave(name, run_id, **options):
        return execute(task(name, wait_for_completion=False, **options), run_id=run_id, max_tries=1)["job_id"]

    def retry(name, run_id, **options):
        return execute(task(name, **options), run_id=run_id, try_number=2, max_tries=1)

    def retry_and_release(name, run_id, **options):
        logged.lines.clear()
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(retry, name, run_id, **options)
            wait_for(lambda: "Attaching" in logged.text or running.done(), "the retry to attach")
            (tmp_path / f"{name}{run_id}").touch()
            return running.result()

    left = leave("hit", "left")
    (tmp_path / "hitother").touch()
    execute(task("hit", cache="v1"), run_id="other")
    assert (retry("hit", "left", cache="v1")["cached"], raw.rows(left)[0]["status"]) == (True, "CANCELLED")

    (tmp_path / "gone").touch()
    inputs = {"inputs": {"~/in": f"file://{tmp_path}/gone"}}
    left = leave("unreadable", "blind", **inputs)
    wait_for(lambda: "fetched input" in raw.log(left), "the job to have its input", interval=2)
    (tmp_path / "gone").unlink()
    assert retry_and_release("unreadable", "blind", cache="v1", **inputs)["job_id"] == left
    before = launches(proxy)
    with pytest.raises(AirflowFailException, match="an input is missing"):
        retry("unreadable", "without a job", cache="v1", **inputs)
    assert launches(proxy) == before

    left = leave("renamed", "renamed")
    (tmp_path / "renamedrenamed").touch()
    assert list(retry("renamed", "renamed", outputs={"other": "~/out"})["outputs"]) == ["other"]
    assert f"Job {left} " in next(line for line in logged.lines if "is replaced" in line)


def test_a_missing_output_and_a_failed_transfer_are_told_from_a_failed_program(store, warm_cluster):
    with pytest.raises(SkyJobFailedError, match=r"(?s)^The program succeeded.*output report is missing") as raised:
        execute(on_cluster("touch ~/a", outputs={"model": "~/a", "report": "~/b"}))
    assert not isinstance(raised.value, SkyTransferError)
    absent = {"inputs": {"~/in": f"file://{store}/absent"}, "skip_on_exit_code": range(256), "deferrable": True}
    with pytest.raises(SkyTransferError, match=r"(?s)program was not started.*input ~/in could not be fetched"):
        execute(on_cluster("true", **absent))


@pytest.mark.full
def test_a_pipeline_of_two_nodes_and_its_results_outlive_the_log(store, proxy, logged, monkeypatch):
    (store / "seed").write_text("7")
    spec = [
        {"name": "a", "num_nodes": 2, "run": "echo $(cat ~/seed) $SKYPILOT_NODE_RANK > ~/model; echo ::sky-result::1"},
        {"name": "b", "run": "cp ~/seed report"},
    ]
    monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "5")
    proxy.on("/jobs/logs", lambda exchange: exchange.reply(503, b""))
    files = {
        "inputs": {"~/seed": ObjectStoragePath(f"file://{store}/seed")},
        "outputs": {"a": "~/model", "b": "report"},
    }
    returned = execute(logged(job(spec, **files, expect_result=True, logs="final", deferrable=True)))
    assert [ObjectStoragePath(url).read_text() for url in returned["outputs"].values()] == ["7 0\n", "7"]
    assert ObjectStoragePath(returned["outputs"]["a"] + ".node-1").read_text() == "7 1\n"
    assert (returned["results"], "read from the store" in logged.text) == ([1, None], True)


@pytest.mark.full
def test_ranks_and_a_function_share_a_pools_worker(store, raw, sky_sandbox, tmp_path):
    def total():
        from pathlib import Path

        Path.home().joinpath("out").write_text("done")
        return [path.read_text().split() for path in sorted(Path.home().glob("parts/*/*"))]

    raw.apply_pool("files", setup="echo installed > ~/tool", resources={"cpus": 4})
    try:
        meet = f"cd {tmp_path}; touch met$SKYPILOT_JOB_RANK; until [ -e met0 -a -e met1 ]; do sleep 1; done"
        run = f"mkdir ~/out && echo $SKYPILOT_JOB_RANK $(cat ~/tool) > ~/out/$SKYPILOT_JOB_RANK; {meet}"
        shared = {"sky_pool": "files", "sky_resources": {"cpus": 1}}
        parts = execute(job(run, outputs={"part": "~/out"}, num_jobs=2, **shared))["outputs"]["part"]
        options = {"inputs": {"~/parts": parts}, "outputs": {"sum": "~/out"}, "cache": "v1", "poll_interval": 1}
        options["ignore_changes"] = ["files"]
        for _ in range(2):
            task = decorate.sky(task_id="task", dag=DAG("dag"), **options, **shared)(total)().operator
            assert execute(task) == [["0", "installed"], ["1", "installed"]]
        assert task._record.files.cached_from
        [home] = (sky_sandbox.directory / "run/nodes").glob("files-*/home")
        assert [*home.glob("out"), *home.glob("parts"), *home.glob(".airflow-sky/homes/*")] == []
    finally:
        raw.call("/jobs/pool_down", pool_names=["files"])


@pytest.mark.full
@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_bucket_is_the_store(cloud, proxy, connect, warm_cluster, logged, monkeypatch, capsys):
    with s3_server() if cloud == "aws" else gcs_server() as bucket:
        envs = NO_METADATA | {name: value for name, value in bucket.env.items() if "EMULATOR" in name}
        for name, value in envs.items():
            monkeypatch.setenv(name, value)
        google = {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": getattr(bucket, "key", None)}}
        connect(cloud, **getattr(bucket, "connection", google))
        url = bucket.url.replace("://", f"://{cloud}@")
        connect("skypilot_default", conn_type="skypilot", host=proxy.url, extra={"store": url})
        assert (main(["check"]), f"{url} can be written" in capsys.readouterr().out) == (0, True)

        access = {"credentials": {cloud: cloud}, "envs": envs, "cache": "v1"}
        made = execute(logged(on_cluster("mkdir ~/out; echo 5 > ~/out/a", outputs={"model": "~/out"}, **access)))
        score = {"run": "echo ::sky-result::$(cat ~/in/a)", "inputs": {"~/in": made["outputs"]["model"]}, **access}
        returned = [execute(logged(on_cluster(**score))) for _ in range(2)]
        assert [(it["result"], it["cached"]) for it in returned] == [(5, False), (5, True)]
        assert logged.text.count("once for this machine") == 1
        stored = b"".join(bucket.get(f"{bucket.url}/{name}") for name in bucket.names(bucket.url)).decode()
        assert [it for it in ("a-very-secret-key", "PRIVATE KEY") if it in stored + logged.text] == []
        if cloud == "aws":
            assert (ObjectStoragePath(made["outputs"]["model"]) / "a").read_text() == "5\n"

    if cloud == "aws":  # the store is now down, which is no miss
        monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "2")
        before = launches(proxy)
        with pytest.raises(SkyUnavailableError, match="cannot read the cache"):
            execute(on_cluster("true", **access))
        assert launches(proxy) == before


@pytest.mark.full
def test_the_sandbox_stands_a_folder_in_for_a_bucket(proxy, tmp_path):
    name = f"b{uuid.uuid4().hex}"
    (tmp_path / "uploaded").write_text("1,")
    mounts = {"~/a/b": {"name": name, "source": str(tmp_path), "store": "s3"}, "~/copy": f"s3://{name}/uploaded"}
    execute(job({"file_mounts": mounts, "run": "mkdir ~/a/b/sub && echo 2 > ~/a/b/sub/x && echo 3 > ~/copy"}))
    mounts = {"~/all": "s3://$NAME", "part": {"source": f"s3://{name}/sub", "mode": "MOUNT_CACHED"}}
    spec = {
        "file_mounts": mounts,
        "setup": "test -e part/x",
        "run": "echo ::sky-result::[$(cat ~/all/uploaded part/x)]",
    }
    assert execute(job(spec, secrets={"NAME": name}))["result"] == [1, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache": True}, 'a version such as "v1"'),
        ({"cache": "v1", "wait_for_completion": False}, "needs to see the job succeed"),
        ({"outputs": ["~/out"]}, "outputs must be a dict"),
        ({"outputs": {"a": "/out"}, "sky_pool": "gpus"}, "other jobs on the same machine"),
        ({"outputs": {"a": "~/a"}, "run": [{"execution": "parallel"}, {"name": "a"}, {"name": "b"}]}, "job group"),
        ({"inputs": {"~/a": "s3://a/a-long-secret"}, "secrets": {"A": "a-long-secret"}}, "holds a secret"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(store, proxy, options, cause):
    with pytest.raises(AirflowFailException, match=cause):
        execute(job(**{"run": "true"} | options))
    assert proxy.seen == []


def test_outputs_need_a_store_and_check_tries_it(store, proxy, connect, capsys):
    assert (main(["check"]), "can be written" in capsys.readouterr().out, list(store.iterdir())) == (0, True, [])
    shutil.rmtree(store)
    assert (main(["check"]), f"has no folder {store}" in capsys.readouterr().out) == (1, True)
    connect("skypilot_default", conn_type="skypilot", host=proxy.url)
    with pytest.raises(AirflowFailException, match="`store` of connection 'skypilot_default' is not set"):
        execute(job("true", outputs={"model": "~/out"}))
