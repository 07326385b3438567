"""The operators for clusters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import JobOperatorBase, Work
from airflow_sky.operators._link import SkyJobLink
from airflow_sky.operators._mixins import WhatOperator, WhoOperator
from airflow_sky.runtime import arguments

if TYPE_CHECKING:
    from airflow_sky.compat import Context, TaskKey
    from airflow_sky.hooks._connector import BackendRef
    from airflow_sky.jobs.backends.base import JobBackend, Sender
    from airflow_sky.jobs.owner import Owner

_IDLE_MINUTES = 10


class SkyClusterJobOperator(WhatOperator, JobOperatorBase):
    """Launches a cluster, or reuses one, runs a task there, and ends as the job does. Nothing recovers a preemption.

    It returns what `SkyJobOperator` does. Its bases have the arguments for what to run, who, and waiting.

    :param cluster: The cluster's name. By default the task has one of its own.
    :param down: Take the cluster down when the task ends. By default, only a cluster whose name was generated.
    :param idle_minutes: After this long with no job, the cluster takes itself down if ``down``, and otherwise stops.
        With ``down`` it is by default 10, and with retries long enough for one to come. Otherwise it is left alone.
        -1 turns it off, for a cloud that has no autostop.
    """

    template_fields: Sequence[str] = (*WhatOperator.template_fields, "cluster", "idle_minutes")
    operator_extra_links = (SkyJobLink(),)

    def __init__(
        self,
        *,
        cluster: str | None = None,
        down: bool | None = None,
        idle_minutes: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.down = down
        self.idle_minutes = idle_minutes

    @property
    def _takes_down(self) -> bool:
        return self.cluster is None if self.down is None else arguments.flag("down", self.down)

    def _target(self, task: TaskKey) -> BackendRef:
        from airflow_sky.jobs.owner import Owner
        from airflow_sky.runtime import settings

        own = Owner.of_any_try(settings.deployment(), task).cluster_name()
        return self._where(
            cluster=own if self.cluster is None else arguments.name("cluster", self.cluster), down=self._takes_down
        )

    def _work(self, context: Context) -> Work:
        from airflow_sky.execution.planning import read_what
        from airflow_sky.jobs.backends.cluster import ClusterBackend, ClusterSender
        from airflow_sky.runtime import settings

        what = read_what(self, context, resources=self._autostop(), expects_result=self._expects_result)
        if len(what.spec.tasks) > 1:
            raise SkyConfigError("A cluster runs one task. A pipeline or a job group needs SkyJobOperator.")

        # An ended job's log is read again for a while, and the cluster must still be there for the retry after that.
        waits_for_retry = self.idle_minutes is None and self._takes_down and self.retries
        more_idle = math.ceil(2 * settings.retry_timeout() / 60) if waits_for_retry else 0

        def sender(backend: JobBackend, owner: Owner) -> Sender:
            assert isinstance(backend, ClusterBackend)
            return ClusterSender(backend, what.spec, owner.job_name(), more_idle)

        return what.work(sender)

    def _autostop(self) -> dict[str, Any]:
        """The override of ``resources`` for ``idle_minutes``."""
        if str(self.idle_minutes).strip() == "-1":
            return {"autostop": False}
        idle = None if self.idle_minutes is None else arguments.whole_number("idle_minutes", self.idle_minutes, least=1)
        if idle is None and self._takes_down:  # long enough for a retry to find the job's result
            idle = _IDLE_MINUTES + (math.ceil(self.retry_delay.total_seconds() / 60) if self.retries else 0)
        return {} if idle is None else {"autostop": {"idle_minutes": idle, "down": self._takes_down}}


class SkyClusterDownOperator(WhoOperator):
    """Takes a cluster down, with any jobs on it. One that is already gone is no error.

    :param cluster: The cluster's name.
    :param purge: Have SkyPilot forget the cluster even if the cloud could not end it.
    """

    template_fields: Sequence[str] = (*WhoOperator.template_fields, "cluster")
    ui_color = "#ffe3dc"

    def __init__(self, *, cluster: str, purge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.purge = purge

    def execute(self, context: Context) -> None:

        with arguments.no_retry_on_bad_input():
            purge = arguments.flag("purge", self.purge)
            self._where(cluster=arguments.name("cluster", self.cluster)).run(
                lambda backend: backend.take_down(purge), self.log
            )
