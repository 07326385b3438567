"""A job's script keeps the metrics that its program prints in the store."""

import pytest

from airflow_sky.metrics.reports import read_report
from airflow_sky.remote.transfer import Transfer
from airflow_sky.spec.files import Metrics
from tests.support.waiting import wait_for


def says(step, loss, name="loss"):
    return f"""echo '::sky-metric::{{"step": {step}, "{name}": {loss}}}'"""


@pytest.fixture
def metrics(node):
    return Metrics(node.place(node.store.url) / "metrics", 7, (1.0, 0))


@pytest.fixture
def report(opened, metrics):
    return lambda: read_report(Transfer(opened, 0, print), metrics.folder, 7)


@pytest.mark.parametrize("kind", ["disk", "s3", pytest.param("gcs", marks=pytest.mark.full)])
def test_metrics_are_there_while_the_program_runs_and_after_it_has_failed(node, metrics, report):
    bar = "printf '\\r 40%%|####| 4/10 ' >&2"
    with node.paused(
        f"set -x; {says(1, 0.9)}; {bar}; {says(2, 'nan')}; set +x",
        f"{says(3, 0.5)} | tr -d '\\n'; exit 3",
        metrics=metrics,
    ) as job:
        wait_for(lambda: report() and report().history.last_values == {"step": 2, "loss": None}, "the report")
        assert not report().has_ended
    assert (job.returncode, report().has_ended) == (3, True)
    assert [it[:2] for it in report().history.curves["loss"].points] == [(1, 0.9), (2, None), (3, 0.5)]


def test_a_second_start_goes_on_from_the_first(node, metrics, report):
    node.run("; ".join(says(it, 9) for it in (1, 2, 3)), metrics=metrics)
    node.run(says(2, 1), metrics=metrics)
    history = report().history
    assert ([it[:2] for it in history.curves["loss"].points], history.recoveries) == ([(1, 9), (2, 1)], [2])


@pytest.mark.parametrize("env", [{"SKYPILOT_NODE_RANK": "1"}, {"SKYPILOT_JOB_RANK": "1"}])
def test_another_rank_reports_nothing_however_much_it_prints(node, metrics, report, env):
    said = node.run(f"for _ in $(seq 5000); do {says(1, 1)}; done", metrics=metrics, env=env)
    assert (len(said.splitlines()), report()) == (5000, None)


def test_a_secret_stays_out_of_the_store(node, metrics, report):
    node.run(
        f"{says(1, 2, 'of hf_abcdef')}; {says(1, 3)}", metrics=metrics, secret_names=["KEY"], env={"KEY": "hf_abcdef"}
    )
    assert report().history.last_values == {"step": 1, "loss": 3}


def test_a_store_that_cannot_be_written_fails_nothing(node, metrics):
    said = node.run(says(1, 1), metrics=metrics, landmark=str(node.folder / "unmounted"), keeps_result=False)
    assert "the last metrics are only in the log, as the store cannot be written: this node has no folder" in said
