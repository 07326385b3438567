"""Finds a task instance's last try in Airflow's database, for the commands that look into it."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.airflow_api.xcom_keys import RECORD_KEY, REPLAY_KEY
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey
from airflow_sky.compat.state import Database, as_dict
from airflow_sky.debug.replay import Replay
from airflow_sky.errors import SkyConfigError, SkyNotFoundError
from airflow_sky.jobs.owner import task_label
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.outputs import place_of


@dataclass(frozen=True)
class PastTry:
    """A task instance, with the record of its last try."""

    key: TaskKey
    state: str
    record: TaskRecord
    airflow: Database

    @classmethod
    def find(cls, key: TaskKey, airflow: Database) -> PastTry:
        name = _name(key)
        if (state := airflow.task_state(key)) is None:
            is_mapped = key.map_index < 0 and airflow.task_state(key._replace(map_index=0))
            raise SkyNotFoundError(
                f"Task {name} is mapped. Give --map-index." if is_mapped else f"Airflow has no {name}."
            )
        if not (stored := as_dict(airflow.xcom(key, RECORD_KEY))) or not (record := TaskRecord.decode(stored)).owner:
            raise SkyNotFoundError(f"The last try of {name} has launched no SkyPilot job. Its state is {state}.")
        return cls(key, state, record, airflow)

    def __str__(self) -> str:
        return _name(self.key)

    def replay(self) -> Replay:
        """Return what the try has kept of its launch."""
        if stored := as_dict(self.airflow.xcom(self.key, REPLAY_KEY)):
            return Replay.unpack(stored.get("packed"))
        if self.record.files and (origin := self.record.files.cached_from):
            raise SkyConfigError(f"The cache had the result of {self}. Its job is that of {_name(TaskKey.of(origin))}.")
        raise SkyNotFoundError(
            f"The last try of {self} has kept nothing of its launch. A skylet's task does not, nor one of release "
            "0.2.0, and a task whose spec or function is over 64 kB does only when its job fails."
        )

    def rank(self, chosen: int | None) -> int:
        """Return a rank of the try's jobs: by default the one that has decided the outcome."""
        ids = self.record.handle.job_ids if self.record.handle else [0]
        if chosen is not None and not 0 <= chosen < len(ids):
            raise SkyConfigError(f"--rank must be from 0 to {len(ids) - 1}.")
        job = self.record.ending.job if self.record.ending else None
        return chosen if chosen is not None else ids.index(job.job_id) if job and job.job_id in ids else 0

    @property
    def stage(self) -> int:
        """The stage that has decided the outcome."""
        return self.record.ending.job.deciding.index if self.record.ending and self.record.ending.job else 0

    def access(self, log: Log) -> StoreAccess:
        """Return the way to the try's store and its inputs."""
        store = place_of(files.store) if (files := self.record.files) and files.store else None
        patience = min(60.0, settings.retry_timeout())
        return StoreAccess(store, self.record.credentials, lambda it: log.warning("%s", it), patience)


def _name(key: TaskKey) -> str:
    return f"{key.dag_id}.{task_label(key.task_id, key.map_index)} of run {key.run_id}"
