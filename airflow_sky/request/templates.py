"""Renders the templates in a task's envs and resources, and notices those that give nothing."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.airflow_api.secrets import is_template, looks_something_up
from airflow_sky.compat import XComArg
from airflow_sky.errors import SkyConfigError

_NONE, _EMPTY = "airflow_sky_none", "airflow_sky_empty"  # printed in place of those, to find where they end up
_OPTIONAL = "If that is expected, use a template that ends in `or 'a default'`."
_OF_THE_TRY = re.compile(
    r"\b(ti|task_instance)\b(?!\.(xcom_pull|dag_id|task_id|run_id|map_index)\b)|try_number|task_reschedule_count"
    r"|prev_\w+_success|(now|today|\.time|uuid\d)\(|random\b"
)


@dataclass
class TemplateProblems:
    """What a task's templates have got wrong. It is told at the launch, since a resumed task renders them again."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def check(self) -> None:
        """Raise for a template that has given nothing, and that the task cannot do without."""
        if self.errors:
            raise SkyConfigError(self.errors[0])


@dataclass
class TemplateNotes:
    """What has been noticed while a task's templates were rendered."""

    problems: TemplateProblems = field(default_factory=TemplateProblems)
    lookups: list[tuple[str, str]] = field(
        default_factory=list
    )  # those that read a Variable or a connection, and their text
    of_the_try: set[str] = field(default_factory=set)  # what may differ in each try: fields, and items as in "envs A"

    def note_lookup(self, template: str, rendered: object) -> None:
        """Keep a template with its text, if it reads a Variable or a connection."""
        if looks_something_up(template):
            self.lookups.append((template, str(rendered)))


