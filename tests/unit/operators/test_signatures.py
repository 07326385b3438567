"""The signatures, the docstrings and the template fields of the public classes agree, and editors can read them."""

import inspect
import re

import airflow.sdk
import jedi
import pytest

from airflow_sky import decorators, errors, hooks, operators, sensors, triggers
from airflow_sky.decorators._operator import _SkyDecoratedOperator
from airflow_sky.sandbox import Sandbox
from tests.support import reference
from tests.support.reference import TEMPLATED, arguments, constructor, definition, exported, parse

TASKS = exported(operators, sensors)
METHODS = [method for hook in exported(hooks) for method in reference.methods(hook)]


def name(it):
    return it.__qualname__


def templated(params):
    return {name for name, text in params.items() if text.endswith(TEMPLATED)}


@pytest.mark.parametrize("cls", [*TASKS, *exported(hooks, triggers)], ids=name)
def test_a_class_is_in_a_public_module_documents_each_argument_and_has_an_example_that_runs(cls):
    doc, given = constructor(cls)
    assert not re.search(r"\._", cls.__module__)
    assert parse(cls.__doc__).params.keys() <= given.keys()
    assert templated(doc.params) == set(getattr(cls, "template_fields", ()))
    with airflow.sdk.DAG("example"):
        assert isinstance(eval(doc.example, {cls.__name__: cls}), cls)


@pytest.mark.parametrize("cls", TASKS, ids=name)
@pytest.mark.parametrize("way", ["directly", "in default_args", "mapped"])
def test_each_argument_becomes_an_attribute(cls, way):
    given = {name: {"KEY": name} for name in constructor(cls)[1]}
    with airflow.sdk.DAG("dag"):
        if way == "mapped":
            rest = {name: it for name, it in given.items() if name != "sky_conn_id"}
            task = (
                cls.partial(task_id="task", **rest)
                .expand(sky_conn_id=["a"])
                .unmap({"sky_conn_id": given["sky_conn_id"]})
            )
        else:
            task = cls(task_id="task", **(given if way == "directly" else {"default_args": given}))
    assert {name: getattr(task, name) for name in given} == given


@pytest.mark.parametrize("method", METHODS, ids=name)
def test_a_hooks_method_says_what_it_takes_returns_and_raises(method):
    doc = parse(method.__doc__)
    assert list(doc.params) == list(arguments(definition(method)))
    assert bool(doc.returns) == (inspect.signature(method).return_annotation != "None")
    assert set(doc.raises) <= set(errors.__all__)


def test_the_sandbox_documents_each_argument():
    for method in reference.methods(Sandbox):
        assert list(parse(method.__doc__).params) == list(arguments(definition(method)))
    assert list(parse(Sandbox.__doc__).params) == list(arguments(definition(Sandbox.__init__)))


def test_the_decorator_is_declared_with_the_operators_arguments():
    params = constructor(_SkyDecoratedOperator)[0].params
    assert params.keys() > constructor(operators.SkyJobOperator)[1].keys()
    fields = {*_SkyDecoratedOperator.template_fields, "cluster", "idle_minutes"}
    assert templated(params) == fields - {
        "op_args",
        "op_kwargs",
    }
    assert decorators.task is airflow.sdk.task


@pytest.mark.parametrize(
    "typed",
    [
        "from airflow_sky.decorators import task\n@task.sky(sky_",
        "from airflow_sky.operators import SkyJobOperator\nSkyJobOperator(sky_",
    ],
)
def test_an_editor_completes_the_arguments(typed):
    project = jedi.Project(reference.PAGE.parents[2])
    offered = {it.name for it in jedi.Script(typed, project=project).complete()}
    assert offered >= {"sky_resources=", "sky_pool=", "sky_conn_id="}


def test_the_stubs_for_editors_are_as_the_code_has_them():
    assert {path: path.read_text() for path in reference.stubs()} == reference.stubs(), "Run `make reference`."
