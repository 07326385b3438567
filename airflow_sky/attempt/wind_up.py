"""Does what is left when a try's jobs have ended: their last lines, any second job, the task's cluster and the cost."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from airflow_sky.airflow_api.kill import TaskKilled
from airflow_sky.airflow_api.record import try_to_store, write_snapshots
from airflow_sky.attempt.conclusion import AttemptResult, misses_result
from airflow_sky.attempt.session import Session
from airflow_sky.client.retry import Log
from airflow_sky.compat import TaskKey
from airflow_sky.errors import SkyError, SkyNotFoundError, SkyUnavailableError
from airflow_sky.jobs.account import Account, read_account
from airflow_sky.jobs.backends.base import LostNode
from airflow_sky.jobs.backends.cluster_machines import shell_line
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import BUDGETS, STOP_EARLY
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.logs.result import Results
from airflow_sky.jobs.model import FAILED
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.snapshot import JobSnapshot
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.outcome import Outcome
from airflow_sky.remote.values import FAILED_FOR_GOOD
from airflow_sky.request.job import JobRequest


@dataclass(frozen=True)
class WindUp:
    """The last steps of a try, within its session."""

    session: Session
    owner: Owner
    request: JobRequest
    log: Log

    def read_rest_of_log(self, handle: JobHandle, options: WatchOptions, seen: Outcome, cursor: LogCursor) -> Outcome:
        """Read the log that a trigger has left. The end that it has seen stands, even if the job has since gone."""
        final = replace(options, logs="final", deadline=None, limits=None)
        try:
            read = self.session.run(lambda: watch_to_completion(self.session.backend, handle, final, cursor))
        except (LostNode, SkyNotFoundError, SkyUnavailableError) as error:
            self.log.warning("The rest of the job's log could not be read. %s", error)
            gone = not isinstance(error, SkyUnavailableError)
            return replace(seen, results=Results(unread=True, lost=seen.results.lost, gone=gone))
        return replace(seen if seen.timed_out else read, metrics={**(seen.metrics or {}), **(read.metrics or {})})

    def cancel_second_job(self, handle: JobHandle) -> None:
        """Cancel what a launch request of unknown outcome has made."""
        try:
            if handle.in_doubt:
                launcher = self.session.launcher or self.session.new_launcher()
                self.session.run(lambda: launcher.cancel_surplus(handle))
        except TaskKilled:
            raise
        except SkyError as error:  # the job's result stands
            self.log.warning("Could not check that no second job is running: %s", error)

    def finish(self, handle: JobHandle, outcome: Outcome) -> AttemptResult:
        """Take down the task's own cluster unless it is kept after a failure, and read what the jobs have cost."""
        session, backend, job = self.session, self.session.backend, outcome.job
        if job and backend.machines.are_own:  # SkyPilot's word goes with the cluster
            try_to_store(lambda: write_snapshots(TaskKey.of(self.owner), [JobSnapshot.of(job, handle)]), self.log)
        kept_until = self._keep(outcome)
        is_released = bool(kept_until) or (not self.is_left_to_a_retry(outcome) and session.release())
        is_settled = (is_released or not backend.machines.are_own) and not (outcome.timed_out or handle.in_doubt)
        account = session.run(lambda: read_account(backend, session.opened.meter, handle, job)) if job else Account()
        if outcome.timed_out:
            account = account.cancelled_by(f"the task, at {outcome.limit or 'its timeout'}")
        if kept_until:
            until, name = f"{datetime.fromtimestamp(kept_until, timezone.utc):%Y-%m-%d %H:%M} UTC", backend.cluster
            outcome = outcome.saying(f"Cluster {name} is kept until {until}. For a shell: {shell_line(str(name))}")
        url = backend.url(handle.job_ids[0])
        return AttemptResult(handle, url, outcome, account, is_settled=is_settled, kept_until=kept_until)

    def _keep(self, outcome: Outcome) -> float | None:
        """Keep the cluster if the task asks for that and fails for good, and return when it goes."""
        if not (minutes := self.request.minutes_kept) or outcome.asks_to_skip(self.request.skip_codes.get()):
            return None
        has_failed = (
            outcome.limit not in (*BUDGETS, STOP_EARLY) if outcome.timed_out else outcome.status.startswith(FAILED)
        )
        is_last = not self.owner.may_retry or FAILED_FOR_GOOD in (outcome.exit_codes or ())
        is_kept = has_failed and is_last and self.session.keep_cluster_for(minutes)
        return time.time() + 60 * minutes if is_kept else None

    def is_left_to_a_retry(self, outcome: Outcome) -> bool:
        """Return whether a retry will read the result again, for which it needs the log and so the cluster."""
        return misses_result(outcome, self.request.expects_result) and not outcome.results.gone and self.owner.may_retry
