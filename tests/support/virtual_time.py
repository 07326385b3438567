"""An event loop whose clock jumps to the next timer, so that an hour of waiting takes no time."""

import asyncio
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_Selector())
        self._clock_resolution = 1e-6

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def time(self):
        return self._selector.now


def run(coroutine):
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        shut_down(loop)


def shut_down(loop):
    while tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    loop.run_until_complete(loop.shutdown_asyncgens())
    loop.close()


def now():
    return asyncio.get_running_loop().time()


class Recorder:
    """A logger that keeps its lines."""

    def __init__(self):
        self.lines = []

    def info(self, message, *args):
        self.lines.append(message % args)

    warning = error = info

    def __call__(self, owner):
        owner._log = owner._cached_logger = self  # a hook's, and an operator's
        return owner

    @property
    def text(self):
        return "\n".join(self.lines)
