"""Runs async code for a caller that is not async."""

from __future__ import annotations

import asyncio
import concurrent.futures
import queue
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal

T = TypeVar("T")


class BlockingCaller(Protocol):
    """Passes a blocking call to another thread."""

    async def __call__(self, call: Callable[[], T], /) -> T:
        """Have a blocking call made elsewhere, and wait for it."""


# For work that a `BackgroundLoop` runs: the thread that waits for it, which is the only one that may call Airflow.
waiting_thread: ContextVar[BlockingCaller | None] = ContextVar("waiting_thread", default=None)


def caller() -> BlockingCaller:
    """Return the way to the thread that waits for this work."""
    ask = waiting_thread.get()
    assert ask is not None, "only a BackgroundLoop runs this"
    return ask


class BackgroundLoop:
    """An event loop on a thread of its own.

    The caller's thread only waits, so an exception from a signal handler, such as Airflow's task timeout, reaches
    the caller. Raised inside an event loop, it can be swallowed.
    """

    def __init__(self, portal: BlockingPortal) -> None:
        self._portal = portal

    def run(
        self, work: Callable[[], Awaitable[T]], *, check: Callable[[], None] | None = None, timeout: float | None = None
    ) -> T:
        """Wait for ``work``. ``check`` is called meanwhile, and may raise to end it. Raises TimeoutError if late."""

        errands: queue.SimpleQueue[tuple[Callable[[], Any], concurrent.futures.Future[Any]]] = queue.SimpleQueue()

        async def send(call: Callable[[], Any]) -> Any:
            errands.put((call, answer := concurrent.futures.Future[Any]()))
            return await asyncio.wrap_future(answer)

        async def bounded() -> T:
            waiting_thread.set(send)
            with anyio.fail_after(timeout):
                return await work()

        future = self._portal.start_task_soon(bounded)
        try:
            while not concurrent.futures.wait([future], timeout=0.1).done:
                if check:
                    check()
                if not errands.empty():
                    _run_errand(*errands.get())
        finally:
            future.cancel()
        return future.result()

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """Yield the items of an async generator, which runs on the loop."""
        try:
            while True:
                try:
                    yield self.run(items.__anext__)
                except StopAsyncIteration:
                    return
        except GeneratorExit:
            self.run(items.aclose)
            raise


def _run_errand(call: Callable[[], T], answer: concurrent.futures.Future[T]) -> None:
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)


@contextmanager
def background(close: Callable[[], Awaitable[None]] | None = None) -> Iterator[BackgroundLoop]:
    """Run a `BackgroundLoop` for as long as the block does. ``close`` is the last thing that the loop runs."""
    with start_blocking_portal() as portal:
        loop = BackgroundLoop(portal)
        try:
            yield loop
        finally:
            if close:
                loop.run(close)
