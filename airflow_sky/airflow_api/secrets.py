"""An operator's ``secrets``: rendered when the task runs, and never stored."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import XComArg, redact, secret_sources
from airflow_sky.errors import SkyConfigError, SkyError

if TYPE_CHECKING:
    from airflow_sky.client.masking import Masker

# A template that only names a Variable or a part of a connection. It holds nothing secret, so a trigger may store it.
_QUOTED = r"""(?:'[^'\\]*'|"[^"\\]*")"""
_LOOKUP = re.compile(rf"\b(?:var|conn)(?:\.get\({_QUOTED}\)|\.[A-Za-z]\w*|\[{_QUOTED}\])+")
_REFERENCE = re.compile(rf"\{{\{{\s*{_LOOKUP.pattern}\s*\}}\}}")


def _are_for_kubernetes(secrets: Any) -> bool:
    """Return whether ``secrets`` is the list that a DAG's ``default_args`` hold for its KubernetesPodOperators."""
    return isinstance(secrets, list | tuple) and all(hasattr(it, "deploy_type") for it in secrets)


def is_reference(value: Any) -> bool:
    """Return whether the value is a template that only names a Variable or a part of a connection."""
    return isinstance(value, str) and _REFERENCE.fullmatch(value) is not None


def looks_something_up(template: str) -> bool:
    """Return whether a template reads a Variable or a connection anywhere in it."""
    return _LOOKUP.search(template) is not None


def is_template(text: str, dag: Any) -> bool:
    """Return whether the text has one of the DAG's own Jinja delimiters."""
    options = getattr(dag, "jinja_environment_kwargs", None) or {}
    marks = options.get("variable_start_string", "{{"), options.get("block_start_string", "{%")
    return any(mark and mark in text for mark in (*marks, options.get("line_statement_prefix")))


def with_usual_delimiters(secret: Any, dag: Any) -> Any:
    """Rewrite a secret's template that has the DAG's own delimiters, since a trigger renders it without the DAG."""
    options = getattr(dag, "jinja_environment_kwargs", None) or {}
    start, end = options.get("variable_start_string", "{{"), options.get("variable_end_string", "}}")
    if not isinstance(secret, str) or start == "{{":
        return secret
    return re.sub(f"{re.escape(start)}(.+?){re.escape(end)}", r"{{\1}}", secret)


def secrets_in(rendered: Iterable[tuple[str, str]], context: Mapping[str, Any]) -> dict[str, str] | None:
    """Find, by reference, what Airflow masks in other arguments' templates and their text. None if some has none.

    Airflow masks a value only in the process that has looked it up, which a trigger's is not.
    """
    found: dict[str, str] = {}
    for template, text in rendered:
        for lookup in _LOOKUP.findall(template) if redact(text) != text else ():
            with suppress(Exception):  # it is half of a longer expression
                if redact(value := render_text(reference := f"{{{{ {lookup} }}}}", context)) == "***":
                    found[reference], text = value, text.replace(value, "")
        if redact(text) != text:
            return None
    return found


def checked_secrets(secrets: Any) -> Mapping[str, str] | None:
    """Return an operator's ``secrets``. Refuse those that XCom would store, and anything but a mapping."""
    if secrets is None or _are_for_kubernetes(secrets):
        return None
    values = secrets.values() if isinstance(secrets, Mapping) else [secrets]
    if any(isinstance(value, XComArg) or (isinstance(value, str) and "xcom_pull" in value) for value in values):
        raise SkyConfigError(
            "`secrets` cannot come from another task, whose output Airflow stores in clear. Keep the secret in a "
            "Variable or a connection, and refer to it: '{{ var.value.hf_token }}'."
        )
    if not isinstance(secrets, Mapping):
        raise SkyConfigError("`secrets` must be a dict of names and values.")
    return secrets


def render_secrets(secrets: Mapping[str, Any], render: Callable[[str], str]) -> dict[str, str]:
    """Render the secrets that are templates, and return all as text. An error never quotes a secret."""
    from airflow_sky.spec.variables import name_problem

    rendered = {}
    for name, value in secrets.items():
        if problem := name_problem(str(name), "secrets"):
            raise SkyConfigError(problem)
        if value is None:
            raise SkyConfigError(f"Secret {name} is None. Give it a value, or leave it out.")
        try:
            rendered[name] = render(value) if isinstance(value, str) and "{{" in value else str(value)
        except Exception as error:
            # A template error quotes its source, which unless it is a reference may be the secret itself.
            detail = f"{value} gave {type(error).__name__}: {error}" if is_reference(value) else type(error).__name__
            raise SkyError(f"Secret {name} could not be rendered ({detail}).") from None
    return rendered


def masker_for(references: Sequence[str], credentials: Mapping[str, str]) -> Masker:
    """Build the masker for a job's secrets, outside its task.

    This asks Airflow, so on an event loop it belongs in a thread.
    """
    from airflow_sky.airflow_api.credentials import credential_masks
    from airflow_sky.client.masking import Masker
    from airflow_sky.compat.triggerer import check_lookup

    sources = secret_sources()
    for reference in references:
        check_lookup(reference)
    return Masker([*(render_text(reference, sources) for reference in references), *credential_masks(credentials)])


def render_text(template: str, context: Mapping[str, Any]) -> str:
    """Render as text even in a DAG with native templates, which would turn the secret "1e5" into a number."""
    from jinja2 import StrictUndefined
    from jinja2.sandbox import SandboxedEnvironment

    environment = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_not_none)
    return environment.from_string(template).render(context)


def _not_none(value: Any) -> Any:
    if value is None:
        raise ValueError("it has no value")
    return value
