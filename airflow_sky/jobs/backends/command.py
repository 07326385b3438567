"""Launches a shell command as a job of a cluster, through its skylet."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources

import anyio

from airflow_sky.client.retry import OutcomeUnknown
from airflow_sky.client.server import Identity
from airflow_sky.client.skylet import QUEUE_DEADLINE, SkyletClient, check_program
from airflow_sky.errors import SkyConfigError, SkyRequestError, SkyUnavailableError
from airflow_sky.jobs.owner import Owner

# A skylet gives up on a job that is not queued within 60 s, and after that we launch another. But it would still run
# the first if its QueueJob came late, so the program refuses to start if that took longer than this.
_QUEUE_WINDOW = 50.0
_ENV_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")


@dataclass(frozen=True)
class Command:
    script: str
    envs: Mapping[str, str]
    run_envs: Mapping[str, str] = field(default_factory=dict)  # those that describe the Airflow run, under `envs`

    def __post_init__(self) -> None:
        if not isinstance(self.script, str) or not self.script.strip():
            raise SkyConfigError("command must be the text of a shell command.")
        for name in self.envs:
            if not _ENV_NAME.fullmatch(name):
                raise SkyConfigError(f"{name!r} cannot name an environment variable: use letters, digits and '_'.")
        for name, text in (("command", self.script), *self.envs.items()):
            if re.search("[\0\ud800-\udfff]", text):
                raise SkyConfigError(f"{name} holds a NUL or an unpaired surrogate, which no shell can be given.")
        check_program(self.program(0, "", ""))

    def program(self, job_id: int, name: str, log_dir: str) -> str:
        source = resources.files(__package__).joinpath("command_driver.py.in").read_text()
        arguments = job_id, name, log_dir, self.script, {**self.run_envs, **self.envs}, _QUEUE_WINDOW
        return f"{source}\n\nmain(*{arguments!a})\n"


@dataclass
class CommandSender:
    client: SkyletClient
    command: Command
    name: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii((self.command.script, sorted(self.command.envs.items()))).encode()).hexdigest()[:12]

    async def submit(self, owner: Owner) -> str:
        # An API server cannot list a cluster's jobs if it does not know one's user. It knows whoever ran the first.
        jobs = await self.client.job_queue()  # any outage is ridden out here, where no clock is running yet
        user = min(jobs, key=lambda job: job["job_id"])["username"] if jobs else Identity().id
        started = anyio.current_time()
        job_id, log_dir = await self.client.add_job(self.name, user, "1x[CPU:0+]", owner.to_metadata())
        if anyio.current_time() - started > _QUEUE_WINDOW - QUEUE_DEADLINE:
            raise OutcomeUnknown("the skylet took too long to add the job")
        try:
            await self.client.queue_job(job_id, self.command.program(job_id, self.name, log_dir), log_dir, once=True)
        except (SkyUnavailableError, SkyRequestError) as error:  # even a call that fails may have queued the job
            raise OutcomeUnknown(str(error).rstrip(".")) from None
        return str(job_id)
