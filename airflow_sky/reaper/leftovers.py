"""Decides, in the scheduler, when the reaper has to run and where. It reads only Airflow's database.

SkyPilot is asked by a process of its own, which is started only if a task or a run may have left something. Records
are not decoded, because that would load the whole provider into the scheduler. Users can write them, so they say only
where to look.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_sky.airflow_api.xcom_keys import RECORD_KEY
from airflow_sky.compat import ENDED_STATES, TaskKey, database
from airflow_sky.compat.state import Database, as_dict, raw_xcom
from airflow_sky.jobs.stored import Stored
from airflow_sky.serving import claims

_GRACE = 25.0  # for a task that is still alive to cancel its own job
_FIRST_PAUSE, _LONGEST_PAUSE = 25.0, 290.0
_LATE_LAUNCH = 900.0  # for so long, a launch request that got no answer may still reach the server
_CLOCK_SKEW = 90.0
_FULL_SWEEP = 3600.0
_GIVE_UP = 7 * 86400.0
_PLACE_FIELDS = ("conn_id", "user_id", "user_name", "workspace", "conn_type")


@dataclass(frozen=True)
class Sweep(Stored):
    """What the reaper is to look for through one connection. With no tasks and no pools, that is everything."""

    target: dict[str, Any]  # an encoded `BackendRef`
    team: str | None = None
    tasks: list[tuple[str, str, str, int]] = field(default_factory=list)
    clusters: list[str] = field(default_factory=list)  # those that the tasks have named
    pools: list[str] = field(default_factory=list)  # the keys of their Variables
    candidates: list[tuple[str, str, str, int]] = field(default_factory=list)  # the tasks that check a service


class _Place(NamedTuple):
    target: str  # as JSON, and without a cluster
    team: str | None


@dataclass
class _Suspect:
    """A task, or a pool's claims, that may leave something."""

    record: Mapping[str, Any]
    place: _Place | None = None
    ended_at: float | None = None
    due_at: float = float("inf")
    pause: float = _FIRST_PAUSE

    def end(self, at: float, place: _Place) -> None:
        self.ended_at, self.place, self.due_at = at, place, time.time() + _GRACE

    def after_sweep(self, is_clean: bool) -> None:
        until = ended_at = self.ended_at or 0.0
        if not is_clean:
            until += _GIVE_UP
        elif handle := as_dict(self.record.get("ticket")):
            until = min(ended_at, _time(handle.get("attached_at"))) + _LATE_LAUNCH if handle.get("in_doubt") else 0.0
        elif "owner" in self.record:  # it has not seen how its launch went
            until += _LATE_LAUNCH
        self.due_at = time.time() + self.pause if time.time() < until else float("inf")
        self.pause = min(2 * self.pause, _LONGEST_PAUSE)


