"""Every DAG of dags_examples/ runs, unchanged, on a real scheduler."""

import json
import signal
import time

import httpx
import pytest

from tests.support.case import EXAMPLES
from tests.support.mlflow import mlflow_server
from tests.support.waiting import wait_for

# What the job of each task prints last.
EXPECTED = {
    "warm_cluster": {"check_disk": "enough room", "report": "report for run"},
    "own_cluster": {"train": "epoch 2 of 2: loss 0.450", "use": "built"},
}
# The tasks that end otherwise than in success.
SKIPPED = {"branch_on_exit_code": {"publish"}, "launch_and_sense": {"give_up"}, "promote_if_better": {"keep"}}
RETURNED = {"python_functions": {"best": 0.1}, "staging_service": {"ask": "hello"}}
WITHOUT_MANAGED_JOBS = {"own_cluster", "reaper", "staging_service", "warm_cluster"}
QUICK = {"promote_if_better", "python_functions", "reaper", "warm_cluster"}
WITH_OWN_TEST = {
    *("resume_from_checkpoint", "when_a_job_ends", "lineage", "train_pipeline", "guarded_training"),
    *("deploy_if_better", "fine_tune", "debug_a_failure", "sweep", "tracked_training"),
}


@pytest.mark.side_by_side
@pytest.mark.parametrize(
    "example",
    [
        pytest.param(example, marks=() if example in QUICK else pytest.mark.full)
        for example in sorted({path.stem for path in EXAMPLES.glob("*.py")} - WITH_OWN_TEST)
    ],
)
def test_example(case, example):
    case.use_example(example)
    case.trigger(shards=2)
    assert case.wait_for_run() == "success"
    expected = EXPECTED.get(example, {})
    assert {task: case.output(task)[-1] for task in expected} == expected
    assert {task: case.xcom(task=task) for task in RETURNED.get(example, ())} == RETURNED.get(example, {})
    others = case.airflow.sql("SELECT task_id FROM task_instance WHERE dag_id = %s AND state != 'success'", case.name)
    assert {task for (task,) in others} == SKIPPED.get(example, set())
    statuses = case.statuses()
    assert bool(statuses) == (example not in WITHOUT_MANAGED_JOBS)
    assert set(statuses) <= {"SUCCEEDED", "FAILED", "CANCELLED"}


@pytest.mark.side_by_side
def test_train_pipeline(case):
    case.use_example("train_pipeline")
    case.trigger()
    assert case.wait_for_run() == "success"
    assert "trained 50 trees on 800 rows" in case.output("train")
    assert case.xcom("result", "evaluate")["accuracy"] > 0.9
    assert (case.statuses(), case.raw.pools("evaluators")) == (["SUCCEEDED"] * 3, [])


@pytest.mark.full
def test_train_pipeline_trains_nothing_when_the_data_is_as_it_was(new_case):
    with new_case("nights") as case:
        case.use_example("train_pipeline")
        for case.run_id in ("a_night", "next_night"):
            case.trigger()
            assert case.wait_for_run() == "success"
        assert "of sky_train_pipeline.train" in case.log("train")
        launched = [job["owner"]["task_id"] for job in case.jobs() if job["owner"]["run_id"] == "next_night"]
        assert launched == ["preprocess", "evaluate"]


@pytest.mark.full
@pytest.mark.side_by_side
def test_deploy_if_better(case):
    case.use_example("deploy_if_better")
    states = []
    for case.run_id in ("run", "no_better"):
        case.trigger()
        assert case.wait_for_run(900) == "success"
        of_run = (
            "SELECT state FROM task_instance WHERE dag_id = %s AND run_id = %s AND task_id IN ('deploy', 'remember')"
        )
        states += case.airflow.sql(of_run, case.name, case.run_id)
    assert states == [("success",)] * 2 + [("skipped",)] * 2
    assert httpx.post(case.xcom("endpoint", "deploy"), json=[[0.9, 0.9], [0, 0]], timeout=60).json() == [0, 1]
    assert [it["name"] for it in case.raw.call("/serve/status", service_names=None) if "classifier" in it["name"]] == [
        "classifier"
    ]
    case.name = "sky_roll_back"
    case.trigger(version=1)
    assert (case.wait_for_run(), case.xcom("version", "roll_back")) == ("success", 1)
    case.raw.call("/serve/down", service_names=["classifier"])


