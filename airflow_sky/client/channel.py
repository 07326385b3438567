"""Calls to a skylet: each has a deadline, and gRPC's errors become ours.

It wraps gRPC's blocking API, because ``grpc.aio`` ties a process to one event loop and our callers have several.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import grpc
from google.protobuf.message import Message

from airflow_sky.client.masking import Masker
from airflow_sky.client.renewal import Renewal
from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT, Log, OutcomeUnknown, Refused, retrying
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyAuthError, SkyError, SkyProtocolError, SkyRequestError, SkyVersionError

if TYPE_CHECKING:
    from airflow_sky.client.tunnel import Tunnel

M = TypeVar("M", bound=Message)
S = TypeVar("S", bound="Channel")

_DEADLINE = 60.0
_Code = grpc.StatusCode


class Channel:
    """A gRPC connection to one skylet. It belongs to one event loop. Close it with `aclose`."""

    def __init__(
        self,
        address: str,
        log: Log,
        mask: Masker | None = None,
        retry_timeout: float = DEFAULT_RETRY_TIMEOUT,
        tunnel: Tunnel | None = None,
        reread: Callable[[], Awaitable[tuple[str, Tunnel | None]]] | None = None,
    ) -> None:
        self.address, self.log, self.mask, self.retry_timeout = address, log, mask or Masker(), retry_timeout
        self._tunnel, self._reread = tunnel, reread
        self._channel: grpc.Channel | None = None
        self._opening = asyncio.Lock()
        self._renewal, self._has_failed, self._has_worked = Renewal((address, tunnel), reread), False, False

    def expect_access(self) -> None:
        """Treat a refusal of the SSH credentials as an outage, since they have already launched a job."""
        self._has_worked = True

    def with_log(self: S, log: Log, mask: Masker) -> S:
        """Return a new client for the same skylet, to use instead of this one, with another log."""
        return type(self)(self.address, log, mask, self.retry_timeout, self._tunnel, self._reread)

    def __str__(self) -> str:
        return f"the skylet at {self.address}" + (f" (through {self._tunnel})" if self._tunnel else "")

    async def aclose(self) -> None:
        self._drop()
        if self._tunnel:
            self._tunnel.close()

    async def call(
        self, request: Message, reply: type[M], what: str, *, idempotent: bool = True, deadline: float = _DEADLINE
    ) -> M:
        """Make a call with retries, and return its reply. ``what`` names it in messages."""
        return await retrying(
            lambda: self.call_once(request, reply, what, deadline),
            what=what,
            timeout=self.retry_timeout,
            log=self.log,
            idempotent=idempotent,
        )

    async def call_once(self, request: Message, reply: type[M], what: str, deadline: float) -> M:
        channel, loop, done = await self._open(), asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        method = channel.unary_unary(_path(request), type(request).SerializeToString, reply.FromString)
        future = method.future(request, timeout=deadline)
        try:
            future.add_done_callback(wake)
            await done.wait()
            return future.result()
        except grpc.RpcError as error:
            raise self._error(error, channel, request, what) from None
        finally:
            future.cancel()

    async def stream(self, request: Message, reply: type[M], what: str, deadline: float) -> AsyncGenerator[M, None]:
        """Yield a streaming call's messages. Opening it is retried; a break raises `OutcomeUnknown`."""
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "skylet-stream")
        call: Any = None
        channel: Any = None

        async def read() -> M | None:
            try:
                message: M | None = await loop.run_in_executor(thread, next, call, None)
            except grpc.RpcError as error:
                raise self._error(error, channel, request, what) from None
            return message

        async def start() -> M | None:
            nonlocal call, channel
            channel = await self._open()
            method = channel.unary_stream(_path(request), type(request).SerializeToString, reply.FromString)
            call = method(request, timeout=deadline)
            return await read()

        try:
            message = await retrying(start, what=what, timeout=self.retry_timeout, log=self.log)
            while message is not None:
                yield message
                message = await read()
        finally:
            if call is not None:
                call.cancel()
            thread.shutdown(wait=False)

    async def _open(self) -> grpc.Channel:
        async with self._opening:  # or a renewal could close the tunnel that another call is opening
            if self._has_failed:
                await self._renew()
            target = await self._open_tunnel(self._tunnel) if self._tunnel else self.address
        if self._channel is None:
            options = [
                ("grpc.max_receive_message_length", -1),  # a job table passes the default of 4 MB
                ("grpc.enable_retries", 0),
                ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the old one's backoff
            ]
            self._channel = grpc.insecure_channel(target, options)
        return self._channel

    async def _open_tunnel(self, tunnel: Tunnel) -> str:
        try:
            target = await tunnel.open()
        except SkyError as error:
            self._has_failed = True
            if isinstance(error, SkyAuthError) and self._has_worked:
                raise Refused(str(error)) from None
            raise
        self._has_worked = True
        return target

    async def _renew(self) -> None:
        """Use the connection as it is now: a cluster that is started again has another address."""
        self._has_failed = False
        await self._renewal.renew(self.log)
        if self._renewal.value != (self.address, self._tunnel):
            await self.aclose()
            self.address, self._tunnel = self._renewal.value

    def _drop(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _error(self, error: grpc.RpcError, channel: grpc.Channel, request: Message, what: str) -> SkyError:
        code, detail = error.code(), one_line(self.mask(error.details() or "no reason given"), 300)
        if code in (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED) and channel is self._channel:
            self._drop()  # a link that has gone silent stays open for many minutes
            self._has_failed = True
            if self._tunnel and code == _Code.DEADLINE_EXCEEDED:
                self._tunnel.disconnect()
        if "http1.x server" in detail or "Expected SETTINGS frame" in detail:
            return SkyProtocolError(
                f"What answers in place of {self} does not speak gRPC. A skylet listens on port 46590 of a cluster's "
                "head node; the API server needs a connection of type `skypilot`."
            )
        if code == _Code.UNIMPLEMENTED:
            return SkyVersionError(f"Could not {what}: {self} does not implement {_path(request)}.")
        if code == _Code.UNAVAILABLE and detail.startswith("failed to connect"):
            return Refused(f"no connection to {self} ({(self._tunnel and self._tunnel.problem) or detail})")
        if code == _Code.RESOURCE_EXHAUSTED and "larger than max" not in detail:
            return Refused(f"{code.name} from {self}: {detail}")
        if code in (_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED):
            return OutcomeUnknown(f"{code.name} from {self}: {detail}")
        return SkyRequestError(f"Could not {what}: {self} answered {code.name} ({detail}).", code.name)


def _path(request: Message) -> str:
    """Each file has one service, and each of its methods takes a message that is named after it."""
    [service] = request.DESCRIPTOR.file.services_by_name.values()
    return f"/{service.full_name}/{request.DESCRIPTOR.name.removesuffix('Request')}"
