"""What a trigger needs of the triggerer that runs it, and must not do to it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from airflow_sky import compat
from airflow_sky.compat import AIRFLOW_3, AIRFLOW_VERSION
from airflow_sky.errors import SkyConfigError, SkyUnavailableError

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

# Answers that come during one turn of a loop all go on in the next, and every other trigger waits for that turn.
_CALLS_AT_ONCE = 32  # as many threads as a loop's default pool can have
_calls: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_from_a_trigger = ContextVar("from_a_trigger", default=False)


async def ask_airflow(call: Callable[..., T], *arguments: Any) -> T:
    """Make a blocking call to Airflow from a trigger.

    From 3.0 to 3.2 its channel belongs to the triggerer's loop, and only asgiref's threads find their way back there.
    A call from any other thread, or one that is cancelled half way, mixes up the answers and ends the triggerer.
    """
    import asyncio

    def marked() -> T:
        token = _from_a_trigger.set(True)
        try:
            return call(*arguments)
        finally:
            _from_a_trigger.reset(token)

    async with _calls.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CALLS_AT_ONCE)):
        if _channel_has_closed():
            raise SkyUnavailableError("The triggerer is stopping.")
        if not (3, 0) <= AIRFLOW_VERSION < (3, 3):
            return await asyncio.to_thread(marked)
        from asgiref.sync import sync_to_async

        return await asyncio.shield(sync_to_async(marked, thread_sensitive=False)())


def supervisor() -> object:
    """Return this process's channel to Airflow 3, if it is a task's or a triggerer's."""
    return getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)


def _channel_has_closed() -> bool:
    """Return whether the triggerer's channel to Airflow has closed.

    A call would never be answered, and the triggerer waits for it before it exits.
    """
    reader = getattr(supervisor(), "_reader_task", None)
    return reader is not None and bool(reader.done())


def in_path(name: str) -> str:
    """Spell a DAG's, a run's or a task's id for the path of a call to Airflow.

    A triggerer's own API server reads a path's text as Latin-1, and those bytes as UTF-8.
    """
    garbles = _from_a_trigger.get() and (3, 0) <= AIRFLOW_VERSION <= (3, 3)
    return name.encode().decode("latin-1") if garbles else name


def reaches_xcoms_of(task: compat.TaskKey) -> bool:
    """Return whether a trigger can read and write a task's XComs.

    Airflow 3.4 and httpx2 2.18 both encode a path for the triggerer's own API server, which garbles all but ASCII.
    """
    return AIRFLOW_VERSION < (3, 4) or f"{task.dag_id}{task.run_id}{task.task_id}".isascii()


def check_lookup(name: str) -> None:
    """Refuse to look up a connection or a Variable whose name would end the triggerer."""
    if _from_a_trigger.get() and (3, 0) <= AIRFLOW_VERSION < (3, 2) and not name.isascii():
        raise SkyConfigError(f"The triggerer of Airflow before 3.2 cannot look up {name!r}, which is not ASCII.")


def log_backlog() -> int:
    """Count the bytes that this process has logged and Airflow has not yet read.

    On Airflow 3 they wait in a socket. When it is full, logging blocks every trigger, and what is in it when a
    trigger ends does not reach the task's log.
    """
    if not AIRFLOW_3:
        return 0
    import fcntl
    import termios

    import structlog

    factory = structlog.get_config()["logger_factory"]
    socket: Any = getattr(factory, "io", None) or getattr(factory, "_file", None)
    try:
        return int.from_bytes(fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    except (OSError, TypeError, ValueError):  # it is no socket
        return 0


def log_outlives_the_triggerer() -> bool:
    """Return whether a trigger's log stays if the triggerer stops. Remote logging uploads only at the trigger's end."""
    return not compat.conf.getboolean("logging", "remote_logging", fallback=False)


def asset_stores(trigger: Any) -> list[Any]:
    """Return the state store of each asset that a trigger is watched for. Before Airflow 3.3 there are none."""
    stores = getattr(trigger, "asset_state_store", None)
    # Nothing public says which assets they are.
    return [] if stores is None else list(stores._by_name.values())  # noqa: SLF001
