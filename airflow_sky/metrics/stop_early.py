"""Reads the argument ``stop_early``, and enforces it while a trial is watched."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from airflow_sky.airflow_api import arguments
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.limits import STOP_EARLY, Stop, Stopped
from airflow_sky.jobs.owner import Fingerprint
from airflow_sky.jobs.watch.shared_limit import Gauge, SharedLimit
from airflow_sky.metrics.median import Scores, stops
from airflow_sky.metrics.reports import Trials
from airflow_sky.remote.reporting import Report, Start
from airflow_sky.remote.transfer import Transfer
from airflow_sky.spec.files import StopRule
from airflow_sky.store.outputs import place_of
from airflow_sky.store.watched import WatchedStore

_EXAMPLE = '{"metric": "loss", "mode": "min", "after": 3}'


def read_rule(name: str, given: object) -> StopRule:
    """Read the argument."""
    fields = dict(arguments.mapping(name, given))
    missing = [it for it in StopRule._fields if it not in {*fields, *StopRule._field_defaults}]
    if wrong := [*(it for it in fields if it not in StopRule._fields), *missing]:
        problem = f"needs the key {wrong[0]}" if wrong[0] in missing else f"has no key {wrong[0]!r}"
        raise SkyConfigError(f"{name} {problem}. It is a dict such as {_EXAMPLE}, which may also have min_siblings.")
    rule, after = StopRule(**fields), math.nan
    if not (isinstance(rule.metric, str) and rule.metric) or rule.metric == "step":
        raise SkyConfigError(f"The metric of {name} must be a name that the job reports, not {rule.metric!r}.")
    with contextlib.suppress(ValueError):
        after = float(str(rule.after))
    if not 0 <= after < math.inf:
        raise SkyConfigError(f"`after` in {name} must be a step from 0 up, not {rule.after!r}.")
    mode = arguments.one_of(f"The mode of {name}", rule.mode, ("min", "max"))
    return StopRule(rule.metric, mode, after, arguments.count(f"min_siblings in {name}", rule.min_siblings))


class _Trial(NamedTuple):
    start: Start
    has_ended: bool
    scores: Scores | None


class Comparison:
    """Compares all the trials of one mapped task. A trial that was cleared has only siblings that were too."""

    def __init__(self, folder: str, rule: StopRule) -> None:
        self._rule, self._trials = rule, Trials(place_of(folder), self._trial, rule.metric)

    def stops(
        self, transfer: Transfer, launch_ids: set[str | None], even_ended: bool = False
    ) -> dict[str | None, Stop]:
        """Read the store, and return which of these launches' trials are to be stopped, and why."""
        trials, found = self._trials.refresh(transfer), dict[str | None, Stop]()
        generations = defaultdict[tuple[float, int], dict[int, Scores]](dict)
        for index, trial in trials.items():
            if trial.scores:
                generations[trial.start.generation][index] = trial.scores
        judged = [
            at for at, it in trials.items() if it.start.launch_id in launch_ids and (even_ended or not it.has_ended)
        ]
        for siblings in generations.values():
            found |= {trials[index].start.launch_id: it for index, it in stops(siblings, judged, self._rule).items()}
        return found

    def _trial(self, report: Report) -> _Trial:
        curve = report.history.curves.get(self._rule.metric)
        return _Trial(report.start, report.has_ended, Scores.of(curve, self._rule) if curve else None)


class _TrialsGauge(Gauge["StopEarly"]):
    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self._comparison = comparison
        self._transfer: Transfer | None = None

    async def measure(self) -> float:
        limits = list(self.limits)
        transfer, self._transfer = self._transfer or await limits[0].store.open(), None  # it may have old keys
        found = await asyncio.to_thread(self._comparison.stops, transfer, {it.launch_id for it in limits})
        self._transfer, self.problem = transfer, None
        for limit in limits:
            limit.reached = Stopped(stop) if (stop := found.get(limit.launch_id)) else None
        return min(it.interval for it in limits)


class StopEarly(SharedLimit[_TrialsGauge]):
    """One trial's limit. Only what its own job has reported can stop it, and not the curve of an earlier try."""

    name = STOP_EARLY

    def __init__(
        self, rule: StopRule, folder: str, store: WatchedStore, handle: JobHandle, interval: float, log: Log
    ) -> None:
        super().__init__(log)
        self._rule, self._folder, self.store, self.interval = rule, folder, store, interval
        self.launch_id = (handle.fingerprint or Fingerprint()).launch_id

    @property
    def key(self) -> Hashable:
        return self._folder, self._rule

    def new_gauge(self) -> _TrialsGauge:
        return _TrialsGauge(Comparison(self._folder, self._rule))
