"""Runs a few of the controller's scripts in the request's own process.

SkyPilot starts a new interpreter for each, which spends seconds on imports and milliseconds on the work.
The same code runs here, against the same files.
"""

from __future__ import annotations

import functools
import io
import os
import runpy
import shlex
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

_QUICK_CALLS = (
    "utils.dump_managed_job_queue(",
    "utils.cancel_managed_jobs(",
    "serve_utils.get_service_status_encoded(",
    "serve_utils.terminate_services(",
)
_SCHEDULER = "sky.jobs.scheduler"
_SCHEDULER_COMMAND = f"{sys.executable} \\\n  -u -m {_SCHEDULER} "
_CONFIG_VAR = "SKYPILOT_CONFIG"


def run(original: Callable[..., Any], runner: Any, command: str | list[str], **options: Any) -> Any:
    """Replace the ``run`` method of the controller's command runner, and run the known scripts in this process."""
    if isinstance(command, str) and runner.node == "local":
        if options.get("require_outputs") and any(call in command for call in _QUICK_CALLS):
            return _evaluate(shlex.split(command)[-1])
        if _SCHEDULER_COMMAND in command and not options.get("require_outputs"):
            # The script still writes the job's files, but only reports how it would have called the scheduler.
            script = command.replace(_SCHEDULER_COMMAND, f"printf '\\t%s' \"${_CONFIG_VAR}\" ")
            code, output, _ = original(runner, script, **(options | {"require_outputs": True}))
            return code or _submit(*output.splitlines()[-1].split("\t")[1:])
    return original(runner, command, **options)


def run_with_our_python(original: Callable[..., Any], runner: Any, command: str | list[str], **options: Any) -> Any:
    """Run a command with our Python for the scheduler. SkyPilot 0.12 uses the first ``python`` on the PATH."""
    if isinstance(command, str):
        command = command.replace(
            "\n" + _SCHEDULER_COMMAND.replace(sys.executable, "python"), f"\n{_SCHEDULER_COMMAND}"
        )
    return original(runner, command, **options)


def job_timestamp(backend: Any, cluster_name: str, job_id: int | None, get_end_time: bool) -> float:
    """Return when a job was submitted or ended, as exactly as on SkyPilot's default path.

    Its gRPC calls for this carry 32-bit floats, which round to 128 s.
    """
    from sky import global_user_state
    from sky.backends import backend_utils, cloud_vm_ray_backend
    from sky.schemas.generated import jobsv1_pb2

    handle, request = global_user_state.get_handle_from_cluster_name(cluster_name), jobsv1_pb2.GetJobQueueRequest()
    request.all_jobs = True
    reply = backend_utils.invoke_skylet_with_retries(
        lambda: cloud_vm_ray_backend.SkyletClient(handle.get_grpc_channel()).get_job_queue(request)
    )
    job = max((job for job in reply.jobs if job_id in (None, job.job_id)), key=lambda job: job.job_id)
    return float((job.end_at or time.time()) if get_end_time else job.submitted_at)


def _evaluate(code: str) -> tuple[int, str, str]:
    output = io.StringIO()
    try:
        exec(code, {"print": functools.partial(print, file=output)})
    except Exception:
        return 1, output.getvalue(), traceback.format_exc()
    return 0, output.getvalue(), ""


def _submit(config: str, *arguments: str) -> int:
    # A worker serves one request at a time, so nothing else sees these two change.
    argv, previous = sys.argv, os.environ.get(_CONFIG_VAR)
    sys.argv, os.environ[_CONFIG_VAR] = [_SCHEDULER, *arguments], config
    try:
        runpy.run_path(str(sys.modules[_SCHEDULER].__file__), run_name="__main__")
    finally:
        sys.argv = argv
        del os.environ[_CONFIG_VAR]
        if previous is not None:
            os.environ[_CONFIG_VAR] = previous
    return 0
