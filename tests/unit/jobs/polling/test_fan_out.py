"""Many watchers on one loop: what they cost the server, and that none holds up another."""

import asyncio
import itertools
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server
from airflow_sky.compat.triggerer import ask_airflow
from airflow_sky.errors import SkyNotFoundError, SkyUnavailableError
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.budget import shared_log_limits
from airflow_sky.jobs.polling.schedule import EventSchedule
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.jobs import FINISHED, START, printed, row
from tests.support.virtual_time import Recorder, now, run


class Table:
    """A server whose job N ends at `ends(N)`, and which takes `delay` to answer."""

    def __init__(self, ends, delay=2):
        self.ends, self.delay, self.polls, self.down_until = ends, delay, [], 0
        self.open, self.most_open = {True: 0, False: 0}, {True: 0, False: 0}

    def backend(self, user="a", secrets=()):
        kind = type("Client", (RestClient,), {"queue": self.queue, "logs": self.logs, "events": self.events})
        return ManagedBackend(kind(Server(f"http://{id(self)}.invalid"), Identity(user), Recorder(), Masker(secrets)))

    async def queue(self, job_ids, **options):
        self.polls.append((now(), len(job_ids)))
        await asyncio.sleep(self.delay)
        if now() < self.down_until:
            raise SkyUnavailableError("HTTP 503")
        states = {n: "SUCCEEDED" if now() >= self.ends(n) else "RUNNING" for n in job_ids if n > 0}
        return {"jobs": [row(status, job_id=n, details="about hunter2") for n, status in states.items()]}

    async def events(self, job_id, limit):
        return []

    async def logs(self, job_id, follow, **options):
        self.open[follow] += 1
        self.most_open[follow] = max(self.most_open[follow], self.open[follow])
        try:
            yield START + printed(f"from {job_id}")
            await asyncio.sleep(max(3, self.ends(job_id) - now()) if follow else 3)
            yield FINISHED
        finally:
            self.open[follow] -= 1


async def watch(backend, job_id, start=0, logs="off"):
    await asyncio.sleep(start)
    async with backend.shared() as backend:
        waiting = WatchOptions(15, 3600, logs, waits_for_log_slot=True)
        await watch_to_completion(
            backend, JobHandle([job_id], "train", 0), waiting, {}, shared_log_limits(4, lambda: 0)
        )
        return now()


def together(*watchers):
    async def all_of_them():
        return await asyncio.gather(*watchers, return_exceptions=True)

    return run(all_of_them())


def test_a_thousand_jobs_that_come_and_go_cost_one_call_per_interval():
    table = Table(lambda n: 100 + n / 10)
    ended = together(*(watch(table.backend(), n, start=n / 20) for n in range(1, 1001)))
    among_many = [at for at, size in table.polls if size > 100]
    assert {round(b - a) for a, b in itertools.pairwise(among_many)} == {15}
    assert len(table.polls) <= len(among_many) + 4
    assert max(at - table.ends(n) for n, at in enumerate(ended, 1)) <= 15 + table.delay


def test_many_ids_are_split_to_fit_the_servers_command_line():
    table = Table(lambda n: 0)
    assert len(run(table.backend().states(range(1_000_001, 1_010_001)))) == 10_000
    assert [size for _, size in table.polls] == [1333] * 7 + [669]


def test_a_bad_id_a_cancel_and_a_slow_server_hold_up_nobody():
    table, slow = Table(lambda n: 40), Table(lambda n: 40, delay=500)
    first_and_cancelled = asyncio.wait_for(watch(table.backend(), 1), 1)
    results = together(
        first_and_cancelled, watch(table.backend(), -1), watch(slow.backend(), 1), watch(table.backend(), 2)
    )
    assert [type(result) for result in results[:2]] == [asyncio.TimeoutError, SkyNotFoundError]
    assert results[3] < 60 < results[2]


def test_each_watcher_keeps_its_own_log_secrets_and_identity():
    table = Table(lambda n: 100)
    table.down_until = 40
    sites = [table.backend(secrets=["hunter2"]), table.backend(), table.backend(user="b")]
    logs = [backend.log for backend in sites]
    together(*(watch(backend, n) for n, backend in enumerate(sites, 1)))
    assert [("about ***" in log.text, "about hunter2" in log.text) for log in logs] == [
        (True, False),
        *[(False, True)] * 2,
    ]
    assert all(log.text.count("HTTP 503") == 3 for log in logs)
    assert sorted(size for _, size in table.polls[:2]) == [1, 2]


def test_logs_are_rationed_and_none_is_lost():
    table = Table(lambda n: 100)
    sites = [table.backend() for _ in range(200)]
    logs = [backend.log for backend in sites]
    together(*(watch(backend, n, logs="live") for n, backend in enumerate(sites, 1)))
    assert table.most_open == {True: 4, False: 3}
    assert all(log.text.count(f"from {n}") == 1 for n, log in enumerate(logs, 1))


@pytest.mark.parametrize(("hint", "looks"), [(lambda: [{}], 10), (lambda: [], 40), (lambda: [{0: now() // 20}], 30)])
def test_a_blocking_task_reads_the_queue_when_a_hint_changes_and_now_and_then(hint, looks):
    async def ask():
        return hint()

    async def count():
        schedule = EventSchedule(15, ask)
        for seen in itertools.count():
            await schedule()
            if now() > 600:
                return seen

    assert run(count()) == pytest.approx(looks, abs=4)


def test_a_launch_waits_while_many_are_in_flight():
    client = Table(None).backend()._client

    async def in_flight(kind):
        return ["airflow-sky x"] * (4 if now() < 30 else 3)

    async def wait():
        await ManagedBackend(client).launches._wait_for_room(4)
        return now()

    client.in_flight = in_flight
    assert 30 <= run(wait()) <= 45


def test_triggers_that_start_together_go_on_a_few_at_a_time():
    class Quick(ThreadPoolExecutor):
        """The worst case: each call is answered before the loop's next turn."""

        def submit(self, call):
            future = Future()
            future.set_result(call())
            return future

    async def start():
        asyncio.get_running_loop().set_default_executor(Quick())
        turn, resumed = 0, Counter()

        async def trigger(n):
            assert await ask_airflow(str, n) == str(n)
            resumed[turn] += 1

        triggers = asyncio.gather(*map(trigger, range(1000)))
        while not triggers.done():
            turn += 1
            await asyncio.sleep(0)
        await triggers
        return resumed

    resumed = asyncio.run(start())
    assert resumed.total() == 1000
    assert max(resumed.values()) <= 32
