"""A replica's ``sitecustomize``: its server gets the replica's own loopback address when it asks for all addresses.

Replicas share the machine's network. Without this they would fight over one port, and open it to other machines.
"""

from __future__ import annotations

import socket
from pathlib import Path
from typing import Any


def _install(ip: str, *ports: str) -> None:
    bind, getfqdn = socket.socket.bind, socket.getfqdn

    def bind_to_own_address(self: socket.socket, address: Any) -> None:
        if isinstance(address, tuple) and address[0] in ("", "0.0.0.0", "::") and str(address[1]) in ports:
            if self.family == socket.AF_INET6:
                self.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            address = (f"::ffff:{ip}" if self.family == socket.AF_INET6 else ip, address[1])
        bind(self, address)

    setattr(socket.socket, "bind", bind_to_own_address)  # noqa: B010
    # `http.server` asks for its address's name, which only a name server outside could give.
    socket.getfqdn = lambda name="": "localhost" if name.endswith(ip) else getfqdn(name)


if __name__ == "sitecustomize":
    _install(*Path(__file__).with_name("address").read_text().split())
