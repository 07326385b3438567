"""The trigger that waits for a service's candidate. Its class path and its arguments are stored formats."""

from __future__ import annotations

from typing import Any

from airflow_sky.airflow_api import settings
from airflow_sky.client.masking import Masker
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import OpenConnection
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.serving.candidates import send_candidate_down
from airflow_sky.serving.rollout import Rollout
from airflow_sky.triggers._base import AttemptTrigger
from airflow_sky.waiting.events import Sensed, Sent, TimeIsUp
from airflow_sky.waiting.goal import Goal


class CandidateTrigger(AttemptTrigger):
    """Waits until a candidate is ready, and takes it down if its task is stopped first.

    ``rollout`` is an encoded `Rollout`. The other arguments are those of `AttemptTrigger`.
    """

    def __init__(self, rollout: dict[str, Any], airflow_id: str | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._rollout, self._airflow_id = Rollout.decode(rollout), airflow_id

    @classmethod
    def of(
        cls, connector: Connector, rollout: Rollout, interval: float, deadline: float | None, airflow_id: str | None
    ) -> CandidateTrigger:
        waiting = WatchOptions(interval, settings.outage_timeout(), deadline=deadline).encode()
        return cls(rollout.encode(), airflow_id, waiting=waiting, secrets=[], **connector.trigger_arguments())

    def serialize(self) -> tuple[str, dict[str, Any]]:
        own = {"rollout": self._rollout.encode(), "airflow_id": self._airflow_id}
        return "airflow_sky.triggers._candidate.CandidateTrigger", self._arguments() | own

    async def _watch(self, opened: OpenConnection, mask: Masker | None) -> Sent:
        result = await Goal.of_rollout(self._rollout, self._options.poll_interval).wait(opened, self._deadline)
        return Sensed(result) if result else TimeIsUp()

    async def _stop(self, opened: OpenConnection, why: str, keep_cluster: bool) -> None:
        await send_candidate_down(opened.require_api(), self._rollout.service)
