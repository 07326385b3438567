"""Reports a script's metrics as a job would, one step after the other."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_sky.metrics.median import Scores, stops
from airflow_sky.remote.curves import History
from airflow_sky.remote.metric_lines import METRIC, BadLine
from airflow_sky.remote.reporting import Report, Start
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.spec.files import Files

Reports = Sequence[Mapping[str, Any]]


def report(files: Files | None, reports: Reports, scripts: Mapping[int, Reports]) -> tuple[list[str], bool]:
    """Return the lines that a job prints, and whether it has come to a step at which ``stop_early`` stops it.

    ``dag.test()`` runs trials in any order, so each finds all the ``scripts`` of its siblings in the store.
    """
    if not (reports and files and (metrics := files.metrics)):
        return [METRIC + json.dumps(it) for it in reports], False
    rule, own, count, is_stopped = metrics.stop_early, metrics.map_index, len(reports), False
    histories = {index: _extended(History(), its) for index, its in scripts.items() if rule}
    histories[own] = History() if rule else _extended(History(), reports)
    for count in range(1, len(reports) + 1) if rule else ():
        assert rule is not None
        _extended(histories[own], reports[count - 1 : count])
        curves = {index: it.curves[rule.metric] for index, it in histories.items() if rule.metric in it.curves}
        if is_stopped := bool(stops({index: Scores.of(it, rule) for index, it in curves.items()}, [own], rule)):
            break
    run_started, max_tries = metrics.generation
    for index, history in histories.items():
        start = Start(run_started, files.try_number, 0, 0.0, max_tries, (index == own and files.launch_id) or "")
        content = Report(start, history, not (is_stopped and index == own), time.time()).encode()
        Transfer(Disk(), 0, print).write(metrics.folder / index / "script.json", content)
    return [METRIC + json.dumps(it) for it in reports[:count]], is_stopped


def _extended(history: History, reports: Reports) -> History:
    for it in reports:
        with contextlib.suppress(BadLine):
            history.take(json.dumps(it), lambda text: False)
    return history
