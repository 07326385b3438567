"""Runs one job on a cluster, in place of Ray, and writes its log as a real cluster would.

Importing SkyPilot would cost each job seconds and over 100 MB, so the node's skylet, which has it loaded,
makes the entries in the job table on the driver's behalf.
"""

from __future__ import annotations

import contextlib
import json
import signal
import socket
import socketserver
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import gang

_SOCKET = ".sky/driver.sock"  # Relative to the node's home, since a socket's path must be short.
_DIM, _RED, _RESET = "\x1b[2m", "\x1b[31m", "\x1b[0m"


def main(
    job_id: int, setups: list[dict[str, Any]], run: str | None, ranks: list[dict[str, Any]], ignored: str | None
) -> None:
    """Run the job. ``setups`` and ``ranks`` hold the fields of a ``gang.Part``; the ranks share the script ``run``."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    nodes = f"{len(ranks)} node{'s' if len(ranks) > 1 else ''}"
    print(f"{_DIM}├── {_RESET}{_DIM}Waiting for task resources on {nodes}.{_RESET}")
    if ignored:
        print(f"{_DIM}├── The sandbox runs this job on the local machine, ignoring: {ignored}.{_RESET}")
    print(
        f"{_DIM}└── {_RESET}Job started. Streaming logs... "
        f"{_DIM}(Ctrl-C to exit log streaming; job will not be killed){_RESET}"
    )
    if setups:
        _record(job_id, "SETTING_UP")
        outcomes = gang.run([gang.Part(**fields) for fields in setups])
        if failed := [f"(pid={it.pid}, returncode={it.code})" for it in outcomes if it.code and it.by_itself]:
            print(
                f"ERROR: {_RED}Job {job_id}'s setup failed. Failed workers: {', '.join(failed)}. "
                f"See error logs above for more details.{_RESET}"
            )
            _record(job_id, "FAILED_SETUP", [it.code for it in outcomes])
            sys.exit(1)
    _record(job_id, "RUNNING")
    codes = [it.code for it in gang.run([gang.Part(run, **fields) for fields in ranks])] if run else []
    if any(codes):
        if set(codes) != {gang.KILLED}:  # SkyPilot's own driver prints nothing then.
            print(f"ERROR: {_RED}Job {job_id} failed with return code list:{_RESET} {codes} {_reason(codes)}")
        _record(job_id, "FAILED", codes)
        sys.exit(1)
    _record(job_id, "SUCCEEDED")


def _reason(codes: list[int]) -> str:
    if gang.KILLED in codes:
        first = next(code for code in codes if code != gang.KILLED)  # As in SkyPilot, even if that is 0.
        return (
            f"(A Worker failed with return code {first}, "
            f"SkyPilot cleaned up the processes on other nodes with return code {gang.KILLED})"
        )
    return "(likely due to Segmentation Fault)" if 139 in codes else ""


def _record(job_id: int, status: str, codes: Sequence[int] = ()) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as skylet:
        skylet.connect(_SOCKET)
        skylet.sendall(json.dumps([job_id, status, codes]).encode() + b"\n")
        if skylet.recv(1):
            return
    _write_job_table(job_id, status, codes)  # As on a real cluster, a job does not depend on its skylet.


def _write_job_table(job_id: int, status: str, codes: Sequence[int]) -> None:
    from sky.skylet import job_lib

    if codes:
        job_lib.set_exit_codes(job_id, list(codes))
    if status == "RUNNING":
        job_lib.set_job_started(job_id)
    else:
        job_lib.set_status(job_id, job_lib.JobStatus[status])
    job_lib.scheduler.schedule_step()


class _RecordHandler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        _write_job_table(*json.loads(self.rfile.readline()))
        self.wfile.write(b"\n")


def record_server() -> socketserver.BaseServer:
    """Return the server by which the skylet takes the calls of ``_record``."""
    Path(_SOCKET).unlink(missing_ok=True)
    return socketserver.UnixStreamServer(_SOCKET, _RecordHandler)
