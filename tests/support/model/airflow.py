"""A model of Airflow 3.3 around one task instance. It runs our real `Attempt`, trigger and reaper.

A worker is a greenlet on the virtual event loop, so that its blocking code can be stopped between any two steps.
"""

import asyncio
import contextlib
import contextvars
import datetime
from types import SimpleNamespace

import anyio
import greenlet
from airflow.sdk.exceptions import TaskDeferred

from airflow_sky.client.masking import Masker
from airflow_sky.errors import SkyError
from airflow_sky.hooks._target import Target
from airflow_sky.operators._attempt import Attempt
from airflow_sky.operators._base import JobOperatorBase, Work
from airflow_sky.operators._reaper import reap
from tests.support.model.server import ModelSite, Quiet

_STARTED = datetime.datetime(2026, 1, 1, tzinfo=datetime.timezone.utc)
_process = contextvars.ContextVar("process")


class Process:
    def __init__(self, airflow, main):
        self.site = ModelSite(airflow.server, airflow.execution, airflow.on_send)
        self.signalled = asyncio.Event()
        self.task = airflow.loop.create_task(self._live(main))
        self.task.add_done_callback(lambda task: task.cancelled() or airflow.crashes.append(task.exception()))

    async def _live(self, main):
        _process.set(self)
        await main(self)

    async def block(self, function):
        """Run blocking code. If this task is cancelled, that code never runs again, as after a SIGKILL."""
        thread = greenlet.greenlet(function)
        thread.gr_context = contextvars.copy_context()
        self.thread, step = thread, thread.switch()
        while not thread.dead:
            try:
                value = await step
            except Exception as error:
                step = thread.throw(error)
            else:
                step = thread.switch(value)
        return step

    def run(self, work, *, check=None, timeout=None):
        """In place of `Background.run`."""

        async def wait():
            running, signal = asyncio.ensure_future(work()), asyncio.ensure_future(self.signalled.wait())
            try:
                with anyio.fail_after(timeout):
                    await asyncio.wait([running, signal] if check else [running], return_when="FIRST_COMPLETED")
                if not running.done():
                    check()
                return running.result()
            finally:
                running.cancel(), signal.cancel()

        if self.task.done():  # the garbage collector is unwinding a killed process
            raise greenlet.GreenletExit
        return greenlet.getcurrent().parent.switch(wait())


