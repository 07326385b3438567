"""The operators for clusters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import SkyUserOperator
from airflow_sky.operators._task_job import SkyTaskJobOperator

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.connections.connector import Connector
    from airflow_sky.request.job import ClusterJob

__all__ = ["SkyClusterDownOperator", "SkyClusterJobOperator"]

_IDLE_MINUTES = 10


class SkyClusterJobOperator(SkyTaskJobOperator):
    """Launches or reuses a cluster, and runs a task on it. The task succeeds or fails as the job does.

    Unlike a managed job, the job is not recovered after a preemption. The task returns what `SkyJobOperator` returns.

    .. code-block:: python

        SkyClusterJobOperator(task_id="evaluate", yaml_file="evaluate.yaml", cluster="warm", idle_minutes=30)

    :param cluster: The cluster's name. By default the task has a cluster of its own, with a generated name. (templated)
    :param down: Take the cluster down when the task ends. By default that is done only if its name was generated.
    :param idle_minutes: After this many minutes without a job, the cluster takes itself down if ``down`` is true, and
        otherwise stops. With ``down`` the default is 10, plus the time for a retry to come. Without it, the task file's
        own autostop applies, or the cluster's. A cluster that a task has created gets 60, if it can be stopped. -1
        turns autostop off, to keep the cluster up or for a cloud that has no autodown. (templated)
    :param keep_on_failure: If the job fails and no retry follows, leave the cluster up for this long, to look into it.
        That is a timedelta or seconds, and is rounded up to minutes. The cluster then takes itself down, even if it is
        in use. This needs a cluster that would otherwise be taken down.
    """

    template_fields: Sequence[str] = (*SkyTaskJobOperator.template_fields, "cluster", "idle_minutes")

    def __init__(
        self,
        *,
        cluster: str | None = None,
        down: bool | None = None,
        idle_minutes: int | str | None = None,
        keep_on_failure: float | timedelta | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.down = down
        self.idle_minutes = idle_minutes
        self.keep_on_failure = keep_on_failure

    def _target(self) -> tuple[Connector, bool]:
        return self._connector(self._name).to(down=self._takes_down), self._name is None

    def _job(self) -> ClusterJob:
        from airflow_sky.request.job import ClusterJob

        # An ended job's log is read again for a while, and the cluster must still be there for the next try.
        awaits_a_retry = self.idle_minutes is None and self._takes_down and self.retries
        extra_minutes = math.ceil(2 * settings.retry_timeout() / 60) if awaits_a_retry else 0
        source, ending = self._source(**self._autostop()), (self._takes_down, self._has_a_down_task(), extra_minutes)
        return ClusterJob(source, self._function(), self._name, *ending, self._minutes_kept())

    def _minutes_kept(self) -> int | None:
        if self.keep_on_failure is None:
            return None
        if not (self._takes_down and self.wait_for_completion) or str(self.idle_minutes).strip() == "-1":
            raise SkyConfigError(
                "keep_on_failure puts off a cluster's teardown with an autodown, so it needs down=True for a named "
                "cluster, and does not go with idle_minutes=-1 or wait_for_completion=False. keep_on_failure=None "
                "overrides default_args."
            )
        return math.ceil(arguments.seconds("keep_on_failure", self.keep_on_failure) / 60)

    @property
    def _name(self) -> str | None:
        return arguments.optional(arguments.name, "cluster", self.cluster)

    @property
    def _takes_down(self) -> bool:
        return self.cluster is None if self.down is None else arguments.flag("down", self.down)

    def _has_a_down_task(self) -> bool:
        """Return whether the DAG has a task that takes this cluster down, or one whose name is not rendered yet."""
        tasks = dag.tasks if (dag := self.get_dag()) else []
        downs = (it for it in tasks if issubclass(getattr(it, "operator_class", type(it)), SkyClusterDownOperator))
        names = (getattr(it, "cluster", None) for it in downs)
        return any(not isinstance(name, str) or name == self.cluster or "{" in name for name in names)

    def _autostop(self) -> dict[str, Any]:
        """Return the override of ``resources`` that stands for ``idle_minutes``."""
        if str(self.idle_minutes).strip() == "-1":
            return {"autostop": False}
        idle = arguments.optional(arguments.count, "idle_minutes", self.idle_minutes)
        if idle is None and self._takes_down:  # long enough for a retry to find the job's result
            idle = _IDLE_MINUTES + (math.ceil(self.retry_delay.total_seconds() / 60) if self.retries else 0)
        return {} if idle is None else {"autostop": {"idle_minutes": idle, "down": self._takes_down}}


class SkyClusterDownOperator(SkyUserOperator):
    """Takes a cluster down, with any jobs on it.

    The task also succeeds if the cluster does not exist. It is skipped while another Airflow has a live job there.

    .. code-block:: python

        SkyClusterDownOperator(task_id="down", cluster="warm").as_teardown()

    :param cluster: The cluster's name. (templated)
    :param purge: Make SkyPilot forget the cluster even if the cloud could not terminate it.
    """

    template_fields: Sequence[str] = (*SkyUserOperator.template_fields, "cluster")
    ui_color = "#ffe3dc"

    def __init__(self, *, cluster: str, purge: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cluster = cluster
        self.purge = purge

    def execute(self, context: Context) -> None:
        from airflow_sky.operators._shared_cluster import take_down

        with arguments.no_retry_on_bad_input():
            self.check_arguments(context)
            take_down(self._connector(), self.cluster, self.purge, self.log)

    def check_arguments(self, context: Context) -> None:
        arguments.flag("purge", self.purge)
        arguments.name("cluster", self.cluster)
