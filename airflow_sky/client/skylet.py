"""The skylet's calls, in and out as plain values. An optional field that is not set is None, and "" stays ""."""

from __future__ import annotations

import json
import re
import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import Message

from airflow_sky.client.channel import Channel, M
from airflow_sky.client.proto import jobs_pb2 as jobs
from airflow_sky.client.proto import managed_jobs_pb2 as managed
from airflow_sky.errors import SkyConfigError

Row = dict[str, Any]

ADD_DEADLINE, QUEUE_DEADLINE = 15.0, 25.0
_READ_DEADLINE, _FOLLOW_DEADLINE = 600.0, 24 * 3600.0
_LARGEST_PROGRAM = 4_000_000  # bytes; a skylet takes no message over 4 MiB
_SHELL_SAFE = re.compile(r"[\w.~/-]+", re.ASCII)
_ENUM_PREFIX = re.compile(r"^\w*?_(?:STATUS|SCHEDULE_STATE)_")
_LISTS = {"accessible_workspaces": "workspaces", "job_ids": "ids", "user_hashes": "hashes"}


class SkyletClient(Channel):
    """The client of a skylet's services for cluster jobs and managed jobs."""

    async def add_job(self, name: str, user_id: str, resources: str, metadata: Mapping[str, Any]) -> tuple[int, str]:
        """Add a row to the job table, and return its id and log folder.

        Raises `OutcomeUnknown` rather than risk a second row.
        """
        request = jobs.AddJobRequest(
            job_name=_shell_safe("name", name, folder=False),
            username=user_id,
            run_timestamp=time.strftime("sky-%Y-%m-%d-%H-%M-%S-", time.gmtime()) + uuid.uuid4().hex[:12],
            resources_str=resources,
            metadata=json.dumps(dict(metadata)),
        )
        reply = await self.call(request, jobs.AddJobResponse, "add the job", idempotent=False, deadline=ADD_DEADLINE)
        return reply.job_id, reply.log_dir

    async def queue_job(
        self, job_id: int, program: str, log_dir: str, managed_job: Mapping[str, Any] | None = None, once: bool = False
    ) -> None:
        """Queue the program of a job that has been added.

        Raises `OutcomeUnknown` rather than risk a second run. With ``once``, not even a refusal is retried.
        """
        check_program(program)
        request = _build(
            jobs.QueueJobRequest,
            job_id=job_id,
            codegen=program,
            script_path=f"~/.sky/sky_app/sky_job_{int(job_id)}",
            remote_log_dir=_shell_safe("log_dir", log_dir, folder=True),
            managed_job=managed_job and dict(managed_job),
        )
        if once:
            await self.call_once(request, jobs.QueueJobResponse, "queue the job", QUEUE_DEADLINE)
        else:
            await self.call(request, jobs.QueueJobResponse, "queue the job", idempotent=False, deadline=QUEUE_DEADLINE)

    async def update_status(self) -> None:
        """Have the skylet check for jobs whose program has died."""
        await self.call(jobs.UpdateStatusRequest(), jobs.UpdateStatusResponse, "check for dead jobs")

    async def job_queue(self, user_id: str | None = None, all_jobs: bool = True) -> list[Row]:
        request = jobs.GetJobQueueRequest(user_hash=user_id, all_jobs=all_jobs)
        reply = await self.call(request, jobs.GetJobQueueResponse, "read the job queue")
        return [row | {"metadata": json.loads(row["metadata"] or "{}")} for row in map(_plain, reply.jobs)]

    async def cancel_jobs(
        self, job_ids: Sequence[int], everything: bool = False, user_id: str | None = None
    ) -> list[int]:
        request = jobs.CancelJobsRequest(job_ids=job_ids, cancel_all=everything, user_hash=user_id)
        return list((await self.call(request, jobs.CancelJobsResponse, "cancel the job")).cancelled_job_ids)

    async def fail_all(self) -> None:
        """Mark every job that has not ended as failed."""
        await self.call(jobs.FailAllInProgressJobsRequest(), jobs.FailAllInProgressJobsResponse, "fail all jobs")

    def tail_logs(self, job_id: int, *, follow: bool, tail: int = 0) -> AsyncGenerator[str, None]:
        return self._text(jobs.TailLogsRequest(job_id=job_id, follow=follow, tail=tail), jobs.TailLogsResponse, follow)

    async def job_statuses(self, job_ids: Sequence[int]) -> dict[int, str | None]:
        if not job_ids:  # to the skylet, that means the latest job
            return {}
        reply = await self.call(jobs.GetJobStatusRequest(job_ids=job_ids), jobs.GetJobStatusResponse, "read job status")
        return {job_id: _enum(jobs.JobStatus.DESCRIPTOR, reply.job_statuses.get(job_id, 0)) for job_id in job_ids}

    async def submitted_timestamp(self, job_id: int) -> float:
        request = jobs.GetJobSubmittedTimestampRequest(job_id=job_id)
        return (await self.call(request, jobs.GetJobSubmittedTimestampResponse, "read the job's start")).timestamp

    async def ended_timestamp(self, job_id: int) -> float:
        request = jobs.GetJobEndedTimestampRequest(job_id=job_id)
        return (await self.call(request, jobs.GetJobEndedTimestampResponse, "read the job's end")).timestamp

    async def log_dirs(self, job_ids: Sequence[int]) -> dict[int, str]:
        if not job_ids:
            return {}
        request = jobs.GetLogDirsForJobsRequest(job_ids=job_ids)
        reply = await self.call(request, jobs.GetLogDirsForJobsResponse, "find the job's log")
        return {int(job_id): folder for job_id, folder in reply.job_log_dirs.items()}

    async def exit_codes(self, job_id: int) -> list[int] | None:
        request = jobs.GetJobExitCodesRequest(job_id=job_id)
        return list((await self.call(request, jobs.GetJobExitCodesResponse, "read the exit codes")).exit_codes) or None

    async def insert_managed_jobs(self, **fields: Any) -> list[int]:
        request, reply = _build(jobs.SetJobInfoWithoutJobIdRequest, **fields), jobs.SetJobInfoWithoutJobIdResponse
        return list((await self.call(request, reply, "insert managed jobs", idempotent=False)).job_ids)

    async def version(self) -> str:
        reply = await self.call(managed.GetVersionRequest(), managed.GetVersionResponse, "reach the skylet")
        return reply.controller_version

    async def job_table(self, deadline: float = 120, **filters: Any) -> dict[str, Any]:
        """Read the managed job table, in the same shape as the API server's queue."""
        wrapped = {
            name: {_LISTS.get(name, name): list(value)} if isinstance(value, list | tuple) else value
            for name, value in filters.items()
        }
        request = _build(managed.GetJobTableRequest, **wrapped)
        reply = await self.call(request, managed.GetJobTableResponse, "read the managed job table", deadline=deadline)
        wanted = filters.get("fields")
        rows = [_plain(row, wanted) for row in reply.jobs]
        return {"jobs": rows, "total": reply.total, "status_counts": dict(reply.status_counts)}

    async def job_ids_by_name(self, name: str) -> list[int]:
        request = managed.GetAllJobIdsByNameRequest(job_name=name)
        return list((await self.call(request, managed.GetAllJobIdsByNameResponse, "find the job")).job_ids)

    async def cancel_managed_jobs(self, workspace: str, job_ids: Sequence[int] | None = None, **fields: Any) -> str:
        ids = None if job_ids is None else {"ids": list(job_ids)}
        request = _build(managed.CancelJobsRequest, current_workspace=workspace, job_ids=ids, **fields)
        return self.mask((await self.call(request, managed.CancelJobsResponse, "cancel the job")).message)

    def managed_logs(
        self, job_id: int, *, follow: bool, controller: bool = False, tail: int | None = None
    ) -> AsyncGenerator[str, None]:
        request = managed.StreamLogsRequest(job_id=job_id, follow=follow, controller=controller, tail=tail)
        return self._text(request, managed.StreamLogsResponse, follow)

    async def _text(self, request: Message, reply: Any, follow: bool) -> AsyncGenerator[str, None]:
        deadline = _FOLLOW_DEADLINE if follow else _READ_DEADLINE
        async with aclosing(self.stream(request, reply, "read the job's log", deadline)) as messages:
            async for message in messages:
                yield message.log_line


