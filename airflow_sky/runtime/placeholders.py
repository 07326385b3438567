"""What XCom holds in place of a value. The classes' full names are in users' XComs, so they cannot change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NoReturn

from airflow_sky.compat import AirflowFailException


@dataclass(frozen=True)
class UnknownResult:
    """Fails whichever task reads it. Airflow gives None for an XCom that is missing, and leaves it out of a list."""

    __version__: ClassVar[int] = 1
    task: str

    def serialize(self) -> str:
        return self.task

    @staticmethod
    def deserialize(data: str, version: int) -> NoReturn:
        raise AirflowFailException(
            f"The result of task {data} is unknown: its job succeeded, but its log could not be read. "
            "Clear that task to run the job again."
        )


class Nothing:
    """Reads as None, which Airflow 3.0 cannot store."""

    __version__ = 1

    def serialize(self) -> str:
        return "None"

    @staticmethod
    def deserialize(data: str, version: int) -> None:
        return None
