"""A model of Airflow 3.3 around one task instance. It runs our real operator, triggers and reaper.

A worker is a greenlet on the virtual event loop, so that its blocking code can be stopped between any two steps.
"""

import asyncio
import contextlib
import contextvars
import datetime
from types import SimpleNamespace

import anyio
import greenlet
from airflow.sdk.exceptions import AirflowTaskTimeout, TaskDeferred

from airflow_sky.airflow_api.identity import Identity
from airflow_sky.client.masking import Masker
from airflow_sky.connections.gateway import Gateway, OpenConnection
from airflow_sky.errors import SkyError
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.background import waiting_thread
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.operators import SkyJobOperator
from airflow_sky.reaper.reap import reap
from airflow_sky.spec.model import Spec
from tests.support.model.server import RETRY_TIMEOUT, ModelBackend, Quiet

AIRFLOW_ID = "0ur1d0"
_STARTED = datetime.datetime(2026, 1, 1, tzinfo=datetime.timezone.utc)
_CLOCK_READERS = (
    *("airflow_api.outage", "jobs.launch.launcher", "jobs.watch.anomalies", "jobs.watch.loop", "attempt.machine"),
    *("operators._job_arguments", "triggers._base", "waiting.waiter", "triggers._job", "triggers._launch"),
)
_process = contextvars.ContextVar("process")


class Outage(Exception):
    """Airflow's API, or its secrets backend, does not answer."""


class ModelGateway(Gateway):
    def store_url(self, reader):
        return None

    def open(self, reader, ref, log, mask, has_worked):
        process = _process.get()
        return OpenConnection(process.airflow.ask(process.backend))


class ModelSpec(Spec):
    digest = "spec"


class ModelOperator(SkyJobOperator):
    log = Quiet()


class Process:
    def __init__(self, airflow, main):
        self.airflow = airflow
        self.backend = ModelBackend(airflow.server, airflow.execution, airflow.on_send, airflow.give_up_if_last)
        self.signalled, self.timed_out = asyncio.Event(), False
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
        """In place of `BackgroundLoop.run`."""

        async def call_here(call):
            return call()

        async def wait():
            waiting_thread.set(call_here)
            running, signal = asyncio.ensure_future(work()), asyncio.ensure_future(self.signalled.wait())
            try:
                with anyio.fail_after(timeout):
                    await asyncio.wait([running, signal] if check else [running], return_when="FIRST_COMPLETED")
                if not running.done():
                    self._take_alarm()
                    check()
                return running.result()
            finally:
                running.cancel(), signal.cancel()

        if self.task.done():  # the garbage collector is unwinding a killed process
            raise greenlet.GreenletExit
        return greenlet.getcurrent().parent.switch(wait())

    def sleep(self, seconds):
        self.run(lambda: asyncio.sleep(seconds))
        self._take_alarm()

    def _take_alarm(self):
        if self.timed_out:
            self.timed_out = False
            self.signalled.clear()
            raise AirflowTaskTimeout


