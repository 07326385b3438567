"""Waits until a pool has enough workers, a service enough replicas, or a service's new version serves alone."""

from __future__ import annotations

import math

import anyio

from airflow_sky.client.rest import Row
from airflow_sky.client.serve import POOL
from airflow_sky.client.text import one_line
from airflow_sky.connections.gateway import gateway
from airflow_sky.jobs.polling.schedule import FixedSchedule
from airflow_sky.jobs.sensing.condition import MISSED, PASSED, REPLACED, SensorResult
from airflow_sky.jobs.watch.loop import WatchOptions, retry_through_outage
from airflow_sky.serving.common import BROKEN_STATUSES, failure_to_provision, find, replica_log
from airflow_sky.serving.records import Records
from airflow_sky.serving.rollout import SETUP_FAILED, Rollout, Version
from airflow_sky.serving.services import endpoint_problem

# The load balancer and the autoscaler each act every 20 s, and neither can be asked whether it has.
_SETTLE = 25.0
_ASK_AGAIN = 70.0  # SkyPilot tries every 30 s, and each look is to meet another moment of that
_SLOW_STEP = 300.0  # for an endpoint to come, or a failed replica's log to be saved


class ServeCheck:
    """Reads the record of a pool or a service until a subclass has decided."""

    _when_taken_down = MISSED

    def __init__(self, records: Records, name: str, outage_timeout: float | None = None) -> None:
        self._records, self._client, self._kind, self._name = records, records.client, records.kind, name
        self._title, self._outage_timeout = f"{self._kind.noun.capitalize()} {name}", outage_timeout or math.inf
        self._said = self._failure = ""
        self._ask_at: float | None = None  # about a replica that has no machine

    async def wait(self, interval: float, timeout: float, *, once: bool = False) -> SensorResult | None:
        """Wait for the sensor result, as `JobCheck.wait` does."""
        log, options = self._client.log, WatchOptions(interval, self._outage_timeout, owns_the_job=False)
        schedule = FixedSchedule(interval) if once else self._records.schedule(self._name, interval)
        decision = None
        with anyio.move_on_after(timeout):
            while decision is None:
                await schedule()
                decision = await retry_through_outage(self._check, options, log, schedule, of=self._kind.noun)
                if once:
                    break
        return decision

    async def _check(self) -> SensorResult | None:
        record = await self._records.read(self._name)
        if record and record["status"] in (*BROKEN_STATUSES, "SHUTTING_DOWN"):
            result = MISSED if record["status"] in BROKEN_STATUSES else self._when_taken_down
            return SensorResult(result, f"{self._title} is {record['status']}.")
        return await self._decide(record)

    async def _decide(self, record: Row | None) -> SensorResult | None:
        raise NotImplementedError

    async def _lacks_its_image(self, version: Version) -> bool:
        """Log why a replica gets no machine, and return whether that is for an image that does not exist."""
        if version.having("STARTING", "READY", "NOT_READY") or not (waiting := version.having("PROVISIONING")):
            return False
        now, replica = anyio.current_time(), waiting[-1]
        if self._ask_at is None:  # a sensor's poke has only this look
            self._ask_at = now if "pod(s) pending" in str(replica.get("status_detail")) else now + _ASK_AGAIN
        if now < self._ask_at:
            return False
        self._ask_at = now + _ASK_AGAIN
        if not (setback := await failure_to_provision(self._client, self._kind, self._name, replica)):
            return False
        if (said := one_line(self._client.mask(str(setback)))) != self._failure:
            self._client.log.info("The last attempt to start a %s has failed: %s", self._kind.replica, said)
        self._failure = said
        return setback.lacks_its_image

    def _say(self, state: str) -> None:
        if state != self._said:
            self._client.log.info("%s", state)
            self._said = state

    def _passed(self, record: Row, version: Version, replicas: int) -> SensorResult:
        if problem := endpoint_problem(record["endpoint"], self._client.server.url):
            self._client.log.warning("%s", problem)
        message = f"{self._title} is at {record['endpoint']}, with {replicas} READY."
        return SensorResult(PASSED, message, version.result(replicas))


