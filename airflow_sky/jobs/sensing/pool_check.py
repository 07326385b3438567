"""Waits until a pool has enough workers."""

from __future__ import annotations

from collections import deque

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.rest import Row
from airflow_sky.errors import SkyError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.logs.printer import head, mask_and_cut
from airflow_sky.jobs.polling.schedule import FixedSchedule
from airflow_sky.jobs.pools import BROKEN_STATUSES
from airflow_sky.jobs.sensing.condition import MISSED, PASSED, SensorResult
from airflow_sky.jobs.watch.loop import WatchOptions, retry_through_outage

_HOPEFUL = ("PENDING", "PROVISIONING", "STARTING", "READY", "NOT_READY")
_SETUP_FAILED = ("FAILED", "FAILED_INITIAL_DELAY")  # a worker that found no machine is tried again; these are not
_LOG_LINES, _LOG_WIDTH, _LOG_WAIT = 40, 500, 60.0


class PoolCheck:
    """Waits until enough workers of a pool's latest version are READY."""

    def __init__(self, backend: JobBackend, name: str, min_workers: int) -> None:
        assert backend.api_client is not None
        self._backend, self._client, self._log = backend, backend.api_client, backend.log
        self._name, self._min = name, min_workers
        self._said = ""

    async def wait(self, interval: float, timeout: float, *, once: bool = False) -> SensorResult | None:
        """Wait for the sensor result, as `JobCheck.wait` does."""
        options = WatchOptions(interval, outage_timeout=float("inf"), owns_the_job=False)
        schedule = FixedSchedule(interval) if once else self._backend.pool_schedule(self._name, interval)
        decision = None
        with anyio.move_on_after(timeout):
            while decision is None:
                await schedule()
                decision = await retry_through_outage(self._check, options, self._log, schedule)
                if once:
                    break
        return decision

    async def _check(self) -> SensorResult | None:
        pool = (await self._backend.pools([self._name])).get(self._name)
        workers = [it for it in pool["replica_info"] if it["version"] == pool["version"]] if pool else []
        statuses = [worker["status"] for worker in workers]
        said = f"Pool {self._name} " + (f"is {pool['status']}, with workers {statuses}." if pool else "does not exist.")
        if said != self._said:
            self._log.info("%s", said)
            self._said = said
        if pool and pool["status"] in (*BROKEN_STATUSES, "SHUTTING_DOWN"):
            return SensorResult(MISSED, said)
        if (ready := statuses.count("READY")) >= self._min:
            return SensorResult(PASSED, f"Pool {self._name} has enough workers: {ready}.", ready)
        failed = [worker for worker in workers if worker["status"] in _SETUP_FAILED]
        if failed and sum(status in _HOPEFUL for status in statuses) < self._min:
            return SensorResult(MISSED, f"{said} It cannot reach {self._min}.\n{await self._setup_log(failed[-1])}")
        return None

    async def _setup_log(self, worker: Row) -> str:
        with anyio.move_on_after(_LOG_WAIT):
            try:
                mask = self._client.mask.including(await self._client.pool_secrets(self._name))
                own, other = deque[str](maxlen=_LOG_LINES), deque[str](maxlen=_LOG_LINES)
                async for line in lines_of(self._client.pool_logs(self._name, worker["replica_id"])):
                    (own if line.startswith(("(setup", "ERROR")) else other).append(head(line, _LOG_WIDTH))
                last = (mask_and_cut(line, _LOG_WIDTH, mask) for line in own or other)
                return "\n    ".join([f"The log of worker {worker['replica_id']}:", *last])
            except SkyError as error:
                return f"The worker's log could not be read: {error}"
        return "The worker's log did not come in time."