class Airflow:
    def __init__(self, server, on_send, on_end):
        self.loop, self.server, self.on_send, self.on_end = server.loop, server, on_send, on_end
        self.deferrable, self.retries, self.max_tries = False, 0, 0
        self.state, self.try_number, self.execution = "none", 0, 1
        self.worker = self.trigger = self.deferral = None
        self.xcom, self.crashes, self.given_up = {}, [], set()
        self.execution_timeout, self.down_until, self.attached = None, 0.0, set()

    def patches(self):
        def background(close):
            return contextlib.nullcontext(_process.get())

        clock = SimpleNamespace(time=self.loop.time, monotonic=self.loop.time, sleep=lambda s: _process.get().sleep(s))
        settings = {"deployment": "ours", "retry_timeout": RETRY_TIMEOUT, "outage_timeout": 3600}
        return {
            **{f"airflow_sky.{module}.time": clock for module in _CLOCK_READERS},
            "airflow_sky.connections.gateway._gateways": [ModelGateway()],
            "airflow_sky.request.job.JobRequest.plan": lambda *_: LaunchPlan(ModelSpec({}, [])),
            "airflow_sky.compat.state.xcom_get": lambda _, key, **options: self.ask(self.xcom.get(key)),
            "airflow_sky.compat.state.xcom_set": self._xcom_set,
            "airflow_sky.triggers._base.masker_for": lambda references, credentials: self.ask(Masker()),
            "airflow_sky.triggers._base.log_backlog": lambda: 0,
            "airflow_sky.attempt.plans.masker_for": lambda references, credentials: self.ask(Masker()),
            "airflow_sky.attempt.session.background": background,
            "airflow_sky.reaper.reap.background": background,
            "airflow_sky.airflow_api.identity.read": lambda *_: self.ask(Identity(AIRFLOW_ID, AIRFLOW_ID)),
            "airflow_sky.airflow_api.cancel_policy.from_a_task": lambda: self,
            "airflow_sky.airflow_api.settings._get": (settings | {"live_logs": "8", "max_log_mb": "100"}).get,
        }

    def task_state(self, task):
        return self.ask(self.state)

    def _xcom_set(self, task, key, value, **options):
        self.xcom[key] = self.ask(value)
        if "ticket" in value:
            self.attached.add(value["owner"]["try_number"])

    def ask(self, answer):
        if self.loop.time() < self.down_until:
            raise Outage
        return answer

    # What the scheduler does

    def schedule(self):
        if self.state in ("none", "up_for_retry"):
            self.try_number, self.xcom = self.try_number + 1, {}
            self._work(lambda operator, context: operator.execute(context))
            if self.execution_timeout:
                self.loop.call_later(self.execution_timeout.total_seconds() - 0.01, self._time_out, self.try_number)

    def _time_out(self, try_number):
        if try_number == self.try_number and self.state in ("running", "deferred"):
            self.given_up.add(self.execution)
            if self.worker and not self.deferrable:
                self.worker.timed_out = True
                self.worker.signalled.set()

    def _work(self, step):
        ti = SimpleNamespace(dag_id="dag", run_id="run", task_id="task", map_index=-1, xcom_push=lambda **_: None)
        ti.try_number, ti.max_tries = self.try_number, self.max_tries

        async def main(process):
            context = {"ti": ti, "dag_run": SimpleNamespace(start_date=_STARTED)}
            try:
                result = await process.block(lambda: step(operator, context))
            except (SkyError, TaskDeferred, AirflowTaskTimeout, Outage) as error:
                result = error
            self._worker_ended(process, result)

        self.state, self.worker = "running", Process(self, main)
        operator = self.worker.operator = self._operator()
        self.worker.ti = ti

    def _resume(self, method, arguments):
        self._work(lambda operator, context: operator.resume_execution(method, arguments, context))

    def _operator(self):
        return ModelOperator(
            task_id="task", logs="off", deferrable=self.deferrable, execution_timeout=self.execution_timeout
        )

    def _worker_ended(self, process, result):
        if process is not self.worker:
            return
        self.worker = None
        if self.state == "restarting":
            self.state = "none"
        elif self.state != "running":
            return
        elif isinstance(result, TaskDeferred):
            self.state, self.deferral = "deferred", (result.trigger, process.ti, result.method_name)
            self._watch()
        else:
            self.on_end(result)
            retry = "up_for_retry" if self.try_number <= self.max_tries else "failed"
            self.state = "success" if isinstance(result, dict) else retry

    def _watch(self):
        async def main(process):
            event = await anext(process.watching.run())
            self.trigger = None
            self._resume(self.deferral[2], {"event": event.payload})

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
            self.give_up_if_last()
            self._signal(worker, grace)

    def give_up_if_last(self):
        if self.try_number > self.max_tries:
            self.given_up.add(self.execution)

    def lose_scheduler(self, rerun_first):
        """The next scheduler does not adopt the task, and runs it again even if it has no retry left."""
        worker, self.worker, self.state = self.worker, None, "none"
        self._signal(worker, 5)
        if not rerun_first:
            self.loop.run_until_complete(asyncio.sleep(1))

    def crash_trigger(self):
        self._stop_trigger(told=False)
        self._resume("__fail__", {"error": "Trigger failure"})

    def _signal(self, worker, grace):
        worker.operator.on_kill()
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
            with contextlib.suppress(SkyError, Outage):
                await process.block(lambda: reap(SkyHook().connector(), True, self, Quiet()))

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
