"""The arguments for limits and fallbacks, and which fallbacks an ending brings about."""

import re
from dataclasses import replace

import httpx
import pytest
from airflow.sdk import DAG

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.earlier_tries import EarlierTries
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.owner import Owner
from airflow_sky.operators import SkyJobOperator, SkyletJobOperator
from airflow_sky.spec.fallback import Fallback, in_force
from tests.support.jobs import START, row
from tests.support.scripted import Scripted, meter_of, table
from tests.support.tasks import context
from tests.support.virtual_time import Recorder, run

FIRST = Owner("prod", "dag", "run", "task", -1, 1.0, 3, 1, send_id="first", sent_at=100.0)
LIMITS = ("start_timeout", "run_timeout", "no_output_timeout", "max_cost", "max_recoveries")
EVERY_CAUSE = [{"on": on, "envs": {"CAUSE": on}} for on in (137, 7, "no_capacity", "preempted")]


def plan(log=None, **options):
    task = SkyJobOperator(task_id="task", dag=DAG("dag"), spec={"run": "true"}, **{"retries": 1} | options)
    return (log or Recorder())(task).check_arguments(context())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_timeout": 0}, "run_timeout must be a timedelta or a number"),
        ({"no_output_timeout": 60, "logs": "off"}, 'does not go with logs="off"'),
        *(({"max_cost": it}, "max_cost must be a number of dollars") for it in (0, "$5", "nan", True, "None")),
        *(({it: 5, "wait_for_completion": False}, f"so {it} would have no effect") for it in LIMITS),
        ({"max_recoveries": -1}, "max_recoveries must be a whole number"),
        ({"on_slow_start_callback": "page_me"}, "must be a function or a notifier"),
        ({"on_slow_start_callback": print, "slow_start_after": None}, "slow_start_after must be"),
        ({"fallbacks": {"on": 137}}, "fallbacks must be a list"),
        ({"fallbacks": [{"sky_resources": {}}]}, "fallbacks[0] must be a dict with `on`"),
        ({"fallbacks": [{"on": 137}]}, "changes nothing"),
        ({"fallbacks": [{"on": 137, "resources": {"cpus": 2}}]}, "has `resources`. A fallback can set sky_resources"),
        *(({"fallbacks": [{"on": it, "num_nodes": 2}]}, "must be an exit code") for it in ("oom", 0, True, [], {})),
        ({"fallbacks": [{"on": "preempted", "num_nodes": 2}]}, "needs max_recoveries"),
        ({"fallbacks": [{"on": 1, "sky_resources": {"accelerators": "H100:x"}}]}, "fallbacks[0]: an accelerator is"),
        ({"fallbacks": [{"on": 1, "sky_resources": {"use_spot": "no"}}]}, "must be True or False"),
        ({"fallbacks": [{"on": 1, "envs": {"A": None}}]}, "env A is None"),
        ({"fallbacks": [{"on": 1, "envs": {"KEY": "x"}}], "secrets": {"KEY": "written-out"}}, "one of the task's sec"),
    ],
)
def test_what_is_certainly_wrong_is_refused_before_the_first_launch(options, message):
    with pytest.raises(SkyConfigError, match=re.escape(message)):
        plan(**options)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"fallbacks": [{"on": 1, "num_nodes": 2}], "retries": 0}, "the task has retries=0"),
        ({"fallbacks": [{"on": "no_capacity", "num_nodes": 2}]}, "needs start_timeout"),
        ({"fallbacks": [{"on": 1, "sky_resources": {"acelerators": "L4"}}]}, "accelerators"),
    ],
)
def test_what_is_probably_wrong_gets_a_warning(options, warning):
    plan(log := Recorder(), **options)
    assert warning in log.text


@pytest.mark.parametrize(
    ("kind", "options"),
    [(SkyletJobOperator, {"command": "true"}), (SkyJobOperator, {"spec": "run: a", "wait_for_completion": False})],
)
def test_a_limit_from_default_args_is_refused_where_it_would_be_dropped_until_the_task_turns_it_off(kind, options):
    dag = DAG("dag", default_args={"max_cost": 5})
    for task in (kind(task_id="a", dag=dag, **options), kind.partial(task_id="b", dag=dag, **options)):
        own = task if isinstance(task, kind) else task.expand(envs=[{}]).unmap({"envs": {}})
        with pytest.raises(SkyConfigError, match="max_cost=None, which also overrides default_args"):
            own.check_arguments(context())
    assert kind(task_id="c", dag=dag, max_cost=None, **options).check_arguments(context())