class Leftovers:
    """One scheduler's view. Every scheduler keeps one, and the newest sweeps, so any can take over."""

    def __init__(self) -> None:
        self._tasks: dict[TaskKey, _Suspect] = {}
        self._pools: dict[tuple[str, str], _Suspect] = {}  # by the Variable's key and the server
        self._read_at: float | None = None
        self._full_at, self._full_since = time.time() + _FULL_SWEEP, time.time() - _GIVE_UP

    def check(self, scheduler_id: int) -> None:
        """Catch up with the database, and sweep what is due. That can take minutes."""
        self._read_tasks()
        self._read_pools()
        now = time.time()
        tasks = {task: it for task, it in self._tasks.items() if it.due_at <= now}
        pools = [(key, it) for (key, _), it in self._pools.items() if it.due_at <= now]
        if not (tasks or pools or now >= self._full_at) or database.newest_live_scheduler() != scheduler_id:
            return
        if tasks or pools:
            self._sweep_suspects(tasks, pools)
        if now >= self._full_at:
            self._sweep_everything()

    def _sweep_suspects(self, tasks: Mapping[TaskKey, _Suspect], pools: list[tuple[str, _Suspect]]) -> None:
        suspects = [*tasks.values(), *(it for _, it in pools)]
        sweeps = {it.place: Sweep(json.loads(it.place.target), it.place.team) for it in suspects if it.place}
        for task, it in tasks.items():
            assert it.place
            sweeps[it.place].tasks.append(task)
            sweeps[it.place].candidates.extend([task] if it.record.get("kind") == "service" else [])
            sweeps[it.place].clusters.extend(filter(None, [str(as_dict(it.record["target"]).get("cluster") or "")]))
        for key, it in pools:
            assert it.place
            sweeps[it.place].pools.append(key)
        clean = dict(zip(sweeps, run_sweeps(list(sweeps.values())), strict=True))
        for it in suspects:
            it.after_sweep(bool(it.place and clean[it.place]))

    def _sweep_everything(self) -> None:
        """Sweep the connections in use, for a job whose record was never stored or went while no scheduler ran."""
        now, records = time.time(), database.latest_xcoms(RECORD_KEY, self._full_since)
        records |= {task: dict(it.record) for task, it in self._tasks.items() if it.ended_at is None}
        places = _places((task, it) for task, it in records.items() if _is_waited(it))
        self._full_at, self._full_since = now + _FULL_SWEEP, now - _CLOCK_SKEW
        if places:
            run_sweeps([Sweep(json.loads(it.target), it.team) for it in set(places.values())])

    def _read_tasks(self) -> None:
        now = time.time()
        if self._read_at is None:
            written = database.open_xcoms(RECORD_KEY, now - _GIVE_UP, unless_in=ENDED_STATES)
        else:
            written = database.open_xcoms(RECORD_KEY, self._read_at - _CLOCK_SKEW)
        self._read_at = now
        for task, record in written.items():
            if not _is_open(record):
                self._tasks.pop(task, None)
            elif task not in self._tasks or self._tasks[task].record != record:
                self._tasks[task] = _Suspect(record)
        states = database.task_states({(task.dag_id, task.run_id) for task in self._tasks})
        for task, it in list(self._tasks.items()):
            state, changed_at = states.get(task, ("removed", now))
            if state not in ENDED_STATES:
                self._tasks[task] = _Suspect(it.record)
            elif it.ended_at is None or it.due_at <= now:
                self._read_again(task, it, changed_at)
            elif it.due_at == float("inf") and task not in written:
                del self._tasks[task]

    def _read_again(self, task: TaskKey, suspect: _Suspect, ended_at: float) -> None:
        """Read an ended task's last record. It has none if it was deleted, or if its last try did not get that far."""
        suspect.record = as_dict(raw_xcom(task, RECORD_KEY)) or suspect.record
        if not _is_open(suspect.record):
            del self._tasks[task]
        elif suspect.ended_at is None:
            suspect.end(ended_at, _places([(task, suspect.record)])[task])

    def _read_pools(self) -> None:
        found = {}
        for key, team, uses in claims.all_claims():
            if claims.is_abandoned(uses, Database()):
                now = _Suspect({"uses": uses})
                target = next((it.target for it in reversed(uses) if it.target), {"conn_id": "skypilot_default"})
                now.end(time.time(), _Place(_without_cluster(target), team))
                before = self._pools.get((key, uses[0].server), now)
                found[key, uses[0].server] = before if before.record == now.record else now
        self._pools = found


def run_sweeps(sweeps: list[Sweep]) -> list[bool]:
    """Run the reaper in a process of its own, and return for each sweep whether it has left nothing to do.

    Files stand in for pipes, whose ends a worker that the scheduler forks meanwhile would hold open.
    """
    with tempfile.TemporaryFile("w+") as asked, tempfile.TemporaryFile("w+") as answered:
        json.dump([it.encode() for it in sweeps], asked)
        asked.seek(0)
        subprocess.run([sys.executable, "-m", "airflow_sky.reaper"], stdin=asked, stdout=answered, check=False)
        answered.seek(0)
        lines = answered.read().splitlines()
    return [f"clean {index}" in lines for index in range(len(sweeps))]


def _time(stored: Any) -> float:
    return stored if isinstance(stored, float) else float("inf")


def _is_waited(record: Mapping[str, Any]) -> bool:
    return bool(as_dict(record.get("owner")).get("waited") and as_dict(record.get("target")))


def _is_open(record: Mapping[str, Any]) -> bool:
    return _is_waited(record) and ("ending" not in record or "unsettled" in record)


def _places(records: Iterable[tuple[TaskKey, Mapping[str, Any]]]) -> dict[TaskKey, _Place]:
    targets = {task: _without_cluster(as_dict(record["target"])) for task, record in records}
    teams = {dag_id: database.team_of(dag_id) for dag_id in {task.dag_id for task in targets}}
    return {task: _Place(target, teams[task.dag_id]) for task, target in targets.items()}


def _without_cluster(target: Mapping[str, Any]) -> str:
    return json.dumps({name: target[name] for name in _PLACE_FIELDS if name in target})
