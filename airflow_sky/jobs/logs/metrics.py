"""Takes the metrics out of a job's log."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.jobs.logs.result import OTHER_NODE
from airflow_sky.remote.curves import History
from airflow_sky.remote.metric_lines import METRIC

# An encoded history for each "<stage index>/<attempt>", since each attempt has a log of its own. It is stored in XCom.
Attempts = Mapping[str, Any]
OnMetrics = Callable[[Attempts], Awaitable[None]]
FIRST_ATTEMPT = "0/0"

_TELL_EVERY = 5.0


class MetricCollector:
    """Collects what the node of rank 0 has reported. A log can be read again from its top, and a line counts once."""

    def __init__(self) -> None:
        self._histories: dict[str, History] = {}
        self._taken: dict[str, tuple[int, int]] = {}
        self._has_news = asyncio.Event()

    @property
    def attempts(self) -> dict[str, Any] | None:
        """All that has been reported, or None if that is nothing."""
        return {key: it.encode() for key, it in self._histories.items() if it} or None

    def take(self, stage: int, attempt: int, position: tuple[int, int], line: str, prefix: str, mask: Masker) -> None:
        """Take a line that has the marker in it, which may follow a progress bar. It can raise `BadLine`."""
        key = f"{stage}/{attempt}"
        if position > self._taken.get(key, (0, 0)) and not (OTHER_NODE.search(prefix) or isinstance(mask, HideAll)):
            self._taken[key] = position
            self._has_news.set()
            self._histories.setdefault(key, History()).take(line.partition(METRIC)[2], mask.is_in)

    async def keep_telling(self, on_metrics: OnMetrics) -> None:
        """Pass on what has been reported whenever there is more, until cancelled."""
        while await self._has_news.wait():
            self._has_news.clear()
            with contextlib.suppress(Exception):  # the chart is then behind
                if attempts := self.attempts:
                    await on_metrics(attempts)
            await asyncio.sleep(_TELL_EVERY)


def joined(attempts: Attempts) -> History:
    """Return one history for all the attempts of a job's stages."""
    history = History()
    numbers = {key: key.partition("/")[::2] for key in attempts}
    order = {key: tuple(map(int, it)) for key, it in numbers.items() if all(map(str.isdecimal, it)) and len(key) < 20}
    for key in sorted(order, key=order.__getitem__):
        history.extend(History.decode(attempts[key]), has_recovered=order[key][1] > 0)
    return history
