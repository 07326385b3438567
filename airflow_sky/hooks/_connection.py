"""Reads Airflow connections, as people type them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from airflow_sky.client.server import Identity, Server
from airflow_sky.compat import AirflowNotFoundException, BaseHook, mask_secret
from airflow_sky.compat.triggerer import check_lookup
from airflow_sky.errors import SkyConfigError, _MissingConnectionError
from airflow_sky.runtime.arguments import text

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LOCAL_PORT = 46580


def find_connection(hook: type[BaseHook] | BaseHook, conn_id: str, conn_type: str) -> Any:
    check_lookup(conn_id)
    try:
        return hook.get_connection(conn_id)
    except AirflowNotFoundException:
        host = "the API server's URL" if conn_type == "skypilot" else "a cluster's head node"
        raise _MissingConnectionError(
            f"Airflow has no connection {conn_id!r}. Create it, with the type `{conn_type}` and {host} as "
            "its host. For a server to try things on, run `airflow-sky sandbox up`."
        ) from None


def extras(connection: Any) -> dict[str, Any]:
    """The extras that are filled in. A form saves an empty field as ""."""
    try:
        stored = json.loads(connection.extra or "{}")
        return {key: value for key, value in stored.items() if value not in (None, "")}
    except (AttributeError, ValueError):
        raise SkyConfigError(f"The extra of connection {connection.conn_id!r} is not a JSON object.") from None


def identity_of(extra: Mapping[str, Any]) -> Identity:
    if (impersonate := _BOOLEANS.get(str(extra.get("impersonate", False)).strip().lower())) is None:
        raise SkyConfigError("The connection's extra `impersonate` must be true or false.")
    return Identity(text(extra.get("user_id")), text(extra.get("user_name")), text(extra.get("workspace")), impersonate)


def server_of(connection: Any) -> Server:
    extra = extras(connection)
    url, login, password = _address(connection)
    login, password = text(connection.login) or login, connection.password or password
    if password and not login:
        password = password.strip()
        if not (password.isascii() and password.isprintable()):
            raise SkyConfigError(f"The token in connection {connection.conn_id!r} has a character that no token has.")
    verify = str(extra.get("verify", True))
    dashboard = text(extra.get("dashboard_url"))
    if dashboard and not dashboard.startswith(("http://", "https://")):
        raise SkyConfigError(
            f"The dashboard_url of connection {connection.conn_id!r} must start with https:// or http://."
        )
    server = Server(url, login, password, _BOOLEANS.get(verify.lower(), verify), dashboard and dashboard.rstrip("/"))
    for secret in server.secrets:
        mask_secret(secret)
    return server


def _address(connection: Any) -> tuple[str, str | None, str | None]:
    """The server's URL, and any credentials that were typed into it."""
    host, schema = text(connection.host) or "", (text(connection.schema) or "").strip("/")
    problem = SkyConfigError(
        f"The host of connection {connection.conn_id!r} must be the API server's URL, such as https://sky.example.com."
    )
    try:
        parts = urlsplit(host if "://" in host else f"//{host}")
        port = parts.port or connection.port
    except ValueError:
        raise problem from None
    # A connection given as a URI has its path in `schema`, where Airflow's HTTP connections keep the scheme.
    scheme = parts.scheme or (schema if schema in ("http", "https") else "")
    path = parts.path.rstrip("/") or ("" if schema in ("", "http", "https") else f"/{schema}")
    if not parts.hostname or scheme not in ("", "http", "https") or not host.isprintable() or " " in host:
        raise problem
    if not scheme:  # credentials go in clear only where plain HTTP is plainly meant
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")
        scheme = "http" if (local and port != 443) or port in (80, _LOCAL_PORT) else "https"
        port = port or (_LOCAL_PORT if local else None)
    name = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    url = f"{scheme}://{name}{f':{port}' if port else ''}{path.removesuffix('/dashboard')}"
    return url, unquote(parts.username or "") or None, unquote(parts.password or "") or None


def form_widgets(connection_type: Mapping[str, Any]) -> dict[str, Any]:
    """The connection form for Airflow before 3.2, which cannot read it from the provider's description."""
    from flask_appbuilder.fieldwidgets import BS3TextFieldWidget
    from wtforms import StringField

    return {
        name: StringField(field["label"], description=field["description"], widget=BS3TextFieldWidget())
        for name, field in connection_type["conn-fields"].items()
    }


def field_behaviour(connection_type: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in connection_type["ui-field-behaviour"].items()}
