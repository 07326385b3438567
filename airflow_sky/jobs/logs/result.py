"""What a job reports to its task, on a line of its output: ``::sky-result::<json>``."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.client.masking import HideAll, Masker
from airflow_sky.client.retry import Log
from airflow_sky.jobs.model import SUCCEEDED, JobState, Stage
from airflow_sky.jobs.stored import Stored
from airflow_sky.remote.values import LARGEST, MARKER, flaw, texts_in

_MOST_PIECES = 8  # of one line
OTHER_NODE = re.compile(r"\brank=[1-9]|^\(setup .*\bip=")
_PREFIX = r"(?:\([^()]*\bpid=\d+[^()]*\) ?)?"
_RESULT = re.compile(_PREFIX + MARKER)
_TRACE = re.compile(_PREFIX + r"\++ ")  # what `set -x` prints of the command that prints a result


@dataclass(frozen=True)
class Results(Stored):
    """The results that a try's jobs have printed, or why they are unknown."""

    # One for each stage of each job. They stay text, since a database's JSON type reorders keys and rewrites numbers.
    texts: list[str | None] = field(default_factory=list)
    refused: str | None = None  # why one cannot be used, however often it is read
    unread: bool = False  # a stage has succeeded, and its log could not be read to its end
    lost: bool = False  # and it had printed a result
    gone: bool = False  # and SkyPilot has said that it does not have that log

    @property
    def values(self) -> list[Any]:
        """Each stage's result as a value, or None where there is none."""
        return [None if text is None else json.loads(text) for text in self.texts]

    @property
    def last(self) -> Any:
        """The last result that any stage has, as a value."""
        return next((json.loads(text) for text in reversed(self.texts) if text is not None), None)


@dataclass
class _PartialResult:
    """A result that is not JSON so far. Ray can forward a line that is still being written, and then the rest."""

    key: tuple[int, int]
    prefix: str
    pieces: list[str]


class ResultCollector:
    """Takes the result lines out of jobs' logs. Only a whole read of a stage that has ended says which came last."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._printed: set[tuple[int, int]] = set()
        self._last: dict[tuple[int, int], str | None] = {}
        self._elsewhere: set[tuple[int, int]] = set()  # a node other than rank 0 has printed one
        self._whole: set[tuple[int, int]] = set()
        self._gone: set[tuple[int, int]] = set()
        self._half: _PartialResult | None = None

    def begin(self, job: JobState, stage: Stage) -> None:
        """Note that the stage's log is read from its top again."""
        self._last[job.job_id, stage.index] = self._half = None

    def takes(self, job: JobState, stage: Stage, line: str, prefix: str) -> bool:
        """Collect any result in the line, and return whether the line is to stay out of the task's log.

        Lines that Ray reads together share one ``prefix``.
        """
        if MARKER not in line:
            return self._half is not None and self._completes(self._half, line, prefix)
        key = job.job_id, stage.index
        if not (found := _RESULT.match(line)):
            return _TRACE.match(line) is not None
        if OTHER_NODE.search(prefix):
            self._elsewhere.add(key)
            return True
        text = line[found.end() :]
        self._printed.add(key)
        self._last[key] = text.rstrip()
        self._half = _PartialResult(key, prefix, [text]) if text.strip() and not _is_json(text) else None
        return True

    def end(self, job: JobState, stage: Stage) -> None:
        """Note that the stage's log has been read to its end."""
        key = job.job_id, stage.index
        self._whole.add(key)
        if key in self._elsewhere and self._last.get(key) is None:
            self._log.warning("Job %s printed a result, but not on the node of rank 0. Only that one counts.", job)

    def has_read_all(self, job: JobState) -> bool:
        return all((job.job_id, it.index) in self._whole for it in job.stages if it.started_at is not None)

    def give_up(self, job: JobState, stage: Stage) -> None:
        """Note that SkyPilot does not have the stage's log."""
        self._gone.add((job.job_id, stage.index))

    def results(self, jobs: Sequence[JobState], mask: Masker) -> Results:
        """Return the results of the jobs' stages, and why any of them is unknown or cannot be used."""
        texts: list[str | None] = []
        unread: set[tuple[int, int]] = set()
        refused = None
        for job in jobs:
            for stage in job.stages:
                key = job.job_id, stage.index
                text = self._last.get(key)
                if key not in self._whole or (text is not None and isinstance(mask, HideAll)):
                    text = None
                    unread |= {key} if stage.status == SUCCEEDED else set()
                elif text is not None and (problem := problem_of(text, mask)):
                    where = f" in stage {stage.name}" if len(job.stages) > 1 else ""
                    text, refused = None, refused or f"The result of job {job}{where} cannot be used: {problem}."
                texts.append(text)
        return Results(texts, refused, bool(unread), bool(unread & self._printed), bool(unread & self._gone))

    def _completes(self, half: _PartialResult, line: str, prefix: str) -> bool:
        if prefix != half.prefix or not line.startswith(prefix):
            return False
        half.pieces.append(line[len(prefix) + 1 :])
        if whole := _is_json(text := "".join(half.pieces)):
            self._last[half.key] = text.rstrip()
        if whole or len(half.pieces) >= _MOST_PIECES:
            self._half = None
        return whole


def is_misplaced(line: str) -> bool:
    """Return whether a line ends in what was meant as a result, as when the output before it had no line end."""
    return _is_json(line.rpartition(MARKER)[2])


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def problem_of(text: str, mask: Masker) -> str | None:
    """Return why a result cannot be used, if it cannot."""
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
    if mask.is_in(text, *texts_in(value)):
        return "it holds a secret, which Airflow would store in clear"
    return flaw(value, "result")
