"""One cluster's jobs, through its skylet."""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.skylet import Row, SkyletClient
from airflow_sky.errors import SkyVersionError
from airflow_sky.jobs.backends.base import Diagnosis, JobBackend, Launches
from airflow_sky.jobs.backends.command import submit_command
from airflow_sky.jobs.backends.rows import parse_cluster_job
from airflow_sky.jobs.model import FAILED, JobState, Stage
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan

_SWEEP_INTERVAL = 20.0  # by itself, a skylet takes up to 5 minutes to notice that a job's program has died
_DRIVER_START = 5.0  # a sweep takes a program that is just starting for dead, if its command line is still empty
_LOG_POLL, _SHORTEST_TAIL = 1.0, 64
_NUMBERED = re.compile(r"(\([^()]*pid=\d+), line=(\d+)\)")


class SkyletBackend(JobBackend):
    def __init__(self, client: SkyletClient) -> None:
        self._client, self.log, self.mask = client, client.log, client.mask
        self.launches, self.diagnosis = _Launches(self, client), _Diagnosis(client)
        self._known: tuple[object, list[JobState]] = (None, [])
        self._sweep_at = 0.0
        self._pending: set[tuple[int, int | None]] = set()  # each job's id, and its program's pid

    async def states(self, job_ids: Sequence[int]) -> list[JobState]:
        await self.sweep()
        # Only the whole table can be listed, so that is done when a job's status or its name has changed.
        sign = await self._client.job_statuses(job_ids), await self._client.log_dirs(job_ids)
        if sign != self._known[0]:
            self._known = sign, await self._jobs([row for row in await self._rows() if row["job_id"] in job_ids])
        return self._known[1]

    async def search(self, text: str, *, mine: bool) -> list[JobState]:
        await self.sweep()
        return await self._jobs([row for row in await self._rows() if text in row["job_name"]])

    async def live(self) -> list[JobState]:
        await self.sweep()
        return await self._jobs(await self._rows(all_jobs=False))

    async def cancel(self, job_ids: Sequence[int], workspace: str | None) -> None:
        await self._client.cancel_jobs(job_ids)

    async def output(self, job: JobState, stage: Stage, *, follow: bool) -> AsyncGenerator[str, None]:
        async with aclosing(self._poll(job) if follow else self._read(job, 0, whole=True)) as lines:
            async for line in lines:
                numbered = _NUMBERED.match(line)
                yield f"{numbered[1]}){line[numbered.end() :]}\n" if numbered else f"{line}\n"

    async def output_so_far(self, job: JobState, stage: Stage, tail: int | None) -> AsyncGenerator[str, None]:
        async with aclosing(self._read(job, tail or 0, whole=True)) as lines:
            async for line in lines:
                yield f"{line}\n"

    async def sweep(self) -> None:
        """Have the skylet look for dead jobs if that is due, unless any job's program may be just starting."""
        if anyio.current_time() < self._sweep_at:
            return
        before, rows = self._pending, await self._rows(all_jobs=False)
        self._pending = {(row["job_id"], row.get("pid")) for row in rows if row["status"] == "PENDING"}
        if is_safe := self._pending <= before:
            await self._client.update_status()
        self._sweep_at = anyio.current_time() + (_SWEEP_INTERVAL if is_safe else _DRIVER_START)

    async def aclose(self) -> None:
        await self._client.aclose()

    def __str__(self) -> str:
        return str(self._client)

    async def _poll(self, job: JobState) -> AsyncGenerator[str, None]:
        """Follow the log of a job of ours, by reading its end again and again. Its line numbers say what is new.

        A followed stream holds one of the skylet's few threads, even after its reader has gone, until the job next
        prints. A handful of them would leave none for a cancel.
        """
        seen, tail, started = 0, 0, False
        while True:
            before, missed = seen, 0
            async with aclosing(self._read(job, tail, whole=False)) as lines:
                async for line in lines:
                    if not (numbered := _NUMBERED.match(line)):
                        if not started and (started := "Waiting for task resources" in line):
                            yield line
                    elif (number := int(numbered[2])) > seen + 1 and tail:
                        missed = number - seen
                        break
                    elif number > seen:
                        seen = number
                        yield line
            if missed:
                tail = 2 * (tail + missed)
                continue
            tail = _SHORTEST_TAIL + 2 * (seen - before) if started else 0
            await asyncio.sleep(_LOG_POLL)

    def _read(self, job: JobState, tail: int, *, whole: bool) -> AsyncGenerator[str, None]:
        return lines_of(self._client.tail_logs(job.job_id, follow=False, tail=tail), unfinished=whole)

    async def _rows(self, all_jobs: bool = True) -> list[Row]:
        return sorted(await self._client.job_queue(all_jobs=all_jobs), key=lambda row: row["job_id"])

    async def _jobs(self, rows: list[Row]) -> list[JobState]:
        return [parse_cluster_job(row, await self._exit_codes(row)) for row in rows]

    async def _exit_codes(self, row: Row) -> list[int] | None:
        try:
            return await self._client.exit_codes(row["job_id"]) if row["status"] in (FAILED, "FAILED_SETUP") else None
        except SkyVersionError:
            return None  # the job's log has them


class _Launches(Launches):
    def __init__(self, jobs: SkyletBackend, client: SkyletClient) -> None:
        super().__init__(jobs)
        self._client, self._sweep = client, jobs.sweep

    async def submit(self, plan: LaunchPlan, owner: Owner) -> str:
        return str(await submit_command(self._client, plan, owner))

    async def await_launches(self, key: str) -> None:
        # An INIT job cannot be cancelled, and runs if its QueueJob arrives after all. So we wait until it cannot.
        for look in itertools.count():
            rows = await self._client.job_queue(all_jobs=True)
            if not any(row["status"] == "INIT" and row["job_name"].endswith(key) for row in rows):
                return
            if not look:
                self._client.log.info(
                    "Waiting until the skylet has given up on a launch of this task that was cut off."
                )
            await self._sweep()
            await asyncio.sleep(_LOG_POLL)


class _Diagnosis(Diagnosis):
    def __init__(self, client: SkyletClient) -> None:
        self._client = client

    async def controller_log(self, job: JobState) -> list[str]:
        if job.started:  # or else the log holds only what our program said of that
            return []
        lines = lines_of(self._client.tail_logs(job.job_id, follow=False, tail=30), unfinished=True)
        return [line async for line in lines]
