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
from airflow_sky.runtime.templates import Renderer, Slips

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.hooks._connector import Connector
    from airflow_sky.jobs.plan import LaunchPlan

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)

IDENTITY_FIELDS = ("user_id", "user_name", "workspace", "sky_conn_id")
TASK_FIELDS = (
    "yaml_file",
    "spec",
    "envs",
    "credentials",
    "sky_resources",
    "num_nodes",
    "base_dir",
    "env_file",
    "workdir",
    "sky_config",
    "ignore_changes",
)

_RENDERED_BY_US = ("envs", "sky_resources", "spec", "fallbacks", "cache", "job_name_prefix")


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
    _slips: Slips | None = None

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

    def render_template(self, content: Any, context: Any, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        """Render only text that holds a template. Jinja would change other text's line ends, and fail on ``${#a}``."""
        usual = functools.partial(self._render_as_usual, context=context, jinja_env=jinja_env, seen_oids=seen_oids)
        field = next(
            (it for it in _RENDERED_BY_US if it in self.template_fields and content is getattr(self, it)), None
        )
        if field is None or id(content) in (seen_oids or ()) or not self.get_dag():
            return usual(content)
        renderer = self._renderer(context, usual)
        if field == "spec":
            return renderer.spec(content)
        if field == "fallbacks":
            return renderer.fallbacks(content)
        if field in ("envs", "sky_resources"):
            return renderer.overrides(field, content) if isinstance(content, dict) else usual(content)
        is_text = isinstance(content, str) and is_template(content, self.get_dag())
        value = usual(content)  # native rendering makes the version "1.10" into 1.1
        return renderer.text(content) if is_text and type(value) in (int, float) else value

    def check_arguments(self, context: Context) -> LaunchPlan | None:
        """Raise for a rendered argument that is wrong, with no server. Return what the task would send, if anything.

        :meta private:
        """
        return None

    def _render_as_usual(self, content: Any, context: Any, jinja_env: Any, seen_oids: Any) -> Any:
        if isinstance(content, str) and not is_template(content, self.get_dag()):
            return content
        render = functools.partial(super().render_template, content, context, jinja_env, seen_oids)
        return self._render_noting_lookups(content, render, context) if isinstance(content, str) else render()

    def _render_noting_lookups(self, template: str, render: Callable[[], Any], context: Any) -> Any:
        if not looks_something_up(template):
            return render()
        self._note_lookups(template, rendered := self._render_lookup(render, context))
        return rendered

    def _renderer(self, context: Any, usual: Callable[[Any], Any] = str) -> Renderer:
        self._slips = self._slips or Slips()
        as_text = functools.partial(self._render_noting_lookups, context=context)
        return Renderer(self.get_dag(), context, self._slips, usual, as_text)

    def _tell_slips(self) -> None:
        """Log the templates that have given nothing, and raise for one that the task cannot do without."""
        slips = self._slips or Slips()
        while slips.warnings:
            self.log.warning("%s", slips.warnings.pop(0))
        if slips.errors:
            raise SkyConfigError(slips.errors[0])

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

    template_fields_renderers: ClassVar[dict[str, str]] = {
        "spec": "yaml",
        "envs": "json",
        "sky_resources": "json",
        "sky_config": "json",
        "fallbacks": "json",
    }
    _conn_types = ("skypilot",)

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
    render_yaml: bool

    def __init__(self, **kwargs: Any) -> None:
        if isinstance(kwargs.get("resources"), Mapping):
            raise arguments.resources_argument_error()
        super().__init__(**kwargs)

    def _plan_task(self, context: Context, **options: Any) -> LaunchPlan:
        """Read the task's definition. ``options`` are those of `plan_task`."""
        from airflow_sky.execution.planning import plan_task, render_task_file
        from airflow_sky.runtime.expiry import check_keys_for_replacements
        from airflow_sky.runtime.exposure import without_open_secrets

        def render(text: str, origin: str) -> str:
            self._note_lookups(text, rendered := render_task_file(self._renderer(context), text, origin))
            self._tell_slips()
            return rendered

        self._tell_slips()
        plan = plan_task(self, context, render=render if self.render_yaml else None, **options)
        if (kind := options.get("kind", "job")) == "job":  # it is checked with its files, before a launch only
            return plan
        check_keys_for_replacements(plan, kind)
        return without_open_secrets(plan)
