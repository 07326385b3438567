"""Gathers what a decorated function is called with, and the code and packages that go with it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api.credentials import connection_of
from airflow_sky.airflow_api.exposure import known_secrets
from airflow_sky.client.retry import Log
from airflow_sky.compat import conf
from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.build import Call, script
from airflow_sky.functions.environment import Environment, check_local_paths, read_requirements
from airflow_sky.functions.folders import CodeFolders
from airflow_sky.runtime.xcom_value import passed_on
from airflow_sky.spec.model import Document, Spec, secrets_of
from airflow_sky.spec.script import Script

if TYPE_CHECKING:
    from airflow_sky.compat import Context


@dataclass(frozen=True)
class FunctionCall:
    """The arguments of ``@task.sky`` that are about its function. What they name is read when the job is planned."""

    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    requirements: str | Sequence[str] | None
    python_version: str
    index_conn_ids: Sequence[str]
    include: Sequence[str]

    def script(self, dag: Any, context: Context, variables: Sequence[str], log: Log) -> Script:
        """Return the script that makes the call. ``variables`` are the names of the task's envs and secrets."""
        file = os.path.abspath(dag.fileloc)
        folders, start = CodeFolders(_code_folders(dag, file)), os.path.dirname(file)
        requirements = read_requirements(self.requirements, start, folders)
        environment = Environment(*requirements, self.python_version, *_indexes(self.index_conn_ids))
        with passed_on():
            args, kwargs = _loaded(list(self.args)), _loaded(dict(self.kwargs))
        included = folders.included(self.include, start)
        call = Call(self.function, folders, args, kwargs, context, included, environment, variables)
        try:
            return script(call, log, known_secrets())
        except RecursionError:
            raise SkyConfigError(
                "The function cannot be sent to a job: what it uses is nested too deep, as in a long chain of base "
                "classes, defaults or objects. Move that to a module beside the DAG, which is sent whole."
            ) from None

    @staticmethod
    def check_needs(spec: Spec) -> None:
        """Refuse a function that needs what the whole task shows to be missing: Airflow, a variable or a local path."""
        if spec.function:
            _check_airflow(spec.function, *spec.tasks)
            _check_variables(spec.function, *spec.tasks)
            check_local_paths(spec)


def _check_variables(function: Script, task: Document) -> None:
    given = {**task.get("envs", {}), **secrets_of(task)}
    for name, where in function.unsent_variables.items():
        if name not in given:
            raise SkyConfigError(
                f"{where} may set the variable {name}, which is not sent to a job. Pass it in `envs` or `secrets`."
            )
    for name, value in function.variables.items():
        if str(given.get(name, value)) != value:
            raise SkyConfigError(
                f"The DAG file and the task's file give {name} different values. Choose one in `envs`."
            )


def _check_airflow(function: Script, task: Document) -> None:
    if not function.airflow_import:
        return
    installs = f"{task.get('setup')} {function.parts['requirements']}".replace("_", "-").lower()
    if "apache-airflow" not in installs and "airflow" not in str(task.get("resources", {}).get("image_id")):
        raise SkyConfigError(
            f"{function.airflow_import}, and a job has no Airflow. Move what the function uses to a module that "
            "does not import it, and pass what comes from Airflow as an argument or in `secrets`."
        )


def _code_folders(dag: Any, file: str) -> list[str]:
    """Return the DAG's zip if it is in one, its bundle, and the plugins folder."""
    relative, dags = str(getattr(dag, "relative_fileloc", None) or "?"), conf.get("core", "dags_folder", fallback="")
    zips = [str(it) for it in Path(file).parents if it.suffix.lower() == ".zip" and it.is_file()]
    if file.endswith(f"/{relative}"):
        bundle = file.removesuffix(f"/{relative}")
    else:
        bundle = dags if dags and Path(file).is_relative_to(dags) else os.path.dirname(file)
    return [*zips, bundle, *filter(None, [conf.get("core", "plugins_folder", fallback="")])]


def _loaded(value: Any, depth: int = 0) -> Any:
    """Return the value with plain dicts and lists for Airflow's lazy ones, such as a mapped task's outputs."""
    own = type(value).__module__.startswith("airflow.")
    if depth > 100:
        return value
    if type(value) is dict or (own and isinstance(value, Mapping)):
        return {key: _loaded(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple) or (own and isinstance(value, Sequence) and not isinstance(value, str)):
        return (tuple if type(value) is tuple else list)(_loaded(item, depth + 1) for item in value)
    return value


def _indexes(conn_ids: Sequence[str]) -> tuple[list[list[Any]], dict[str, str]]:
    """Return each index's host, login and password, and as secrets those of them that give access."""
    indexes, secrets = [], {}
    for at, conn_id in enumerate(conn_ids):
        connection = connection_of(conn_id)
        parts: dict[str, Any] = {name: getattr(connection, name) or "" for name in ("host", "login", "password")}
        if "://" not in parts["host"]:
            raise SkyConfigError(f"The host of connection {conn_id!r} must be an index's URL, with its https://.")
        # A login alone is a token.
        hidden = ["password" if parts["password"] else "login", *(["host"] if "@" in parts["host"] else ())]
        for name in (it for it in hidden if parts[it]):
            variable = f"AIRFLOW_SKY_INDEX_{at}_{name.upper()}"
            parts[name], secrets[variable] = {"secret": variable}, f"{{{{ conn.get({conn_id!r}).{name} }}}}"
        indexes.append(list(parts.values()))
    return indexes, secrets
