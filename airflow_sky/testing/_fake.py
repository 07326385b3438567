"""What a test says to the fake SkyPilot, and what it reads from it. It imports no Airflow, as pytest loads it early."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.owner import task_label

_STATUSES = ("RUNNING", "CANCELLED", "FAILED_SETUP", "FAILED_PRECHECKS", "FAILED_NO_RESOURCE", "FAILED_CONTROLLER")


@dataclass(frozen=True)
class FakeLaunch:
    """What one try of a task has launched. ``resources``, ``envs``, ``num_nodes`` and ``run`` are its first stage's.

    :param dag_id: The DAG's id. It is empty for a launch by `SkyHook.launch`.
    :param task_id: The task's id. For a launch by `SkyHook.launch`, it is the job's ``name``.
    :param map_index: The task's map index, or -1.
    :param try_number: The task's try.
    :param job_ids: The ids of its jobs, one for each rank. A version of a service has none.
    :param stages: Each stage as SkyPilot would get it, with ``***`` for each secret.
    :param resources: The resources, with their overrides.
    :param envs: The envs, without those that describe the Airflow run.
    :param num_nodes: The number of nodes.
    :param run: The command, or None for a function.
    :param arguments: What a function is called with, by the names of its parameters, without those from the context.
    :param sky_pool: The SkyPilot pool, or None.
    :param cluster: The cluster, or None for a managed job.
    :param user_name: The SkyPilot user.
    :param workspace: The SkyPilot workspace, or None.
    :param sky_config: SkyPilot's settings for the launch.
    :param files: The local path of each file that would be uploaded.
    :param inputs: The URL of each input, by its path.
    :param outputs: The path of each output, by its name.
    :param checkpoint: The path of its checkpoint, or None.
    """

    dag_id: str
    task_id: str
    map_index: int
    try_number: int
    job_ids: list[int]
    stages: list[dict[str, Any]] = field(repr=False)
    resources: dict[str, Any]
    envs: dict[str, str]
    num_nodes: int
    run: str | None
    sky_pool: str | None
    cluster: str | None
    user_name: str
    workspace: str | None
    sky_config: dict[str, Any]
    files: list[str] = field(repr=False)
    inputs: dict[str, str]
    outputs: dict[str, str]
    checkpoint: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Ending:
    """How a job is to end. The fields but the last are the arguments of `SkyFake.script`."""

    result: Any = None
    outputs: Mapping[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    preemptions: int = 0
    status: str | None = None
    log: str = ""
    skip: bool = False
    run: bool = False
    metrics: Sequence[Mapping[str, Any]] = ()
    cost: float | None = None
    siblings: Mapping[int, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # the metrics of all map indexes


class SkyFake:
    """Records what tasks launch, and ends each job at once. A job with no script succeeds, with empty outputs.

    ``launches`` lists each `FakeLaunch` in order. ``pools`` has the number of workers of each pool that is up, and
    ``services`` that of each service's ready replicas. A test may add one that exists before its DAG runs, and may put
    a service's URL in ``endpoints``, which its ``check`` is called with too.

    .. code-block:: python

        sky_fake.script("train", result={"accuracy": 0.93}, outputs={"model": b"weights"})

    :param store: The folder that stands for every connection's store.
    """

    def __init__(self, store: Path) -> None:
        self.store = store
        self.launches: list[FakeLaunch] = []
        self.pools: dict[str, int] = {}
        self.services: dict[str, int] = {}
        self.endpoints: dict[str, str] = {}
        self._endings: dict[tuple[str, int | None], list[Ending]] = {}

    def script(
        self,
        task_id: str,
        *,
        result: Any = None,
        outputs: Mapping[str, Any] | None = None,
        exit_code: int = 0,
        preemptions: int = 0,
        status: str | None = None,
        log: str = "",
        skip: bool = False,
        run: bool = False,
        metrics: Sequence[Mapping[str, Any]] = (),
        cost: float | None = None,
        map_index: int | None = None,
    ) -> None:
        """Say how a task's job ends. Call it again for the task's next launch. The last script holds for any more.

        :param task_id: The task's id, with its group's prefix.
        :param result: The result that the job prints, or the value that its function returns.
        :param outputs: Each output's content, by name: bytes, text, a dict of those for a folder, or a `Path` to copy.
            None leaves the output missing.
        :param exit_code: The exit code of the job's command. For a service, any but 0 fails the new version.
        :param preemptions: How often the job is preempted. A managed job recovers, and a cluster's job is lost.
        :param status: ``RUNNING`` keeps the job live until it is cancelled. ``CANCELLED``, ``FAILED_SETUP``,
            ``FAILED_PRECHECKS``, ``FAILED_NO_RESOURCE`` and ``FAILED_CONTROLLER`` end it that way.
        :param log: What the job prints.
        :param skip: The function raises ``AirflowSkipException``. For a command, give its ``skip_on_exit_code``.
        :param run: Really run the function, as its job would, in a new process of this Python. It gets its inputs, and
            its outputs and its return value are its own. A task's ``setup`` is not run.
        :param metrics: What the job reports, as in ``[{"step": 1, "loss": 0.9}]``. With ``stop_early``, a trial is
            compared at each step with the scripts of the task's other map indexes.
        :param cost: What a managed job costs, in dollars. It counts for ``max_cost`` and ``max_run_cost`` at later
            launches.
        :param map_index: Only for this index of a mapped task.
        :raises SkyConfigError: If ``status`` is none of those, or ``run`` comes with another ending.
        """
        if status not in (None, *_STATUSES):
            raise SkyConfigError(f"status must be one of {', '.join(_STATUSES)}. For a failed command, give exit_code.")
        ending = Ending(result, outputs or {}, exit_code, preemptions, status, log, skip, run, metrics, cost)
        if run and ending != Ending(run=True, cost=cost):
            raise SkyConfigError("With run=True the function decides how its job ends, so script nothing else.")
        self._endings.setdefault((task_id, map_index), []).append(ending)

    def launch_of(self, task_id: str, map_index: int = -1) -> FakeLaunch:
        """Return a task's latest launch.

        :param task_id: The task's id, with its group's prefix.
        :param map_index: The index of a mapped task.
        :return: The launch.
        :raises AssertionError: If the task has launched nothing.
        """
        if not (found := self._launches_of(task_id, map_index)):
            others = [task_label(it.task_id, it.map_index) for it in self.launches]
            raise AssertionError(f"Task {task_id} has launched nothing. These have: {', '.join(others) or 'none'}.")
        return found[-1]

    def next_ending(self, task_id: str, map_index: int) -> Ending:
        """Return how the job ends that a task is about to launch.

        :meta private:
        """
        endings = self._endings.get((task_id, map_index)) or self._endings.get((task_id, None)) or [Ending()]
        scripts = self._endings.items()
        siblings = {index: its[-1].metrics for (task, index), its in scripts if task == task_id and index is not None}
        return replace(endings[min(len(self._launches_of(task_id, map_index)), len(endings) - 1)], siblings=siblings)

    def unused_scripts(self) -> list[str]:
        """List the tasks that have a script, and have launched nothing.

        :meta private:
        """
        return sorted({task_id for task_id, _ in self._endings} - {it.task_id for it in self.launches})

    def _launches_of(self, task_id: str, map_index: int) -> list[FakeLaunch]:
        return [it for it in self.launches if (it.task_id, it.map_index) == (task_id, map_index)]
