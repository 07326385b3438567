"""The groups of arguments that several operators take."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.compat import BaseOperator
from airflow_sky.runtime import arguments
from airflow_sky.runtime.secrets import are_for_kubernetes, check_secrets, is_template, looks_something_up

if TYPE_CHECKING:
    from airflow_sky.hooks._connector import BackendRef


class TextOperator(BaseOperator):
    _lookups: tuple[tuple[str, str], ...] = ()  # the templates that read a Variable or a connection, and their text

    def render_template(self, content: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Text that holds no template stays as typed. Jinja would change its line ends, and choke on ``${#a}``."""
        if isinstance(content, str) and not is_template(content, self.get_dag()):
            return content
        render = functools.partial(super().render_template, content, context, *args, **kwargs)
        if isinstance(content, str) and looks_something_up(content):
            self._note_lookups(content, rendered := self._render_lookup(render, context))
            return rendered
        return render()

    def _render_lookup(self, render: Callable[[], Any], context: Any) -> Any:
        """Render a template that reads a Variable or a connection."""
        return render()

    def _note_lookups(self, template: str, rendered: Any) -> None:
        if looks_something_up(template):
            self._lookups = (*self._lookups, (template, str(rendered)))


class WhoOperator(TextOperator):
    """Acts on a server as some user.

    :param user_id: Whom to act as. The user and the workspace default to the connection's.
    :param user_name: That user's name. Given alone, it decides the id.
    :param workspace: The SkyPilot workspace.
    :param sky_conn_id: The connection.
    """

    template_fields: Sequence[str] = ("user_id", "user_name", "workspace", "sky_conn_id")

    def __init__(
        self,
        *,
        user_id: str | None = None,
        user_name: str | None = None,
        workspace: str | None = None,
        sky_conn_id: str = "skypilot_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace
        self.sky_conn_id = sky_conn_id

    def _where(self, **options: Any) -> BackendRef:
        from airflow_sky.hooks._connector import BackendRef

        return BackendRef(self.sky_conn_id, self.user_id, self.user_name, self.workspace, **options)


class WhatOperator(WhoOperator):
    """Sends a SkyPilot task.

    :param yaml_file: A SkyPilot task file, as a path or a URL. A relative path starts at the DAG file's folder.
    :param spec: In place of a file: a task as a dict, a pipeline as a list of dicts, or YAML text.
    :param envs: Environment variables for every stage, over those of the file.
    :param secrets: Like ``envs``, but masked and never stored. Give each as a reference, such as
        ``"{{ var.value.hf_token }}"``.
    :param credentials: Connections whose cloud credentials the job gets, as ``{"aws": conn_id, "gcp": conn_id}``.
    :param sky_resources: Overrides of each stage's ``resources``.
    :param num_nodes: Overrides each stage's ``num_nodes``.
    :param base_dir: Where the task's relative paths start. By default the file's folder, or for a spec the DAG's.
    :param render_yaml: Treat ``yaml_file`` as a Jinja template.
    """

    template_fields: Sequence[str] = (
        *("yaml_file", "spec", "envs", "credentials", "sky_resources", "num_nodes", "base_dir"),
        *WhoOperator.template_fields,
    )
    template_fields_renderers: ClassVar[dict[str, str]] = {"spec": "yaml", "envs": "json", "sky_resources": "json"}

    def __init__(
        self,
        *,
        yaml_file: str | os.PathLike[str] | None = None,
        spec: str | Mapping[str, Any] | list[Mapping[str, Any]] | None = None,
        envs: Mapping[str, Any] | None = None,
        secrets: Mapping[str, str] | None = None,
        credentials: Mapping[str, str] | None = None,
        sky_resources: Mapping[str, Any] | None = None,
        num_nodes: int | str | None = None,
        base_dir: str | os.PathLike[str] | None = None,
        render_yaml: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(kwargs.get("resources"), Mapping):
            raise arguments.airflows_resources()
        super().__init__(**kwargs)
        secrets = None if are_for_kubernetes(secrets) else secrets
        check_secrets(secrets)
        self.yaml_file = yaml_file
        self.spec = spec
        self.envs = envs
        self.secrets = secrets
        self.credentials = credentials
        self.sky_resources = sky_resources
        self.num_nodes = num_nodes
        self.base_dir = base_dir
        self.render_yaml = render_yaml
