"""Does to a task file, or a spec given in the DAG, what SkyPilot's own client does before it sends one."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec import parse
from airflow_sky.spec.config import overlaid
from airflow_sky.spec.git import GitWorkdir
from airflow_sky.spec.model import Document, Spec, secrets_of
from airflow_sky.spec.mounts import Mounts, expand
from airflow_sky.spec.parse import Parsed
from airflow_sky.spec.resources import bad_accelerator, override
from airflow_sky.spec.variables import merge_variables
from airflow_sky.spec.warnings import unknown_keys, unknown_overrides

_OF_AIRFLOW = (  # other tools' templates have `var(...)`, and a bare `task` or `params`
    r"(?:dag_run|data_interval_end|data_interval_start|ds|ds_nodash|logical_date|run_id|task_instance|ts|ts_nodash)\b"
    r"|(?:conn|dag|macros|params|task|ti|var)(?=[.\[])"
)
_TEMPLATE = re.compile(rf"\{{\{{-?\s*({_OF_AIRFLOW})")


@dataclass(frozen=True)
class Overrides:
    """What is added to every stage."""

    envs: Mapping[str, Any] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    resources: Mapping[str, Any] = field(default_factory=dict)
    num_nodes: int | None = None
    prelude: str = ""  # shell lines to go before `setup` and `run`
    run: str | None = None
    run_envs: Mapping[str, str] = field(default_factory=dict)  # those that describe the Airflow run, under `envs`
    env_file: Mapping[str, str] = field(default_factory=dict, repr=False)  # under `envs` and `secrets`
    workdir: Any = None
    workdir_base: Path = Path()  # where a relative `workdir` starts
    config: Document = field(default_factory=dict)


def load_spec(
    source: Any,
    overrides: Overrides | None = None,
    *,
    origin: str = "spec",
    base_dir: Path | None = None,
    render: Callable[[str], str] | None = None,
    kind: str = "job",
) -> Spec:
    """Parse and check a spec, and apply the overrides.

    ``source`` is a file's bytes, YAML text, a task or a list of them. With no ``base_dir``, no file is uploaded.
    ``kind`` is what it has to describe: a job, a pool or a service.
    """
    warnings: list[str] = []
    if isinstance(source, bytes):
        source = parse.decode(source, origin)
        source = render(source) if render else _without_template(source, origin)
    documents = parse.parse_text(source, origin) if isinstance(source, str) else parse.parse_values(source, origin)
    header, overrides = _header(documents), overrides or Overrides()
    if overrides.run is not None and len(documents) > 1:
        raise SkyConfigError(f"{origin}: a function runs as one task, so its base cannot be a pipeline or a group.")
    mounts, repositories = Mounts(base_dir, None if overrides.workdir is None else overrides.workdir_base), {}
    warnings += unknown_overrides(overrides.resources)
    for index, task in enumerate(documents):
        task.values = {key: value for key, value in task.values.items() if value is not None or key == "pool"}
        _check_kind(task, kind)
        warnings += unknown_keys(task)
        envs, secrets = _variables(task, overrides)
        _apply(task, overrides)
        mounts.resolve(task, envs, secrets)
        if isinstance(task.values.get("workdir"), dict):
            repositories[index] = _repository(task, envs | secrets)
    name = header.pop("name", None)
    tasks = [task.values for task in documents]
    added = frozenset(overrides.run_envs) - {*overrides.envs, *overrides.env_file}
    more: dict[str, Any] = {"config": overrides.config, "warnings": list(dict.fromkeys(warnings + mounts.warnings))}
    return Spec(header, tasks, list(mounts.sources.values()), repositories, name and str(name), added, **more)


def _header(documents: list[Parsed]) -> Document:
    first = documents[0]
    if len(documents) == 1 or not ("execution" in first.values or set(first.values) == {"name"}):
        return {}
    execution = first.values.get("execution") or "serial"
    if execution not in ("serial", "parallel"):
        raise first.error("`execution` must be serial or parallel.", "execution")
    if execution == "serial" and (others := [key for key in first.values if key not in ("name", "execution")]):
        raise first.error(
            f"a pipeline's header has no `{others[0]}`. A job group's has `execution: parallel`.", others[0]
        )
    return documents.pop(0).values


def _check_kind(task: Parsed, kind: str) -> None:
    if "service" in task.values and kind != "service":
        raise task.error("this file describes a service. Apply it with SkyServiceApplyOperator.", "service")
    if "pool" in task.values and kind != "pool":
        raise task.error("this file describes a pool. Apply it as one, and give the job its name in sky_pool.", "pool")


def _variables(task: Parsed, overrides: Overrides) -> tuple[dict[str, str], dict[str, str]]:
    """Merge in the overrides, and return the envs and the secrets that have values."""
    declared = {*secrets_of(task.values), *overrides.secrets}
    hidden = {name: value for name, value in overrides.env_file.items() if name in declared}
    shown = {name: value for name, value in overrides.env_file.items() if name not in declared}
    envs = merge_variables(task, "envs", {**overrides.run_envs, **shown, **overrides.envs})
    return envs, merge_variables(task, "secrets", {**hidden, **overrides.secrets})


def _apply(task: Parsed, overrides: Overrides) -> None:
    values = task.values
    if not isinstance(values.get("resources", {}), dict) or not isinstance(values.get("_metadata", {}), dict):
        raise task.error("`resources` and `_metadata` must be mappings.", "resources")
    if overrides.resources:
        override(values.setdefault("resources", {}), parse.plain(overrides.resources, "sky_resources"))
    if (accelerator := bad_accelerator(values.get("resources", {}))) is not None:
        is_override = {"accelerators", "gpus"} & {*overrides.resources}
        where = "sky_resources" if is_override else task.where("resources", "accelerators")
        raise SkyConfigError(f"{where}: an accelerator is a name and a count, as in H100:8, not {accelerator[:80]!r}.")
    given = {
        "num_nodes": overrides.num_nodes,
        "run": overrides.run,
        "workdir": parse.plain(overrides.workdir, "workdir"),
    }
    values |= {key: value for key, value in given.items() if value is not None}
    if isinstance(values.get("config"), dict):  # the server would prefer the task's own
        values["config"] = overlaid(values["config"], overrides.config, only_shared=True)
    for key in ("setup", "run"):
        if not isinstance(values.get(key, ""), str):
            raise task.error(f"`{key}` must be a shell script. Put it in quotes, or under `{key}: |`.", key)
        if overrides.prelude and key in values:
            values[key] = overrides.prelude + values[key]


def _repository(task: Parsed, variables: Mapping[str, str]) -> GitWorkdir:
    workdir = expand(task.values["workdir"], variables)
    ref = workdir.get("ref")
    if ref is not None and not isinstance(ref, str):
        raise task.error("the workdir's `ref` must be text. Put it in quotes.", "workdir", "ref")
    repository = GitWorkdir.of(str(workdir.get("url")), ref or None, variables)
    if repository is None:
        raise task.error("a git workdir needs a `url`, as https://host/repo or git@host:repo.", "workdir", "url")
    return repository


def _without_template(text: str, origin: str) -> str:
    """Return a file's text, unless it uses one of Airflow's template variables, which would reach the job as braces."""
    for number, line in enumerate(text.splitlines(), 1):
        if (found := _TEMPLATE.search(line)) and not line.lstrip().startswith("#"):
            raise SkyConfigError(
                f"{origin}, line {number}: the job would get the template of `{found[1]}` as it is, with its braces. "
                "Pass the value in `envs`, or set render_yaml=True, under which {% raw %} keeps braces."
            )
    return text
