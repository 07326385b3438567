"""The XComs of a job's task: its summary, its place in a list, and a result that is unknown."""

import dataclasses
import datetime
import itertools
import json

import pytest
from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.errors import SkyError
from airflow_sky.jobs.logs.result import Results
from airflow_sky.operators import SkyJobOperator
from airflow_sky.runtime.placeholders import Nothing
from tests.support import tasks
from tests.support.functions import pulled, stored
from tests.support.virtual_time import Recorder

SHAPE = {"map_index": -1, "arguments": {}, "result": None, "outputs": {}, "cost": None, "cached": False}
SHAPE |= {"cost_is_estimate": False, "fallback": None, "metrics": {}, "stopped": None}


@pytest.fixture(autouse=True)
def _xcoms(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)


def xcoms_of(operator, index=-1, raises=(), **where):
    """Run a task as Airflow does, and return what it has pushed, as the next task would get it."""
    where = {"run_id": "run", "map_index": index, **where}
    tasks.pushed.pop(where["run_id"], None)
    context = tasks.context(**where) | {"dag": operator.dag}
    context["dag_run"].conf = {}
    context["task"] = operator = operator.prepare_for_execution()
    operator.render_template_fields(context)
    try:
        tasks.execute(Recorder()(context["task"]), **where)
    except raises:
        pass
    else:
        assert not raises
    return tasks.pushed[where["run_id"]]


def both_kinds(**options):
    @task.sky(task_id="task", dag=DAG("dag"), **options)
    def function():
        pass

    return SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", **options), function().operator


def test_an_operator_and_a_function_have_the_same_summary(sky_fake):
    sky_fake.script("task", result={"loss": 1})
    for operator in both_kinds(outputs={"model": "~/m"}, cache="v1"):
        first, second = (xcoms_of(operator, run_id=it) for it in ("first", "second"))
        expected = SHAPE | {"status": "SUCCEEDED", "result": {"loss": 1}, "outputs": {"model": first["outputs.model"]}}
        assert (first["summary"], second["summary"]) == (expected, expected | {"cached": True, "cost": 0})
    assert (first["status"], first["cached"], "cost" in first, second["cost"]) == ("SUCCEEDED", False, True, 0)


@pytest.mark.parametrize(
    ("script", "options", "raises", "status"),
    [
        ({"exit_code": 3, "result": 1}, {}, SkyError, "FAILED"),
        ({"status": "FAILED_SETUP"}, {}, SkyError, "FAILED_SETUP"),
        ({"exit_code": 99}, {"skip_on_exit_code": 99}, AirflowSkipException, "SKIPPED"),
        (None, {"num_nodes": "many"}, AirflowFailException, "FAILED"),
    ],
)
def test_a_task_that_fails_or_is_skipped_has_one_too(sky_fake, script, options, raises, status):
    if script:
        sky_fake.script("task", **script)
    for operator in both_kinds(**options):
        assert xcoms_of(operator, raises=raises, run_id=type(operator).__name__)["summary"] == SHAPE | {
            "status": status
        }


def test_a_job_that_succeeds_does_not_make_its_failed_tasks_summary_say_so():
    operator = SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", expect_result=True)
    assert xcoms_of(operator, raises=AirflowFailException)["summary"]["status"] == "FAILED"


def test_the_arguments_are_what_the_task_was_mapped_over():
    day = datetime.date(2026, 1, 2)
    with DAG("dag"):
        envs, secrets = [{"DAY": day, "TOKENIZER": "bpe", "DB_PASSWORD": "planted"}], [{"KEY": "a-planted-secret"}]
        operator = SkyJobOperator.partial(task_id="task", spec="run: a").expand(envs=envs, secrets=secrets)
    with DAG("dag"):
        sky = task.sky(task_id="task")

        def trial(fixed, rate, day, shape):
            pass

        function = sky(trial).partial(fixed=1).expand_kwargs([{}, {"rate": 0.5, "day": day, "shape": (1, 2)}]).operator
    with DAG("dag") as dag:
        task_group(group_id="g", prefix_group_id=False)(lambda rate: sky(trial)(1, rate, 2, 3)).expand(rate=[1, 2])

    def arguments(operator, index):
        return pulled(xcoms_of(operator, index, run_id=str(id(operator)))["summary"])["arguments"]

    envs = {"DAY": "2026-01-02", "TOKENIZER": "bpe", "DB_PASSWORD": "***"}
    assert arguments(operator, 0) == {"envs": envs, "secrets": "***"}
    assert arguments(function, 1) == {"rate": 0.5, "day": day, "shape": (1, 2)}
    assert arguments(dag.get_task("task"), 1) == {"rate": 2}


