"""A result is cached as what really ran, on the real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import TaskDeferred

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyJobOperator
from tests.support import tasks
from tests.support.history import History
from tests.support.registry import registry
from tests.support.stores import s3_server
from tests.support.waiting import wait_for

side_by_side = pytest.mark.side_by_side


def store_of(case):
    (folder := case.sandbox.directory / case.name).mkdir()
    case.connect(store=f"file://{folder}")
    return folder


@pytest.mark.full
@side_by_side
def test_a_fallbacks_result_does_not_answer_for_what_was_asked(case):
    folder = store_of(case)
    (folder / "full").touch()
    run = f'[ $MODEL = 7b -o ! -e {folder}/full ] || exit 137; echo "::sky-result::\\"$MODEL\\""'
    asked = {"envs": {"MODEL": "70b"}, "cache": "v1", "fallbacks": [{"on": 137, "envs": {"MODEL": "7b"}}]}

    def with_a_retry(run_id):
        with pytest.raises(SkyJobFailedError):
            case.run(run, run_id=run_id, max_tries=1, **asked)
        case.run(run, run_id=run_id, max_tries=1, try_number=2, **asked)
        summary = tasks.pushed[f"{case.name}-{run_id}"]["summary"]
        return summary["result"], summary["cached"], summary["fallback"]

    assert [with_a_retry("monday"), with_a_retry("tuesday")] == [("7b", False, "env MODEL"), ("7b", True, "env MODEL")]
    (folder / "full").unlink()
    assert case.run(run, run_id="wednesday", **asked)["result"] == "70b"


@pytest.mark.full
@side_by_side
def test_a_retry_attaches_to_older_code_and_caches_the_result_as_that_codes(case):
    folder = store_of(case)
    (code := folder / "code").mkdir()
    spec = {"workdir": str(code), "run": f"until [ -e {folder}/go ]; do sleep 0.5; done; bash answer.sh"}

    def write(answer):
        (code / "answer.sh").write_text(f"echo ::sky-result::{answer}; sleep 2")

    def run(**options):
        return (returned := case.run(spec, cache="v1", **options))["result"], returned["cached"]

    write(1)
    first = SkyJobOperator(
        task_id="task", dag=DAG("dag"), spec=spec, cache="v1", sky_conn_id=case.name, deferrable=True
    )
    with pytest.raises(TaskDeferred):  # and no trigger comes, as after a crash
        case.log(first).execute(tasks.context(f"{case.name}-run", max_tries=1))
    write(2)
    with ThreadPoolExecutor(1) as thread:
        retry = thread.submit(run, try_number=2, max_tries=1)
        wait_for(lambda: "The job runs the old code" in case.log.text or retry.done(), "the retry to attach")
        (folder / "go").touch()
        assert (retry.result(), len(case.rows())) == ((1, False), 1)
    assert run(run_id="new code") == (2, False)
    write(1)
    assert run(run_id="old code") == (1, True)


@side_by_side
def test_a_daily_script_that_reads_its_run_answers_for_each(case):
    folder = store_of(case)
    (code := folder / "code").mkdir()
    (code / "etl.py").write_text("import os; print('::sky-result::\"%s\"' % os.environ['AIRFLOW_CTX_DAG_RUN_ID'])")
    spec = {"workdir": str(code), "run": "python3 etl.py"}
    for day in ("monday", "tuesday"):
        assert case.run(spec, run_id=day, cache="v1", expect_result=True)["result"] == f"{case.name}-{day}"


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_a_history_of_edits(sky_sandbox, proxy, connect, tmp_path, monkeypatch):
    (store := tmp_path / "store").mkdir()
    connect("skypilot_default", conn_type="skypilot", host=proxy.url, extra={"store": f"file://{store}"})
    with s3_server() as bucket, registry(tmp_path / "images") as host:
        mirror = sky_sandbox.directory / "run/buckets" / bucket.url.removeprefix("s3://")
        edits = "branch", "tag", "bucket", "image", "upload", "deployment", "bytecode", "commit elsewhere"
        History(tmp_path, monkeypatch, host, bucket, mirror).check(0, edits)
