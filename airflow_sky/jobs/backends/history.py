"""Reads what has kept a stage from running, out of its job's events or its controller's log.

The job table says only that a job is in backoff, and goes on saying that a pod is pulling its image long after it has.
The words here are SkyPilot's and Kubernetes's own, and are not masked yet.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from airflow_sky.client.rest import Row
from airflow_sky.jobs.model import OOM_KILLED, RUNNING

_ASKING = "Provisioning on "
_FAILED = ("Provision failed", "Cluster is abnormal")
_UNPLACED = re.compile(rf"{_ASKING}|Launching \((?!\d+ pod\(s\) pending due to)|Retrying provisioning")
_MOST_PLACES = 3
# One place in SkyPilot's list of where it has tried, with the lines below it.
_PLACE = re.compile(r"(?m)^\W*✗ (.+?) — .*((?:\n(?!\W*✗|\)).*)*)")
_REASON = re.compile(r"(?s)\bReason: (.*?)(?:\n\s*Hint: |\Z)")
_SCHEDULER = re.compile(r"(?s)Pod status: Pending Details: '(.*)'")
_ERROR = re.compile(r"(?m)^.*\bFailed to (?!launch a cluster)[a-z]+ .*")
# The registry's own answer. A timeout, a 5xx, a rate limit or a refused login may pass. For each refusal, containerd
# says that the repository may not exist, and only Docker Hub's insufficient_scope means that.
_NO_IMAGE = re.compile(
    r"(?s)InvalidImageName|(?:ErrImagePull|ImagePullBackOff).*"
    r"(?:failed to resolve (?:reference \S+|image:) \S+ not found|manifest unknown|insufficient_scope)"
)
_OWN_OUTPUT = "Last output from container"  # What follows is the job's text, and may hold anything.
# How a setback begins in a controller's log, and how it ends.
_LOST = "Cluster is preempted or failed"
_IN_A_LOG = {"Failed to launch a cluster with error: ": "Retrying to launch the cluster", _LOST: "=== Recovering"}


@dataclass(frozen=True)
class Setback:
    """An attempt to start a stage that has failed, or the loss of the machines on which it ran."""

    text: str  # empty if SkyPilot gives no cause
    is_loss: bool = False

    @property
    def is_out_of_memory(self) -> bool:
        return OOM_KILLED in self.text

    @property
    def lacks_its_image(self) -> bool:
        """Whether a registry has said that there is no such image, wherever SkyPilot has tried."""
        places = _PLACE.findall(self.text)
        return bool(places) and all(_NO_IMAGE.search(said) for _, said in places)

    @classmethod
    def of_replica(cls, lines: Iterable[str]) -> Setback | None:
        """Read the log of a replica that is PROVISIONING. None unless it is between two rounds of attempts."""
        *rounds, since = "\n".join(lines).split("Failed to provision all possible launchable resources")
        if not rounds or "Launching on " in since:
            return None
        attempts = (it.partition("\n") for it in rounds[-1].split("Launching on ")[1:])
        failures = ((place.strip(". "), said.rpartition("UnavailableError: ")[2]) for place, _, said in attempts)
        return cls("".join(f"✗ {place} — \n{said.partition('↺')[0]}\n" for place, said in failures))

    def __str__(self) -> str:
        places = [f"{place}: {_cause(said)}" for place, said in _PLACE.findall(self.text)]
        if len(places) > _MOST_PLACES:
            places[_MOST_PLACES:] = [f"{len(places) - _MOST_PLACES} more places have failed too"]
        return ". ".join(places) or _cause((_ERROR.findall(self.text) or [self.text])[-1])


@dataclass
class History:
    """One stage's setbacks, oldest first, and how far its latest attempt to start has come."""

    setbacks: list[Setback] = field(default_factory=list)
    failure: Setback | None = None  # the last attempt that has failed, unless the stage has run since
    progress: str | None = None
    has_run_since: bool = False  # its last setback

    @property
    def has_machines(self) -> bool:
        """Whether the latest attempt is past its wait for capacity."""
        return bool(self.progress) and not _UNPLACED.match(self.progress or "")

    @property
    def was_out_of_memory(self) -> bool:
        """Whether that is how it last lost machines that it had."""
        return next((it.is_out_of_memory for it in reversed(self.setbacks) if it.is_loss or it.is_out_of_memory), False)

    @property
    def oom_kills(self) -> int:
        return sum(it.is_out_of_memory for it in self.setbacks)

    def add(self, text: str, is_loss: bool = False) -> None:
        """Note a setback, which ends the latest attempt."""
        self.setbacks.append(setback := Setback(text.partition(_OWN_OUTPUT)[0], is_loss))
        self.failure, self.progress, self.has_run_since = None if is_loss else setback, None, False

    @classmethod
    def of_events(cls, events: Sequence[Row], stage: int) -> History:
        """Read a job's events, newest first, among which its clusters' have the status STARTING and whole seconds."""
        history, cause = cls(), ""
        own = [it for it in reversed(events) if it.get("task_id") in (None, stage)]
        for before, event in zip([{}, *own], own, strict=False):
            status, reason = event.get("new_status"), str(event.get("reason") or "")
            if status == RUNNING:
                history.failure, history.progress, history.has_run_since, cause = None, None, True, ""
            elif status == "RECOVERING" and not reason.startswith("Job is restarting"):
                history.add(reason, is_loss=True)
                cause = ""
            elif status == "PENDING" and "backoff" in reason:
                history.add(cause)
                cause = ""
            elif status != "STARTING" or reason.startswith("Job is "):
                continue
            elif reason.startswith(_FAILED):
                cause = reason
            elif not (reason.startswith(_ASKING) and history.progress and before["timestamp"] == event["timestamp"]):
                history.progress, cause = reason, "" if reason.startswith(_ASKING) else cause
        return history

    @classmethod
    def of_log(cls, lines: Iterable[str]) -> History:
        """Read the end of a controller's log. It names no stage, and no progress."""
        history, text = cls(), "\n".join(line for line in lines if not line.startswith("("))
        parts = re.split(f"({'|'.join(_IN_A_LOG)})", text)
        for beginning, rest in zip(parts[1::2], parts[2::2], strict=True):
            said, end, _ = rest.partition(_IN_A_LOG[beginning])
            if end:
                history.add(said.partition("Traceback: ")[0], is_loss=beginning == _LOST)
        return history


def _cause(said: str) -> str:
    """Return the part of SkyPilot's words on one failure that says most."""
    for pattern in (_REASON, _SCHEDULER):
        said = found[1] if (found := pattern.search(said)) else said
    return said.strip().rstrip(".")
