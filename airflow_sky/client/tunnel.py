"""Reaches a skylet through SSH.

Our end is a socket in a private folder. A port on loopback would let every user of this machine run commands there.
"""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable

import paramiko

from airflow_sky.client.retry import Refused
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyAuthError, SkyConfigError

_End = socket.socket | paramiko.Channel

_OPEN_TIMEOUT = 15.0


class Tunnel:
    """Forwards a local socket to a skylet through SSH.

    ``connect`` logs in, and is called again whenever the link has dropped. ``host`` is as the SSH server sees it.
    """

    def __init__(self, name: str, connect: Callable[[], paramiko.SSHClient], host: str, port: int) -> None:
        self._name, self._connect, self._destination = name, connect, (host, port)
        self._client: paramiko.SSHClient | None = None
        self._listener: socket.socket | None = None
        self._folder = ""
        self._lock, self._closed = threading.Lock(), False
        self.problem: str | None = None  # why the SSH server last failed to reach the skylet

    def __str__(self) -> str:
        return f"SSH connection {self._name!r}"

    async def open(self) -> str:
        """Log in if need be, and return the address to give to gRPC."""
        if not self._transport():
            await asyncio.to_thread(self._log_in)
        if self._listener is None:
            self._folder = tempfile.mkdtemp(prefix="sky-")
            self._listener = socket.socket(socket.AF_UNIX)
            try:
                self._listener.bind(f"{self._folder}/s")
            except OSError as error:
                raise SkyConfigError(f"The SSH tunnel cannot listen in {self._folder}: {error}. Set TMPDIR.") from None
            self._listener.listen()
            _spawn(self._accept, self._listener)
        return f"unix:{self._folder}/s"

    def disconnect(self) -> None:
        """Drop the SSH connection. The next `open` logs in again."""
        client, self._client = self._client, None
        if client:
            client.close()

    def close(self) -> None:
        """Drop the SSH connection, and remove the local socket."""
        self._closed = True
        self.disconnect()
        if self._listener:
            _shut(self._listener)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _transport(self) -> paramiko.Transport | None:
        client = self._client
        transport = client.get_transport() if client else None
        return transport if transport and transport.is_active() else None

    def _log_in(self) -> None:
        with self._lock:
            if self._transport():
                return
            self.disconnect()
            try:
                self._client = self._connect()
            except (paramiko.SSHException, OSError, EOFError) as error:
                detail = one_line(str(error), 300) or type(error).__name__
                if _is_refusal(error):
                    raise SkyAuthError(f"The {self} could not log in: {detail}") from None
                raise Refused(f"the {self} failed ({detail})") from None
            if self._closed:  # the caller gave up while we were logging in
                self.disconnect()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                _spawn(self._forward, listener.accept()[0])

    def _forward(self, local: socket.socket) -> None:
        try:
            if not (transport := self._transport()):
                raise EOFError("the link dropped")
            remote = transport.open_channel("direct-tcpip", self._destination, ("127.0.0.1", 0), timeout=_OPEN_TIMEOUT)
        except (paramiko.SSHException, OSError, EOFError) as error:
            self.problem = f"the SSH server could not reach it: {one_line(str(error), 300)}"
            if "Timeout" in str(error):
                self.disconnect()
            _shut(local)
            return
        self.problem = None
        _spawn(_copy, remote, local)
        _copy(local, remote)


def _is_refusal(error: BaseException) -> bool:
    """Return whether the login was refused. When the link breaks during a login, paramiko raises the same error."""
    text = str(error)
    if isinstance(error, paramiko.AuthenticationException):
        return "timeout" not in text and "shut down" not in text
    known = ("not found in known_hosts", "No authentication methods")
    return isinstance(error, paramiko.BadHostKeyException) or any(phrase in text for phrase in known)


def _copy(source: _End, sink: _End) -> None:
    with contextlib.suppress(OSError, EOFError):
        while data := source.recv(65536):
            sink.sendall(data)
    _shut(sink)


def _shut(end: _End) -> None:
    """Shut down and close a socket or an SSH channel. Closing alone does not wake a thread that is reading."""
    with contextlib.suppress(OSError, EOFError):
        end.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(OSError, EOFError):
        end.close()


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, name="skylet-tunnel", daemon=True).start()
