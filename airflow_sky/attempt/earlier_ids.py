"""Finds the id under which a task's earlier jobs were launched, since a try must go on under that one.

It differs from Airflow's present id after an upgrade from a release that had none, and after a move of the database.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_sky.airflow_api import identity, settings
from airflow_sky.airflow_api.identity import Identity
from airflow_sky.attempt.session import Session
from airflow_sky.client.masking import Masker
from airflow_sky.compat.state import is_a_test
from airflow_sky.jobs.model import SUCCEEDED, JobState
from airflow_sky.jobs.owner import Owner


class LaunchedAs(Exception):
    """Raised to start a try again, under the id of its earlier jobs."""

    def __init__(self, this: Identity, airflow_id: str | None) -> None:
        super().__init__()
        self.identity, self.airflow_id = this, airflow_id


@dataclass(frozen=True)
class EarlierIds:
    """Makes sure that a try has the id of the task's earlier jobs. Its methods raise `LaunchedAs` if it has not."""

    this: Identity
    owner: Owner
    session: Session

    def look(self, context: Mapping[str, Any], patience: float) -> bool:
        """Return whether the task has launched before. A first try may have, if the database has been restored."""
        run, owner, session = context["dag_run"], self.owner, self.session
        due = getattr(run, "run_after", None) or getattr(run, "data_interval_end", None)
        was_due = min(owner.run_started, due.timestamp() if due else owner.run_started) < self.this.started
        if self.this.id is None or not (owner.try_number > 1 or (was_due and not is_a_test(context["ti"]))):
            return False
        with session.connected(Masker(), patience):
            session.new_launcher()  # which stops an earlier try's job, if this one ends here for good
            found = session.run(lambda: session.backend.launches.of_any_airflow(owner))
        jobs = [job for job in found if job.owner and job.owner.task_key == owner.task_key]
        if earlier := earlier_owner(self.this, owner, jobs):
            self.go_on_as(earlier, settings.outage_timeout())
        return earlier is not None

    def go_on_as(self, earlier: Owner, patience: float) -> None:
        """Take an earlier job's id. If that is from before a copy or a move, wait until a person says it is ours."""
        if earlier.airflow_id == self.owner.airflow_id:
            return

        def once_ours() -> Identity:
            (this := identity.read()).check(earlier.airflow_id)
            return this

        raise LaunchedAs(self.session.retry_blocking(once_ours, "go on with the task", patience), earlier.airflow_id)


def earlier_owner(this: Identity, owner: Owner, jobs: list[JobState]) -> Owner | None:
    """Return the owner of the latest of these jobs that the try has to reckon with."""

    def counts(job: JobState, its: Owner) -> bool:
        if its.airflow_id == this.id:
            return True
        if this.owns(its):  # with no id and no name, only the run's start shows that it is not another Airflow's
            return its.run_started == owner.run_started or (not job.ended and bool(its.airflow_id or its.deployment))
        if its.sent_at >= this.former.get(its.airflow_id or this.first or "", 0.0):
            return False
        # It is from before a copy or a move. A person who has cleared the task since wants a new job.
        if its.generation == owner.generation:
            return not job.ended or job.status == SUCCEEDED
        return not job.ended and owner.try_number == 1

    owners = [job.owner for job in jobs if job.owner and counts(job, job.owner)]
    return max(owners, key=lambda it: it.sent_at, default=None)
