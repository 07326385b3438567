"""Launch once: however a try dies and whatever replies are lost, a task instance has one live job.

Nothing here rests on what Airflow stored. The site's own job table says what earlier sends and tries have done.
"""

from __future__ import annotations

import asyncio
import random
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace

import anyio

from airflow_sky.client.retry import Unclear
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError, SkyUnavailableError
from airflow_sky.jobs.cancel import cancel_and_confirm, send_cancel
from airflow_sky.jobs.model import CANCELLED, SUCCEEDED, JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.site import Sender, Site, Ticket

_IN_FLIGHT_POLL = 1.0
_FIRST_PAUSE, _LONGEST_PAUSE = 3.0, 60.0  # after an unclear send: it can reach the server after its error reached us


class Superseded(SkyError):
    """A later try of the task has launched. This process is a leftover, and must touch nothing."""


@dataclass(frozen=True)
class _Launch:
    """The jobs that one send made."""

    owner: Owner
    jobs: list[JobState]

    @property
    def complete(self) -> bool:
        return len(self.jobs) == self.owner.ranks and all(job.handed_over for job in self.jobs)

    @property
    def cancelled(self) -> bool:
        return any(job.status in (CANCELLED, "CANCELLING") for job in self.jobs)

    @property
    def healthy(self) -> bool:
        return not self.cancelled and all(job.status == SUCCEEDED for job in self.jobs if job.ended)

    @property
    def live(self) -> list[JobState]:
        return [job for job in self.jobs if not job.ended]


