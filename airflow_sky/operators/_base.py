"""The base classes of the operators and sensors.

They take no arguments of their own. Each public class names all of its arguments itself, so that editors show them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.compat import BaseOperator, conf
from airflow_sky.errors import SkyConfigError
from airflow_sky.runtime import arguments
from airflow_sky.runtime.secrets import is_template, looks_something_up

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.hooks._connector import Connector
    from airflow_sky.jobs.plan import LaunchPlan

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)

IDENTITY_FIELDS = ("user_id", "user_name", "workspace", "sky_conn_id")
TASK_FIELDS = ("yaml_file", "spec", "envs", "credentials", "sky_resources", "num_nodes", "base_dir")


class SkyBaseOperator(BaseOperator):
    """Reaches SkyPilot through ``hook``, and leaves text that holds no template as it was typed."""

    sky_conn_id: str
    user_id: str | None = None
    user_name: str | None = None
    workspace: str | None = None
    _conn_types: ClassVar[tuple[str, ...]] = ("skypilot", "skylet")  # if there are several, the connection decides
    _assigned_hook: Any = None
    _built_hook: tuple[object, SkyHook | SkyletHook] | None = None
    _lookups: tuple[tuple[str, str], ...] = ()  # the templates that read a Variable or a connection, and their text

    @property
    def hook(self) -> SkyHook | SkyletHook:
        """The hook through which the task reaches SkyPilot. A subclass may override it, and a test may assign it."""
        hook: SkyHook | SkyletHook = self._assigned_hook or self._default_hook()
        return hook

    @hook.setter
    def hook(self, hook: SkyHook | SkyletHook) -> None:
        self._assigned_hook = hook

    @hook.deleter
    def hook(self) -> None:
        self._assigned_hook = None

    def render_template(self, content: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        """Render only text that holds a template. Jinja would change other text's line ends, and fail on ``${#a}``."""
        if isinstance(content, str) and not is_template(content, self.get_dag()):
            return content
        render = functools.partial(super().render_template, content, context, *args, **kwargs)
        if isinstance(content, str) and looks_something_up(content):
            self._note_lookups(content, rendered := self._render_lookup(render, context))
            return rendered
        return render()

    def _default_hook(self) -> SkyHook | SkyletHook:
        from airflow_sky.hooks._connector import hook_for
        from airflow_sky.jobs.backends.base import BackendRef

        conn_type = self._conn_types[0] if len(self._conn_types) == 1 else None
        ref = BackendRef(self.sky_conn_id, self.user_id, self.user_name, self.workspace, conn_type)
        if self._built_hook is None or self._built_hook[0] != ref:  # building one can cost a lookup
            self._built_hook = ref, hook_for(ref)
        return self._built_hook[1]

    def _usable_hook(self) -> Any:
        """Return ``hook``, with the task's user and workspace where it has none of its own."""
        hook = self.hook
        if getattr(hook, "conn_type", None) not in self._conn_types:  # release 0.1.0 left that name to subclasses
            self.log.warning("The task's `hook` is not for a %s connection, so it is not used.", self._conn_types[0])
            return self._default_hook()
        return hook.with_defaults(self.user_id, self.user_name, self.workspace)

    def _connector(self, cluster: Any = None, managed: Any = False) -> Connector:
        """Return the way to the jobs that the arguments ``cluster`` and ``managed`` mean on the hook's connection."""
        from airflow_sky.hooks._connector import Connector

        if cluster is not None and not arguments.text(cluster):
            raise SkyConfigError("`cluster` is empty. Leave it out to mean a managed job.")
        where = {"cluster": arguments.text(cluster), "workspace": arguments.text(self.workspace)}
        return Connector.through(self._usable_hook(), managed=bool(managed), **where)

    def _render_lookup(self, render: Callable[[], Any], context: Any) -> Any:
        """Render a template that reads a Variable or a connection."""
        return render()

    def _note_lookups(self, template: str, rendered: Any) -> None:
        if looks_something_up(template):
            self._lookups = (*self._lookups, (template, str(rendered)))


class SkyTaskOperator(SkyBaseOperator):
    """An operator that sends a SkyPilot task, from a file or a spec."""

    template_fields_renderers: ClassVar[dict[str, str]] = {"spec": "yaml", "envs": "json", "sky_resources": "json"}
    _conn_types = ("skypilot",)

    yaml_file: Any
    spec: Any
    envs: Any
    secrets: Any
    credentials: Any
    sky_resources: Any
    num_nodes: Any
    base_dir: Any
    render_yaml: bool

    def __init__(self, **kwargs: Any) -> None:
        if isinstance(kwargs.get("resources"), Mapping):
            raise arguments.resources_argument_error()
        super().__init__(**kwargs)

    def _plan_task(self, context: Context, **options: Any) -> LaunchPlan:
        """Read the task's definition. ``options`` are those of `plan_task`."""
        from airflow_sky.execution.planning import plan_task, render_task_file

        def render(text: str, origin: str) -> str:
            self._note_lookups(text, rendered := render_task_file(self.dag, context, text, origin))
            return rendered

        return plan_task(self, context, render=render if self.render_yaml else None, **options)
