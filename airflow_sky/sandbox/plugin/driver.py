"""Runs one job on a node, in place of Ray, and writes its log as a real cluster would.

Importing SkyPilot would cost each job seconds and over 100 MB, so the node's skylet, which has it loaded,
makes the entries in the job table on the driver's behalf.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SOCKET = ".sky/driver.sock"  # Relative to the node's home, since a socket's path must be short.
_DIM, _RED, _CYAN, _RESET = "\x1b[2m", "\x1b[31m", "\x1b[36m", "\x1b[0m"
_CANCEL_GRACE_SECONDS = 5


def main(job_id: int, name: str, setup: str | None, run: str | None, log_dir: str, ignored: str | None) -> None:
    """``setup`` and ``run`` are whole bash scripts."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    logs = Path(log_dir).expanduser()
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{_DIM}├── {_RESET}{_DIM}Waiting for task resources on 1 node.{_RESET}")
    if ignored:
        print(f"{_DIM}├── The sandbox runs this job on the local machine, ignoring: {ignored}.{_RESET}")
    print(
        f"{_DIM}└── {_RESET}Job started. Streaming logs... "
        f"{_DIM}(Ctrl-C to exit log streaming; job will not be killed){_RESET}"
    )
    if setup:
        _record(job_id, "SETTING_UP")
        pid, code = _run(setup, "setup ", logs / "setup.log")
        if code:
            print(
                f"ERROR: {_RED}Job {job_id}'s setup failed. Failed workers: (pid={pid}, returncode={code}). "
                f"See error logs above for more details.{_RESET}"
            )
            _record(job_id, "FAILED_SETUP", code)
            sys.exit(1)
    _record(job_id, "RUNNING")
    code = _run(run, f"{name}, ", logs / "run.log")[1] if run else 0
    if code:
        reason = "(likely due to Segmentation Fault)" if code == 139 else ""
        if code != 137:  # SkyPilot's own driver prints nothing for this code.
            print(f"ERROR: {_RED}Job {job_id} failed with return code list:{_RESET} [{code}] {reason}")
        _record(job_id, "FAILED", code)
        sys.exit(1)
    _record(job_id, "SUCCEEDED")


def _run(script: str, label: str, log: Path) -> tuple[int, int]:
    """Run a script to its end, copying its output with a prefix. Return its process id and exit code."""
    with tempfile.NamedTemporaryFile("w", prefix="sky_app_") as file, log.open("a", newline="") as copy:
        file.write(script)
        file.flush()
        process = subprocess.Popen(
            ["/bin/bash", file.name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdout
        try:
            for line in io.TextIOWrapper(process.stdout, encoding="utf-8", errors="replace", newline=""):
                text = line[:-2] + "\n" if line.endswith("\r\n") else line
                sys.stdout.write(f"{_CYAN}({label}pid={process.pid}){_RESET} {text}")
                copy.write(text)
            code = process.wait()
        except BaseException:
            _end_group(process)
            raise
    return process.pid, code if code >= 0 else 128 - code


def _end_group(process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _CANCEL_GRACE_SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            process.poll()
            os.killpg(process.pid, 0)
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGKILL)


def _record(job_id: int, status: str, code: int = 0) -> None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as skylet:
        skylet.connect(_SOCKET)
        skylet.sendall(json.dumps([job_id, status, code]).encode() + b"\n")
        if skylet.recv(1):
            return
    _write_job_table(job_id, status, code)  # As on a real cluster, a job does not depend on its skylet.


def _write_job_table(job_id: int, status: str, code: int) -> None:
    from sky.skylet import job_lib

    if code:
        job_lib.set_exit_codes(job_id, [code])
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
    """The skylet's end of ``_record``."""
    Path(_SOCKET).unlink(missing_ok=True)
    return socketserver.UnixStreamServer(_SOCKET, _RecordHandler)
