"""Keeps a port of loopback for a server in the seconds before it listens."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Iterator

from .layout import HOST


@contextlib.contextmanager
def reserved(wanted: int = 0) -> Iterator[int]:
    """Hold ``wanted``, or any free port if it is in use or held. A server that sets SO_REUSEADDR can listen on it."""
    with contextlib.ExitStack() as held:
        try:
            port = _hold(held, wanted)
        except OSError:
            held.close()
            port = _hold(held, 0)
        yield port


def has_listener(port: int) -> bool:
    """Tell whether the port is taken, without connecting to whoever took it."""
    with socket.socket() as probe:
        try:
            _bind(probe, port)
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def _hold(held: contextlib.ExitStack, wanted: int) -> int:
    # While a port is bound, the kernel gives it to nobody who asks for just any port.
    port = _bind(held.enter_context(socket.socket()), wanted)
    # Another sandbox may ask for it by number. Only one socket can have this name, which goes when its owner does.
    held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0airflow-sky-port-{port}")
    return port


def _bind(holder: socket.socket, port: int) -> int:
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, port))
    return int(holder.getsockname()[1])
