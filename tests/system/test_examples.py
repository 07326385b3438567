"""Every DAG of dags_examples/ runs, unchanged, on a real scheduler."""

import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "dags_examples"

# What the job of each task prints last.
EXPECTED = {
    "train_pipeline": {"preprocess": "1000 rows, sum 500500", "train": "epoch 5 of 5: loss 0.180"},
    "warm_cluster": {"check_disk": "enough room", "report": "report for run"},
    "own_cluster": {"train": "epoch 2 of 2: loss 0.450"},
}
# The tasks that end otherwise than in success.
SKIPPED = {"branch_on_exit_code": {"publish"}, "launch_and_sense": {"give_up"}}


@pytest.mark.side_by_side
@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_example(case, example):
    start(case, example)
    case.trigger(shards=2)
    assert case.wait_for_run() == "success"
    expected = EXPECTED.get(example, {})
    assert {task: case.output(task)[-1] for task in expected} == expected
    others = case.airflow.sql("SELECT task_id FROM task_instance WHERE dag_id = %s AND state != 'success'", case.name)
    assert {task for (task,) in others} == SKIPPED.get(example, set())
    assert set(case.statuses()) <= {"SUCCEEDED", "FAILED", "CANCELLED"}


def start(case, example):
    folder = case.airflow.dags / f"example_{example}"
    shutil.copytree(EXAMPLES, folder, ignore=shutil.ignore_patterns("__pycache__", "*.py"))
    shutil.copy(EXAMPLES / f"{example}.py", folder)
    case.name = f"sky_{example}"
    case.airflow.wait_for_dag(case.name, f"{folder.name}/{example}.py")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_fifty_shards(new_case):
    with new_case("fifty") as case:
        start(case, "batch_inference")
        case.run_id = "fifty"
        case.trigger(shards=50)
        assert case.wait_for_run(1500) == "success"
        jobs = [job for job in case.jobs() if job["owner"]["run_id"] == "fifty"]
        assert sorted(job["owner"]["map_index"] for job in jobs) == list(range(50))
        assert {(job["status"], job["pool"]) for job in jobs} == {("SUCCEEDED", "inference")}
        assert sorted(case.output("score")) == sorted(f"scored shard-{shard}" for shard in range(50))
        assert case.raw.pools("inference") == []
