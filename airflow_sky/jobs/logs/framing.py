"""Knows the lines that SkyPilot itself puts in and around a job's log."""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from airflow_sky.jobs.model import KILLED, in_order

OWN_LINE = re.compile(r"\([^()]*\bpid=\d+[^()]*\)")  # the prefix of a line that the job wrote
START = "Waiting for task resources on "
_END = re.compile(r"[✓\ufffd]+ (?:Job finished|Task \S+ finished|Managed job finished: \d+) \(status: \w+\)\.$")
BROKEN = "The job cluster is preempted or failed."
NOISE = re.compile(r"\W*Job started\. Streaming logs|Shared connection to \S+ closed|Connection to \S+ closed")
# What comes in place of a log that was never saved, or has expired.
GONE = re.compile(
    r"(?:Job|Task .* of job) \d+ is already in terminal state|Task .* log has been cleaned at|No logs found for job"
    r"|ERROR: Logs for .* does not exist"
)

_EXIT_CODES = re.compile(
    r"ERROR: Job \d+(?: failed with return code list: \[([-\d, ]+)\]|'s setup failed.*?code[= ](\d+))"
)
_NODES = re.compile(START + r"(\d+) node")
_TRACEBACK = "Traceback (most recent call last):"
_ALL_KILLED = re.compile(r'(?s)/sky_job_(\d+)".*non_137 = .*\nStopIteration')
_LONGEST_TRACEBACK = 8


def end_in(line: str) -> re.Match[str] | None:
    """Find the words with which SkyPilot closes a log."""
    return _END.search(line, max(0, len(line) - 300)) if line.endswith(").") else None


def exit_codes_in(line: str) -> tuple[int, ...] | None:
    """Return the exit codes in SkyPilot's line about a failed job, or None for any other line."""
    found = _EXIT_CODES.match(line)
    return in_order(map(int, (found[1] or found[2]).split(","))) if found else None


def without_cluster_job_id(line: str) -> str:
    """Take the number out of SkyPilot's line about a failed job. For a managed job it is another one's id."""
    return re.sub(r"^ERROR: Job \d+", "ERROR: The job", line)


async def without_driver_crash(lines: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Yield the lines, with the traceback of a crashed driver replaced by the line that it meant to print.

    SkyPilot's driver crashes when every node is killed.
    """
    held: list[str] = []
    nodes = 1
    async with aclosing(lines):
        async for line in lines:
            if OWN_LINE.match(line):
                yield line
            elif held or line.startswith(_TRACEBACK):
                held.append(line)
                if crash := _ALL_KILLED.search("\n".join(held)):
                    why = "(it was killed on every node, as when memory runs out)"
                    held = [f"ERROR: Job {crash[1]} failed with return code list: {[KILLED] * nodes} {why}"]
                if crash or len(held) > _LONGEST_TRACEBACK or (len(held) > 1 and not line[0].isspace()):
                    while held:
                        yield held.pop(0)
            else:
                nodes = int(found[1]) if (found := _NODES.search(line)) else nodes
                yield line
    for line in held:
        yield line
