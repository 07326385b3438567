"""Shares out one machine's time among the jobs on it. Their charges and its idle time add up to its uptime."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from airflow_sky.jobs.cost.charges import Charge, between

_NOTHING = 1e-9  # shares such as thirds do not add up exactly


class Load:
    """How much of a machine its jobs have held, over time."""

    def __init__(self, held: Iterable[Charge]) -> None:
        changes = defaultdict[float, float](float)
        for charge in held:
            changes[charge.start] += charge.share
            changes[charge.end] -= charge.share
        self._times = sorted(changes)
        self._loads = list(itertools.accumulate(changes[it] for it in self._times))  # from each time to the next
        self._excess = [1 - 1 / load if load > 1 + _NOTHING else 0.0 for load in self._loads]  # of each job's share
        steps = zip(itertools.pairwise(self._times), self._excess, strict=False)
        self._spared = [0.0, *itertools.accumulate((end - start) * excess for (start, end), excess in steps)]

    def divided(self, charge: Charge) -> Charge:
        """Return one of its jobs' charges. While they hold more than the machine has, they divide it."""
        if not (spared := self._spared_until(charge.end) - self._spared_until(charge.start)):
            return charge
        return replace(charge.part(1 - spared / (charge.end - charge.start)), is_estimate=True)

    def idle(self, uptime: Sequence[Charge]) -> Iterator[Charge]:
        """Yield the parts of the machine's uptime that no job has held."""
        for charge in uptime:
            first, last = bisect.bisect_right(self._times, charge.start), bisect.bisect_left(self._times, charge.end)
            steps = itertools.pairwise([charge.start, *self._times[first:last], charge.end])
            for at, (start, end) in enumerate(steps, first - 1):
                if (free := 1 - (self._loads[at] if at >= 0 else 0.0)) > _NOTHING:
                    yield from (it.part(free) for it in between([charge], start, end))

    def _spared_until(self, moment: float) -> float:
        at = bisect.bisect_right(self._times, moment) - 1
        return self._spared[at] + (moment - self._times[at]) * self._excess[at] if at >= 0 else 0.0
