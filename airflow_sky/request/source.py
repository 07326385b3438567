"""A SkyPilot task as an operator's arguments give it, and the launch plan that is made from that."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import jinja2

from airflow_sky.airflow_api.credentials import credential_masks, credentials_for
from airflow_sky.airflow_api.exposure import without_open_secrets
from airflow_sky.airflow_api.secrets import is_reference, render_secrets, render_text, secrets_in, with_usual_delimiters
from airflow_sky.client.masking import Masker
from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.launch.source import find_spec
from airflow_sky.jobs.plan import FROM_CREDENTIALS, LaunchPlan
from airflow_sky.request.context import TaskContext
from airflow_sky.request.expiry import check_keys_for_replacements
from airflow_sky.request.templates import Renderer
from airflow_sky.spec.load import Overrides
from airflow_sky.spec.model import Document
from airflow_sky.spec.script import Script

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class TaskSource:
    """Where a SkyPilot task comes from, and what overrides it. Files, secrets and connections are read for its plan."""

    yaml_file: FilePath | None
    spec: object
    envs: Mapping[str, object]
    secrets: Mapping[str, str] = field(repr=False)  # their templates
    credentials: dict[str, str]
    resources: Mapping[str, object]
    num_nodes: int | None
    base_dir: FilePath | None
    env_file: FilePath | None
    workdir: FilePath | Mapping[str, str] | None
    config: Document
    ignore_changes: frozenset[str]
    render_yaml: bool


def plan_task(
    source: TaskSource, task: TaskContext, kind: str, run_envs: Mapping[str, str], run: Script | None = None
) -> LaunchPlan:
    """Read the task's file or spec, apply its overrides, and find what must be masked.

    :param kind: ``job``, ``pool`` or ``service``.
    :param run_envs: The variables that describe the DAG run.
    :param run: Replaces the task's ``run``. With it, a file or a spec is optional.
    """
    if task.dag is None:
        raise SkyConfigError("The task must be in a DAG, at whose file its relative paths start.")
    tell_template_problems(task)
    templates = {name: with_usual_delimiters(value, task.dag) for name, value in source.secrets.items()}
    templates |= run.secrets if run else {}
    conn_ids = source.credentials
    secrets = render_secrets(templates, lambda template: render_text(template, task.context))
    cloud = credentials_for(conn_ids)
    overrides = Overrides(
        envs={**cloud.envs, **source.envs},
        secrets={**cloud.secrets, **secrets},
        resources=source.resources,
        num_nodes=source.num_nodes,
        prelude=cloud.prelude,
        run=run.text if run else None,
        run_envs=run_envs,
        workdir=source.workdir,
        config=source.config,
    )
    spec = find_spec(
        source.yaml_file,
        {"run": ""} if run and source.yaml_file is None and source.spec is None else source.spec,
        overrides,
        task.log,
        folder=task.dag.folder,
        base_dir=source.base_dir,
        env_file=source.env_file,
        render=functools.partial(_render_file, task) if source.render_yaml else None,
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
        replace(spec, function=run),
        secrets=masks,
        secret_references=None if literal else list(references.values()),
        secret_sources=dict.fromkeys(cloud.secrets.keys() - secrets.keys(), FROM_CREDENTIALS) | references,
        credentials=conn_ids,
        ignore_changes=source.ignore_changes,
    )


def plan_version(source: TaskSource, task: TaskContext, kind: str) -> LaunchPlan:
    """Plan a version of a pool or a service. It outlives the DAG run, and so gets none of its variables."""
    check_keys_for_replacements(plan := plan_task(source, task, kind, {}), kind)
    return with_template_secrets(without_open_secrets(plan), task)


def with_template_secrets(plan: LaunchPlan, task: TaskContext) -> LaunchPlan:
    """Add the secrets that other arguments' templates have looked up."""
    if (more := secrets_in(task.templates.lookups, task.context)) is None or plan.secret_references is None:
        return replace(plan, secret_references=None)
    return replace(plan, secrets=[*plan.secrets, *more.values()], secret_references=[*plan.secret_references, *more])


def tell_template_problems(task: TaskContext) -> None:
    """Log the templates that have given nothing, and raise for one that the task cannot do without."""
    problems = task.templates.problems
    while problems.warnings:
        task.log.warning("%s", problems.warnings.pop(0))
    problems.check()


def _render_file(task: TaskContext, text: str, origin: str) -> str:
    """Render a task file as a Jinja template. An error names the file's line."""
    try:
        rendered = Renderer(task.dag, task.context, task.templates.problems, str).yaml(text, origin, is_file=True)
    except jinja2.TemplateError as error:
        frames = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (frames[-1] if frames else 1)
        raise SkyConfigError(f"{origin}, line {line}: the template cannot be rendered: {error.message}.") from None
    except Exception as error:  # such as a Variable that cannot be read just now
        raise SkyError(f"{origin} could not be rendered: {type(error).__name__}: {error}") from None
    task.templates.note_lookup(text, rendered)
    tell_template_problems(task)
    return rendered
