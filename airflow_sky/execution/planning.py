"""Turns an operator's rendered arguments into a launch plan, an owner and the options for watching."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import jinja2

from airflow_sky.client.masking import Masker
from airflow_sky.compat import TaskKey, context_to_airflow_vars, mask_secret
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.execution.cache_key import EXECUTION_ID
from airflow_sky.execution.controls import ControlArguments, read_limits
from airflow_sky.execution.lineage import parent_run
from airflow_sky.execution.xcoms import as_text
from airflow_sky.jobs.launch.source import find_spec
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.loop import WatchOptions
from airflow_sky.runtime import arguments, identity, settings
from airflow_sky.runtime.credentials import credential_masks, credentials_for
from airflow_sky.runtime.description import secret_mask
from airflow_sky.runtime.secrets import is_reference, render_secrets, render_text, secrets_in, with_usual_delimiters
from airflow_sky.runtime.templates import Renderer
from airflow_sky.spec.config import read_config
from airflow_sky.spec.load import Overrides
from airflow_sky.spec.model import masked
from airflow_sky.spec.script import Script
from airflow_sky.spec.variables import variable_text

if TYPE_CHECKING:
    from airflow_sky.compat import Context


class TaskArguments(Protocol):
    """The attributes of an operator that define a SkyPilot task. Templates can have given them any type."""

    yaml_file: Any
    spec: Any
    envs: Any
    secrets: Any
    credentials: Any
    sky_resources: Any
    num_nodes: Any
    base_dir: Any
    env_file: Any
    workdir: Any
    sky_config: Any
    ignore_changes: Any
    resources: Any

    @property
    def dag(self) -> Any: ...

    @property
    def log(self) -> Any: ...


class WatchArguments(ControlArguments, Protocol):
    """The attributes of an operator that say how it waits for its job."""

    deferrable: Any
    poll_interval: Any
    execution_timeout: Any
    skip_on_exit_code: Any
    expect_result: Any
    wait_for_cleanup: Any


def plan_task(
    task: TaskArguments,
    context: Context,
    *,
    render: Callable[[str, str], str] | None = None,
    resources: Mapping[str, Any] | None = None,
    run: Script | None = None,
    kind: str = "job",
    expects_result: bool = False,
) -> LaunchPlan:
    """Read the task's file or spec, apply its overrides, and find what must be masked.

    :param render: Renders the file as a template. It takes the text and the file's name.
    :param resources: Overrides that outrank the user's own.
    :param run: Replaces the task's ``run``. With it, a file or a spec is optional.
    :param kind: What the task describes. A pool or a service outlives the DAG run, and so gets none of its variables.
    """
    if task.resources is not None:  # a mapped task's are out of reach when the DAG is parsed
        raise arguments.resources_argument_error()
    templates = {name: with_usual_delimiters(value, task.dag) for name, value in (task.secrets or {}).items()}
    templates |= run.secrets if run else {}
    conn_ids = dict(arguments.mapping("credentials", task.credentials))
    secrets = render_secrets(templates, lambda template: render_text(template, context))
    cloud = credentials_for(conn_ids)
    overrides = Overrides(
        envs={**cloud.envs, **arguments.mapping("envs", task.envs)},
        secrets={**cloud.secrets, **secrets},
        resources={**arguments.mapping("sky_resources", task.sky_resources), **(resources or {})},
        num_nodes=None if task.num_nodes is None else arguments.whole_number("num_nodes", task.num_nodes, 1),
        prelude=cloud.prelude,
        run=run.text if run else None,
        run_envs=run_variables(context) if kind == "job" else {},
        workdir=task.workdir,
        config=read_config(task.sky_config, "sky_config"),
    )
    spec = find_spec(
        task.yaml_file,
        {"run": ""} if run and task.yaml_file is None and task.spec is None else task.spec,
        overrides,
        task.log,
        folder=task.dag.folder,
        base_dir=task.base_dir,
        env_file=task.env_file,
        render=render,
        kind=kind,
    )
    references = {name: template for name, template in templates.items() if is_reference(template)}
    literal = not {*cloud.secrets.values(), *(secrets[name] for name in references)}.issuperset(spec.secrets)
    if literal:
        task.log.warning(
            "A secret is written out in the DAG, its task file or its env_file, where others can read it. "
            "Refer to a Variable or a connection in `secrets` instead, as in '{{ var.value.hf_token }}'."
        )
    masks = [*spec.secrets, *credential_masks(conn_ids)]
    for secret in Masker(masks).values:
        mask_secret(secret)
    return LaunchPlan(
        replace(spec, expects_result=expects_result, function=run),
        secrets=masks,
        secret_references=None if literal else list(references.values()),
        secret_sources=dict.fromkeys(cloud.secrets.keys() - secrets.keys(), "credentials") | references,
        credentials=conn_ids,
        ignore_changes=arguments.names("ignore_changes", task.ignore_changes),
    )


def check_has_run(plan: LaunchPlan, log: Any) -> None:
    """Refuse a managed job's stage that has only ``setup``, and warn of one that has no command at all."""
    for task in (
        it for it in plan.spec.tasks if not it.get("run") and "batch_coordinator" not in it.get("_metadata", {})
    ):
        problem = f"The task {task['name']} has no `run`" if task.get("name") else "The task has no `run`"
        if task.get("setup"):
            raise SkyConfigError(f"{problem}, so SkyPilot would report success without its `setup`. Put that in `run`.")
        log.warning("%s, so SkyPilot reports success without starting a machine.", problem)


