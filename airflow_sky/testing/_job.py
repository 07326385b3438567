"""Plays a script: makes the row, the log and the outputs that a real job would leave."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.logs.framing import START
from airflow_sky.jobs.model import FAILED, RUNNING, SUCCEEDED, job_cluster_name
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.reply import FORMAT, SKIPPED, Reply
from airflow_sky.remote.saving import save_alone
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.remote.values import MARKER, NOT_READY, OUTPUT_MISSING, checksum
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.files import WORKDIR, Files
from airflow_sky.spec.local import lay_out, local_path
from airflow_sky.spec.model import Spec, secrets_of
from airflow_sky.testing._fake import Ending
from airflow_sky.testing._metrics import report

_NEVER_STARTED = ("FAILED_PRECHECKS", "FAILED_NO_RESOURCE")


@dataclass
class FakeJob:
    """A job's rows in the queue, one for each stage, and the lines that its last stage has printed."""

    rows: list[dict[str, Any]]
    lines: list[str]
    table: str  # "" for the managed jobs, or else its cluster or its skylet's connection
    is_lost: bool = False
    report_row: dict[str, Any] | None = None  # its machine in the cost report

    def log(self, stage: int) -> str:
        """Return a stage's log, with the lines that SkyPilot puts around it."""
        row = self.rows[stage]
        lines = [f"(job, pid=1) {line}" for line in self.lines] if row is self.rows[-1] else []
        end = [] if row["status"] == RUNNING else [f"\u2713 Job finished (status: {row['status']})."]
        return "".join(f"{line}\n" for line in (f"{START}1 node.", *lines, *end))

    def cancel(self) -> None:
        for row in (it for it in self.rows if it["status"] == RUNNING):
            row.update(status="CANCELLED", schedule_state="DONE", end_at=time.time())


def play(plan: LaunchPlan, ending: Ending, rank: int, table: str, **columns: Any) -> FakeJob:
    """Return one rank's job as it has ended. ``columns`` are the same in all its rows."""
    files, lines, code = plan.spec.files, ending.log.splitlines(), ending.exit_code
    if unknown := set(ending.outputs) - set(files.outputs if files else ()):
        raise SkyConfigError(f"sky_fake has a script for the output {min(unknown)}, which the task does not declare.")
    if (ending.skip or ending.run) and not plan.spec.function:
        raise SkyConfigError("sky_fake can skip or run only a @task.sky. For a command, script its exit_code.")
    if ending.cost is not None and table:
        raise SkyConfigError("sky_fake takes a cost only for a managed job.")
    reported, is_stopped = report(files, ending.metrics, ending.siblings) if rank == 0 else ([], False)
    ending, lines = replace(ending, status=RUNNING) if is_stopped else ending, [*lines, *reported]
    if ending.run:
        code, lines = _run(plan.spec, rank)
    elif files and not ending.status:
        code = (
            NOT_READY
            if _lacks_input(files)
            else code or (0 if ending.skip else _save_outputs(files, ending.outputs, rank))
        )
    status, now = ending.status or (FAILED if code else SUCCEEDED), time.time()
    if not (ending.status or ending.run) and (ending.result is not None or (plan.spec.function and not code)):
        lines.append(MARKER + json.dumps(_reply(ending) if plan.spec.function else ending.result))
    code = code or int(status == "FAILED_SETUP")
    last = {
        "status": status,
        "failure_reason": f"Job exited with exit code {code}." if code else None,
        "recovery_count": 0 if table else ending.preemptions,
        "start_at": None if status in _NEVER_STARTED else now,
        "end_at": None if status == RUNNING else now,
    }
    common = {"schedule_state": "ALIVE" if status == RUNNING else "DONE", **columns}
    common |= dict.fromkeys(("submitted_at", "start_at", "end_at"), now)
    rows = [
        {"task_id": at, "task_name": task.get("name") or columns["job_name"], "status": SUCCEEDED, **common}
        for at, task in enumerate(plan.spec.tasks)
    ]
    rows[-1] |= last
    machine = None if ending.cost is None else _machine(rows[-1], ending.cost)
    return FakeJob(rows, lines, table, bool(table and ending.preemptions), machine)


def _machine(row: dict[str, Any], cost: float) -> dict[str, Any]:
    """Have a stage run for a second, on a machine that costs so much in that time. Return that machine's row."""
    name, now = job_cluster_name(row["task_name"], row["job_id"]), row["submitted_at"]
    row.update(current_cluster_name=name, **dict.fromkeys(("submitted_at", "start_at"), now - 1))
    return {"name": name, "usage_intervals": [(now - 1, now)], "duration": 1, "total_cost": cost}


def _run(spec: Spec, rank: int) -> tuple[int, list[str]]:
    """Run a function's job in a home of its own, and return its exit code and its output."""
    [task], [sent] = spec.tasks, spec.completed().tasks
    script = spec.files.around(task["run"], 0, 1) if spec.files else task["run"]
    with tempfile.TemporaryDirectory() as home:
        lay_out(task, spec.bundle or Bundle(spec.sources), Path(home))
        given = {name: it for name, it in {**sent.get("envs", {}), **secrets_of(sent)}.items() if it is not None}
        own = {"HOME": home, "AIRFLOW_SKY_PYTHON": sys.executable, "SKYPILOT_JOB_RANK": str(rank)}
        done = subprocess.run(
            ["bash"],
            input=script.encode(),
            env={**os.environ, **given, **own},
            cwd=local_path(Path(home), WORKDIR),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
    return done.returncode, done.stdout.decode(errors="replace").split("\n")


def _reply(ending: Ending) -> dict[str, Any]:
    kind, content = (SKIPPED, True) if ending.skip else Reply(None, {}, lambda library: None).to(ending.result)
    return {"function": FORMAT, kind: content, "checksum": checksum(content)}


def _lacks_input(files: Files) -> bool:
    """Return whether an input on this machine's disk is absent. One in a bucket counts as there."""
    try:
        for place in files.inputs.values():
            if place and place.scheme == "file":
                Transfer(Disk(), 0, print).describe(place, files.digests.get(str(place)))
    except TransferError:
        return True
    return False


def _save_outputs(files: Files, contents: Mapping[str, Any], rank: int) -> int:
    """Put the outputs in the store, and return the job's exit code."""
    if None in contents.values():
        return OUTPUT_MISSING
    with tempfile.TemporaryDirectory() as folder:
        given = {name: contents.get(name, b"") for name in files.outputs}
        paths = {name: it if isinstance(it, Path) else _write(Path(folder, name), it) for name, it in given.items()}
        if paths:
            save_alone(Transfer(Disk(), 0, print), files.own_folder / rank, paths, files.try_number)
    return 0


def _write(path: Path, content: Any) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Mapping):
        path.mkdir(exist_ok=True)
        for name, inner in content.items():
            _write(path / name, inner)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
