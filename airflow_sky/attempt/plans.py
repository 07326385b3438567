"""A try's launch plan. Each step towards it is taken once and late, since a resumed try seldom needs any."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.airflow_api.outage import retry_blocking
from airflow_sky.airflow_api.record import TaskRecord
from airflow_sky.airflow_api.secrets import masker_for
from airflow_sky.airflow_api.xcom_keys import REPLAY_KEY
from airflow_sky.attempt.record_keeper import RecordKeeper
from airflow_sky.cache.task_cache import TaskCache
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import best_effort
from airflow_sky.compat import TaskKey, state
from airflow_sky.content.description import pin
from airflow_sky.content.origin import with_origin
from airflow_sky.debug.replay import SMALL_REPLAY, Replay
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.request.context import TaskContext
from airflow_sky.request.job import JobRequest, SkyletJob


class Plans:
    """The forms that a request takes on its way to a launch."""

    def __init__(self, request: JobRequest, task: TaskContext, owner: Owner, cache: TaskCache) -> None:
        self._request, self._task = request, task
        of_this_try = owner.execution_id, task.templates.of_the_try, cache.describe
        self.bare = functools.cache(lambda: request.plan(task, owner))
        self.with_files = functools.cache(lambda: request.with_files(self.bare(), owner, task.log))
        self.pinned = functools.cache(lambda: with_origin(pin(self.with_files()), *of_this_try))
        self.keyed = functools.cache(lambda: cache.with_key(self.pinned()))

    def read(self, patience: float) -> LaunchPlan:
        """Return the plan with its files. An outage of Airflow is waited out for ``patience`` seconds."""
        self._request.launch.get()
        retry_blocking(self.bare, "read the task", patience, self._task.log, self._unless_hopeless)
        return retry_blocking(self.with_files, "read the connection", patience, self._task.log, self._unless_hopeless)

    def masker(self, record: TaskRecord) -> Masker | None:
        """Read a job's secrets again, from their references if they have any: the task file may since have gone."""
        references, log = record.secret_references, self._task.log

        def read() -> Masker:
            return Masker(self.bare().secrets) if references is None else masker_for(references, record.credentials)

        try:
            return retry_blocking(read, "read the job's secrets", settings.retry_timeout(), log, self._unless_hopeless)
        except Exception as problem:
            log.warning("The job's log is not shown, as its secrets cannot be read to mask it: %s", problem)
            return None

    def keep_replay(self, records: RecordKeeper, sent: LaunchPlan | None = None) -> None:
        """Store what `airflow-sky debug` needs: of the plan that was ``sent`` if that is small, or else of this one."""
        with best_effort(self._task.log, "`airflow-sky debug` will not be able to set this try up again."):
            if not isinstance(job := self._request.launch.get().job, SkyletJob) and (dag := self._task.dag):
                named = (it for it in (job.source.yaml_file, job.source.env_file) if isinstance(it, str | os.PathLike))
                replay = Replay.of(sent or self.pinned(), dag.fileloc, [Path(dag.folder, it) for it in named])
                if len(packed := replay.packed()) <= SMALL_REPLAY or not sent:
                    state.xcom_set(TaskKey.of(self._task.context["ti"]), REPLAY_KEY, {"packed": packed})
                    records.note(has_replay=True)

    def _unless_hopeless(self, error: BaseException) -> None:
        if arguments.is_bad_input(error) or error is self._request.launch.error:
            raise error
        self._task.kill.check()
