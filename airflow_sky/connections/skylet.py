"""Reads a connection of type ``skylet``, and the SSH connection that it may name."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow_sky.airflow_api.arguments import text
from airflow_sky.compat.triggerer import check_lookup
from airflow_sky.connections.reader import extras
from airflow_sky.errors import SkyConfigError

if TYPE_CHECKING:
    from airflow_sky.client.tunnel import Tunnel

_PORT = 46590
_SSH_TIMEOUT = 20


def route_of(connection: Any) -> tuple[str, Tunnel | None]:
    """The skylet's address, and the tunnel that leads there."""
    ssh_conn_id = text(extras(connection).get("ssh_conn_id"))
    host, port = _address(connection, "127.0.0.1" if ssh_conn_id else "")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return address, _tunnel(ssh_conn_id, host, port) if ssh_conn_id else None


def _address(connection: Any, default_host: str) -> tuple[str, int]:
    typed = (text(connection.host) or default_host).rpartition("://")[2].rstrip("/")
    try:
        parts = urlsplit(f"//[{typed}]" if typed.count(":") > 1 and "[" not in typed else f"//{typed}")
        if parts.hostname and not parts.path and typed.isprintable() and " " not in typed:
            return parts.hostname, parts.port or connection.port or _PORT
    except ValueError:
        pass
    raise SkyConfigError(
        f"The host of connection {connection.conn_id!r} must be the address of a cluster's head node, such as 10.0.0.7."
    )


def _tunnel(ssh_conn_id: str, host: str, port: int) -> Tunnel:
    try:
        from airflow.providers.ssh.hooks.ssh import SSHHook
    except ImportError:
        raise SkyConfigError("A connection with ssh_conn_id needs the extra `ssh`: airflow-sky[ssh].") from None
    from airflow_sky.client.tunnel import Tunnel
    from airflow_sky.compat import AirflowException

    check_lookup(ssh_conn_id)
    try:
        hook = SSHHook(ssh_conn_id)
    except (AirflowException, ValueError) as error:
        raise SkyConfigError(f"The SSH connection {ssh_conn_id!r} cannot be used: {error}") from None
    hook.conn_timeout = hook.conn_timeout or _SSH_TIMEOUT
    hook.conn_retry_attempts = 1  # we have a policy of our own
    # A hook keeps its client and its proxy command, which are of no use once the link has dropped.
    return Tunnel(ssh_conn_id, lambda: copy.copy(hook).get_conn(), host, port)
