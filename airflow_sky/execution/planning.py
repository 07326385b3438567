"""Reads the arguments that say what to run."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jinja2

from airflow_sky.client.masking import Masker
from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.launch.source import find_spec
from airflow_sky.operators._base import Work
from airflow_sky.operators._run import run_variables
from airflow_sky.runtime import arguments
from airflow_sky.runtime.credentials import credential_masks, credentials_for
from airflow_sky.runtime.secrets import is_reference, render_secrets, render_text, with_usual_delimiters
from airflow_sky.spec.buckets import buckets
from airflow_sky.spec.load import Overrides
from airflow_sky.spec.model import Spec

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.jobs.backends.base import JobBackend, Sender
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.spec.function import Script


@dataclass(frozen=True)
class What:
    spec: Spec
    masks: list[str] = field(repr=False)
    references: list[str] | None  # templates for all the secrets, if each has one
    credentials: dict[str, str]

    def work(self, sender: Callable[[JobBackend, Owner], Sender], ranks: int = 1) -> Work:
        mounted = [bucket._asdict() for bucket in buckets(self.spec)]
        return Work(sender, self.masks, self.references, self.credentials, ranks, mounted)


def read_what(
    task: Any,
    context: Context,
    *,
    resources: Mapping[str, Any] | None = None,
    run: Script | None = None,
    pool: bool = False,
    expects_result: bool = False,
) -> What:
    """With ``run``, a file or a spec is optional. A pool outlives the run that applies it, so is not told of it."""
    if task.resources is not None:  # a mapped task's are out of reach when the DAG is parsed
        raise arguments.airflows_resources()
    templates = {name: with_usual_delimiters(value, task.dag) for name, value in (task.secrets or {}).items()}
    conn_ids = dict(arguments.mapping("credentials", task.credentials))
    secrets = render_secrets(templates, lambda template: render_text(template, context))
    cloud = credentials_for(conn_ids)
    overrides = Overrides(
        envs={**cloud.envs, **arguments.mapping("envs", task.envs)},
        secrets={**cloud.secrets, **secrets},
        resources={**arguments.mapping("sky_resources", task.sky_resources), **(resources or {})},
        num_nodes=None if task.num_nodes is None else arguments.whole_number("num_nodes", task.num_nodes),
        prelude=cloud.prelude,
        run=run.text if run else None,
        run_envs={} if pool else run_variables(context),
    )
    render = functools.partial(_render, task, context) if task.render_yaml else None
    spec = find_spec(
        task.yaml_file,
        {"run": ""} if run and task.yaml_file is None and task.spec is None else task.spec,
        overrides,
        task.log,
        folder=task.dag.folder,
        base_dir=task.base_dir,
        render=render,
        pool=pool,
    )
    references = {name: template for name, template in templates.items() if is_reference(template)}
    literal = not {*cloud.secrets.values(), *(secrets[name] for name in references)}.issuperset(spec.secrets)
    if literal:
        task.log.warning(
            "A secret is written out in the DAG or its task file, where Airflow can store and show it. "
            "Refer to a Variable or a connection in `secrets` instead, as in '{{ var.value.hf_token }}'."
        )
    masks = [*spec.secrets, *credential_masks(conn_ids)]
    for secret in Masker(masks).values:
        mask_secret(secret)
    spec = replace(spec, expects_result=expects_result, function=run.call if run else None)
    return What(spec, masks, None if literal else list(references.values()), conn_ids)


def _render(task: Any, context: Context, text: str, origin: str) -> str:
    environment = task.dag.get_template_env(force_sandboxed=True).overlay(keep_trailing_newline=True)
    try:
        rendered = str(environment.from_string(text).render(context))
    except jinja2.TemplateError as error:
        frames = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<template>"]
        line = getattr(error, "lineno", None) or (frames[-1] if frames else 1)
        raise SkyConfigError(f"{origin}, line {line}: the template cannot be rendered: {error.message}.") from None
    except Exception as error:  # such as a Variable that cannot be read just now
        raise SkyError(f"{origin} could not be rendered: {type(error).__name__}: {error}") from None
    task._note_lookups(text, rendered)
    return rendered
