"""Metrics in a job's log: what is taken, what is shown, and what a followed log passes on while the job runs."""

import time

from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.metrics import joined
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import FINISHED, START, PlaybackBackend, job, printed, row
from tests.support.virtual_time import run

RUNNING, DONE = job(row("RUNNING")), job(row("SUCCEEDED"))


def says(step, loss, name="loss"):
    return f'::sky-metric::{{"step": {step}, "{name}": {loss}}}'


def watched(backend, logs="final", **options):
    watch = watch_to_completion(
        backend, JobHandle([7], "train", time.time()), WatchOptions(10, 60, logs), {}, **options
    )
    return joined(run(watch).metrics)


def test_lines_of_metrics_are_hidden_and_bad_ones_get_one_warning():
    after_a_bar, bad = f" 40%|####| 4/10 {says(2, 2)}", ["::sky-metric::{oops", "::sky-metric::[]"]
    lines = [f"+ echo '{says(1, 1)}'", says(1, 1), after_a_bar, *bad, says(3, 3, "of hf_planted_secret")]
    others = f"(worker1, rank=1, pid=7, ip=10.0.0.2) {says(9, 9)}\n"
    backend = PlaybackBackend([DONE], [[START, printed(*lines), others, FINISHED]], ["hf_planted_secret"])
    assert watched(backend).last_values == {"step": 2, "loss": 2}
    assert backend.shown == [lines[0], after_a_bar, *bad, says(3, 3, "of ***")]
    assert backend.log.text.count("A line of metrics is not taken whole") == 1


def test_a_followed_log_is_passed_on_and_a_line_that_is_read_twice_counts_once():
    told, counted = [], '::sky-metric::{"loss": 5}'

    async def on_metrics(attempts):
        told.append(joined(attempts).last_values)

    streams = [[START, printed(counted, counted)], *[[START, printed(counted, counted, counted), FINISHED]] * 9]
    history = watched(PlaybackBackend([RUNNING] * 40 + [DONE], streams), "live", on_metrics=on_metrics)
    assert told == [{"step": 2, "loss": 5}, {"step": 3, "loss": 5}]
    assert [it.step for it in history.curves["loss"].points] == [1, 2, 3]
