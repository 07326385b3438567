"""The index that follows many names with two calls gives what a search for each name would."""

import random

import pytest

from airflow_sky.client.replies import ControllerIdle
from airflow_sky.jobs.polling.names import NameIndex
from tests.support.jobs import job, row
from tests.support.virtual_time import run


class Table:
    workspace = None

    def __init__(self):
        self.jobs, self.calls, self.is_idle = {}, 0, False

    def put(self, job_id, name, status="RUNNING", **values):
        self.jobs[job_id] = job(row(status, job_id=job_id, job_name=name, **values))

    def _where(self, condition, wakes=True):
        self.calls += 1
        if self.is_idle and not wakes:
            raise ControllerIdle("stopped")
        return [it for _, it in sorted(self.jobs.items()) if condition(it)]

    async def states(self, job_ids):
        return self._where(lambda it: it.job_id in job_ids)

    async def search(self, text, *, mine):
        return self._where(lambda it: text in it.name)

    async def newest(self, count):
        return self._where(lambda it: True, wakes=False)[-count:]

    async def newer_than(self, job_id):
        return self._where(lambda it: it.job_id > job_id, wakes=False)


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_search_for_each_name(seed):
    chance, table = random.Random(seed), Table()
    index, names, late = NameIndex(table), [f"nightly-{n}" for n in range(30)], []
    for _ in range(40):
        for job_id in late:
            table.put(job_id, chance.choice(names))
        first = max([*table.jobs, 0]) + 1
        new = list(range(first, first + chance.choice([0, 1, 5, 80])))
        late = new[-3:-1]  # their launches are slower than that of a higher id
        for job_id in set(new) - set(late):
            table.put(job_id, chance.choice([*names, "other", "nightly-1-b"]))
        for it in chance.sample(list(table.jobs.values()), len(table.jobs) // 10):
            table.put(it.job_id, it.name, "SUCCEEDED")
        if chance.random() < 0.05:
            table.jobs, late = {}, []
            table.put(1, f"after the rebuild {first}")
        table.is_idle = chance.random() < 0.1
        asked = chance.sample(names, chance.choice([1, 3, 29, 30]))
        found = run(index.read(asked))
        everyones = [it for _, it in sorted(table.jobs.items())]
        assert found == {name: [it for it in everyones if it.name == name][-20:] for name in asked}


def test_three_hundred_names_cost_two_calls():
    table, names = Table(), [f"shard-{n}" for n in range(300)]
    for job_id, name in enumerate(names, 1):
        table.put(job_id, name)
    index = NameIndex(table)
    for _ in range(3):
        table.calls = 0
        assert (len(run(index.read(names))["shard-7"]), table.calls) == (1, 2)


def test_a_job_that_was_being_cleaned_up_is_read_again_however_long_ago():
    table, names = Table(), ["train", "a", "b"]
    table.put(1, "train", "SUCCEEDED", schedule_state="ALIVE")
    table.put(500, "other")
    run((index := NameIndex(table)).read(names))
    table.put(1, "train", "FAILED_CONTROLLER")
    assert run(index.read(names))["train"][0].status == "FAILED_CONTROLLER"


def test_another_workspaces_job_is_not_found():
    table = Table()
    table.workspace = "ours"
    table.put(1, "train", workspace="ours")
    table.put(2, "train", workspace="theirs")
    assert [it.job_id for it in run(NameIndex(table).read(["train", "a", "b"]))["train"]] == [1]