class Launcher:
    """One try's dealings with the launches of its task instance."""

    def __init__(self, site: Site, owner: Owner, patience: float) -> None:
        self._site, self._owner, self._patience = site, owner, patience
        self._in_doubt = owner.try_number > 1  # there may be a job that we have not been told of
        self._sending = False
        self._accepted: tuple[Sender, str] | None = None
        self._cancelled: set[int] = set()

    @property
    def may_have_launched(self) -> bool:
        return self._in_doubt or self._sending

    async def launch(self, sender: Sender, start_timeout: float | None = None) -> Ticket:
        """Return the jobs that this try answers for, launching them unless an earlier send already has."""
        with anyio.move_on_after(start_timeout):
            return await self._launch(sender)
        raise SkyTimeoutError(f"Job {sender.name} was not launched within start_timeout ({start_timeout:g} s).")

    async def _launch(self, sender: Sender) -> Ticket:
        self._owner = replace(self._owner, spec_hash=sender.digest)
        deadline, pause, log = None, _FIRST_PAUSE, self._site.log
        while True:
            if self._in_doubt and (found := await self._settle()):
                first = found.jobs[0]
                return self._ticket(found.owner, [job.job_id for job in found.jobs], first.name, first.workspace)
            owner = replace(self._owner, send_id=uuid.uuid4().hex[:12], sent_at=round(time.time(), 3))
            try:
                return self._ticket(owner, await self._send(sender, owner), sender.name, None)
            except Unclear as error:
                self._accepted, self._in_doubt = None, True
                deadline = deadline or anyio.current_time() + self._patience
                if anyio.current_time() > deadline:
                    raise SkyUnavailableError(f"No launch was confirmed in {self._patience:g} s: {error}.") from None
                log.warning("The launch may or may not have arrived: %s. Looking for it before sending again.", error)
            await asyncio.sleep(pause * random.uniform(1, 1.5))
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def cancel_surplus(self, ticket: Ticket) -> None:
        """Cancel the jobs of sends that arrived after we had given up on them."""
        if ticket.in_doubt:
            live = [job for launch in await self._survey() for job in launch.live]
            await self._cancel([job for job in live if job.job_id not in ticket.job_ids], "surplus")

    async def abandon(self) -> None:
        """Cancel whatever this try and earlier ones have launched, quickest first: the process may have seconds."""
        if self._accepted:
            sender, receipt = self._accepted
            try:
                await self._site.cancel(await sender.finish(receipt), None)
            except SkyError as error:
                self._site.log.warning("The launch did not finish: %s", error)
        elif self._sending:
            await asyncio.sleep(_IN_FLIGHT_POLL)  # a send that was cut off takes a moment to show
        live = [job for launch in await self._survey() for job in launch.live]
        await self._cancel(live, "no longer wanted")

    async def _send(self, sender: Sender, owner: Owner) -> list[int]:
        self._sending = True
        try:
            receipt = await sender.submit(owner)
        except SkyError:
            self._sending = False
            raise
        self._accepted = sender, receipt
        try:
            return await sender.finish(receipt)
        except SkyConfigError:  # refused before it made a row
            self._accepted, self._sending = None, False
            raise
        except SkyRequestError:
            self._accepted, self._sending = None, False
            try:
                await self.abandon()  # a launch that fails half way leaves a row that stays PENDING for ever
            except SkyError as error:
                self._site.log.warning("Could not check what the failed launch left behind: %s", error)
            raise

    async def _settle(self) -> _Launch | None:
        """Choose the launch to carry on with, if there is one, and stop every other."""
        launches = await self._survey()
        # Only the latest try's launch counts. Of its sends the first to be handed over does, unless it was cancelled.
        ours = [launch for launch in launches if launch.complete and launch.owner.generation == self._owner.generation]
        newest = min(ours, key=lambda it: (-it.owner.try_number, it.cancelled, it.jobs[0].job_id), default=None)
        chosen = newest if newest and self._usable(newest) else None
        others = [job for launch in launches if launch is not chosen for job in launch.live]
        if chosen:
            await send_cancel(self._site, others, "surplus")
        else:
            await self._cancel(others, "left by an earlier launch of this task")
        return chosen

    def _usable(self, launch: _Launch) -> bool:
        if launch.owner.try_number == self._owner.try_number:
            # Our own send, whose result is ours whatever it is, unless we caught it half made and cancelled it.
            return self._cancelled.isdisjoint(job.job_id for job in launch.jobs)
        same_spec = launch.owner.spec_hash == self._owner.spec_hash
        if launch.healthy and launch.live and not same_spec:
            self._site.log.warning(
                "The task's spec has changed since job %s was launched. The job runs the old one: "
                "clear the task to run the new one.",
                launch.jobs[0],
            )
        return launch.healthy and (same_spec or bool(launch.live))

    async def _survey(self) -> list[_Launch]:
        """Every launch of this task instance. Requests are read before jobs: the other order can miss both."""
        key = self._owner.key
        with anyio.move_on_after(self._patience) as waiting:
            if await self._site.in_flight(key):
                self._site.log.info("Waiting for a launch of this task that SkyPilot is still working on.")
                while await self._site.in_flight(key):
                    await asyncio.sleep(_IN_FLIGHT_POLL)
        if waiting.cancelled_caught:
            raise SkyUnavailableError(f"Could not learn in {self._patience:g} s how an earlier launch has ended.")
        sends: dict[str, _Launch] = {}
        for job in await self._site.search(key, mine=True):
            if job.owner is None or job.owner.key != key:
                continue
            if job.owner.turn > self._owner.turn:
                raise Superseded(
                    f"Job {job} was launched by a later try of this task, so this try stops here. If another "
                    "Airflow shares the server, give each a name of its own in [skypilot] deployment."
                )
            sends.setdefault(job.owner.send_id, _Launch(job.owner, [])).jobs.append(job)
        return list(sends.values())

    async def _cancel(self, jobs: Sequence[JobState], why: str) -> None:
        self._cancelled.update(job.job_id for job in jobs)
        await cancel_and_confirm(self._site, jobs, why, self._patience)

    def _ticket(self, owner: Owner, job_ids: list[int], name: str, workspace: str | None) -> Ticket:
        adopted = owner.try_number != self._owner.try_number
        verb = f"Attaching to try {owner.try_number}'s" if adopted else "Launched"
        self._site.log.info("%s job %s (%s).", verb, ", ".join(map(str, job_ids)), name)
        now = time.time()  # a send's own time is from before its upload
        launched_at = owner.sent_at if adopted else now
        return Ticket(job_ids, name, launched_at, workspace, adopted, self._in_doubt, now, owner.send_id)
