"""Launches managed jobs through the API server."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Sequence
from dataclasses import replace

import anyio

from airflow_sky.client.label import Label
from airflow_sky.client.replies import ControllerIdle
from airflow_sky.client.rest import JOB_LAUNCH
from airflow_sky.errors import SkyAuthError, SkyRequestError
from airflow_sky.jobs.backends.api_launches import ApiLaunches, launches_in_flight
from airflow_sky.jobs.backends.lost_launches import lost_launches
from airflow_sky.jobs.backends.rows import FIELDS, parse_cluster_job, parse_managed_jobs_async
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.jobs.model import JobState
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 3.0  # for room to launch


class ManagedLaunches(ApiLaunches):
    hand_over_later = True

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        name = owner.job_name(plan.name_prefix)
        await self._warn_of_surprises(plan, name)
        spec, blob_id = await prepare(self._client, plan.spec, str(plan), bool(plan.shared_machine))
        await self._wait_for_room(plan.launches_in_flight)
        metadata = replace(owner, ranks=plan.ranks).to_metadata()
        task, label = spec.to_yaml(name, metadata, owner.send_id), Label(name, metadata)
        return await self._client.submit_launch(task, label, plan.pool, blob_id, plan.ranks, spec.config)

    async def rows_of_launch(self, job_ids: Sequence[int], key: str) -> list[JobState]:
        # Only a launch on a separate controller can meet a lock, and be run again.
        return [] if await self._is_consolidated(job_ids[0]) else await self._jobs.search(key, mine=True)

    async def await_launches(self, key: str) -> None:
        await self._client.await_requests([JOB_LAUNCH], lambda name: name.endswith(key), "launch this task's job")

    async def of_any_airflow(self, owner: Owner) -> list[JobState]:
        found = await launches_in_flight(self._client)
        if owner.try_number > 1:
            return found + await super().of_any_airflow(owner)
        with contextlib.suppress(ControllerIdle):  # a first try does not restart it only to look
            table = await self._client.queue(wake=False, fields=FIELDS, all_users=True, name_match=owner.task_key)
            found += await parse_managed_jobs_async(table["jobs"], self._jobs.mask)
        return found

    async def is_stranded(self, job: JobState) -> bool:
        # A launch hands its job over before it ends, but a separate controller does so later, in a job of its own.
        if not await self._is_consolidated(job.job_id) and await self._may_be_handed_over(job):
            return False
        return not all(now.handed_over for now in await self._jobs.states([job.job_id]))

    async def is_being_cancelled(self, job: JobState) -> bool:
        return job.job_id in await self._client.recently_cancelled()

    async def lost(self, jobs: Sequence[JobState], *, stop: bool, fresh: bool = False) -> list[tuple[JobState, str]]:
        return await lost_launches(self._jobs, self._client, jobs, stop=stop, fresh=fresh)

    async def _is_consolidated(self, job_id: int) -> bool:
        """Return whether the jobs controller runs inside the API server, which only then has a job's events."""
        return bool(await self._client.events(job_id, 1))

    async def _may_be_handed_over(self, job: JobState) -> bool:
        try:
            if not (controller := await self._client.controller()) or controller["status"] != "UP":
                return True
            theirs = [
                parse_cluster_job(row) for row in await self._client.cluster_queue(controller["name"], all_users=True)
            ]
        except (SkyAuthError, SkyRequestError):
            return True
        return any(not it.ended and it.name == job.name and it.owner in (None, job.owner) for it in theirs)

    async def _wait_for_room(self, most_in_flight: int | None) -> None:
        """Wait until few launches are in flight. They share the server's workers with all status calls and cancels."""
        give_up, pause = anyio.current_time() + self._client.retry_timeout, _FIRST_WAIT
        while most_in_flight and anyio.current_time() < give_up:
            if (count := len(await self._client.in_flight(JOB_LAUNCH))) < most_in_flight:
                return
            if pause == _FIRST_WAIT:
                self._client.log.info("Waiting to launch: SkyPilot is still working on %d others of ours.", count)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(pause * 1.5, _LONGEST_WAIT)

    async def _warn_of_surprises(self, plan: LaunchPlan, name: str) -> None:
        """Warn where SkyPilot will silently do something other than what was asked."""
        info, asked, log = await self._client.info(), self._client.identity, self._client.log
        if info.ignores(asked):
            log.warning(
                "SkyPilot files this job under %s (%s), whom the connection's credentials name, and not under %s. "
                "To act as that user, set the connection's extra `impersonate`.",
                *(info.user_name, info.user_id, asked.name),
            )
        if plan.spec.header.get("execution") == "parallel" and f"-0.{plan.spec.name}" in str(plan.spec.tasks):
            log.warning(
                "The group is launched as %s, so its members' addresses do not end in .%s. "
                "Write ${SKYPILOT_JOBGROUP_NAME} for that.",
                *(name, plan.spec.name),
            )
