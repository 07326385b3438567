"""How a function's end is read, and how its values go through the store and XCom."""

import json
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pyarrow
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyError, SkyJobFailedError
from airflow_sky.remote.columns import in_arrows_memory
from airflow_sky.runtime.xcom_value import Value, passed_on
from tests.support.functions import conclude, pulled, stored


@pytest.fixture
def returning(parse):
    def returning(expression, options="", call="job()"):
        imports = "import os, sys, threading, numpy as np, pandas as pd"
        return parse(f"\n{imports}\n@task.sky({options})\ndef job(x=None):\n return {expression}", call=call)

    return returning


@pytest.mark.parametrize(
    ("expression", "cause", "shown"),
    [
        ("{'loss': 0.25, 'a': [threading.Lock()]}", r"value\['a'\]\[0\] is of type _thread.lock", "'loss': 0.25"),
        ("[0.25, 'x' * 2**20]", "over 1 MB, which needs the connection's extra `store`", "returned: [0.25, <a str>]"),
        ("[0.25, (a := []), a.append(a)]", "nested more than|holds itself", "returned: [0.25"),
        ("sys.exit(0)", "without returning", ""),
        ("os._exit(0)", "without returning", ""),
    ],
)
def test_no_value_is_never_taken_for_none(node, returning, expression, cause, shown):
    with pytest.raises(AirflowFailException, match=cause):
        node.run(returning(expression))
    assert shown in node.output


def test_a_printed_result_is_not_the_return_value(node, returning):
    assert node.run(returning("print('::sky-result::1')")) is None


def test_an_exit_code_passes(node, returning):
    with pytest.raises(SkyJobFailedError):
        node.run(returning("sys.exit(99)"))
    assert node.done.returncode == 99


def test_a_value_that_changed_or_does_not_split(node, returning):
    task = returning("'abc'")
    assert node.run(task) == "abc"
    with pytest.raises(AirflowFailException, match="multiple_outputs needs a dict"):
        conclude(returning("'abc'", "multiple_outputs=True"), node.done)
    node.done.stdout = node.done.stdout.replace("abc", "a.bc")
    with pytest.raises(AirflowFailException, match="other output"):
        conclude(task, node.done)


def test_the_reply_of_a_job_of_the_first_release_is_read(returning):
    value = {"$sky": ["set", [1]], "n": [1, None]}
    reply = {"function": 1, "returned": value, "checksum": zlib.crc32(json.dumps(value).encode())}
    done = subprocess.CompletedProcess([], 0, f"::sky-result::{json.dumps(reply)}\n")
    assert pulled(conclude(returning("1"), done)) == value


def test_tables_and_large_values_go_through_the_store_from_job_to_job(node, store, returning, monkeypatch):
    made = "{'table': pd.DataFrame({'a': [1.5, None]}), 'weights': np.arange(500_000.0), 'n': 1}"
    xcom = node.run(returning(made))
    assert max(len(node.done.stdout), len(json.dumps(stored(xcom)))) < 3000
    files = sorted(store.rglob("_return_value/*"), key=lambda it: it.stat().st_size)
    assert [it.read_bytes()[:4] for it in files] == [b"PAR1", b"\x93NUM"]
    pd.testing.assert_frame_equal(pulled(xcom)["table"], pd.DataFrame({"a": [1.5, None]}))
    np.testing.assert_array_equal(pulled(xcom)["weights"], np.arange(500_000.0))

    second = returning("[x['table'].shape, float(x['weights'][-1])]")
    with passed_on(), monkeypatch.context() as patch:
        patch.setattr("airflow_sky.functions.value_reader.ValueReader._stored", None)  # the worker reads none of it
        second.op_args = [pulled(xcom)]
        assert node.run(second) == [(2, 1), 499_999.0]

    files[0].write_bytes(b"other")
    with pytest.raises(SkyError, match="is damaged"):
        pulled(xcom)
    files[0].unlink()
    with pytest.raises(SkyError, match="has expired"):
        pulled(xcom)


def test_a_large_argument_goes_through_the_store(node, store, returning):
    task = returning("float(x.sum())", call="job(np.random.default_rng(1).random(400_000))")
    assert node.run(task) == task.op_args[0].sum()
    assert len(node.plan(task).spec.tasks[0]["run"]) < 100_000
    assert list(node.home.rglob("call.zip")) == []


def test_a_large_value_is_split_for_multiple_outputs(node, store, returning):
    value = node.run(returning("{str(n): 'x' * 2000 for n in range(1000)}", "multiple_outputs=True"))
    assert value == {str(n): "x" * 2000 for n in range(1000)}


def test_a_table_needs_no_store_while_it_is_small(node, returning):
    pd.testing.assert_frame_equal(pulled(node.run(returning("pd.DataFrame({'a': [1]})"))), pd.DataFrame({"a": [1]}))


def test_arrow_is_given_no_memory_of_pythons_that_its_threads_could_free_at_exit():
    content = bytes(range(100))
    held = sys.getrefcount(content)
    file = in_arrows_memory(pyarrow, content)
    assert (sys.getrefcount(content), file.read()) == (held, bytes(range(100)))


def test_no_secret_enters_the_store(node, store, returning, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "planted-in-a-value")
    task = returning("[os.environ['KEY']] * 100_000", "secrets={'KEY': '{{ var.value.key }}'}")
    with pytest.raises(AirflowFailException, match="holds a secret"):
        node.run(task)
    assert not [it for it in store.rglob("*") if it.is_file() and b"planted" in it.read_bytes()]


@pytest.mark.parametrize("module", ["this", "subprocess"])
def test_a_reply_cannot_have_airflow_import_or_call_anything(module, tmp_path):
    sys.modules.pop("this", None)
    call = ["touch", str(tmp_path / "called")]
    nodes = ["import", module, "run", []], ["copy", {"$sky": ["import", module, "run", []]}, [call], None, [], []]
    for node in nodes:
        with pytest.raises(Exception, match=node[0]):
            Value.deserialize(json.dumps({"value": {"$sky": node}, "credentials": {}}), 1)
    assert ("this" in sys.modules, list(tmp_path.iterdir())) == (False, [])


def test_a_secret_does_not_pass_as_bytes_or_as_a_large_argument(node, returning, monkeypatch, request):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "planted-in-a-value")
    options = "secrets={'KEY': '{{ var.value.key }}'}"
    with pytest.raises(AirflowFailException, match="holds a secret"):
        node.run(returning("np.array([os.environb[b'KEY']])", options))
    with pytest.raises(AirflowFailException, match="holds a secret"):
        node.run(returning("pd.DataFrame({'a': [os.environ['KEY'][:-1], os.environ['KEY'], 'z']})", options))
    request.getfixturevalue("store")
    with pytest.raises(SkyError, match="argument 1 holds a secret"):
        node.plan(returning("1", options, "job(['planted-in-a-value', os.urandom(2**21)])"))
