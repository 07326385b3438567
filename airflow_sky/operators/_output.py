"""A job operator's ``output``, which tells a result that is unknown from one that is null."""

from __future__ import annotations

from typing import Any

from airflow_sky.compat import AirflowFailException, plain_xcom_arg

_PlainXComArg: Any = plain_xcom_arg()


class JobOutput(_PlainXComArg):  # type: ignore[misc]
    """An XComArg that raises if a job's result is unknown.

    Airflow gives None for any key that a task with ``multiple_outputs`` has left out.
    """

    def __getitem__(self, item: str) -> Any:
        return JobOutput(self.operator, item) if item in ("result", "results") else super().__getitem__(item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PlainXComArg) and (self.operator, self.key) == (other.operator, other.key)

    __hash__ = _PlainXComArg.__hash__

    def resolve(self, *args: Any, **kwargs: Any) -> Any:
        value = super().resolve(*args, **kwargs)
        if value is None and self.key in ("result", "results"):
            returned = _PlainXComArg(self.operator).resolve(*args, **kwargs)
            if isinstance(returned, dict) and "job_ids" in returned and self.key not in returned:
                raise AirflowFailException(
                    f"The result of task {self.operator.task_id} is unknown: job {returned['job_id']} succeeded, "
                    "but its log could not be read. Clear that task to run the job again."
                )
        return value
