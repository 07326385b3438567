"""What a trigger tells its task. Their keys are stored formats, and Airflow writes them into the task's log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from airflow_sky import errors
from airflow_sky.jobs.backends.base import LostNode
from airflow_sky.jobs.logs.cursor import LogCursor
from airflow_sky.jobs.sensing.condition import SensorResult
from airflow_sky.jobs.stored import Stored
from airflow_sky.jobs.watch.outcome import Outcome


class ConnectionUnreadable(errors.SkyUnavailableError):
    """The triggerer cannot read the connection. A worker may be able to: only it sees a team's own, for example."""


@dataclass(frozen=True)
class Launched(Stored):
    """No launch of the task is in flight any more. The task reads how it has ended."""

    launched: bool = True


@dataclass(frozen=True)
class StartIsSlow(Stored):
    """The task has to call its ``on_slow_start_callback``, and to wait again."""

    slow_start: bool = True
    cursor: LogCursor | None = None


@dataclass(frozen=True)
class WatchAgain(Stored):
    """Nothing is decided, and the task has to wait again."""

    again: bool = True
    cursor: LogCursor | None = None


@dataclass(frozen=True)
class Ended(Stored):
    """The task's jobs have ended."""

    outcome: Outcome
    results_key: str | None = None  # the XCom that holds the outcome's results
    unread: bool = False  # the task has to read the rest of the log
    cursor: LogCursor | None = None


@dataclass(frozen=True)
class Sensed(Stored):
    """What a sensor or a deploy waits for is decided."""

    stored_names: ClassVar[Mapping[str, str]] = {"result": "verdict"}

    result: SensorResult


@dataclass(frozen=True)
class TimeIsUp(Stored):
    """The trigger's deadline has passed."""


@dataclass(frozen=True)
class Failed(Stored):
    """The trigger has met an error."""

    stored_names: ClassVar[Mapping[str, str]] = {"connection_unreadable": "unwatched"}

    error: str  # the name of a public error class
    message: str | None = None
    lost_node: bool = False
    connection_unreadable: bool = False
    deadline: float | None = None  # a sensor's

    @classmethod
    def of(cls, error: errors.SkyError, deadline: float | None = None) -> Failed:
        """Report an error, so that the task raises it."""
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in errors.__all__)
        return cls(name, str(error), isinstance(error, LostNode), isinstance(error, ConnectionUnreadable), deadline)

    def as_error(self) -> errors.SkyError:
        """Return the error for the task to raise."""
        kind = getattr(errors, self.error) if self.error in errors.__all__ else errors.SkyError
        return (LostNode if self.lost_node else kind)(self.message)


@dataclass(frozen=True)
class Crashed:
    """Airflow says that the trigger has crashed or timed out. It has sent nothing."""

    message: str


Sent = Launched | StartIsSlow | WatchAgain | Ended | Sensed | TimeIsUp | Failed
Event = Sent | Crashed

# Releases up to 0.2.0 sent all keys in each event, so the first that has a value decides.
_BY_KEY: dict[str, type[Sent]] = {
    **{"error": Failed, "slow_start": StartIsSlow, "again": WatchAgain},
    **{"launched": Launched, "outcome": Ended, "verdict": Sensed},
}


def decode_event(payload: Mapping[str, Any]) -> Event:
    """Read the payload of an event from a trigger of any release."""
    return next((kind for key, kind in _BY_KEY.items() if payload.get(key)), TimeIsUp).decode(payload)
