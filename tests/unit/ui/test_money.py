"""The pages' money when SkyPilot's answers are old, short or missing. Each sum is worked by hand."""

import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.record import JOB, TaskRecord
from airflow_sky.compat import TaskKey
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.charges import Charge, Cost
from airflow_sky.jobs.cost.usage import IDLE, WORK, Item
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.ui import costs, database, machines, render, sky, usage
from airflow_sky.ui.cache import Reading
from airflow_sky.ui.gather import Gathered
from airflow_sky.ui.lines import recorded_lines
from airflow_sky.ui.money import RANGES, money
from airflow_sky.ui.tenants import tenant_of
from tests.support.jobs import job, rental, row
from tests.support.scripted import Scripted, meter_of
from tests.support.virtual_time import run
from tests.support.web import text_of

HOUR, DAY, NOW = 3600, 86_400, time.time()
REF = BackendRef("sky", conn_type=None)
SOURCE = database.Source("dag", REF, "gpus", "model")
VIEWER = SimpleNamespace(sees_tasks=lambda dag_id: dag_id == "dag")


def line(number, ago, cost=None, status="SUCCEEDED", at=REF, state="success"):
    """The record of a job that ran for an hour, until so many hours ago."""
    end = NOW - ago * HOUR
    times = {"submitted_at": end - HOUR, "start_at": end - HOUR, "job_duration": HOUR}
    found = job(row(status, job_id=number, **times, end_at=None if status == "RUNNING" else end))
    seen = JobSnapshot.of(found, JobHandle([number], "train", 0, send_id=f"s{number}", sent_at=end - HOUR), cost)
    record = TaskRecord(JOB, at, jobs=[seen])
    return recorded_lines(TaskKey("dag", "run", "task", -1), record, [], settings.deployment(), state)[0]


def item(ago, dollars, of=None, cluster=None, purpose=WORK, **place):
    charge = Charge(NOW - (ago + 1) * HOUR, NOW - ago * HOUR, HOUR, dollars, 8, cluster, None)
    return Item(charge, purpose, of and (of.job.name, of.job.job_id), of and of.owner, "u", "u", **place)


@pytest.fixture
def answers(monkeypatch):
    """SkyPilot's last answer for each read, in place of the cache. `reads` has the reads that were asked for."""
    known = SimpleNamespace(values={}, reads={}, expired=[])

    def ask(ref, what, read, age):
        known.reads[what] = read
        return known.values.get(what, Reading(pending=True))

    monkeypatch.setattr(sky, "ask", ask)
    monkeypatch.setattr(sky, "listing", lambda ref: Reading(error="down"))
    cache = SimpleNamespace(get=lambda *_: Reading([SOURCE]), expire=known.expired.append)
    monkeypatch.setattr(sky, "cache", cache)
    monkeypatch.setattr(database, "is_missing", lambda conn_id: False)
    monkeypatch.setattr(database, "_connection", lambda conn_id: database._Connection())
    costs._wanted.clear()
    return known


def page(lines, length="7d"):
    found = Gathered({it.key: it for it in lines}, servers={REF: [SOURCE]})
    return money(found, VIEWER, RANGES[length], "dag", {})


def drawn(macro, *values):
    return str(getattr(render._environment().get_template("money.html").module, macro)(*values))


def test_a_longer_range_never_shows_less_when_skypilot_has_stopped_answering(answers):
    old, reported, newer = line(1, 100, Cost(7.0)), line(2, 5, Cost(1.0)), line(3, 1, Cost(20.0), "FAILED")
    last = usage.Usage(NOW - DAY - 3 * HOUR, [item(5, 100, reported), item(8, 50, purpose=IDLE, pool="gpus")])
    answers.values["usage"] = Reading(last, NOW - 3 * HOUR, "down")
    totals = [page([old, reported, newer], it).total for it in RANGES]
    assert [(round(it["cost"]), it["jobs"]) for it in totals] == [(170, 2), (177, 3), (177, 3), (177, 3)]


def test_an_answer_is_read_again_for_a_longer_range_and_serves_a_shorter_one(answers):
    answers.values["usage"] = Reading(usage.Usage(NOW - 7 * DAY - 1, [item(30, 9, job := line(1, 30))]), NOW)
    assert ([page([job], it).total["cost"] for it in ("24h", "7d")], answers.expired) == ([0, 9], [])
    assert (page([job], "30d").total["cost"], answers.expired) == (9, [(REF, "usage")])


def test_a_viewer_sees_the_idle_time_only_of_what_their_dags_use(answers):
    idle = [item(1, 2**at, purpose=IDLE, **it) for at, it in enumerate([{"pool": "gpus"}, {"pool": "theirs"}])]
    idle += [item(1, 2**at, cluster=it, purpose=IDLE) for at, it in enumerate(["box", "theirs"], 2)]
    served = [item(1, 2**at, service=it) for at, it in enumerate(["model", "theirs"], 4)]
    answers.values["usage"] = Reading(usage.Usage(0, idle + served), NOW)
    assert page([line(1, 1, at=replace(REF, cluster="box"))]).total["cost"] == 1 + 4 + 16