class Renderer:
    """Renders one task's arguments.

    :param as_usual: Renders a value as Airflow does.
    :param as_text: Takes a template and a function that renders it as text, and calls that.
    """

    def __init__(
        self,
        dag: Any,
        context: Any,
        problems: TemplateProblems,
        as_usual: Callable[[Any], Any],
        as_text: Callable[[str, Callable[[], str]], str] = lambda template, render: render(),
    ) -> None:
        self._dag, self._context, self._problems, self._as_usual, self._as_text = (
            dag,
            context,
            problems,
            as_usual,
            as_text,
        )

    def overrides(self, argument: str, given: Mapping[Any, Any]) -> dict[Any, Any]:
        """Render ``envs`` or ``sky_resources``. A key whose template gives nothing is left out, with a warning.

        A value that another task has not given is an error, since nobody has chosen the task's own in its place.
        """
        rendered = {}
        for key, value in given.items():
            rendered[key], is_nothing = self._value(value, f"{argument}[{key!r}]", argument == "envs")
            if is_nothing:
                del rendered[key]
            if is_nothing and (isinstance(value, XComArg) or "xcom_pull" in value):
                self._problems.errors.append(
                    f"The task before this one gave nothing for {argument}[{key!r}]. {_OPTIONAL}"
                )
            elif is_nothing:
                self._problems.warnings.append(
                    f"The template in {argument}[{key!r}] gave nothing, so the task's own value stands, if it has one. "
                    "Give the template a default."
                )
        return rendered

    def fallbacks(self, given: Any) -> Any:
        """Render ``fallbacks``, whose overrides follow the rules of the task's own."""
        if type(given) is list:
            return [self.fallbacks(fallback) for fallback in given]
        if type(given) is not dict:
            return self._as_usual(given)
        sections = {key: it for key, it in given.items() if key in ("envs", "sky_resources") and type(it) is dict}
        return {key: self.overrides(key, it) if key in sections else self._as_usual(it) for key, it in given.items()}

    def spec(self, given: Any) -> Any:
        """Render ``spec``. Its envs and resources have no other value to fall back on."""
        if type(given) is list:
            return [self.spec(task) for task in given]
        if self._is_template(given) and "\n" in given.strip():
            return self._as_text(given, lambda: self.yaml(given, "spec"))
        if type(given) is not dict:
            return self._as_usual(given)
        return {key: self._section(key, value) for key, value in given.items()}

    def yaml(self, template: str, origin: str, is_file: bool = False) -> str:
        """Render a task's YAML. A file keeps its last line end."""
        if is_file:
            self._environment.keep_trailing_newline = True
        text, printed = self._render(template)
        if any(map(_mark, printed)):
            from airflow_sky.spec.parse import parse_text

            with contextlib.suppress(Exception):  # the marks can break what is valid without them
                for task in parse_text(self._render(template, marked=True)[0], origin):
                    self._problems.errors += (
                        f"{task.where(*path)}: {_gave_nothing(path)}" for path in _marked(task.values)
                    )
        return text

    def text(self, template: str) -> str:
        """Render a template as text, even in a DAG with native rendering."""
        return self._as_text(template, lambda: self._render(template)[0])

    def _section(self, key: Any, given: Any) -> Any:
        if key not in ("envs", "resources") or type(given) is not dict:
            return self._as_usual(given)
        rendered = {}
        for name, value in given.items():
            rendered[name], is_nothing = self._value(value, f"spec[{key!r}][{name!r}]", key == "envs")
            self._problems.errors += [f"spec: {_gave_nothing((key, str(name)))}"] if is_nothing else []
        return rendered

    def _value(self, given: Any, where: str, is_env: bool) -> tuple[Any, bool]:
        """Render a value, and say whether that gave nothing. An empty env is something."""
        if type(given) in (dict, list) and not is_env:
            pairs = given.items() if isinstance(given, dict) else enumerate(given)
            inner = {key: self._value(value, where, is_env) for key, value in pairs}
            if any(is_nothing for _, is_nothing in inner.values()):
                self._problems.errors.append(f"A template in {where} gave nothing. Give it a default.")
            values = {key: value for key, (value, _) in inner.items()}
            return values if isinstance(given, dict) else list(values.values()), False
        if not self._is_template(given):
            value = self._as_usual(given)
            return value, isinstance(given, XComArg) and value is None
        printed: list[Any] = []

        def render() -> str:
            text, printed[:] = self._render(given)
            return text

        text = self._as_text(given, render)
        is_whole = len(printed) == 1 and text.strip() == str(printed[0]).strip()
        if (is_whole and printed[0] is None) or not (is_env or text.strip()):
            return None, True
        if any(it is None for it in printed) and "None" in text:
            self._problems.errors.append(f"A part of the template in {where} gave None. Give that part a default.")
        if not is_env:
            return self._as_usual(given), False
        return printed[0] if is_whole and type(printed[0]) in (dict, list) else text, False

    def _is_template(self, value: Any) -> bool:
        return isinstance(value, str) and is_template(value, self._dag)

    def _render(self, template: str, marked: bool = False) -> tuple[str, list[Any]]:
        """Return a template's text, and the values that it has printed."""
        printed: list[Any] = []
        own = self._environment.finalize or (lambda value: value)

        @functools.wraps(own)
        def finalize(*arguments: Any) -> Any:
            printed.append(value := own(*arguments))
            return (marked and _mark(value)) or value

        return str(self._environment.overlay(finalize=finalize).from_string(template).render(self._context)), printed

    @functools.cached_property
    def _environment(self) -> Any:
        return self._dag.get_template_env(force_sandboxed=True)


def varies_by_try(value: Any, dag: Any) -> bool:
    """Return whether a value has a template that may give something else in each try, such as the time."""
    if type(value) in (dict, list, tuple):
        return any(varies_by_try(it, dag) for it in (value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or not is_template(value, dag):
        return False
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", value, re.DOTALL) or [value])
    own = {**(getattr(dag, "user_defined_macros", None) or {}), **(getattr(dag, "user_defined_filters", None) or {})}
    return bool(_OF_THE_TRY.search(code)) or any(callable(own.get(it)) for it in re.findall(r"\w+", code))


def _mark(value: Any) -> str | None:
    return _NONE if value is None else _EMPTY if not str(value) else None


def _marked(task: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the envs that have a None in them, and the resources that have a None or are empty."""
    for section in ("envs", "resources"):
        for name, value in task[section].items() if isinstance(task.get(section), dict) else ():
            is_empty = section == "resources" and f"'{_EMPTY}'" in repr(value) and _EMPTY not in name
            if _NONE in str(value) or is_empty:
                yield section, str(name)


def _gave_nothing(path: tuple[str, str]) -> str:
    return f"the template in `{'.'.join(path)}` gave nothing. Give it a default."
