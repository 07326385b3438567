"""The base class of the operators that launch a job and wait for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from airflow_sky.compat import TRIGGER_FAILED, XCOMS_TAKE_NONE, TaskKey, allow_in_xcom, is_resuming
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import SkyBaseOperator
from airflow_sky.runtime import arguments, settings
from airflow_sky.runtime.placeholders import Nothing, UnknownResult
from airflow_sky.runtime.templates import varies_by_try

if TYPE_CHECKING:
    from airflow_sky.compat import Context
    from airflow_sky.execution.attempt import Attempt, AttemptResult
    from airflow_sky.execution.xcoms import TaskXComs
    from airflow_sky.jobs.handle import JobHandle
    from airflow_sky.jobs.owner import Owner
    from airflow_sky.jobs.plan import LaunchPlan
    from airflow_sky.jobs.watch.outcome import Outcome
    from airflow_sky.runtime.identity import Identity
    from airflow_sky.runtime.record import TaskRecord

_NOT_OURS = object()  # a deferral that a subclass has made

# Each process that parses a DAG with these operators can then read what they push.
allow_in_xcom(Nothing)
allow_in_xcom(UnknownResult)


class SkyJobBaseOperator(SkyBaseOperator):
    """Hands a launch plan and a backend to `Attempt`, and turns the outcome into the task's result.

    A subclass gives the plan in `_plan`, and may choose the backend in `_backend_options`.
    """

    ui_color = "#d6ecff"

    envs: Any
    wait_for_completion: bool
    deferrable: bool
    poll_interval: Any
    start_timeout: Any
    skip_on_exit_code: Any
    logs: str
    expect_result: bool
    wait_for_cleanup: Any = True
    run_timeout: Any = None
    no_output_timeout: Any = None
    max_cost: Any = None
    max_recoveries: Any = None
    fallbacks: Any = None
    slow_start_after: Any = None
    on_slow_start_callback: Any = None
    _of_the_try: frozenset[str] = frozenset()

    def __init__(self, **kwargs: Any) -> None:
        kwargs.setdefault("multiple_outputs", True)
        super().__init__(**kwargs)
        self._killed = False
        self._record: TaskRecord | None = None
        self._output_urls: Mapping[str, Any] = {}

    def render_template(self, content: Any, context: Any, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        """Note the envs and a function's arguments whose templates may give something else in each try."""
        for field in (it for it in ("envs", "op_args", "op_kwargs") if content is getattr(self, it, None)):
            keyed = dict(enumerate(content)) if type(content) in (list, tuple) else content
            items = {f"{field} {key}": it for key, it in keyed.items()} if type(keyed) is dict else {field: content}
            self._of_the_try |= {name for name, it in items.items() if varies_by_try(it, self.get_dag())}
        return super().render_template(content, context, jinja_env, seen_oids)

    def execute(self, context: Context) -> Any:
        (xcoms := self._xcoms(context)).reserve()
        with self._summarizing_failure(xcoms), arguments.no_retry_on_bad_input():
            return self._with_attempt(context, xcoms, lambda it: self._finish(it, it.start, context, xcoms))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Go on after a deferral. One that a subclass has made goes to the subclass's method, as usual in Airflow.

        If our trigger has crashed or timed out, Airflow would fail the task and leave its job, so we go on here too.
        """
        kwargs, xcoms = next_kwargs or {}, self._xcoms(context)

        def resume(attempt: Attempt) -> Any:
            if next_method == TRIGGER_FAILED and not attempt.is_deferred():
                return _NOT_OURS
            failure = f"{kwargs.get('error')}.\n{''.join(kwargs.get('traceback') or ())}"
            return self._finish(attempt, lambda: attempt.resume(kwargs.get("event"), failure), context, xcoms)

        if next_method in ("resume_execution", TRIGGER_FAILED):
            with self._summarizing_failure(xcoms), arguments.no_retry_on_bad_input():
                if (returned := self._with_attempt(context, xcoms, resume)) is not _NOT_OURS:
                    return returned
        return self._pushable(super().resume_execution(next_method, next_kwargs, context), xcoms)

    def on_kill(self) -> None:
        # This runs in a signal handler, where a call to Airflow can deadlock. The waiting thread acts on the flag.
        self._killed = True

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """Describe the job to OpenLineage, which also asks this of a task that has failed."""
        from airflow_sky.execution.lineage import lineage

        return lineage(self._record, self._output_urls)

    def check_arguments(self, context: Context) -> LaunchPlan:
        from airflow_sky.execution.planning import watch_options

        self._backend_options(TaskKey.of(context["ti"]))
        watch_options(self, False)
        self._check_result_is_read(self._xcoms(context))
        return self._plan(context)

    def _plan(self, context: Context) -> LaunchPlan:
        """Read the arguments that say what to launch."""
        raise NotImplementedError

    def _with_files(self, plan: LaunchPlan, owner: Owner) -> LaunchPlan:
        """Add what the job takes from a store and leaves there."""
        return plan

    def _backend_options(self, task: TaskKey) -> dict[str, Any]:
        """Return the fields of `BackendRef` that choose among the hook's backends."""
        return {}

    @property
    def _expects_result(self) -> bool:
        return self.expect_result

    def _carry(self, value: Any) -> Any:
        """Return a value that the task was mapped over, and that is not JSON, as its summary has it."""
        from airflow_sky.execution.xcoms import as_json

        return as_json(value)

    def _conclude(self, handle: JobHandle, outcome: Outcome, job: dict[str, Any], xcoms: TaskXComs) -> Any:
        """Return the task's result, or raise its error, now that its jobs have ended. ``job`` is their dict."""
        from airflow_sky.execution.conclusion import error_of

        skip_codes = arguments.exit_codes("skip_on_exit_code", self.skip_on_exit_code)
        if error := error_of(handle, outcome, skip_codes, self.expect_result):
            xcoms.push(self._own_xcoms(job))
            raise error
        return job

    def _own_xcoms(self, job: dict[str, Any]) -> dict[str, Any]:
        """Return the keys of a job's dict that the task has as XComs."""
        return job

    def _xcoms(self, context: Context) -> TaskXComs:
        from airflow_sky.execution.xcoms import TaskXComs

        return TaskXComs(self, context, self._carry)

    def _summarizing_failure(self, xcoms: TaskXComs) -> AbstractContextManager[None]:
        def fallback() -> str | None:
            return self._record.handle.fallback if self._record and self._record.handle else None

        return xcoms.summarizing_failure(lambda: self._killed, fallback)

    def _check_result_is_read(self, xcoms: TaskXComs) -> None:
        from airflow_sky.execution.xcoms import RESULT_KEYS

        if (self.logs == "off" or not self.wait_for_completion) and xcoms.read_later.intersection(RESULT_KEYS):
            raise SkyConfigError(
                'A later task takes this one\'s result, which with logs="off" or wait_for_completion=False is not read.'
            )

    def _read_plan(self, context: Context, xcoms: TaskXComs) -> LaunchPlan:
        from airflow_sky.execution.planning import with_arguments, with_template_secrets

        self._check_result_is_read(xcoms)
        plan = with_template_secrets(self._plan(context), self._lookups, context)
        return with_arguments(plan, xcoms.arguments, self.envs, self._of_the_try)

    def _with_attempt(self, context: Context, xcoms: TaskXComs, step: Callable[[Attempt], Any]) -> Any:
        """Take a step under this Airflow's id, or under the one that the task's earlier jobs have."""
        from airflow_sky.execution.earlier_ids import LaunchedAs, read_identity
        from airflow_sky.runtime.identity import acting_as

        this = read_identity(self.log, is_resuming(context["ti"]), lambda: self._killed)
        airflow_id = this.id
        while True:
            try:
                with acting_as(airflow_id):
                    return step(self._attempt(context, xcoms, this))
            except LaunchedAs as earlier:
                this, airflow_id = earlier.identity, earlier.airflow_id

    def _attempt(self, context: Context, xcoms: TaskXComs, this: Identity) -> Attempt:
        from airflow_sky.execution.attempt import Attempt, JobTask
        from airflow_sky.execution.controls import callbacks_of
        from airflow_sky.execution.planning import owner_of, watch_options
        from airflow_sky.hooks._connector import Connector

        key, owner = TaskKey.of(context["ti"]), owner_of(context, bool(self.wait_for_completion))
        task = JobTask(
            connector=Connector.through(hook := self._usable_hook(), **self._backend_options(key)),
            hook=hook,
            owner=owner,
            identity=this,
            read_plan=lambda: self._read_plan(context, xcoms),
            add_files=lambda plan: self._with_files(plan, owner),
            read_options=lambda plan: watch_options(self, key.map_index >= 0 or plan.ranks > 1),
            deferrable=bool(self.deferrable),
            expects_result=self._expects_result,
            # A clear adds the tries so far to the task's retries.
            was_cleared=owner.try_number > 1 and owner.max_tries != (self.retries or 0),
            on_launch=lambda handle: xcoms.push({"job_id": handle.job_ids[0]}),
            slow_start_callbacks=callbacks_of(self),
            context=context,
            is_killed=lambda: self._killed,
            log=self.log,
        )
        return Attempt(task)

    def _finish(self, attempt: Attempt, step: Callable[[], AttemptResult], context: Context, xcoms: TaskXComs) -> Any:
        from airflow_sky.execution.conclusion import job_dict, last_line, naming_the_job
        from airflow_sky.execution.lineage import tell_assets

        try:
            with naming_the_job(attempt.job_so_far):
                result = step()
        finally:
            self._record = attempt.records.record
            if attempt.session.has_left_job and getattr(self, "retry_policy", None):  # it can still refuse a retry
                self.on_failure_callback = [lambda _: attempt.session.cancel_left_job(), *self.on_failure_callback]
        handle, url, outcome, account, outputs, cached = result
        job = job_dict(handle, url, outcome, account) | {"outputs": dict(outputs), "cached": cached}
        if outcome and not cached:
            self.log.info("%s", last_line(handle, outcome, account))
        with naming_the_job(lambda: job):
            returned = self._conclude(handle, outcome, job, xcoms) if outcome else job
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
        from airflow_sky.runtime.outage import patience_at_start, retry_blocking

        if (ti := context.get("ti")) is None:
            return render()
        patience = settings.outage_timeout() if is_resuming(ti) else patience_at_start(ti.try_number, ti.max_tries)
        return retry_blocking(render, "render the task's templates", patience, self.log)
