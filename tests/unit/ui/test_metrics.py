"""The charts of a task's tab, and a run's trials."""

import json
import re
from types import SimpleNamespace

import pytest
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel

from airflow_sky.airflow_api.record import JOB, FilesRecord, TaskRecord
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.remote.curves import History
from airflow_sky.remote.reporting import Report, Start, new_file
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import Disk
from airflow_sky.spec.files import StopRule
from airflow_sky.store.planning import metrics_of
from airflow_sky.ui import store, trials
from airflow_sky.ui.charts import chart
from tests.support.pages import TASK, Pages, Viewer
from tests.support.web import HOSTILE


def history_of(losses, name="loss"):
    history = History()
    for step, loss in enumerate(losses, 1):
        history.take(json.dumps({"step": step, name: loss}), lambda text: False)
    return history


@pytest.fixture
def pages(monkeypatch, tmp_path):
    pages = Pages(monkeypatch)
    monkeypatch.setattr(trials, "create_session", pages._session)
    monkeypatch.setattr(store, "Connector", lambda ref: SimpleNamespace(store_url=lambda: f"file://{tmp_path}"))

    def add_trial(index, history, state="deferred", max_tries=0, rule=None, **summary):
        """One that has not ended has its history in the store."""
        key = TASK._replace(map_index=index)
        owner, options = Owner("tests", *key, 1.0, max_tries, 1), WatchOptions(15, 60, limits=Limits(stop_early=rule))
        pages.add_task(key, state=state, max_run_cost="40.0")
        with pages._session() as session:
            session.query(TaskInstance).filter_by(map_index=index).update({"max_tries": max_tries})
        files = FilesRecord("file:///elsewhere", "", 1, metrics="file:///elsewhere")
        pages.record(TaskRecord(JOB, BackendRef("sky"), owner, files=files, options=options), key=key)
        xcoms = {"summary": {"arguments": {"envs": {"RATE": f"{10.0**-index:g}", "SAME": "1"}}, **summary}}
        if state == "deferred":
            place = new_file(metrics_of(StoreUrl("file", "", str(tmp_path)), owner) / index)
            Disk().write(place.key, Report(Start(1.0, 1, 0, 0, 0, ""), history, False, 0).encode())
        else:
            xcoms["_sky_metrics"] = {"format": 1, "attempts": {"0/0": history.encode()}, "is_final": True}
        for name, value in xcoms.items():
            pages._put(XComModel, **key._asdict(), key=name, value=value, dag_run_id=hash(key.run_id))
        return key

    pages.add_trial = add_trial
    return pages


def test_nan_is_a_gap_and_a_point_on_its_own_is_a_dot():
    [trace] = chart("loss", [("", 0, history_of([4, 3, None, 2, None, 0]).curves["loss"])]).traces
    assert trace.path == "M0 0h0L200 250M600 500h0M1000 1000h0"


@pytest.mark.parametrize("losses", [[1], [None], [0, 0], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [1, 1e9, 2] * 400])
def test_any_curve_stays_inside_its_chart(losses):
    drawn = chart("loss", [("", 0, history_of(losses).curves["loss"])], [0, 1, 1e9])
    assert all(0 <= int(it) <= 1000 for it in re.findall(r"-?\d+", drawn.traces[0].path + drawn.band))
    assert len(json.dumps(drawn.ticks, allow_nan=False)) > 2


def test_a_tab_draws_from_the_connections_store_and_names_stay_text(pages):
    history = history_of([3, 2], HOSTILE)
    history.recoveries = [2]
    key = pages.add_trial(0, history)
    assert f"Recovery or retry {HOSTILE} 2 " in pages.tab(key)
    assert ("<img" in pages.html, 'class="recovery' in pages.html) == (False, True)
    (viewer := Viewer()).sees_xcoms = lambda dag_id: False
    assert "Metrics" not in pages.tab(key, viewer=viewer)


def test_a_cleared_trial_does_not_show_its_old_curve(pages):
    assert "Metrics" not in pages.tab(pages.add_trial(0, history_of([3, 2]), max_tries=1))
    assert "Trials" not in pages.run()


def test_a_runs_trials_are_overlaid_and_sorted(pages):
    rule, stopped = StopRule("loss", "min", 1), {"step": 2, "reason": "It was worse."}
    key = pages.add_trial(0, history_of([9, 8]), "skipped", rule=rule, status="SKIPPED", stopped=stopped)
    pages.add_trial(1, history_of([3, 2, 1]), "success", rule=rule, status="SUCCEEDED", cached=True)
    pages.add_trial(2, history_of([5, None]), rule=rule)
    pages.add_trial(10, history_of([5, 4]), rule=rule)
    text = pages.run()
    assert (
        "Trial RATE loss step Status Cost 1 0.1 1 3 SUCCEEDED from the cache $0.00 10 1e-10 4 2 PENDING - "
        "0 1 8 2 STOPPED at step 2 - 2 0.01 NaN 2 PENDING -"
    ) in text.replace("\N{EN DASH}", "-")
    assert (pages.html.count('class="trace'), "max_run_cost $0.00 of $40.00" in text) == (4, True)
    for sort, order in (("argument.RATE", [10, 2, 1, 0]), ("-metric.loss", [0, 10, 1, 2]), ("index", [0, 1, 2, 10])):
        pages.run(sort)
        assert list(map(int, re.findall(r'id="trial-train-(\d+)"', pages.html))) == order
    assert "stop_early has stopped this trial. It was worse." in pages.tab(key)


def test_what_users_write_in_xcom_breaks_no_page(pages):
    key = pages.add_trial(
        0, history_of([1]), "skipped", arguments=[1], status={"a": HOSTILE}, stopped={"step": [HOSTILE]}
    )
    pages.add_trial(1, history_of([2]), "success", arguments={HOSTILE: HOSTILE}, stopped=3)
    assert (HOSTILE in pages.run(), "<img" in pages.html) == (True, False)
    for junk in ("text", {"format": 1, "attempts": {"x": 1, "²/1": 1, "0/0": {"curves": 1}}}):
        pages._put(XComModel, **key._asdict(), key="_sky_metrics", value=junk, dag_run_id=hash(key.run_id))
        assert "Metrics" not in pages.tab(key)
