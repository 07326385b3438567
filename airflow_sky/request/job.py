"""The typed request of a task that runs a job. An operator builds it once, after rendering, and so does lint."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.exposure import without_open_secrets
from airflow_sky.client.retry import Log
from airflow_sky.connections.connector import Connector
from airflow_sky.content.description import secret_mask
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.request.context import TaskContext
from airflow_sky.request.expiry import check_keys_for_files
from airflow_sky.request.fallbacks import Fallbacks
from airflow_sky.request.reading import Reading
from airflow_sky.request.source import TaskSource, plan_task, tell_template_problems, with_template_secrets
from airflow_sky.spec.model import Spec, masked
from airflow_sky.spec.variables import variable_text
from airflow_sky.store.arguments import FileOptions
from airflow_sky.store.planning import with_files

if TYPE_CHECKING:  # only a function's task pays for that import
    from airflow_sky.functions.call import FunctionCall


@dataclass(frozen=True)
class ManagedJob:
    """A managed job, or one for each rank."""

    source: TaskSource
    function: FunctionCall | None  # it takes the place of the source's `run`
    pool: str | None
    num_jobs: int | None
    name_prefix: str | None
    fallbacks: Fallbacks

    def plan(self, task: TaskContext, run_envs: Mapping[str, str]) -> LaunchPlan:
        spec = (plan := _plan_job(self.source, self.function, task, run_envs)).spec
        _check_has_run(spec, task.log)
        return replace(
            plan,
            fallbacks=self.fallbacks.checked_against(spec, task.log),
            name_prefix=self.name_prefix,
            pool=self.pool,
            shared_machine=self.pool and f"pool {self.pool}",
            ranks=self.num_jobs or 1,
            lists_ranks=self.num_jobs is not None,
            launches_in_flight=settings.launches_in_flight(),
        )


@dataclass(frozen=True)
class ClusterJob:
    """A job on a cluster, which is launched if it is not up."""

    source: TaskSource
    function: FunctionCall | None
    name: str | None  # None: the task's own
    goes_with_task: bool
    has_a_down_task: bool
    extra_idle_minutes: int
    minutes_kept: int | None  # after a failure

    def plan(self, task: TaskContext, run_envs: Mapping[str, str]) -> LaunchPlan:
        plan = replace(
            _plan_job(self.source, self.function, task, run_envs), extra_idle_minutes=self.extra_idle_minutes
        )
        if len(plan.spec.tasks) > 1:
            raise SkyConfigError("A cluster runs one task. A pipeline or a job group needs SkyJobOperator.")
        if self.name is None and self.goes_with_task:
            return plan
        shared = f"cluster {self.name}" if self.name else "the task's cluster"
        return replace(plan, shared_machine=shared, cluster=self.name, has_a_down_task=self.has_a_down_task)


@dataclass(frozen=True)
class SkyletJob:
    """A shell command for a skylet."""

    command: str
    envs: Mapping[str, object]

    def plan(self, task: TaskContext, run_envs: Mapping[str, str]) -> LaunchPlan:
        from airflow_sky.jobs.backends.command import CommandSpec  # it loads gRPC

        tell_template_problems(task)
        if unset := [name for name, value in self.envs.items() if value is None]:
            raise SkyConfigError(f"Env {unset[0]} is None. Give it a value, or leave it out.")
        texts = {str(name): variable_text(name, value) for name, value in self.envs.items()}
        return LaunchPlan(CommandSpec.of(self.command, texts, run_envs))


Job = ManagedJob | ClusterJob | SkyletJob


@dataclass(frozen=True)
class LaunchRequest:
    """What a task launches, and how it watches that."""

    job: Job
    files: FileOptions | None  # None: the job cannot use a store
    watch: WatchOptions
    mapped: Mapping[str, object]  # what the task was mapped over


@dataclass(frozen=True)
class JobRequest:
    """All of a job operator's arguments."""

    connector: Connector
    launch: Reading[LaunchRequest]
    has_own_cluster: bool  # whose name is made from the task's owner
    waits: bool
    deferrable: bool
    expects_result: bool
    skip_codes: Reading[frozenset[int]]
    slow_start_callbacks: Sequence[Callable[..., object]]

    @property
    def minutes_kept(self) -> int | None:
        """For how long the task's cluster is kept after a failure."""
        job = None if self.launch.error else self.launch.get().job
        return job.minutes_kept if isinstance(job, ClusterJob) else None

    def plan(self, task: TaskContext, owner: Owner) -> LaunchPlan:
        """Read the files, secrets and connections that the arguments name, and return what would be sent."""
        launch = self.launch.get()
        self.skip_codes.get()
        plan = with_template_secrets(launch.job.plan(task, task.run_variables(owner)), task)
        spec = replace(plan.spec, expects_result=True) if self.expects_result and launch.files else plan.spec
        return replace(plan, spec=spec, arguments=_what_it_works_on(plan, launch, task.templates.of_the_try))

    def with_files(self, plan: LaunchPlan, owner: Owner, log: Log) -> LaunchPlan:
        """Add to a plan what its job takes from the store, and leaves there."""
        if files := self.launch.get().files:
            check_keys_for_files(plan := with_files(without_open_secrets(plan), files, owner, self.connector, log))
        return plan


def _plan_job(
    source: TaskSource, call: FunctionCall | None, task: TaskContext, run_envs: Mapping[str, str]
) -> LaunchPlan:
    run = call.script(task.dag, task.context, [*source.envs, *source.secrets], task.log) if call else None
    plan = plan_task(source, task, "job", run_envs, run)
    if call:
        call.check_needs(plan.spec)
    return plan


def _what_it_works_on(plan: LaunchPlan, launch: LaunchRequest, of_the_try: Collection[str]) -> dict[str, object]:
    """Return a job's envs and arguments, masked. A retry does not attach to a job that has others.

    A change in what is ``of_the_try`` says nothing. That has fields, as in ``envs``, and their items, as in ``envs A``.
    """
    envs = launch.job.envs if isinstance(launch.job, SkyletJob) else launch.job.source.envs
    given = {f"envs {name}": variable_text(name, value) for name, value in envs.items()}
    given |= {"mapped": as_text(launch.mapped), **(plan.spec.function.given if plan.spec.function else {})}
    stable, mask = [it for it in given if not {it, it.partition(" ")[0]}.intersection(of_the_try)], secret_mask(plan)
    return {name: masked(given[name], mask) for name in stable}


def _check_has_run(spec: Spec, log: Log) -> None:
    """Refuse a managed job's stage that has only ``setup``, and warn of one that has no command at all."""
    for task in (it for it in spec.tasks if not it.get("run") and "batch_coordinator" not in it.get("_metadata", {})):
        problem = f"The task {task['name']} has no `run`" if task.get("name") else "The task has no `run`"
        if task.get("setup"):
            raise SkyConfigError(f"{problem}, so SkyPilot would report success without its `setup`. Put that in `run`.")
        log.warning("%s, so SkyPilot reports success without starting a machine.", problem)


def as_text(value: Any) -> str:
    """Return text that is the same in each process for the same value."""
    return json.dumps(value, default=lambda it: getattr(it, "node", None) or type(it).__name__, skipkeys=True)
