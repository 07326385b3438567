"""Declares and reads the arguments that all operators share which launch a job and wait for it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_sky.airflow_api import arguments, settings
from airflow_sky.compat import mapping
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators._base import DEFAULT_DEFERRABLE, SkyBaseOperator

if TYPE_CHECKING:
    from airflow_sky.jobs.limits import Limits
    from airflow_sky.jobs.watch.loop import WatchOptions
    from airflow_sky.spec.files import StopRule

_LIMITS = (
    "run_timeout",
    "no_output_timeout",
    "max_cost",
    "max_recoveries",
    "on_slow_start_callback",
    "max_run_cost",
    "stop_early",
)


class SkyJobArguments(SkyBaseOperator):
    """An operator that watches a job.

    :param wait_for_completion: If False, the task ends as soon as the job is launched, and the job runs on.
    :param deferrable: Wait in the triggerer, and free the worker.
    :param poll_interval: Seconds between two checks of the job's status.
    :param start_timeout: Cancel the job, and fail, if it has not started this many seconds after its launch.
    :param run_timeout: Cancel the job, and fail, when it has run for this many seconds. Waits for machines do not
        count.
    :param no_output_timeout: Cancel the job, and fail, when it has printed nothing for this many seconds. It does not
        go with ``logs="off"``.
    :param max_cost: Cancel the job, and fail with no retry, when the task's tries have cost this many dollars.
        (templated)
    :param max_run_cost: A budget in dollars for all the jobs of the DAG run, usually set in ``default_args``. When they
        have cost that much, cancel the job after its checkpoint or launch none, and fail with no retry. (templated)
    :param slow_start_after: Seconds after which a job that has not started is reported to ``on_slow_start_callback``.
    :param on_slow_start_callback: A function or a notifier, or a list of them. It is called once with the task's
        context, in which ``reason`` says why the job waits. The job is not cancelled.
    :param skip_on_exit_code: Exit codes of the job's command that skip the task.
    :param logs: When the job's output is copied to the task's log: ``live``, ``final`` (at the job's end), ``off``, or
        ``auto``. That is ``final`` for mapped tasks and ranks, and otherwise ``live`` within ``[skypilot] live_logs``.
    :param expect_result: Fail if the job succeeds without printing a result, or if its log cannot be read for one.
    """

    # Only a managed job takes these.
    wait_for_cleanup: bool = True
    max_recoveries: int | None = None
    stop_early: Mapping[str, Any] | None = None  # only a job that can use the store takes this

    def __init__(
        self,
        *,
        wait_for_completion: bool = True,
        deferrable: bool = DEFAULT_DEFERRABLE,
        poll_interval: float | timedelta = 15,
        start_timeout: float | timedelta | None = None,
        run_timeout: float | timedelta | None = None,
        no_output_timeout: float | timedelta | None = None,
        max_cost: float | str | None = None,
        max_run_cost: float | str | None = None,
        slow_start_after: float | timedelta = 900,
        on_slow_start_callback: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
        skip_on_exit_code: int | Collection[int] | None = None,
        logs: str = "auto",
        expect_result: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.wait_for_completion = wait_for_completion
        self.deferrable = deferrable
        self.poll_interval = poll_interval
        self.start_timeout = start_timeout
        self.run_timeout = run_timeout
        self.no_output_timeout = no_output_timeout
        self.max_cost = max_cost
        self.max_run_cost = max_run_cost
        self.slow_start_after = slow_start_after
        self.on_slow_start_callback = on_slow_start_callback
        self.skip_on_exit_code = skip_on_exit_code
        self.logs = logs
        self.expect_result = expect_result

    def _watch_options(self, is_one_of_many: bool) -> WatchOptions:
        """Read the arguments about waiting. A mapped task, or a job with ranks, ``is_one_of_many``."""
        from airflow_sky.jobs.watch.loop import WatchOptions

        logs = arguments.one_of("logs", self.logs, ("auto", "live", "final", "off"))
        if arguments.flag("expect_result", self.expect_result) and (logs == "off" or not self.wait_for_completion):
            raise SkyConfigError(
                'expect_result needs the job\'s log, so it goes with neither logs="off" nor wait_for_completion=False.'
            )
        if is_auto := logs == "auto":  # each live log holds about 140 MB of the server's memory
            logs = "final" if is_one_of_many else "live"
        # Airflow times a blocking task by itself, and on Airflow 3 it does not time a deferred one at all.
        limit = self.execution_timeout.total_seconds() if self.execution_timeout and self.deferrable else None
        return WatchOptions(
            poll_interval=arguments.seconds("poll_interval", self.poll_interval),
            outage_timeout=settings.outage_timeout(),
            logs=logs,
            waits_for_log_slot=is_auto,
            start_timeout=arguments.optional(arguments.seconds, "start_timeout", self.start_timeout),
            execution_timeout=limit,
            deadline=None if limit is None else time.time() + limit,
            retry_timeout=settings.retry_timeout(),
            log_limit=settings.log_limit(),
            limits=self._limits(),
            waits_for_cleanup=arguments.flag("wait_for_cleanup", self.wait_for_cleanup),
        )

    def _limits(self) -> Limits | None:
        from airflow_sky.jobs.limits import Limits

        given = [name for name in (*_LIMITS, "start_timeout") if getattr(self, name) is not None]
        if given and not self.wait_for_completion:
            raise SkyConfigError(
                f"With wait_for_completion=False nothing watches the job, so {' and '.join(given)} would have no "
                f"effect. Wait with deferrable=True, which holds no worker. Or pass "
                f"{', '.join(f'{it}=None' for it in given)}, which also overrides default_args."
            )
        if not set(given).intersection(_LIMITS):
            return None
        if self.no_output_timeout is not None and self.logs == "off":
            raise SkyConfigError('no_output_timeout reads the job\'s log, so it does not go with logs="off".')
        if not all(map(callable, callbacks := self._slow_start_callbacks())):
            raise SkyConfigError("on_slow_start_callback must be a function or a notifier, or a list of them.")
        return Limits(
            run_timeout=arguments.optional(arguments.seconds, "run_timeout", self.run_timeout),
            no_output_timeout=arguments.optional(arguments.seconds, "no_output_timeout", self.no_output_timeout),
            max_cost=arguments.optional(arguments.dollars, "max_cost", self.max_cost),
            max_recoveries=arguments.optional(arguments.whole_number, "max_recoveries", self.max_recoveries),
            slow_start_after=arguments.seconds("slow_start_after", self.slow_start_after) if callbacks else None,
            began_at=time.time(),
            max_run_cost=arguments.optional(arguments.dollars, "max_run_cost", self.max_run_cost),
            stop_early=self._stop_rule(),
        )

    def _stop_rule(self) -> StopRule | None:
        from airflow_sky.metrics.stop_early import read_rule

        if self.stop_early is not None and not mapping.is_mapped(self):
            raise SkyConfigError(
                "stop_early compares the trials of a mapped task. Expand this one, or pass stop_early=None."
            )
        return arguments.optional(read_rule, "stop_early", self.stop_early)

    def _slow_start_callbacks(self) -> list[Any]:
        given = self.on_slow_start_callback
        return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