class CountCheck(ServeCheck):
    """Waits until enough replicas of the latest version are READY, or with ``any_version`` of any."""

    def __init__(self, records: Records, name: str, least: int, any_version: bool) -> None:
        super().__init__(records, name)
        self._min, self._any_version = least, any_version

    async def _decide(self, record: Row | None) -> SensorResult | None:
        if record is None:
            self._say(f"{self._title} does not exist.")
            return None
        version = Version(record)
        statuses = [it["status"] for it in version.replicas]
        outdated = version.outdated if self._kind is POOL else []  # a job takes any idle worker, of any version
        still = f" Jobs could still land on {len(outdated)} of an older version." if outdated else ""
        self._say(f"{self._title} is {record['status']}, with {self._kind.replica}s {statuses}.{still}")
        older = version.older if self._any_version else []
        if (ready := len(version.ready) + len(older)) >= self._min and not outdated:
            if self._kind is POOL:
                return SensorResult(PASSED, f"{self._title} has enough workers: {ready}.", ready)
            newest = max(it["version"] for it in (*version.ready, *older))
            return self._passed(record, Version(record | {"version": newest}), ready)
        if (problem := await self._problem(version, bool(outdated))) and (replica := version.most_telling):
            log = await replica_log(self._client, self._kind, self._name, replica)
            return SensorResult(MISSED, f"{self._said} {problem}\n{log}")
        return None

    async def _problem(self, version: Version, has_outdated: bool) -> str | None:
        """Say why more waiting will not help, if that is so."""
        has_failed = self._kind is POOL and version.having(*SETUP_FAILED)
        if len(version.hopeful) < self._min and (has_failed or await self._stays_dead(version)):
            return f"It cannot reach {self._min}."
        if has_outdated and has_failed and version.keeps_failing:
            return "The workers that are to replace those keep failing."
        if await self._lacks_its_image(version):
            return f"Its image does not exist. {self._failure}."
        if version.is_failing_now and version.having("PENDING", "PROVISIONING") and not version.having("STARTING"):
            return f"Its {self._kind.replica}s keep failing. SkyPilot starts more until it is updated or taken down."
        return None

    async def _stays_dead(self, version: Version) -> bool:
        """Return whether no replica takes the place of those that have failed, as one would had any been ready."""
        if not version.is_dead:
            return False
        await anyio.sleep(gateway().settle_time(_SETTLE))
        record = await find(self._client, self._kind, self._name)
        return record is not None and (later := Version(record)).number == version.number and later.is_dead


class RolloutCheck(ServeCheck):
    """Waits until a service's new version has all its replicas and gets all requests, or cannot become ready."""

    _when_taken_down = REPLACED

    def __init__(self, records: Records, rollout: Rollout) -> None:
        super().__init__(records, rollout.service, rollout.outage_timeout)
        self._rollout = rollout
        self._state, self._since = "", 0.0

    async def _decide(self, record: Row | None) -> SensorResult | None:
        if record is None:
            return SensorResult(REPLACED, f"{self._title} has been taken down.") if self._lasts("gone") else None
        if record["spec_hash"] != self._rollout.spec_hash:  # which it also is while an update has no YAML yet
            message = f"{self._title} has been given another spec, as version {record['version']}."
            return SensorResult(REPLACED, message) if self._lasts("replaced") else None
        version = self._rollout.version_in(record)
        self._say(str(version))
        if version.serves_alone and not (self._rollout.restores and version.outdated):  # which would go on billing
            patience = _SLOW_STEP if not record["endpoint"] else _SETTLE
            is_done = self._lasts("ready", patience) or not self._rollout.is_new
            return self._passed(record, version, len(version.ready)) if is_done else None
        if version.is_dead or version.keeps_failing:
            # A replica is also FAILED_CLEANUP from its failure until its down starts.
            is_old = any(it["replica_id"] in self._rollout.earlier_failures for it in version.failed)
            patience = _SLOW_STEP if is_old or version.having("FAILED_CLEANUP") else _SETTLE
            message = f"Version {version.number} of service {self._name} cannot become ready. {version}"
            return SensorResult(MISSED, message) if self._lasts("failed", patience) else None
        self._state = ""
        if await self._lacks_its_image(version):
            problem = f"Version {version.number} of service {self._name} cannot become ready"
            return SensorResult(MISSED, f"{problem}, as its image does not exist. {self._failure}.")
        return None

    def _lasts(self, state: str, seconds: float = _SETTLE) -> bool:
        """Note the state that has just been read, and return whether it has held for so long."""
        if state != self._state:
            self._state, self._since = state, anyio.current_time()
        return anyio.current_time() - self._since >= gateway().settle_time(seconds)