def preempted_after_a_save(case, example, steps):
    case.use_example(example)
    case.trigger(steps=steps)
    wait_for(lambda: list((case.airflow.home / "store/runs" / case.name).rglob("saves/*.json")), "a checkpoint", 600, 1)
    [cluster] = [name for name in case.sandbox.status().clusters if name.startswith(case.name[:9].replace("_", "-"))]
    case.sandbox.preempt(cluster)
    assert case.wait_for_run(800) == "success"
    returned = case.xcom(task="train")
    assert (returned["recoveries"], returned["result"]["first_step"] > 1) == (1, True)
    return case.output("train")


@pytest.mark.side_by_side
def test_resume_from_checkpoint(case):
    assert "step 25 of 25" in preempted_after_a_save(case, "resume_from_checkpoint", 25)


@pytest.mark.full
@pytest.mark.side_by_side
@pytest.mark.timeout(1800)
def test_fine_tune(case):
    assert any("saved output model" in it for it in preempted_after_a_save(case, "fine_tune", 800))


@pytest.mark.full
@pytest.mark.side_by_side
@pytest.mark.timeout(1800)
def test_tracked_training(case):
    def saves():
        return set((case.airflow.home / "store/runs" / case.name).rglob("saves/*.json"))

    with mlflow_server(case.folder) as mlflow:
        case.airflow.set_variable("mlflow_tracking_uri", mlflow.url)
        case.use_example("tracked_training")
        case.trigger(steps=450)  # after a slow start, the first save may take two minutes
        for tries, interrupt in ((1, "preempt"), (2, "cancel")):
            wait_for(lambda tries=tries: mlflow.starts() == tries, "the program's start", 900, 2)
            before = saves()
            wait_for(lambda before=before: saves() - before, "a checkpoint", 300, 1)
            [job] = case.jobs()
            if interrupt == "cancel":
                case.raw.call("/jobs/cancel", job_ids=[job["job_id"]])
            else:
                case.sandbox.preempt(next(it for it in case.sandbox.status().clusters if it.startswith("sky-tracked")))
        assert case.wait_for_run(900) == "success"
        assert ([it["info"]["status"] for it in mlflow.runs()], mlflow.starts()) == (["FINISHED"], 3)
        assert mlflow.steps() == set(range(1, 451))
    [history] = case.xcom("_sky_metrics", "train")["attempts"].values()
    assert ([it[0] for it in history["curves"][0][2]], len(history["recoveries"])) == (list(range(1, 451)), 2)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_sweep(new_case):
    with new_case("sweeps") as case:
        case.use_example("sweep")
        states = (
            "SELECT state FROM task_instance WHERE dag_id = %s AND run_id = %s AND task_id = 'trial' ORDER BY map_index"
        )
        rates = [0.01, 0.003, 0.001, 0.0001, 0.00001, 0.000001]
        for case.run_id, grid in (("first", rates), ("again", [*rates[:-1], 0.000002])):
            case.trigger(rates=grid)
            assert case.wait_for_run(900) == "success"
            found = [state for (state,) in case.airflow.sql(states, case.name, case.run_id)]
            assert (found[0], found[-2:]) == ("success", ["skipped", "skipped"])
        assert [it["owner"]["map_index"] for it in case.jobs() if it["owner"]["run_id"] == "again"] == [5]
        assert case.xcom(task="best") in rates[:2]
        assert set(case.statuses()) == {"SUCCEEDED", "CANCELLED"}