def test_the_amounts_are_in_the_text(answers):
    worked, failed = line(1, 3), line(2, 2)
    lost = replace(item(2, 20, failed), purpose="failed")
    idle = item(1, 30, purpose=IDLE, pool="gpus")
    idle = replace(idle, charge=replace(idle.charge, is_estimate=True))
    answers.values["usage"] = Reading(usage.Usage(0, [item(3, 50, worked), lost, idle]), NOW)
    tiles, chart = (text_of(drawn(it, page([worked, failed]))) for it in ("tiles", "chart"))
    assert re.search(r"Cost ~\$100.00 .* Lost \$20.00 20%.* Idle ~\$30.00", tiles)
    assert chart.endswith("dag $70.00 (idle pool workers) ~$30.00")


def test_a_skylets_jobs_are_counted_with_an_unknown_cost(answers):
    shown = page([line(number, 1, Cost(), at=BackendRef("node", conn_type="skylet")) for number in (1, 2)])
    assert re.search("Cost unknown .* in 2 jobs", text_of(drawn("tiles", shown)))
    assert not shown.is_recorded


def test_a_run_shows_what_its_pool_has_cost_during_it_and_since(answers, monkeypatch):
    monkeypatch.setattr(database, "sources", lambda *_: [SOURCE])
    monkeypatch.setattr(database, "run_times", lambda *_: (NOW - 5 * HOUR, NOW - 2.5 * HOUR))
    used = [item(4, 1, line(1, 4), pool="gpus"), *(item(it, 28, purpose=IDLE, pool="gpus") for it in (9, 3, 2, 0))]
    answers.values["usage"] = Reading(usage.Usage(0, [*used, item(3, 5, service="model")]), NOW)
    table = text_of(drawn("machines_table", machines.machines_of(VIEWER, "dag", "run"), NOW))
    assert "Pool gpus $43.00 $42.00 $42.00 Service model $5.00 \N{EN DASH} \N{EN DASH}" in table
    answers.values["usage"] = Reading(error="down")
    assert "has not yet said" in drawn("machines_table", machines.machines_of(VIEWER, "dag", "run"), NOW)


def answer(answers, report):
    meter = meter_of(ManagedBackend(Scripted({"/cost_report": report}).client()))
    answers.values["costs"] = Reading(run(answers.reads["costs"](OpenConnection(meter.jobs, meter))), NOW)


@pytest.mark.parametrize("recorded", [None, Cost(), Cost(3.0, True, is_open=True)])
@pytest.mark.parametrize("cluster", [None, "own"], ids=["managed", "its cluster has gone"])
def test_a_cost_that_is_unknown_or_was_still_growing_is_asked_for_again(answers, recorded, cluster):
    lines = [line(7, 1, recorded, at=replace(REF, cluster=cluster, down=bool(cluster))), line(8, 1, Cost(2.0))]
    assert [it.cost for it in costs.with_costs(lines)[0]] == [recorded, Cost(2.0)]
    answer(answers, [rental(cluster or "stage0-7", int(NOW) - 2 * HOUR + 1, int(NOW) - HOUR + 1, 80)])
    assert [(it.cost.dollars, it.cost.is_estimate) for it in costs.with_costs(lines)[0]] == [(80, False), (2, False)]


def test_a_record_does_not_choose_the_connection_that_is_asked(answers):
    costs.with_costs([line(7, 1, Cost(), at=BackendRef("another team's"))])
    assert answers.reads == {}


@pytest.mark.parametrize(("seconds", "meanwhile"), [(1800, (40, True)), (0, None)])
def test_a_running_cost_is_not_shown_as_the_final_one(answers, seconds, meanwhile):
    running, ended = (replace(line(7, 0, status=it), ref=REF) for it in ("RUNNING", "SUCCEEDED"))
    costs.with_costs([running])
    answer(answers, [rental("stage0-7", NOW - HOUR, NOW - HOUR + seconds, 80)])
    [shown], _ = costs.with_costs([ended])
    assert (shown.cost and (shown.cost.dollars, shown.cost.is_estimate), answers.expired) == (
        meanwhile,
        [(REF, "costs")],
    )
    answer(answers, [rental("stage0-7", NOW - HOUR, NOW, 80)])
    [shown], _ = costs.with_costs([ended])
    assert (shown.cost.dollars, shown.cost.is_estimate) == (80, False)


def test_a_clusters_job_whose_task_has_failed_unseen_is_lost():
    each = (line(1, 1, status="RUNNING", at=replace(REF, cluster="own"), state=it) for it in ("failed", "deferred"))
    assert [tenant_of(it).job.status for it in each] == ["CANCELLED", "RUNNING"]
