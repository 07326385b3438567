"""Confines SkyPilot's nightly build to a network with no way out."""

from __future__ import annotations

import socket

from airflow_sky.errors import SkySandboxError

# A kernel that has tunnel drivers puts these in every namespace. They carry nothing without a real interface.
_INERT = frozenset({"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"})


def require_isolation() -> None:
    """Raise unless this process's network namespace has only loopback."""
    if others := sorted({name for _, name in socket.if_nameindex()} - _INERT - {"lo"}):
        raise SkySandboxError(
            "The sandbox has not been checked against SkyPilot's nightly build, which might contact outside "
            "addresses. So it runs it only in a network namespace that has only loopback, "
            f"and this one also has {', '.join(others)}."
        )