def test_fallbacks_for_one_ending_apply_together_unless_one_would_undo_another():
    oom = frozenset([137])
    ladder = [Fallback(oom, {"memory": 64}), Fallback(oom, {"memory": 128}), Fallback(oom, envs={"BATCH": "8"})]
    assert [list(in_force(ladder, [{137}] * tries)) for tries in range(4)] == [[], [0, 2], [0, 2, 1], [0, 2, 1]]


def exited(codes):
    return {"status": "FAILED", "failure_reason": f"Job exited with exit codes {codes}"}


CANCELLED = {"status": "CANCELLED", "start_at": 200.0, "last_recovered_at": 200.0, "end_at": 900.0, "job_duration": 700}
RECOVERED = CANCELLED | {"recovery_count": 1, "last_recovered_at": 800.0, "job_duration": 300}


@pytest.mark.parametrize(
    ("ending", "last_event", "cause"),
    [
        (exited([137]), None, "137"),
        (exited([137, 7]), None, "7"),
        ({"status": "FAILED"}, None, "137"),  # before SkyPilot 0.14, from the log
        ({"status": "FAILED_NO_RESOURCE"}, None, "no_capacity"),
        (CANCELLED | {"start_at": None}, None, "no_capacity"),
        (CANCELLED | {"start_at": 890.0, "job_duration": 10}, None, "no_capacity"),
        (CANCELLED | {"start_at": None, "end_at": 300.0}, None, None),
        (CANCELLED, "RUNNING", None),
        (RECOVERED, "RUNNING", None),
        (RECOVERED, "PENDING", "preempted"),
        (RECOVERED | {"job_duration": 750}, None, "preempted"),
        (RECOVERED | {"recovery_count": 2}, None, "preempted"),
        (exited([137]) | {"metadata": replace(FIRST, max_tries=0).to_metadata()}, None, None),  # before a clear
    ],
)
def test_the_cause_comes_from_the_job_table(ending, last_event, cause):
    earlier = row(**{"job_name": FIRST.job_name(), "metadata": FIRST.to_metadata()} | ending)
    events = [{"new_status": status} for status in ("CANCELLED", "CANCELLING", last_event) if last_event]
    log = f"{START}ERROR: Job 1 failed with return code list: [137]\n"
    server = Scripted({"/jobs/queue/v2": table(earlier), "/jobs/events": events, "/jobs/logs": log})
    tries = EarlierTries(
        ManagedBackend(server.client()), None, replace(FIRST, try_number=2), Limits(max_recoveries=1), 600
    )
    adjusted = run(tries.adjust(plan(fallbacks=EVERY_CAUSE, max_recoveries=1)))
    assert adjusted.spec.tasks[0]["envs"].get("CAUSE") == cause


def retry(server, **limits):
    meter = meter_of(ManagedBackend(server.client()), server.routes.get("prices"))
    return EarlierTries(meter.jobs, meter, replace(FIRST, try_number=2), Limits(**limits), None)


def test_a_cost_report_that_is_down_does_not_stop_a_try_that_has_its_job():
    server = Scripted({"/jobs/queue/v2": table(row("FAILED", job_name=FIRST.job_name(), metadata=FIRST.to_metadata()))})
    server.direct["/cost_report"] = lambda request: httpx.Response(503)
    assert run(retry(server, max_cost=5).spent(JobHandle([8], "train", 1.0))) == 0


def test_what_may_have_been_a_wait_to_recover_does_not_use_up_the_money():
    times = {"last_recovered_at": 2500.0, "end_at": 31_900.0, "job_duration": 30_600, "recovery_count": 1}
    earlier = row("CANCELLED", job_name=FIRST.job_name(), metadata=FIRST.to_metadata(), resources="1x[H100:8]", **times)
    server = Scripted({"/jobs/queue/v2": table(earlier), "/cost_report": [], "prices": {"H100": 9}})
    assert run(retry(server, max_cost=100).spent(JobHandle([8], "train", 1.0))) == 1200 * 72 / 3600
