"""The watchers of a cluster's jobs share one read of its table."""

import asyncio

import pytest

from airflow_sky.client.rest import RestClient
from airflow_sky.client.server import Identity, Server
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from tests.support.virtual_time import Recorder, now, run


class Cluster:
    """Each job is added at its time in `launches`, and succeeds at 300 s. The first read takes `first_read` s."""

    def __init__(self, launches, first_read=1):
        self.launches, self.first_read, self.reads = launches, first_read, []

    async def cluster_queue(self, cluster, all_users):
        self.reads.append(now())
        status = "SUCCEEDED" if now() >= 300 else "RUNNING"
        row = {"job_name": "a", "status": status, "submitted_at": 1}
        rows = [row | {"job_id": n} for n, at in self.launches.items() if at <= now()]
        await asyncio.sleep(self.first_read if len(self.reads) == 1 else 1)
        return rows

    def backend(self):
        kind = type("Client", (RestClient,), {"cluster_queue": self.cluster_queue})
        return ClusterBackend(kind(Server("http://sky.invalid"), Identity(), Recorder()), "box", False).shared()

    async def watch(self, job_id):
        await asyncio.sleep(self.launches[job_id])
        async with self.backend() as backend:
            handle = JobHandle([job_id], "a", 0)
            return (await watch_to_completion(backend, handle, WatchOptions(15, 3600, "off"), {})).status

    async def watch_all(self):
        return await asyncio.gather(*map(self.watch, self.launches))


@pytest.mark.parametrize("jobs", [3, 100])
def test_they_cost_one_call_for_each_interval(jobs):
    cluster = Cluster({n: n / 10 for n in range(1, jobs + 1)})
    assert run(cluster.watch_all()) == ["SUCCEEDED"] * jobs
    assert len([at for at in cluster.reads if 30 <= at < 285]) == pytest.approx(255 / 15, abs=1)


def test_a_slow_read_is_not_given_to_a_job_that_was_launched_after_it_began():
    assert run(Cluster({1: 0, 2: 60}, first_read=130).watch_all()) == ["SUCCEEDED"] * 2


def test_the_read_before_a_cancel_does_not_wait_for_a_slow_one():
    cluster = Cluster({1: 0}, first_read=1000)

    async def read():
        watching = asyncio.create_task(cluster.watch(1))
        await asyncio.sleep(10)
        async with cluster.backend() as backend:
            [job] = await backend.states([1])
        watching.cancel()
        return job.status, now()

    assert run(read()) == ("RUNNING", 11)
