"""Runs work beside a watch, such as following the job's log."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from airflow_sky.client.retry import Log


class Beside:
    """Runs each piece of work for as long as an ``async with`` block does. A failure is logged, and is not the block's.

    It is a class because a triggerer holds thousands, and a generator's context manager is five times as large.
    """

    def __init__(self, log: Log, *work: Coroutine[Any, Any, None] | None) -> None:
        self._log, self._work = log, work

    async def __aenter__(self) -> None:
        self._tasks = [asyncio.create_task(work) for work in self._work if work]

    async def __aexit__(self, *error: object) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=5)
        for task in self._tasks:
            if task.done() and not task.cancelled() and task.exception():
                self._log.warning("Work beside the watch stopped early: %r", task.exception())