class Airflow:
    def __init__(self, server, on_send, on_end):
        self.loop, self.server, self.on_send, self.on_end = server.loop, server, on_send, on_end
        self.deferrable, self.retries, self.max_tries = False, 0, 0
        self.state, self.try_number, self.execution = "none", 0, 1
        self.worker = self.trigger = self.deferral = None
        self.xcom, self.crashes, self.given_up = {}, [], set()

    def patches(self):
        def background(close):
            return contextlib.nullcontext(_process.get())

        xcom = {"xcom_get": lambda _, key: self.xcom.get(key), "xcom_set": lambda _, k, v: self.xcom.update({k: v})}
        return {
            **{f"airflow_sky.operators._attempt.{name}": function for name, function in xcom.items()},
            "airflow_sky._record.xcom_set": xcom["xcom_set"],
            "airflow_sky.triggers._job.xcom_get": xcom["xcom_get"],
            "airflow_sky.triggers._base.masker_for": lambda references, credentials: Masker(),
            "airflow_sky.operators._attempt.background": background,
            "airflow_sky.operators._reaper.background": background,
            "airflow_sky._policy.task_state": lambda _: self.state,
            "airflow_sky._settings._get": {
                "deployment": "ours",
                "retry_timeout": 600,
                "outage_timeout": 3600,
                "live_logs": "8",
            }.get,
            "airflow_sky.hooks._target.Target.open": lambda *_: _process.get().site,
        }

    # What the scheduler does

    def schedule(self):
        if self.state in ("none", "up_for_retry"):
            self.try_number, self.xcom = self.try_number + 1, {}
            self._work(Attempt.start)

    def _work(self, step):
        ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="task", map_index=-1, xcom_push=lambda **_: None)
        ti.try_number, ti.max_tries = self.try_number, self.max_tries

        async def main(process):
            attempt = Attempt(operator, {"ti": ti, "dag_run": SimpleNamespace(start_date=_STARTED)})
            try:
                result = await process.block(lambda: step(attempt))
            except (SkyError, TaskDeferred) as error:
                result = error
            self._worker_ended(process, result)

        self.state, self.worker = "running", Process(self, main)
        operator = self.worker.operator = self._operator()
        self.worker.ti = ti

    def _operator(self):
        def sender(site, owner):
            site.name = owner.job_name()
            return site

        operator = SimpleNamespace(
            **{"log": Quiet(), "logs": "off", "poll_interval": 15, "deferrable": self.deferrable, "_killed": False},
            **dict.fromkeys(("start_timeout", "execution_timeout", "skip_on_exit_code")),
            **{"wait_for_completion": True, "do_xcom_push": True, "expect_result": False, "_expects_result": False},
            **{"_target": lambda task: Target("sky"), "_work": lambda context: Work(sender)},
            _publish=lambda values, context: None,
            _conclude=lambda *given: JobOperatorBase._conclude(operator, *given),
        )
        return operator

    def _worker_ended(self, process, result):
        if process is not self.worker:
            return
        self.worker = None
        if self.state == "restarting":
            self.state = "none"
        elif self.state != "running":
            return
        elif isinstance(result, TaskDeferred):
            self.state, self.deferral = "deferred", (result.trigger, process.ti)
            self._watch()
        else:
            self.on_end(result)
            retry = "up_for_retry" if self.try_number <= self.max_tries else "failed"
            self.state = "success" if isinstance(result, dict) else retry

    def _watch(self):
        async def main(process):
            event = await anext(process.watching.run())
            self.trigger = None
            self._work(lambda attempt: attempt.resume(event.payload, None, None))

        self.trigger = Process(self, main)
        watching = self.trigger.watching = type(self.deferral[0])(**self.deferral[0].serialize()[1])
        watching._log, watching._task_instance = Quiet(), self.deferral[1]

    # What happens to it

    def kill_worker(self, worker=None):
        if worker := worker or self.worker:
            worker.task.cancel()
            self._worker_ended(worker, None)

    def terminate_worker(self, grace=30):
        if worker := self.worker:
            if self.try_number > self.max_tries:
                self.given_up.add(self.execution)
            worker.operator._killed = True
            worker.signalled.set()
            self.loop.call_later(grace, self.kill_worker, worker)

    def lose_triggerer(self, told):
        """A triggerer that comes back to find its trigger gone calls `on_kill`, as if a person had acted."""
        if self.trigger:
            self._stop_trigger(told)
            self._watch()

    def mark(self, state):
        self.given_up.add(self.execution)
        self.state = state
        self._interrupt()

    def clear(self, noticed):
        """Airflow sometimes leaves `max_tries` as it was when it clears a running task. That is one execution to us."""
        self.given_up.add(self.execution)
        running = self.state in ("running", "restarting")
        if noticed or not running:
            self.execution += self.max_tries != self.try_number + self.retries
            self.max_tries = self.try_number + self.retries
        self.state = "restarting" if running else "none"
        self._interrupt()

    def reap(self):
        async def main(process):
            await process.block(lambda: reap(Target("sky"), True, lambda _: self.state, Quiet()))

        Process(self, main)

    def _interrupt(self):
        self.terminate_worker(grace=5)
        if self.state != "restarting":
            self.worker = None
        if self.trigger:
            self._stop_trigger(told=True)

    def _stop_trigger(self, told):
        old, self.trigger = self.trigger, None
        old.task.cancel()

        async def on_kill(process):
            await asyncio.sleep(2)
            await old.watching.on_kill()

        if told:
            Process(self, on_kill)
