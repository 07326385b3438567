"""A model of SkyPilot's managed jobs, with the delays and the gaps that the real server has. Time is virtual."""

import asyncio
from dataclasses import dataclass, field

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Unclear
from airflow_sky.jobs.model import JobState, Stage, is_final

LATENCY = 0.25  # each way


@dataclass(eq=False)
class Send:
    owner: object
    name: str
    execution: int | None  # which execution of the task sent it; None for someone else's
    late: bool = False  # it reached the server after its sender had given up on it
    done: asyncio.Future = None
    timers: list = field(default_factory=list)


@dataclass(eq=False)
class Job:
    job_id: int
    send: Send
    created_at: float
    status: str = "PENDING"
    handed_over: bool = False
    doomed: bool = False  # a cancel has been sent
    ended_at: float | None = None

    @property
    def live(self):
        return not is_final(self.status)


class Server:
    def __init__(self, loop, on_cancel):
        self.loop, self.on_cancel = loop, on_cancel
        self.jobs, self.requests, self.queued_cancels = [], [], []
        self.faults = []  # what becomes of the next launches

    def accept(self, send, queue_time=1):
        """Rows appear before they are handed to the scheduler, and the request ends after both."""

        def insert():
            job = self.add(send)
            send.timers.append(self.loop.call_later(2, hand_over, job))

        def hand_over(job):
            job.handed_over = True
            job.status = "RUNNING" if job.live else job.status
            self.requests.remove(send)
            send.done.set_result([job.job_id])

        send.done = self.loop.create_future()
        send.timers.append(self.loop.call_later(queue_time, insert))
        self.requests.append(send)

    def add(self, send, **state):
        self.jobs.append(Job(len(self.jobs) + 1, send, self.loop.time(), **state))
        return self.jobs[-1]

    def restart(self):
        for send in self.requests:
            for timer in send.timers:
                timer.cancel()
            send.done.set_result(None)
        for timer in self.queued_cancels:
            timer.cancel()
        self.requests, self.queued_cancels = [], []

    def cancel(self, job):
        def signal():  # the controller takes a while to notice, and until then the job looks well
            self.loop.call_later(0 if job.status == "PENDING" else 15, self.end, job, "CANCELLED")

        self.on_cancel(job)
        job.doomed = True
        self.queued_cancels.append(self.loop.call_later(1, signal))

    def end(self, job, status):
        if job.live:
            job.status, job.ended_at = status, self.loop.time()


class Quiet:
    def info(self, *arguments):
        pass

    warning = error = info


class ModelSite:
    """One process's view of the server, as both a `Site` and a `Sender`."""

    managed, workspace, digest = True, None, "spec"
    log, mask = Quiet(), Masker()

    def __init__(self, server, execution=None, on_send=None):
        self.server, self.execution, self.on_send = server, execution, on_send
        self.name = None

    async def states(self, job_ids):
        return await self._read(lambda job: job.job_id in job_ids)

    async def search(self, text, *, mine):
        return await self._read(lambda job: text in job.send.name)

    async def live(self, pool=None):
        return await self._read(lambda job: job.live)

    async def in_flight(self, key):
        return await self._call(lambda: any(send.name.endswith(key) for send in self.server.requests))

    async def cancel(self, job_ids, workspace):
        await self._call(lambda: [self.server.cancel(self.server.jobs[job_id - 1]) for job_id in job_ids])

    async def submit(self, owner):
        server = self.server
        await asyncio.sleep(LATENCY)
        kind, seconds = server.faults.pop(0) if server.faults else ("queued", 1)
        send = Send(owner, self.name, self.execution, late=kind == "delayed")
        self.on_send(send)
        if kind == "delayed":
            server.loop.call_later(seconds, server.accept, send)
        elif kind != "never arrives":
            server.accept(send, seconds)
        await asyncio.sleep(LATENCY)
        if kind != "queued":
            raise Unclear(kind)
        return send

    async def finish(self, send):
        job_ids = await asyncio.shield(send.done)
        await asyncio.sleep(LATENCY)
        if job_ids is None:
            raise Unclear("the server has forgotten the request")
        return job_ids

    def url(self, job_id):
        return None

    async def aclose(self):
        pass

    async def _read(self, wanted):
        return await self._call(lambda: [_state(job) for job in self.server.jobs if wanted(job)])

    async def _call(self, effect):
        await asyncio.sleep(LATENCY)
        result = effect()
        await asyncio.sleep(LATENCY)
        return result


def _state(job):
    stage = Stage(0, "", job.status, not job.live, exit_codes=(1,) if job.status == "FAILED" else None)
    return JobState(job.job_id, job.send.name, (stage,), job.send.owner, handed_over=job.handed_over)
