"""`max_run_cost` with several processes, against a server that counts its calls."""

import asyncio
import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_sky.budget import launches, ledger
from airflow_sky.budget.limit import RunBudget
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.meter import Meter
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.model import Spec
from tests.support import virtual_time
from tests.support.jobs import row
from tests.support.scripted import Failed, Scripted

BEGAN = 1_800_000_000.0
OWNER = Owner("", "dag", "run", "trial", 0, BEGAN, 0, 1, sent_at=BEGAN)
PLAN = LaunchPlan(Spec({}, [{"resources": {"accelerators": "L4:1"}}]))


class World:
    """Each job has a machine of its own for a dollar a second, from the run's start until its `end`."""

    def __init__(self):
        self.jobs, self.variables, self.is_down, self.log = [], {}, False, virtual_time.Recorder()
        self.server = Scripted({"/jobs/queue/v2": self._queue, "/cost_report": self._report})

    def add(self, count=1, end=None, **owner):
        self.jobs += [(replace(OWNER, **owner), end)] * count

    def meter(self, cluster=None):
        client = self.server.client()
        return Meter(client, ClusterBackend(client, cluster) if cluster else ManagedBackend(client), {"L4": 3600})

    async def ask(self, call):
        return call()

    async def watch(self, dollars, count=1):
        """Return the seconds since the run's start at which `count` tasks of one process learn of the budget."""
        store, woken = SimpleNamespace(ask=self.ask), asyncio.Event()
        limits = [
            RunBudget(dollars, OWNER, JobHandle([1], "", 0), self.meter(), None, store, 15, self.log)
            for _ in range(count)
        ]
        for limit in limits:
            limit.join(woken.set)
        await woken.wait()
        assert all([await it.update([]) for it in limits])
        for limit in limits:
            limit.leave()
        return virtual_time.now()

    async def launch(self, dollars, cluster=None):
        await launches.require_budget(self.meter(cluster), PLAN, OWNER, dollars, 15, self.ask)

    def calls(self):
        return len(self.server.sent("/jobs/queue/v2")) + len(self.server.sent("/cost_report"))

    def _queue(self, body):
        if self.is_down:
            raise Failed("RuntimeError", "it is down")
        rows = [
            row("SUCCEEDED" if end else "RUNNING", job_id=at, task_name="t", metadata=owner.to_metadata())
            | {"submitted_at": owner.sent_at, "start_at": owner.sent_at, "end_at": end and BEGAN + end}
            for at, (owner, end) in enumerate(self.jobs, 1)
            if at in (body.get("job_ids") or [at])
        ][::-1]
        first = (body.get("page", 1) - 1) * (limit := body.get("limit") or len(rows))
        return {"jobs": rows[first : first + limit]}

    def _report(self, body):
        seconds = {f"t-{at}": (end or time.time() - BEGAN, end) for at, (_, end) in enumerate(self.jobs, 1)}
        return [
            {"name": name, "usage_intervals": [(BEGAN, end and BEGAN + end)], "duration": used, "total_cost": used}
            for name, (used, end) in seconds.items()
            if name in body["cluster_names"]
        ]


@pytest.fixture
def world(monkeypatch):
    world = World()
    variables = SimpleNamespace(set=lambda name, value, about: world.variables.update({name: value}))
    world.airflow = SimpleNamespace(variable=world.variables.get, variables=variables)
    monkeypatch.setattr(ledger, "from_a_task", lambda: world.airflow)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: BEGAN + virtual_time.now() if asyncio._get_running_loop() else real())
    return world


def test_it_counts_all_tasks_and_tries_of_the_run_and_no_others(world):
    world.add(500, run_id="earlier", sent_at=BEGAN - 9000)
    world.add(end=100, task_id="prepare")
    world.add(end=50, try_number=1)
    world.add(2, try_number=2)
    world.add(300, run_id="beside")
    world.add(run_started=BEGAN - 5)  # from before a clear
    assert virtual_time.run(world.watch(150 + 2 * 500)) == pytest.approx(500, abs=3)


def test_a_thousand_jobs_take_as_few_calls_as_two_hundred(world):
    world.add(1000)
    assert virtual_time.run(world.watch(1000 * 300, count=1000)) == pytest.approx(300, abs=3)
    assert world.calls() <= 3 * (300 / 30 + 2) + 6


def test_launches_use_the_reading_of_another_process_until_the_budget_is_near(world):
    world.add(10)

    async def launch_each_second():
        for _ in range(60):
            try:
                await world.launch(455)
            except SkyConfigError as error:
                return virtual_time.now(), str(error)
            await asyncio.sleep(1)

    refused_at, error = virtual_time.run(launch_each_second())
    assert (45.5 <= refused_at < 48, "reaches max_run_cost ($455.00), so no job is launched" in error) == (True, True)
    assert world.calls() <= 2 * 4


def test_what_a_clusters_job_has_cost_is_remembered_without_skypilot(world):
    launches.report_cluster_job(OWNER, JobHandle([1], "", 0, send_id="gone"), 70, world.log)
    world.add()
    assert virtual_time.run(world.watch(100)) == pytest.approx(30, abs=3)


def test_in_an_outage_nothing_is_cancelled_or_launched(world):
    world.add()

    async def outage():
        watching = asyncio.create_task(world.watch(100))
        await asyncio.sleep(20)
        world.is_down = True
        await asyncio.sleep(600)
        with pytest.raises(SkyError, match="it is down"):
            await world.launch(100)
        assert not watching.done()
        world.is_down = False
        return await watching

    assert 620 <= virtual_time.run(outage()) < 700


def test_two_addresses_of_one_server_count_a_job_once(world):
    world.add(end=60)
    for url in ("http://sky.invalid", "http://alias.invalid"):
        meter = Meter(client := world.server.client(url=url), ManagedBackend(client), {"L4": 1})
        virtual_time.run(launches.require_budget(meter, PLAN, OWNER, 100, 15, world.ask))
    assert ledger.exchange(OWNER, ledger.RunCosts()).dollars == 60


def test_a_ledger_that_cannot_be_read_is_not_written_and_allows_no_launch(world):
    world.airflow.variable = lambda name: 1 / 0
    with pytest.raises(SkyError, match="Variable for the run's cost cannot be read"):
        virtual_time.run(world.launch(100))
    assert world.variables == {}


def test_if_it_cannot_be_written_managed_jobs_are_still_limited_and_a_clusters_job_is_refused(world):
    world.airflow.variables.set = lambda *_: 1 / 0
    world.add()
    virtual_time.run(world.launch(100))
    assert virtual_time.run(world.watch(100)) == pytest.approx(100, abs=3)
    with pytest.raises(SkyError, match="Variable for the run's cost cannot be written"):
        virtual_time.run(world.launch(100, cluster="warm"))


def test_the_ledger_keeps_the_newest_runs_and_passes_over_what_is_damaged(world):
    for number in range(70):
        ledger.exchange(replace(OWNER, run_id=str(number)), ledger.RunCosts({"a": ledger.Spent(1, 0, number)}))
    [(name, value)] = world.variables.items()
    assert len(json.loads(value)) == 64
    world.variables[name] = json.dumps(json.loads(value) | {"edited": {"sources": 3}})
    assert [ledger.exchange(replace(OWNER, run_id=it), ledger.RunCosts()).dollars for it in ("0", "69")] == [0, 1]
