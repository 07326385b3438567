"""The base class of the operators that launch a job and wait for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.compat import TRIGGER_FAILED, XCOMS_TAKE_NONE, TaskKey, allow_in_xcom, is_resuming
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._job_arguments import SkyJobArguments
from airflow_sky.request.reading import Reading
from airflow_sky.request.templates import varies_by_try
from airflow_sky.runtime.placeholders import Nothing, UnknownResult

if TYPE_CHECKING:
    from airflow_sky.airflow_api.record import TaskRecord
    from airflow_sky.attempt.machine import Attempt
    from airflow_sky.compat import Context
    from airflow_sky.connections.connector import Connector
    from airflow_sky.jobs.handle import JobHandle
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.jobs.watch.outcome import Outcome
    from airflow_sky.operators._xcoms import TaskXComs
    from airflow_sky.request.job import Job, JobRequest, LaunchRequest
    from airflow_sky.store.arguments import FileOptions
    from airflow_sky.waiting.events import Crashed, Event

_NOT_OURS = object()  # a deferral that a subclass has made

# Each process that parses a DAG with these operators can then read what they push.
allow_in_xcom(Nothing)
allow_in_xcom(UnknownResult)


class SkyJobBaseOperator(SkyJobArguments):
    """Reads its arguments into a `JobRequest`, has an `Attempt` run that, and turns the outcome into the task's result.

    A subclass says in `_job` what to launch.
    """

    ui_color = "#d6ecff"

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self._record: TaskRecord | None = None
        self._output_urls: Mapping[str, Any] = {}

    def render_template(self, content: Any, context: Any, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        """Note the envs and a function's arguments whose templates may give something else in each try."""
        for field in (it for it in ("envs", "op_args", "op_kwargs") if content is getattr(self, it, None)):
            keyed = dict(enumerate(content)) if type(content) in (list, tuple) else content
            items = {f"{field} {key}": it for key, it in keyed.items()} if type(keyed) is dict else {field: content}
            self._templates.of_the_try |= {name for name, it in items.items() if varies_by_try(it, self.get_dag())}
        return super().render_template(content, context, jinja_env, seen_oids)

    def execute(self, context: Context) -> Any:
        (xcoms := self._xcoms(context)).reserve()
        return self._run(context, xcoms, None)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Go on after a deferral. One that a subclass has made goes to the subclass's method, as usual in Airflow.

        If our trigger has crashed or timed out, Airflow would fail the task and leave its job, so we go on here too.
        """
        from airflow_sky.waiting.events import Crashed

        kwargs, xcoms = next_kwargs or {}, self._xcoms(context)
        if next_method in ("resume_execution", TRIGGER_FAILED):
            crashed = Crashed(f"{kwargs.get('error')}.\n{''.join(kwargs.get('traceback') or ())}")
            if (returned := self._run(context, xcoms, kwargs.get("event", crashed))) is not _NOT_OURS:
                return returned
        return self._pushable(super().resume_execution(next_method, next_kwargs, context), xcoms)

    def on_kill(self) -> None:
        self._kill.is_set = True

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Describe the job to OpenLineage, which also asks this of a task that has failed."""
        from airflow_sky.attempt.lineage import lineage

        return lineage(self._record, self._output_urls)

    def check_arguments(self, context: Context) -> LaunchPlan:
        from airflow_sky.store.planning import check_files

        request, task = self._request(context, self._xcoms(context)), self._task_context(context)
        plan = request.plan(task, task.owner())
        if files := request.launch.get().files:
            check_files(plan, files)
        return plan

    def _request(self, context: Context, xcoms: TaskXComs, patience: float = 0.0) -> JobRequest:
        """Read all the arguments. Those that need Airflow are tried for ``patience`` seconds."""
        from airflow_sky.airflow_api.outage import retry_blocking
        from airflow_sky.request.job import JobRequest

        def unless_hopeless(error: BaseException) -> None:
            if arguments.is_bad_input(error):
                raise error
            self._kill.check()

        task = TaskKey.of(context["ti"])
        read = functools.partial(self._launch_request, task.map_index >= 0, xcoms)
        connector, has_own_cluster = self._target()
        return JobRequest(
            connector,
            Reading(lambda: retry_blocking(read, "read the task", patience, self.log, unless_hopeless)),
            has_own_cluster,
            waits=bool(self.wait_for_completion),
            deferrable=self._may_defer(task),
            expects_result=self._expects_result,
            skip_codes=Reading(lambda: arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code)),
            slow_start_callbacks=self._slow_start_callbacks(),
        )

    def _may_defer(self, task: TaskKey) -> bool:
        from airflow_sky.compat.triggerer import reaches_xcoms_of

        if self.deferrable and not reaches_xcoms_of(task):
            self.log.info("The task waits on its worker: this Airflow's triggerer garbles ids that are not ASCII.")
            return False
        return bool(self.deferrable)

    def _launch_request(self, is_mapped: bool, xcoms: TaskXComs) -> LaunchRequest:
        from airflow_sky.operators._xcoms import RESULT_KEYS
        from airflow_sky.request.job import LaunchRequest, ManagedJob

        self._templates.problems.check()
        if (self.logs == "off" or not self.wait_for_completion) and xcoms.read_later.intersection(RESULT_KEYS):
            raise SkyConfigError(
                'A later task takes this one\'s result, which with logs="off" or wait_for_completion=False is not read.'
            )
        job = self._job()
        watch = self._watch_options(is_mapped or (isinstance(job, ManagedJob) and (job.num_jobs or 1) > 1))
        return LaunchRequest(job, self._files(), watch, xcoms.arguments)

    def _job(self) -> Job:
        """Read the arguments that say what to launch."""
        raise NotImplementedError

    def _files(self) -> FileOptions | None:
        """Read the arguments about the store, if the job can use one."""
        return None

    def _target(self) -> tuple[Connector, bool]:
        """Return the way to the job's table, and whether that is on a cluster of the task's own."""
        return self._connector(), False

    @property
    def _expects_result(self) -> bool:
        return self.expect_result

    def _carry(self, value: Any) -> Any:
        """Return a value that the task was mapped over, and that is not JSON, as its summary has it."""
        from airflow_sky.operators._xcoms import as_json

        return as_json(value)

    def _conclude(
        self, handle: JobHandle, outcome: Outcome, job: dict[str, Any], request: JobRequest, xcoms: TaskXComs
    ) -> Any:
        """Return the task's result, or raise its error, now that its jobs have ended. ``job`` is their dict."""
        from airflow_sky.attempt.conclusion import error_of

        if error := error_of(handle, outcome, request.skip_codes.get(), self.expect_result):
            xcoms.push(self._own_xcoms(job))
            raise error
        return job

    def _own_xcoms(self, job: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of a job's dict that the task has as XComs."""
        return job

    def _xcoms(self, context: Context) -> TaskXComs:
        from airflow_sky.operators._xcoms import TaskXComs

        return TaskXComs(self, context, self._carry)

    def _run(self, context: Context, xcoms: TaskXComs, sent: Mapping[str, Any] | Crashed | None) -> Any:
        """Start the try, or go on after what its trigger has ``sent``."""
        from airflow_sky.airflow_api.identity import await_identity
        from airflow_sky.attempt.earlier_ids import LaunchedAs
        from airflow_sky.attempt.machine import Attempt
        from airflow_sky.waiting.events import Crashed, decode_event

        def fallback() -> str | None:
            return self._record.handle.fallback if self._record and self._record.handle else None

        with xcoms.summarizing_failure(self._kill, fallback), arguments.no_retry_on_bad_input():
            this = await_identity(self.log, is_resuming(context["ti"]), self._kill)
            request = self._request(context, xcoms, _patience(context["ti"], settings.retry_timeout()))
            event, airflow_id = decode_event(sent) if isinstance(sent, Mapping) else sent, this.id
            while True:
                attempt = Attempt(request, self._task_context(context), this, airflow_id)
                if isinstance(event, Crashed) and not attempt.is_deferred():
                    return _NOT_OURS
                try:
                    return self._finish(attempt, event, request, context, xcoms)
                except LaunchedAs as earlier:  # the try goes on under the id that the task's earlier jobs have
                    this, airflow_id = earlier.identity, earlier.airflow_id

    def _finish(
        self, attempt: Attempt, event: Event | None, request: JobRequest, context: Context, xcoms: TaskXComs
    ) -> Any:
        from airflow_sky.attempt.conclusion import job_dict, last_line, naming_the_job
        from airflow_sky.attempt.lineage import tell_assets
        from airflow_sky.waiting.waiter import value_of

        try:
            with naming_the_job(attempt.job_so_far):
                result = value_of(attempt.run(event), "resume_execution")
        finally:
            self._record = attempt.record
            if attempt.has_left_job and getattr(self, "retry_policy", None):  # it can still refuse a retry
                self.on_failure_callback = [lambda _: attempt.cancel_left_job(), *self.on_failure_callback]
        handle, url, outcome, account, outputs, cached, *_ = result
        job = job_dict(handle, url, outcome, account) | {"outputs": dict(outputs), "cached": cached}
        xcoms.note_trial(result.metrics.last_values, outcome.stop if outcome else None)
        if outcome and outcome.stop:
            attempt.add_to_cache(result)
        if outcome and not cached:
            self.log.info("%s", last_line(handle, outcome, account))
        with naming_the_job(lambda: job):
            returned = self._conclude(handle, outcome, job, request, xcoms) if outcome else job
        attempt.add_to_cache(result)
        self._output_urls = outputs
        xcoms.succeed(job, returned, handle.fallback)
        tell_assets(context, self.outlets, outputs)
        return self._pushable(returned, xcoms)

    def _pushable(self, returned: Any, xcoms: TaskXComs) -> Any:
        """Push a returned dict's keys where Airflow would fail on one that is None. A missing key reads as None."""
        if not XCOMS_TAKE_NONE and self.multiple_outputs and isinstance(returned, Mapping):
            xcoms.push(returned)
            self.multiple_outputs = False
        return returned

    def _render_lookup(self, render: Callable[[], Any], context: Any) -> Any:
        """Wait out an outage of the secrets backend. Airflow renders again at a resume, before any code of ours."""
        from airflow_sky.airflow_api.outage import retry_blocking

        patience = _patience(ti, settings.outage_timeout()) if (ti := context.get("ti")) else 0.0
        return retry_blocking(render, "render the task's templates", patience, self.log)


def _patience(ti: Any, when_resuming: float) -> float:
    """Return for how many seconds a task waits out an outage of Airflow."""
    from airflow_sky.airflow_api.outage import patience_at_start

    return when_resuming if is_resuming(ti) else patience_at_start(ti.try_number, ti.max_tries)
