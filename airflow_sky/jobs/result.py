"""What a job reports to its task, on a line of its output: ``::sky-result::<json>``."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.client.masking import Masker, Withholder
from airflow_sky.jobs.model import SUCCEEDED, JobState, Stage
from airflow_sky.remote.values import LARGEST, MARKER, flaw

_PREFIX = r"(?:\([^()]*\bpid=\d+[^()]*\) ?)?"
_RESULT = re.compile(_PREFIX + MARKER)
_TRACE = re.compile(_PREFIX + r"\++ ")  # what `set -x` prints of the command that prints a result


@dataclass(frozen=True)
class Results:
    """It is stored in trigger events, so fields are only ever added."""

    # One for each stage of each job. They stay text, since a database's JSON type reorders keys and rewrites numbers.
    texts: list[str | None] = field(default_factory=list)
    refused: str | None = None  # why one cannot be used, however often it is read
    unread: bool = False  # a stage has succeeded, and its log could not be read to its end
    lost: bool = False  # and it had printed a result

    @property
    def values(self) -> list[Any]:
        return [None if text is None else json.loads(text) for text in self.texts]

    @property
    def last(self) -> Any:
        return next((json.loads(text) for text in reversed(self.texts) if text is not None), None)


class Collector:
    """Takes the result lines out of jobs' logs. Only a whole read of a stage that has ended says which came last."""

    def __init__(self) -> None:
        self._printed: set[tuple[int, int]] = set()
        self._last: dict[tuple[int, int], str | None] = {}
        self._whole: set[tuple[int, int]] = set()

    def begin(self, job: JobState, stage: Stage) -> None:
        self._last[job.job_id, stage.index] = None

    def takes(self, job: JobState, stage: Stage, line: str) -> bool:
        """Whether the line is to stay out of the task's log."""
        if found := _RESULT.match(line):
            self._printed.add((job.job_id, stage.index))
            self._last[job.job_id, stage.index] = line[found.end() :]
        return bool(found or _TRACE.match(line))

    def end(self, job: JobState, stage: Stage) -> None:
        self._whole.add((job.job_id, stage.index))

    def results(self, jobs: Sequence[JobState], mask: Masker) -> Results:
        texts: list[str | None] = []
        refused, unread, lost = None, False, False
        for job in jobs:
            for stage in job.stages:
                key = job.job_id, stage.index
                text = self._last.get(key)
                if key not in self._whole or (text is not None and isinstance(mask, Withholder)):
                    text = None
                    unread |= stage.status == SUCCEEDED
                    lost |= stage.status == SUCCEEDED and key in self._printed
                elif text is not None and (problem := _problem(text, mask)):
                    where = f" in stage {stage.name}" if len(job.stages) > 1 else ""
                    text, refused = None, refused or f"The result of job {job}{where} cannot be used: {problem}."
                texts.append(text)
        return Results(texts, refused, unread, lost)


def is_misplaced(line: str) -> bool:
    """Whether a line ends in what was meant as a result, as when the output before it had no line end."""
    try:
        json.loads(line.rpartition(MARKER)[2])
    except (ValueError, RecursionError):
        return False
    return True


def _problem(text: str, mask: Masker) -> str | None:
    if len(text.encode(errors="replace")) > LARGEST:
        return "it is over 1 MB. Write it to a bucket, and print its address"
    if "\ufffd" in text:
        return "its non-ASCII text was damaged on the way. Print ASCII, with \\u escapes, as Python's json.dumps does"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return f"it is not JSON ({error.msg} at character {error.pos + 1}): {mask(text)[:200]}"
    except (ValueError, RecursionError):
        return "it is nested too deep, or holds a number of thousands of digits"
    if any(mask(form) != form for form in (text, json.dumps(value), json.dumps(value, ensure_ascii=False))):
        return "it holds a secret, which Airflow would store in clear"
    return flaw(value, "result")
