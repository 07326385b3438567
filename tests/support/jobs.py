"""Queue rows as SkyPilot 0.14.1 sends them, and a backend that plays them back."""

import asyncio

from airflow_sky.client.masking import Masker
from airflow_sky.jobs.backends.base import Diagnosis, JobBackend, Launches
from airflow_sky.jobs.backends.rows import parse_managed_jobs
from airflow_sky.jobs.model import MANAGED_STATUSES, is_final
from tests.support.virtual_time import Recorder

START = "\x1b[2m├── \x1b[0m\x1b[2mWaiting for task resources on 1 node.\x1b[0m\n"
STARTED = "\x1b[2m└── \x1b[0mJob started. Streaming logs... \x1b[2m(Ctrl-C to exit log streaming)\x1b[0m\n"
FINISHED = "\x1b[0m\x1b[32m✓ Job finished (status: SUCCEEDED).\x1b[0m\x1b[0m\n"


def row(status, task_id=0, **values):
    ended = is_final(status)
    return {
        "job_id": 7,
        "task_id": task_id,
        "job_name": "train",
        "task_name": f"stage{task_id}",
        "status": status,
        "schedule_state": "DONE" if ended else "ALIVE",
        "failure_reason": None,
        "details": None,
        "recovery_count": 0,
        "submitted_at": None if status == "PENDING" else 90.0,
        "start_at": None if status in ("PENDING", "STARTING") else 100.0,
        "end_at": 160.0 if ended else None,
        "workspace": "default",
        "user_hash": "team-a",
        "pool": None,
        "metadata": {},
        "is_primary_in_job_group": None,
        **values,
    }


def job(*rows):
    """A job with a stage for each status or row."""
    rows = [row(each, index) if isinstance(each, str) else each for index, each in enumerate(rows)]
    return parse_managed_jobs(rows, Masker())[0]


def printed(*lines):
    return "".join(f"\x1b[36m(train, pid=42)\x1b[0m {line}\n" for line in lines)


class PlaybackBackend(JobBackend, Launches, Diagnosis):
    """Each look takes the next state, and each read the next stream. An exception among them is raised."""

    job_kind, statuses, hand_over_later = "A managed job", MANAGED_STATUSES, True

    def __init__(self, states, streams=(), secrets=()):
        self.launches = self.diagnosis = self._jobs = self
        self.log, self.mask = Recorder(), Masker(secrets)
        self.timeline, self.streams = list(states), list(streams)
        self.looks, self.cancelled, self.reads = 0, [], []

    async def states(self, job_ids):
        self.looks += 1
        state = self.timeline.pop(0) if len(self.timeline) > 1 else self.timeline[0]
        if isinstance(state, Exception):
            raise state
        return [state] if state else []

    async def search(self, text, *, mine):
        return [it for it in self.timeline if text in it.name]

    async def live(self):
        return [it for it in self.timeline if not it.ended]

    async def is_stranded(self, job):
        return False

    async def aclose(self):
        pass

    async def cancel(self, job_ids, workspace):
        self.cancelled += job_ids
        self.timeline = [job("CANCELLED")]

    async def output(self, job, stage, *, follow):
        self.reads.append((stage.index, follow))
        for chunk in self.streams.pop(0) if self.streams else ():
            if isinstance(chunk, Exception):
                raise chunk
            if isinstance(chunk, str):
                yield chunk
            else:
                await asyncio.sleep(chunk)

    def url(self, job_id):
        return f"https://sky.example.com/dashboard/jobs/{job_id}"

    async def controller_log(self, job):
        return ["no quota in any region"]

    @property
    def shown(self):
        return [line.partition(") ")[2] for line in self.log.text.split("\n") if line.startswith("(")]


def rental(name, start, end, hourly, resources="1x(gpus=H100:8, p5.48xlarge, ...)", is_up=False, **values):
    """A row of the cost report."""
    return {
        **{"name": name, "usage_intervals": [[start, None if is_up else end]], "duration": end - start},
        **{"total_cost": hourly * (end - start) / 3600, "resources_str": resources, "user_hash": "team-a", **values},
    }
