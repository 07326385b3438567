"""Launches a shell command as a job of a cluster, through its skylet."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from importlib import resources

import anyio

from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.client.server import Identity
from airflow_sky.client.skylet import QUEUE_DEADLINE, SkyletClient, check_program
from airflow_sky.errors import SkyConfigError, SkyRequestError, SkyUnavailableError
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.model import Spec

# A skylet gives up on a job that is not queued within 60 s, and after that we launch another. But it would still run
# the first if its QueueJob came late, so the program refuses to start if that took longer than this.
_QUEUE_WINDOW = 50.0
_ENV_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


class CommandSpec(Spec):
    """A spec whose one task has only ``run`` and ``envs``, which is all that a skylet can run without an API server."""

    @classmethod
    def of(cls, script: str, envs: Mapping[str, str], run_envs: Mapping[str, str]) -> CommandSpec:
        """Check a command and its variables. ``run_envs`` describe the Airflow run, and ``envs`` override them."""
        if not isinstance(script, str) or not script.strip():
            raise SkyConfigError("command must be the text of a shell command.")
        for name in envs:
            if not _ENV_NAME.fullmatch(name):
                raise SkyConfigError(f"{name!r} cannot name an environment variable: use letters, digits and '_'.")
        for name, text in (("command", script), *envs.items()):
            if re.search("[\0\ud800-\udfff]", text):
                raise SkyConfigError(f"{name} holds a NUL or an unpaired surrogate, which no shell can be given.")
        spec = cls({}, [{"run": script, "envs": {**run_envs, **envs}}], run_envs=frozenset(run_envs) - frozenset(envs))
        check_program(_program(spec, 0, "", ""))
        return spec

    @property
    def digest(self) -> str:
        [task] = self.tasks
        envs = sorted((name, value) for name, value in task["envs"].items() if name not in self.run_envs)
        return hashlib.sha256(ascii((task["run"], envs)).encode()).hexdigest()[:12]


async def submit_command(client: SkyletClient, plan: LaunchPlan, owner: Owner) -> int:
    """Add a job to the skylet's table, queue the plan's command as its program, and return the job's id."""
    # An API server cannot list a cluster's jobs if it does not know the user of one. It knows who ran the first.
    jobs = await client.job_queue()  # this call waits out any outage, before the clock below starts
    user = min(jobs, key=lambda job: job["job_id"])["username"] if jobs else Identity().id
    name, started = owner.job_name(plan.name_prefix), anyio.current_time()
    job_id, log_dir = await client.add_job(name, user, "1x[CPU:0+]", owner.to_metadata())
    if anyio.current_time() - started > _QUEUE_WINDOW - QUEUE_DEADLINE:
        raise OutcomeUnknown("the skylet took too long to add the job")
    try:
        await client.queue_job(job_id, _program(plan.spec, job_id, name, log_dir), log_dir, once=True)
    except (SkyUnavailableError, SkyRequestError) as error:  # even a call that fails may have queued the job
        raise OutcomeUnknown(str(error).rstrip(".")) from None
    return job_id


def _program(spec: Spec, job_id: int, name: str, log_dir: str) -> str:
    [task] = spec.tasks
    source = resources.files(__package__).joinpath("command_driver.py.in").read_text()
    return f"{source}\n\nmain(*{(job_id, name, log_dir, task['run'], task['envs'], _QUEUE_WINDOW)!a})\n"