@pytest.mark.parametrize("exit_code", [0, 1])
@pytest.mark.parametrize("takes_none", [True, False])
def test_a_mapped_task_keeps_its_place_in_each_list_that_is_read(sky_fake, monkeypatch, exit_code, takes_none):
    monkeypatch.setattr("airflow_sky.operators._xcoms.XCOMS_TAKE_NONE", takes_none)
    sky_fake.script("task", exit_code=exit_code)
    with DAG("dag"):

        @task.sky(task_id="task", outputs={"model": "~/m"}, multiple_outputs=True)
        def trial(rate):
            pass

        trials = trial.expand(rate=[1, 2])
        task(lambda a, b: None, task_id="plain")([trials], b={"b": trials["cost"]})
        task(lambda a, b: None, task_id="mapped").partial(a=trials["outputs.model"]).expand(b=[1])
    found = xcoms_of(trials.operator, 0, raises=SkyError if exit_code else ())
    assert [pulled(found[key]) is None for key in ("return_value", "cost", "outputs.model")] == [True, True, exit_code]
    assert isinstance(found["cost"], Nothing) != takes_none


def test_whatever_reads_an_unknown_result_fails(monkeypatch):
    monkeypatch.setattr("airflow_sky.jobs.logs.result.ResultCollector.results", lambda *_: Results(unread=True))
    found = xcoms_of(SkyJobOperator(task_id="task", dag=DAG("dag"), spec="run: a"))
    assert (found["summary"]["status"], "result" in found["summary"]) == ("SUCCEEDED", False)
    for key in ("result", "results"):
        assert "UnknownResult" in json.dumps(stored(found[key]))
        with pytest.raises(AirflowFailException, match="The result of task task is unknown"):
            pulled(found[key])


@pytest.mark.parametrize(
    ("first", "second", "launches"),
    [
        ({"envs": {"A": 1, "B": 2}}, {"envs": {"B": "2", "A": 1}}, 1),
        ({"envs": {"A": "{{ params.start_date }}"}, "params": {"start_date": 1}}, {"params": {"start_date": 2}}, 2),
        ({"envs": {"A": "try {{ ti.try_number }}"}}, {}, 1),
        ({"envs": {"A": "try {{ ti['try_' ~ 'number'] }}"}}, {}, 1),
        ({"envs": {"A": "try {{ counted() }}"}}, {}, 1),
        (
            {"envs": {"A": "{{ ti.try_number }}", "MODEL": "7b"}},
            {"envs": {"A": "{{ ti.try_number }}", "MODEL": "70b"}},
            2,
        ),
        ({"envs": {"A": 1}}, {"envs": {"A": 1, "NEW": 2}, "spec": "run: echo {{ ti.try_number }}"}, 1),
        ({"inputs": {"~/in": "s3://a/first"}}, {"inputs": {"~/in": "s3://a/second"}}, 2),
        ({}, {"outputs": {"model": "~/m"}}, 2),
        ({}, {"num_jobs": 2}, 2),
        ({}, {"spec": "run: b", "sky_resources": {"cpus": 2}}, 1),
    ],
)
def test_a_retry_replaces_a_live_job_only_if_that_was_given_something_else(sky_fake, first, second, launches):
    sky_fake.script("task", status="RUNNING")
    counted = itertools.count().__next__
    for number, options in enumerate((first, first | second), 1):
        options = {"spec": "run: a", "wait_for_completion": False, "retries": 1} | options
        operator = SkyJobOperator(task_id="task", dag=DAG("dag", user_defined_macros={"counted": counted}), **options)
        where = {"run_id": "run", "try_number": number, "max_tries": 1}
        operator.render_template_fields(tasks.context(**where) | {"params": options.get("params")})
        tasks.execute(Recorder()(operator), **where)
    live = [it["status"] for it in operator.hook.queue()["jobs"] if it["status"] == "RUNNING"]
    assert (len(sky_fake.launches), len(live)) == (launches, second.get("num_jobs", 1))


@dataclasses.dataclass
class Settings:
    rate: float


def same(value):
    return value


def plain(settings, note):
    return settings.rate


def edited(settings, note):
    return same(settings.rate)


@pytest.mark.parametrize(("function", "rate", "launches"), [(edited, 1, 1), (plain, 2, 2)])
def test_a_retry_replaces_a_functions_job_for_an_argument_and_not_for_its_code(sky_fake, function, rate, launches):
    sky_fake.script("task", status="RUNNING")
    for number, (code, settings) in enumerate([(plain, Settings(1)), (function, Settings(rate))], 1):
        sky = task.sky(task_id="task", dag=DAG("dag"), retries=1, wait_for_completion=False)
        operator = sky(code)(settings, note="{{ ti.try_number }}").operator
        where = {"run_id": "run", "try_number": number, "max_tries": 1}
        operator.render_template_fields(tasks.context(**where))
        tasks.execute(Recorder()(operator), **where)
    assert len(sky_fake.launches) == launches