def plan_command(command: Any, envs: Any, context: Context) -> LaunchPlan:
    """Check a shell command for a skylet, and its environment variables."""
    from airflow_sky.jobs.backends.command import CommandSpec  # it loads gRPC

    given = arguments.mapping("envs", envs)
    if unset := [name for name, value in given.items() if value is None]:
        raise SkyConfigError(f"Env {unset[0]} is None. Give it a value, or leave it out.")
    texts = {str(name): variable_text(name, value) for name, value in given.items()}
    return LaunchPlan(CommandSpec.of(command, texts, run_variables(context)))


def with_template_secrets(plan: LaunchPlan, lookups: Iterable[tuple[str, str]], context: Context) -> LaunchPlan:
    """Add the secrets that other arguments' templates have looked up. ``lookups`` are templates with their text."""
    if (more := secrets_in(lookups, context)) is None or plan.secret_references is None:
        return replace(plan, secret_references=None)
    return replace(plan, secrets=[*plan.secrets, *more.values()], secret_references=[*plan.secret_references, *more])


def with_arguments(plan: LaunchPlan, mapped: Mapping[str, Any], envs: Any, of_the_try: Collection[str]) -> LaunchPlan:
    """Add the hashes of what the job is given to work on. A retry does not attach to a job that has something else.

    A change in what is ``of_the_try`` says nothing. That has fields, as in ``envs``, and their items, as in ``envs A``.
    """
    given = {f"envs {name}": variable_text(name, value) for name, value in (envs or {}).items()}
    given |= {"mapped": as_text(mapped), **(plan.spec.function.given if plan.spec.function else {})}
    stable, mask = [it for it in given if not {it, it.partition(" ")[0]}.intersection(of_the_try)], secret_mask(plan)
    return replace(plan, arguments={name: masked(given[name], mask) for name in stable})


def render_task_file(renderer: Renderer, text: str, origin: str) -> str:
    """Render a task file as a Jinja template. An error names the file's line."""
    try:
        return renderer.yaml(text, origin, is_file=True)
    except jinja2.TemplateError as error:
        frames = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (frames[-1] if frames else 1)
        raise SkyConfigError(f"{origin}, line {line}: the template cannot be rendered: {error.message}.") from None
    except Exception as error:  # such as a Variable that cannot be read just now
        raise SkyError(f"{origin} could not be rendered: {type(error).__name__}: {error}") from None


def owner_of(context: Context, waited: bool = True) -> Owner:
    """Return the owner for the jobs of the try that is running."""
    ti: Any = context["ti"]
    started = context["dag_run"].start_date
    return Owner(
        settings.deployment(),
        *TaskKey.of(ti),
        run_started=started.timestamp() if started else 0.0,
        max_tries=ti.max_tries,
        try_number=ti.try_number,
        waited=waited,
        airflow_id=identity.acting_id(),
    )


def watch_options(task: WatchArguments, is_one_of_many: bool) -> WatchOptions:
    """Check and read the arguments about waiting. A mapped task, or a job with ranks, ``is_one_of_many``."""
    arguments.exit_codes("skip_on_exit_code", task.skip_on_exit_code)
    logs = arguments.one_of("logs", task.logs, ("auto", "live", "final", "off"))
    if arguments.flag("expect_result", task.expect_result) and (logs == "off" or not task.wait_for_completion):
        raise SkyConfigError(
            'expect_result needs the job\'s log, so it goes with neither logs="off" nor wait_for_completion=False.'
        )
    if is_auto := logs == "auto":  # each live log holds about 140 MB of the server's memory
        logs = "final" if is_one_of_many else "live"
    # Airflow times a blocking task by itself, and on Airflow 3 it does not time a deferred one at all.
    limit = task.execution_timeout.total_seconds() if task.execution_timeout and task.deferrable else None
    return WatchOptions(
        poll_interval=arguments.seconds("poll_interval", task.poll_interval),
        outage_timeout=settings.outage_timeout(),
        logs=logs,
        waits_for_log_slot=is_auto,
        start_timeout=None if task.start_timeout is None else arguments.seconds("start_timeout", task.start_timeout),
        execution_timeout=limit,
        deadline=None if limit is None else time.time() + limit,
        retry_timeout=settings.retry_timeout(),
        log_limit=settings.log_limit(),
        limits=read_limits(task),
        waits_for_cleanup=arguments.flag("wait_for_cleanup", task.wait_for_cleanup),
    )


def run_variables(context: Context) -> dict[str, str]:
    """Return the environment variables that tell a job which Airflow run it belongs to."""
    return {
        **context_to_airflow_vars(context, in_env_var_format=True),
        EXECUTION_ID: owner_of(context).execution_id,
        **parent_run(context["ti"]),
    }
