"""A model of SkyPilot's managed jobs, with the delays and the gaps that the real server has. Time is virtual."""

import asyncio
from dataclasses import dataclass, field

from airflow_sky.client.masking import Masker
from airflow_sky.client.replies import RequestForgotten
from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.errors import SkyAuthError, SkyUnavailableError
from airflow_sky.jobs.backends.base import JobBackend, Launches
from airflow_sky.jobs.model import JobState, Stage, is_final

LATENCY = 0.25  # each way
RETRY_TIMEOUT = 600


@dataclass(eq=False)
class Send:
    owner: object
    name: str
    execution: int | None  # which execution of the task sent it; None for someone else's
    late: bool = False  # it reached the server after its sender had given up on it
    reruns: int = 0  # how often it meets the controller's lock, and leaves a row behind
    done: asyncio.Future = None
    timers: list = field(default_factory=list)


@dataclass(eq=False)
class Job:
    job_id: int
    send: Send
    created_at: float
    status: str = "PENDING"
    handed_over: bool = False
    coming: bool = False  # a separate controller is about to hand it over
    doomed: bool = False  # a cancel has been sent
    ended_at: float | None = None
    recoveries: int = 0

    @property
    def live(self):
        return not is_final(self.status)


class Server:
    def __init__(self, loop, on_cancel):
        self.loop, self.on_cancel = loop, on_cancel
        self.jobs, self.requests, self.queued_cancels = [], [], []
        self.faults = []  # what becomes of the next launches
        self.sends, self.hand_over_time = [], None  # only a separate controller takes any
        self.cancels_on_record = set()
        self.down_until = self.denied_until = 0.0

    def accept(self, send, queue_time=1):
        """Rows appear before they are handed to the scheduler. The request ends after both, or with a separate
        controller in between."""

        def insert(reruns):
            job = self.add(send)
            send.timers.append(self.loop.call_later(2, *((insert, reruns - 1) if reruns else (finish, job))))

        def finish(job):
            job.coming = True
            if self.hand_over_time:
                self.loop.call_later(self.hand_over_time, hand_over, job)
            else:
                hand_over(job)
            self.requests.remove(send)
            send.done.set_result([job.job_id])

        def hand_over(job):
            job.handed_over = True
            job.status = "RUNNING" if job.live else job.status

        send.done = self.loop.create_future()
        send.timers.append(self.loop.call_later(queue_time, insert, send.reruns if self.hand_over_time else 0))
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
        self.requests, self.queued_cancels, self.cancels_on_record = [], [], set()

    def preempt(self, job, seconds):
        def recover():
            if job.status == "RECOVERING":
                job.status, job.recoveries = "RUNNING", job.recoveries + 1

        job.status = "RECOVERING"
        self.loop.call_later(seconds, recover)

    def cancel(self, job, by_us=True):
        def signal():  # the controller takes a while to notice, and until then the job looks well
            self.loop.call_later(0 if job.status == "PENDING" else 15, self.end, job, "CANCELLED")

        if by_us:
            self.on_cancel(job)
        self.cancels_on_record.add(job.job_id)
        job.doomed = True
        self.queued_cancels.append(self.loop.call_later(1, signal))

    def end(self, job, status):
        if job.live:
            job.status, job.ended_at = status, self.loop.time()


class Quiet:
    def info(self, *arguments):
        pass

    warning = error = info


class ModelBackend(JobBackend, Launches):
    """One process's view of the server."""

    hand_over_later = True
    log, mask = Quiet(), Masker()

    def __init__(self, server, execution=None, on_send=None, on_give_up=None):
        self.server, self.execution, self.on_send, self.on_give_up = server, execution, on_send, on_give_up
        self.launches = self._jobs = self

    async def states(self, job_ids):
        if self.server.loop.time() < self.server.denied_until:
            await asyncio.sleep(2 * LATENCY)
            raise SkyAuthError("HTTP 403")
        return await self._read(lambda job: job.job_id in job_ids, watching=True)

    async def search(self, text, *, mine):
        return await self._read(lambda job: text in job.send.name and (job.send.owner or not mine))

    async def live(self):
        return await self._read(lambda job: job.live)

    async def await_launches(self, key):
        while await self._call(lambda: any(send.name.endswith(key) for send in self.server.requests)):
            await asyncio.sleep(1)

    async def withdraw(self, request_id):
        await self._call(lambda: None)

    async def rows_of_launch(self, job_ids, key):
        return await self.search(key, mine=True) if self.server.hand_over_time else []

    async def is_stranded(self, job):
        return await self._call(lambda: not self.server.jobs[job.job_id - 1].coming)

    async def is_being_cancelled(self, job):
        return await self._call(lambda: job.job_id in self.server.cancels_on_record, watching=True)

    async def cancel(self, job_ids, workspace):
        await self._call(lambda: [self.server.cancel(self.server.jobs[job_id - 1]) for job_id in job_ids])

    async def submit(self, plan, owner):
        server = self.server
        await self._reach(watching=False)
        kind, seconds = server.faults.pop(0) if server.faults else ("queued", 1)
        send = Send(owner, owner.job_name(), self.execution, late=kind == "delayed", reruns=2 * (kind == "rerun"))
        server.sends.append(send)
        self.on_send(send)
        if kind == "delayed":
            server.loop.call_later(seconds, server.accept, send)
        elif kind != "never arrives":
            server.accept(send, seconds)
        await asyncio.sleep(LATENCY)
        if kind not in ("queued", "rerun"):
            raise OutcomeUnknown(kind)
        return str(server.sends.index(send))

    async def launched(self, request_id):
        job_ids = await asyncio.shield(self.server.sends[int(request_id)].done)
        await asyncio.sleep(LATENCY)
        if job_ids is None:
            raise RequestForgotten("the server has forgotten the request")
        return job_ids

    def output(self, job, stage, *, follow):
        raise AssertionError("the model's tasks have logs='off'")

    async def aclose(self):
        pass

    async def _read(self, wanted, watching=False):
        return await self._call(lambda: [_state(job) for job in self.server.jobs if wanted(job)], watching)

    async def _call(self, effect, watching=False):
        await self._reach(watching)
        result = effect()
        await asyncio.sleep(LATENCY)
        return result

    async def _reach(self, watching):
        """The client rides out 503s, 401s and lost connections for its retry_timeout."""
        left = self.server.down_until - self.server.loop.time()
        await asyncio.sleep(min(max(left, 0), RETRY_TIMEOUT) + LATENCY)
        if left > RETRY_TIMEOUT:
            if not watching:
                self.on_give_up()
            raise SkyUnavailableError("HTTP 503")


def _state(job):
    codes, started = (1,) if job.status == "FAILED" else None, job.created_at if job.handed_over else None
    stage = Stage(0, "", job.status, not job.live, exit_codes=codes, recoveries=job.recoveries, started_at=started)
    return JobState(job.job_id, job.send.name, (stage,), job.send.owner, handed_over=job.handed_over)
