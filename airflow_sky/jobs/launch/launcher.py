"""Launches once: however a try dies and whatever replies are lost, a task instance has one live job.

Nothing here depends on what Airflow stored. The backend's own job table says what earlier launch requests and tries
have done.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import anyio

from airflow_sky.client.patience import answer_within
from airflow_sky.client.replies import RequestForgotten, RequestLost
from airflow_sky.client.retry import OutcomeUnknown, note_retry
from airflow_sky.client.transport import SLOW_REQUEST
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError, SkyUnavailableError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cancel import cancel_and_confirm, send_cancel
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.submissions import Submission, live_jobs, submissions_of
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Fingerprint, Owner, masks_digest
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.stored import Stored
from airflow_sky.spec.model import same_digest

T = TypeVar("T")
Adjust = Callable[[], Awaitable[LaunchPlan]]

_SHOWS_WITHIN = 1.0  # a launch request that was cut off shows on the server within this time
_FIRST_PAUSE, _LONGEST_PAUSE = 3.0, 60.0  # after an unclear launch request: it can reach the server after it failed
_OLD_SERVER_LIVES, _OLD_SERVER_POLL = 75.0, 5.0  # one that is being replaced goes on with its requests for a minute
_CHECK_TIME = 120.0
_QUICK_LAUNCH = 3.0
_MOST_LOST = 3  # slow launches that may be lost before the try gives up


class Superseded(SkyError):
    """Raised when a later try of the task has launched. This process is a leftover, and must touch nothing."""


@dataclass(frozen=True)
class LaunchState(Stored):
    """How far a try has got with its launch."""

    name: str = ""
    spec_hash: str = ""
    in_doubt: bool = False  # there may be a job that SkyPilot has not reported to us
    woken: bool = False
    wake_id: str | None = None  # the request for that
    had_lost_nodes: bool = False
    lost: int = 0  # launches that were lost while the task was deferred
    cancelled: list[int] = field(default_factory=list)
    request_id: str | None = None  # the launch request that SkyPilot has accepted, and that we have not seen end
    send_id: str = ""
    sent_at: float | None = None
    fallback: str | None = None
    fingerprint: Fingerprint | None = None  # of the plan, and once that is sent, of what was sent
    time_limit: float | None = None
    deadline: float | None = None  # when that runs out, in seconds since the epoch

    def timeout(self) -> SkyTimeoutError:
        """Return the error for a launch that has run out of time."""
        return SkyTimeoutError(f"Job {self.name} was not launched within start_timeout ({self.time_limit:g} s).")


class StillLaunching(Exception):
    """Raised when a launch is slow and the task may defer.

    Wait until no launch of the task is in flight, then call `Launcher.resume` on a launcher that has ``state``.
    """

    def __init__(self, state: LaunchState) -> None:
        super().__init__()
        self.state = state


class Launcher:
    """Launches a try's jobs or attaches to earlier ones, and cancels the task instance's other jobs.

    :param patience: Seconds for which launch requests may keep ending in doubt. A slow launch has no such limit.
    :param may_defer: Raise `StillLaunching` in place of a long wait.
    """

    def __init__(
        self,
        backend: JobBackend,
        owner: Owner,
        patience: float,
        state: LaunchState | None = None,
        may_defer: bool = False,
    ) -> None:
        self._backend, self._owner, self._patience, self._may_defer = backend, owner, patience, may_defer
        self.key, self.state = owner.key, state or LaunchState(in_doubt=owner.try_number > 1)
        self._sending = self.state.request_id is not None

    @property
    def may_have_launched(self) -> bool:
        return self.state.in_doubt or self._sending

    async def launch(
        self, plan: LaunchPlan, time_limit: float | None = None, adjust: Adjust | None = None
    ) -> JobHandle:
        """Return the jobs that this try is responsible for. Launch them unless an earlier request has.

        ``adjust`` gives the plan to send, once all earlier jobs have ended.
        """
        self.state = replace(self._state_for(plan), time_limit=time_limit)
        give_up_at, pause = None, _FIRST_PAUSE
        while True:
            if self.state.in_doubt and (handle := await self._adopt_or_cancel()):
                return handle
            try:
                await self._submit((await adjust() if adjust else plan).for_one_launch())
                return await self._finish()
            except OutcomeUnknown as error:
                give_up_at = give_up_at or anyio.current_time() + self._patience
                late = anyio.current_time() > give_up_at
                await self._await_unclear_request(error, 0 if late else pause)
                if late:
                    raise SkyUnavailableError(f"No launch was confirmed in {self._patience:g} s: {error}.") from None
            pause = min(pause * 2, _LONGEST_PAUSE)
            note_retry()

    async def attach(self, plan: LaunchPlan) -> JobHandle | None:
        """Return an earlier try's jobs if this try can go on with them. Nothing is launched."""
        self.state = self._state_for(plan)
        return await self._adopt_or_cancel()

    async def resume(self) -> JobHandle | None:
        """Go on after `StillLaunching`. None means that there is no job yet, and that `launch` is next."""
        if self.state.deadline is not None:  # the time spent waiting for a worker is not SkyPilot's
            self.state = replace(self.state, deadline=max(self.state.deadline, time.time() + SLOW_REQUEST))
        if self.state.request_id is not None:
            try:
                return await self._finish()
            except OutcomeUnknown as error:
                self.state = replace(self.state, lost=self.state.lost + 1)
                await self._await_unclear_request(error, _FIRST_PAUSE)
        if (handle := await self._adopt_or_cancel()) is None and self.state.lost >= _MOST_LOST:
            raise SkyUnavailableError(f"SkyPilot has lost {self.state.lost} launches of job {self.state.name}.")
        return handle

    async def cancel_surplus(self, handle: JobHandle) -> None:
        """Cancel the jobs of launch requests that arrived after we had given up on them, and make up for any check."""
        if handle.in_doubt:
            await self._backend.launches.await_launches(self.key)
            await self._cancel(live_jobs(await self._read_submissions(), but=handle.job_ids), "surplus")
            await self._stop_when_idle()

    async def abandon(self, why: str = "no longer wanted") -> None:
        """Cancel whatever this try and earlier ones have launched, quickest first: the process may have seconds."""
        if self.state.request_id is not None:
            try:
                await self._backend.cancel(await self._launched_or_withdrawn(self.state.request_id), None)
            except SkyError as error:
                self._backend.log.warning("The launch did not finish, or its cancel failed: %s", error)
        elif self._sending:
            await asyncio.sleep(_SHOWS_WITHIN)
        await self._backend.launches.await_launches(self.key)
        await self._cancel(live_jobs(await self._read_submissions()), why)
        await self._stop_when_idle()

    def _state_for(self, plan: LaunchPlan) -> LaunchState:
        name = self._owner.job_name(plan.name_prefix)
        return replace(self.state, name=name, spec_hash=plan.digest, fingerprint=plan.fingerprint)

    async def _launched_or_withdrawn(self, request_id: str) -> list[int]:
        with anyio.move_on_after(_QUICK_LAUNCH):
            return await self._backend.launches.launched(request_id)
        await self._backend.launches.withdraw(request_id)
        return await self._backend.launches.launched(request_id)

    async def _submit(self, plan: LaunchPlan) -> None:
        send_id, sent_at, self._sending = uuid.uuid4().hex[:12], round(time.time(), 3), True
        self.state = replace(self.state, fallback=plan.fallback, fingerprint=plan.fingerprint)
        masks = masks_digest(plan.secret_references, plan.credentials)
        owner = replace(self._sender(), send_id=send_id, sent_at=sent_at, masks=masks)
        try:
            request_id = await self._backend.launches.submit(plan, owner)
            self.state = replace(self.state, request_id=request_id, send_id=send_id, sent_at=sent_at, deadline=None)
        except SkyError:
            self._sending = False
            raise

    async def _finish(self) -> JobHandle:
        """Wait for the launch request that has been accepted, and return the handle of its jobs."""
        request_id = self.state.request_id
        assert request_id is not None
        try:
            job_ids = await self._wait(lambda: self._backend.launches.launched(request_id))
        except (SkyConfigError, SkyRequestError) as error:
            self.state, self._sending = replace(self.state, request_id=None), False
            if isinstance(error, SkyRequestError):  # one that fails half way leaves a row that stays PENDING
                with self._best_effort("what the failed launch left behind"):
                    await self.abandon()
            raise
        rows, is_checked = list[JobState](), False
        with self._best_effort("that the launch made no extra rows"):
            rows = await self._backend.launches.rows_of_launch(job_ids, self.key)
            ours = (job for job in rows if job.owner and job.owner.send_id == self.state.send_id)
            extra = [job for job in ours if job.job_id not in job_ids and not job.ended]
            await send_cancel(self._backend, extra, "SkyPilot ran the launch twice, and this row will never start")
            is_checked = True
        if not (is_checked and await self._stop_when_idle()):
            self.state = replace(self.state, in_doubt=True)
        name = next((job.name for job in rows if job.job_id in job_ids), self.state.name)
        return self._handle(self._sender(), job_ids, name, None)

    def _sender(self) -> Owner:
        """Return the owner of the latest launch request."""
        state = self.state
        sender = replace(self._owner, send_id=state.send_id, spec_hash=state.spec_hash, sent_at=state.sent_at or 0.0)
        return replace(sender, fallback=state.fallback, fingerprint=state.fingerprint)

    async def _await_unclear_request(self, error: OutcomeUnknown, pause: float) -> None:
        """Give a launch request whose outcome is unknown the time to show in the job table."""
        self.state = replace(self.state, request_id=None, in_doubt=True)
        self._backend.log.warning(
            "The launch may or may not have arrived: %s. Looking for it before sending again.", error
        )
        await asyncio.sleep(pause * random.uniform(1, 1.5))
        if isinstance(error, RequestForgotten):
            with anyio.move_on_after(_OLD_SERVER_LIVES):
                while not await self._has_shown():
                    await asyncio.sleep(_OLD_SERVER_POLL)

    async def _has_shown(self) -> bool:
        with contextlib.suppress(SkyRequestError):  # a cluster that is half made
            ours = (it for it in await self._read_submissions() if it.owner.send_id == self.state.send_id)
            return any(job.handed_over for submission in ours for job in submission.jobs)
        return False

    async def _adopt_or_cancel(self) -> JobHandle | None:
        """Choose the launch request to continue with, if there is one, and stop every other."""
        await self._wait(lambda: self._backend.launches.await_launches(self.key))
        failed_start = await self._wake()
        submissions = await self._read_submissions()
        # Only the latest try's launch counts. Of its requests the first complete one does, unless it was cancelled.
        ours = [
            it for it in submissions if it.owner.generation == self._owner.generation and await self._is_complete(it)
        ]
        newest = min(ours, key=lambda it: (-it.owner.try_number, it.cancelled, it.jobs[0].job_id), default=None)
        usable = newest is not None and self._is_usable(newest)
        if failed_start and not (newest and usable and not newest.live):
            # SkyPilot can go on calling a job RUNNING that has lost its nodes. Any other job may be well.
            dead = live_jobs(submissions) if self.state.had_lost_nodes else []
            await self._wait(lambda: self._cancel(dead, "its cluster's restart has failed"), here=True)
            raise SkyError(f"{failed_start}\nJob {self.state.name} is not launched. Check the cluster, and retry.")
        if not (newest and usable) or await self._is_being_cancelled(newest):
            await self._wait(
                lambda: self._cancel(live_jobs(submissions), "left by an earlier launch of this task"), here=True
            )
            return await self._adopt_or_cancel() if usable else None  # it may have succeeded before its cancel
        job_ids, first = [job.job_id for job in newest.jobs], newest.jobs[0]
        with self._best_effort("for a second job"):
            await send_cancel(self._backend, live_jobs(submissions, but=job_ids), "surplus")
        await self._stop_when_idle()
        return self._handle(newest.owner, job_ids, first.name, first.workspace)

    async def _wake(self) -> SkyRequestError | None:
        """Restart the jobs' cluster if they cannot be read otherwise, and return the error if that has failed."""
        if not self.state.woken and (
            sent := await self._wait(lambda: self._backend.machines.wake(self.state.name), True)
        ):
            self.state = replace(
                self.state, woken=True, wake_id=sent, had_lost_nodes=self._backend.machines.had_lost_nodes
            )
        if request_id := self.state.wake_id:
            try:
                await self._wait(lambda: self._backend.machines.woken(request_id))
            except SkyRequestError as error:
                self._backend.log.warning("%s", error)  # the job table may fail next, with less to say
                return error
            except RequestLost:  # the cluster's status says whether another is needed
                self.state = replace(self.state, woken=False, wake_id=None)
                await asyncio.sleep(_LONGEST_PAUSE)
                return await self._wake()
        return None

    async def _stop_when_idle(self) -> bool:
        with self._best_effort("that the cluster stops when it is idle"):
            await self._backend.machines.stop_when_idle()
            return True
        return False

    async def _is_complete(self, submission: Submission) -> bool:
        """Return whether a launch request has all its jobs, and nothing shows that they will never be scheduled."""
        waiting = [job for job in submission.jobs if not job.handed_over]
        if len(submission.jobs) < submission.owner.ranks or any(job.ended for job in waiting):
            return False
        return not (waiting and await self._backend.launches.is_stranded(waiting[0]))

    def _is_usable(self, submission: Submission) -> bool:
        if submission.owner.try_number == self._owner.try_number:
            # Our own request, whose result is ours whatever it is, unless we caught it half made and cancelled it.
            return not any(job.job_id in self.state.cancelled for job in submission.jobs)
        if not submission.healthy:
            return False
        theirs, ours = (it or Fingerprint() for it in (submission.owner.fingerprint, self.state.fingerprint))
        job, log = submission.jobs[0], self._backend.log
        if theirs.has_other_arguments(ours):
            log.warning("Job %s is replaced, as the task now has other inputs, outputs, envs or arguments.", job)
            return False
        is_same = same_digest(submission.owner.spec_hash, self.state.spec_hash)
        if is_same and not theirs.differs_in(ours, "uploads", "commits"):
            return True
        if submission.live:
            log.warning(
                "The task's code has changed since job %s was launched. The job runs the old code: "
                "clear the task to run the new.",
                job,
            )
        else:
            log.info("Job %s has succeeded with code that has since changed, so another is launched.", job)
        return submission.live

    async def _is_being_cancelled(self, submission: Submission) -> bool:
        """Return whether an earlier try's job was cancelled just before this try began. If unknown, it was not."""
        live = [job for job in submission.jobs if not job.ended]
        if live and submission.owner.try_number != self._owner.try_number:
            with self._best_effort("that the earlier try's job has not been cancelled"):
                return await self._backend.launches.is_being_cancelled(live[0])
        return False

    async def _read_submissions(self) -> list[Submission]:
        """Read every launch request of this task instance from the job table.

        Await its launches first: the other order can miss both the request and its job.
        """
        owner = replace(self._owner, spec_hash=self.state.spec_hash)
        submissions = submissions_of(owner, await self._backend.search(self.key, mine=True))
        for submission in submissions:
            if submission.owner.turn > self._owner.turn:
                raise Superseded(
                    f"Job {submission.rows[0]} was launched by a later try of this task, so this try stops here."
                )
        return submissions

    async def _wait(self, work: Callable[[], Awaitable[T]], here: bool = False) -> T:
        """Wait for SkyPilot, never deferring if ``here``. The time limit starts now, and again with each request."""
        state = self.state
        if state.time_limit is not None and state.deadline is None:
            state = self.state = replace(state, deadline=time.time() + state.time_limit)
        left = math.inf if state.deadline is None else state.deadline - time.time()
        defer = self._may_defer and not here and left > SLOW_REQUEST
        with anyio.move_on_after(SLOW_REQUEST if defer else left):
            return await work()
        raise StillLaunching(state) if defer else state.timeout()

    @contextlib.contextmanager
    def _best_effort(self, what: str) -> Iterator[None]:
        """Run a check whose failure must not fail the launch. It only ends the block, with a warning."""
        try:
            with answer_within(_CHECK_TIME, "the server did not answer in time"):
                yield
        except SkyError as error:
            self._backend.log.warning("Could not check %s: %s", what, error)

    async def _cancel(self, jobs: Sequence[JobState], why: str) -> None:
        self.state = replace(self.state, cancelled=[*self.state.cancelled, *(job.job_id for job in jobs)])
        await cancel_and_confirm(self._backend, jobs, why, self._patience)

    def _handle(self, owner: Owner, job_ids: list[int], name: str, workspace: str | None) -> JobHandle:
        adopted = owner.try_number != self._owner.try_number
        verb = f"Attaching to try {owner.try_number}'s" if adopted else "Launched"
        self._backend.log.info("%s job %s (%s).", verb, ", ".join(map(str, job_ids)), name)
        now = time.time()  # a launch request's own time is from before its upload
        launched_at = (adopted and owner.sent_at) or now
        sent = owner.spec_hash, owner.sent_at or None, owner.fallback, owner.fingerprint
        sender = owner.send_id, owner.try_number, *sent
        return JobHandle(job_ids, name, launched_at, workspace, adopted, self.state.in_doubt, now, *sender)