def check_program(program: str) -> None:
    """Raise if a job's program is too large for a skylet to accept."""
    if (size := len(program.encode(errors="replace"))) > _LARGEST_PROGRAM:
        raise SkyConfigError(f"The job takes {size:,} bytes to send, and a skylet accepts {_LARGEST_PROGRAM:,}.")


def _shell_safe(name: str, value: str, *, folder: bool) -> str:
    if not _SHELL_SAFE.fullmatch(value) or (not folder and "/" in value):
        raise SkyConfigError(
            f"The skylet puts {name} into a shell line unquoted, so it may hold only letters, digits, '.', '_' and "
            f"'-'. {value!r} does not."
        )
    return value


def _build(kind: type[M], **fields: Any) -> M:
    try:
        return ParseDict({name: value for name, value in fields.items() if value is not None}, kind())
    except ParseError as error:
        raise SkyConfigError(f"These values make no {kind.__name__}: {str(error).splitlines()[0][:200]}") from None


def _plain(message: Message, names: Sequence[str] | None = None) -> Row:
    known = message.DESCRIPTOR.fields_by_name
    return {name: _value(message, known[name]) for name in names or known if name in known}


def _value(message: Message, field: Any) -> Any:
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.enum_type:
        return _enum(field.enum_type, value)
    if field.message_type:
        return dict(value) if field.message_type.GetOptions().map_entry else [_plain(item) for item in value]
    return value


def _enum(kind: Any, number: int) -> str | None:
    if number not in kind.values_by_number:
        return f"UNKNOWN_{number}"  # a newer SkyPilot's
    return _ENUM_PREFIX.sub("", kind.values_by_number[number].name) if number else None
