"""The base classes of the operators and sensors.

Each declares the arguments that its subclasses share, and reads them once, after rendering, into a typed request.
``make reference`` writes each public class's whole signature into a stub, for editors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_sky.airflow_api import arguments
from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.airflow_api.secrets import is_template, looks_something_up
from airflow_sky.compat import BaseOperator, conf
from airflow_sky.errors import SkyConfigError
from airflow_sky.request.templates import Renderer, TemplateNotes

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.connections.connector import Connector
    from airflow_sky.hooks import SkyHook, SkyletHook
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.request.context import TaskContext

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)

_RENDERED_BY_US = ("envs", "sky_resources", "spec", "fallbacks", "cache", "job_name_prefix")


class SkyBaseOperator(BaseOperator):
    """Reaches SkyPilot through ``hook``, and leaves text that holds no template as it was typed.

    :param sky_conn_id: A connection of type ``skypilot``. (templated)
    """

    template_fields: Sequence[str] = ("sky_conn_id",)
    _conn_type: ClassVar[str | None] = "skypilot"  # None: the connection decides
    _assigned_hook: SkyHook | SkyletHook | None = None
    _built_hook: tuple[object, SkyHook | SkyletHook] | None = None

    def __init__(self, *, sky_conn_id: str = "skypilot_default", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sky_conn_id = sky_conn_id

    @property
    def hook(self) -> SkyHook | SkyletHook:
        """The hook through which the task reaches SkyPilot. A subclass may override it, and a test may assign it."""
        return self._assigned_hook or self._default_hook()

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
        as_text = functools.partial(self._render_noting_lookups, context=context)
        renderer = Renderer(self.get_dag(), context, self._templates.problems, usual, as_text)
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
        """Build the task's request, for lint and with no server. Return what the task would send, if anything.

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
        self._templates.note_lookup(template, rendered := self._render_lookup(render, context))
        return rendered

    def _render_lookup(self, render: Callable[[], Any], context: Any) -> Any:
        """Render a template that reads a Variable or a connection."""
        return render()

    @functools.cached_property
    def _templates(self) -> TemplateNotes:
        return TemplateNotes()

    @functools.cached_property
    def _kill(self) -> KillSwitch:
        return KillSwitch()

    def _task_context(self, context: Context) -> TaskContext:
        from airflow_sky.request.context import TaskContext

        retries, pushes = self.retries or 0, self.do_xcom_push
        return TaskContext(context, self.get_dag(), self._templates, self._kill, retries, pushes, self.log)

    def _user(self) -> dict[str, str | None]:
        """Return the user and the workspace that the task names, under the names of `BackendRef`."""
        return {}

    def _default_hook(self) -> SkyHook | SkyletHook:
        from airflow_sky.connections.connector import Connector
        from airflow_sky.hooks import SkyHook, SkyletHook
        from airflow_sky.jobs.backends.base import BackendRef

        conn_id, user = self.sky_conn_id, self._user()
        if self._built_hook is None or self._built_hook[0] != (conn_id, user):  # building one can cost a lookup
            conn_type = self._conn_type or Connector(BackendRef(conn_id, conn_type=None)).connection().conn_type
            self._built_hook = (
                (conn_id, user),
                SkyletHook(conn_id) if conn_type == "skylet" else SkyHook(conn_id, **user),
            )
        return self._built_hook[1]

    def _connector(self, cluster: object = None, managed: bool = False) -> Connector:
        """Return the way through ``hook`` to the jobs that the arguments ``cluster`` and ``managed`` mean.

        The task's user and workspace apply where the hook has none of its own.
        """
        from airflow_sky.connections.connector import Connector
        from airflow_sky.hooks import SkyHook, SkyletHook
        from airflow_sky.jobs.backends.base import BackendRef

        if cluster is not None and not arguments.text(cluster):
            raise SkyConfigError("`cluster` is empty. Leave it out to mean a managed job.")
        user: dict[str, Any] = self._user()
        if type(self).hook is SkyBaseOperator.hook and not (self._assigned_hook or self._built_hook):  # no lookup
            connector = Connector(BackendRef(self.sky_conn_id, conn_type=self._conn_type, **user))
        elif isinstance(hook := self.hook, SkyHook | SkyletHook) and self._conn_type in (None, hook.conn_type):
            connector = hook.connector(**user)
        else:
            raise SkyConfigError(f"The task's `hook` must be one for a {self._conn_type or 'SkyPilot'} connection.")
        return connector.to(cluster=arguments.text(cluster), managed=bool(managed))


class SkyUserOperator(SkyBaseOperator):
    """An operator that acts as a SkyPilot user.

    :param user_id: The SkyPilot user to act as. The default is the connection's user. (templated)
    :param user_name: That user's name. If it is given without ``user_id``, it decides the id. (templated)
    :param workspace: The SkyPilot workspace. The default is the connection's workspace. (templated)
    """

    template_fields: Sequence[str] = ("user_id", "user_name", "workspace", *SkyBaseOperator.template_fields)

    def __init__(
        self, *, user_id: str | None = None, user_name: str | None = None, workspace: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.user_id = user_id
        self.user_name = user_name
        self.workspace = workspace

    def _user(self) -> dict[str, str | None]:
        return {name: arguments.text(getattr(self, name)) for name in ("user_id", "user_name", "workspace")}
