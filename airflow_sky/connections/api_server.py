"""Reads a connection of type ``skypilot``, as people type it."""

from __future__ import annotations

from typing import Any
from urllib.parse import unquote, urlsplit

from airflow_sky.airflow_api.arguments import text
from airflow_sky.client.server import Identity, Server
from airflow_sky.compat import mask_secret
from airflow_sky.connections.reader import extras
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import BackendRef

_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_LOCAL_PORT = 46580


def identity_on(connection: Any, ref: BackendRef) -> Identity:
    """Return the address's user and workspace, with the connection's where it has none."""
    extra = extras(connection)
    if (impersonate := _BOOLEANS.get(str(extra.get("impersonate", False)).strip().lower())) is None:
        raise SkyConfigError("The connection's extra `impersonate` must be true or false.")
    own = Identity(text(extra.get("user_id")), text(extra.get("user_name")), text(extra.get("workspace")), impersonate)
    return Identity(text(ref.user_id), text(ref.user_name), text(ref.workspace)).over(own)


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