@pytest.mark.full
@pytest.mark.side_by_side
def test_lineage(case):
    case.use_example("lineage")
    events = case.folder / "events"
    transport = {"type": "file", "log_file_path": str(events), "append": True}
    case.airflow.command("dags", "test", case.name, AIRFLOW__OPENLINEAGE__TRANSPORT=json.dumps(transport))
    reported = [json.loads(line) for line in events.read_text().splitlines()]
    [done] = [it for it in reported if (it["eventType"], it["job"]["name"]) == ("COMPLETE", "sky_lineage.features")]
    query = done["run"]["facets"]["externalQuery"]
    assert (query["externalQueryId"], query["source"]) == (str(case.xcom("job_id", "features")), case.sky_url)
    assert case.xcom("result", "features") == f"default/sky_lineage.features/{done['run']['runId']}"


@pytest.mark.full
def test_when_a_job_ends(new_case, request):
    with new_case("watcher") as case:
        airflow = case.airflow
        if airflow.version < (3, 0):
            with pytest.raises(AssertionError, match="SkyJobEventTrigger needs Airflow 3"):
                case.use_example("when_a_job_ends")
            return

        def finish(*names):
            for job_id in [case.raw.launch({"name": name, "run": "true"}) for name in names]:
                case.raw.wait(job_id)

        def marks():
            return str(airflow.sql("SELECT value FROM asset_state_store"))

        def announced():
            rows = airflow.sql("SELECT value FROM xcom WHERE dag_id = %s AND key = 'return_value'", case.name)
            return sorted(name for (names,) in rows for name in names)

        airflow.keep_schedules(request)
        finish("finetune-old")
        case.use_example("when_a_job_ends")
        if airflow.version < (3, 3):  # it has nowhere to keep a mark, so nothing shows when the first look is over
            # Airflow 3.0 starts a new asset's watcher at the second parse, which here would come after an hour.
            (airflow.dags / "example_when_a_job_ends/when_a_job_ends.py").touch()
            wait_for(
                lambda: airflow.sql("SELECT 1 FROM trigger WHERE classpath LIKE '%%Event%%' AND triggerer_id > 0"), ""
            )
            time.sleep(20)
            finish("other", "finetune-seen")
            assert wait_for(announced, "a run") == ["finetune-seen"]
            airflow.api("PATCH", f"/dags/{case.name}", {"is_paused": True})
            return
        wait_for(lambda: "finetune-old" in marks(), "the first look")
        finish("other", "finetune-seen")
        wait_for(lambda: announced() and marks().count("SUCCEEDED") == 2, "a run")
        airflow.stop("triggerer", signal.SIGTERM)
        try:
            finish("finetune-unseen")
        finally:
            airflow.start("triggerer")
        wait_for(lambda: "finetune-unseen" in announced(), "a run for the job that ended meanwhile")
        airflow.api("PATCH", f"/dags/{case.name}", {"is_paused": True})
        assert announced() == ["finetune-seen", "finetune-unseen"]
        events = airflow.sql("SELECT extra FROM asset_event WHERE source_dag_id IS NULL ORDER BY id")  # no task's
        seen = [(it["payload"]["status"], it["payload"]["exit_codes"], it["payload"]["user_id"]) for (it,) in events]
        assert seen == [("SUCCEEDED", [0], "tester")] * 2


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_fifty_shards_five_at_a_time(new_case, request):
    with new_case("fifty") as case:
        case.use_example("batch_inference")
        case.run_id = "fifty"
        throttle = "UPDATE slot_pool SET slots = %s, include_deferred = %s WHERE pool = 'default_pool'"
        case.airflow.sql(throttle, 5, True)
        request.addfinalizer(lambda: case.airflow.sql(throttle, 128, False))
        case.trigger(shards=50)
        assert case.wait_for_run(1500) == "success"
        jobs = [job for job in case.jobs() if job["owner"]["run_id"] == "fifty"]
        assert sorted(job["owner"]["map_index"] for job in jobs) == list(range(50))
        assert {(job["status"], job["pool"]) for job in jobs} == {("SUCCEEDED", "inference")}
        assert sorted(case.output("score")) == sorted(f"scored shard-{shard}" for shard in range(50))
        assert case.raw.pools("inference") == []
        lives = [(job["owner"]["sent_at"], job["end_at"]) for job in jobs]
        assert 2 <= max(sum(sent <= moment < end for sent, end in lives) for moment, _ in lives) <= 5
