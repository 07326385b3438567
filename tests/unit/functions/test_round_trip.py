"""A value arrives equal, on each of its ways, or the task fails and names the part."""

import collections
import dataclasses
import datetime as dt
import importlib
import io
import json
import re
import sys
import time
import tracemalloc
from collections.abc import Mapping
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from airflow.sdk.definitions.mappedoperator import is_mappable_value
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.compat import allow_in_xcom
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.functions.value_reader import ValueReader
from airflow_sky.functions.xcom import for_xcom
from airflow_sky.remote.decoding import Decoder
from airflow_sky.remote.encoding import Encoder, Uncarriable
from airflow_sky.remote.sameness import is_same
from airflow_sky.runtime.xcom_value import Value, passed_on
from tests.support import functions
from tests.support.functions import pulled, stored
from tests.unit.functions.random_values import drawn, portrait

pytestmark = pytest.mark.filterwarnings("ignore")
OF_0_2_0 = json.loads((functions.BUNDLE.parent / "values_0.2.0.json").read_text())
ECHO = "\n@task.sky\ndef job(x=None):\n return x"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return functions.image(tmp_path_factory.mktemp("image"), (*functions.LIBRARIES, "pytz"))


@pytest.fixture(autouse=True)
def readable():
    allow_in_xcom(Value)


def written(value):
    return json.loads(json.dumps(Encoder().encode(value), allow_nan=False))


def through_xcom(node):
    return pulled(for_xcom(ValueReader({}, lambda part: Value(part, {})).decode(node), {}))


@pytest.mark.parametrize("seeds", [range(700), pytest.param(range(700, 12_000), marks=pytest.mark.full)], ids=str)
def test_a_drawn_value_is_read_back_equal_and_so_is_its_xcom(seeds):
    for seed in seeds:
        expected, node = portrait(value := drawn(seed)), written(value)
        assert portrait(Decoder().decode(node)) == expected, seed
        assert portrait(through_xcom(node)) == expected, seed
        assert portrait(value) == expected, seed


@pytest.mark.parametrize("has_store", [False, True])
def test_drawn_values_go_to_a_job_and_back_and_on_to_the_next(node, parse, request, has_store):
    if has_store:
        request.getfixturevalue("store")
    values = {seed: drawn(seed) for seed in range(20_000 + 100 * has_store, 20_100 + 100 * has_store)}
    task, argument = parse(ECHO), values
    for _ in range(2):
        task.op_args = [argument]
        xcom = node.run(task)
        for seed, value in pulled(xcom).items():
            assert portrait(value) == portrait(values[seed]), seed
        with passed_on():
            argument = pulled(xcom)
        assert list(argument) == list(values)


def test_rendering_keeps_the_type_of_an_argument_that_holds_no_template(node, parse):
    groups = collections.defaultdict(list, a=[np.ones(2), {"b": {1}}])
    given = [collections.Counter("aab"), groups, collections.OrderedDict(at=["{{ run_id }}"])]
    (task := parse(ECHO)).op_args = [given]
    task.render_template_fields(functions.context() | {"run_id": "monday"})
    arrived = pulled(node.run(task))
    assert list(map(repr, arrived)) == [repr(given[0]), repr(groups), "{'at': ['monday']}"]


def test_values_that_differ_are_never_taken_for_the_same():
    by_type = collections.defaultdict(list)
    for seed in range(600):
        by_type[type(value := drawn(seed))].append((seed, value, portrait(value)))
    pairs = [(one, other) for each in by_type.values() for at, one in enumerate(each) for other in each[:at]]
    assert [(one[0], other[0]) for one, other in pairs if one[2] != other[2] and is_same(one[1], other[1])] == []
    assert len(pairs) > 1000


def test_a_stored_table_is_parquet_with_every_column_that_parquet_keeps(node, store, parse):
    frame = pd.DataFrame({"n": [1, 2], "text": pd.Series(["a", np.nan], dtype=object), "bin": pd.cut([1, 2], 2)})
    (task := parse(ECHO)).op_args = [frame := frame.set_axis(pd.Index(["x", "y"], name="row"))]
    pd.testing.assert_frame_equal(pulled(node.run(task)), frame)
    [file] = store.rglob("_return_value/*")
    pd.testing.assert_frame_equal(
        pd.read_parquet(io.BytesIO(file.read_bytes())), frame[["n", "text"]], check_dtype=False
    )


def test_a_table_that_has_arrived_can_be_changed():
    columns = {
        "n": [1.0, 2],
        "gaps": pd.array([1, 2]),
        "day": pd.to_datetime([0, 1], utc=True),
        "kind": pd.Categorical([1, 2]),
    }
    frame = Decoder().decode(written(pd.DataFrame({**columns, "row": list(np.eye(2))})))
    for name in columns:
        frame.loc[0, name] = frame.loc[1, name]
        assert frame[name].nunique() == 1
    frame.loc[0, "row"][0] = 3
    assert frame.row[0].tolist() == [3, 0]


class Summers(dt.tzinfo):
    def utcoffset(self, moment):
        return dt.timedelta(hours=2 if moment and moment.month == 7 else 1)

    def tzname(self, moment):
        return "Mine"

    dst = utcoffset


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ([dt.datetime(2026, 1, 1, tzinfo=Summers())], r"x\[0\].tzinfo is of type .*Summers"),
        (dt.time(1, tzinfo=dateutil.tz.tzstr("EST5EDT")), r"x.tzinfo is of type .*tzstr"),
        (pd.DataFrame({"a": [1, time]}), r"x\['a'\].flat\[1\] is of type module"),
        (pd.Series([1], pd.Index([2], name=time)), r"x.index\['names'\]\[0\] is of type module"),
        (collections.OrderedDict(a=time), r"x\['a'\] is of type module"),
    ],
    ids=lambda it: type(it).__name__,
)
def test_what_cannot_arrive_equal_is_named(value, named):
    with pytest.raises(Uncarriable) as caught:
        written(value)
    assert re.fullmatch(named, caught.value.of("x"))


def test_subclasses_keep_their_class_and_attributes(node, parse):
    task = parse(
        """
        import collections, dataclasses, datetime, time, numpy as np, pandas as pd
        class Table(pd.DataFrame): pass
        class Tagged(np.ndarray): unit = None
        class Day(datetime.datetime): __slots__ = ("unit",)
        class Name(str): pass
        class Options(dict): pass
        @dataclasses.dataclass
        class Fit: unit = None
        def made():
            values = [Table({"a": [1]}), np.ones(2).view(Tagged), Day(2026, 1, 2, fold=1)]
            values += [Name("a"), Options(a=1), Fit()]
            for value in values:
                object.__setattr__(value, "unit", "m")
            return values
        @task.sky
        def job(x):
            return x, made(), time.gmtime(0), collections.defaultdict(lambda: 1, a=2)
        """,
        call="job(made())",
    )
    echoed, own, *plain = pulled(node.run(task))
    for values in (echoed, own):
        assert [(type(it), repr(it), it.unit) for it in values] == [(type(it), repr(it), "m") for it in task.op_args[0]]
    assert plain == [time.gmtime(0), {"a": 2}]


@dataclasses.dataclass
class Tree:
    children: list
    unit = "m"


def test_an_attribute_that_is_no_field_stays_behind_only_if_no_default_would_stand_for_it():
    root = Tree([Tree([]) for _ in range(20)])
    for child in root.children:
        child.parent, child.depth = root, 1
    built = Decoder().decode(written(root))
    assert (built, vars(built.children[0])) == (root, {"children": [], "depth": 1})
    root.unit = time
    with pytest.raises(Uncarriable, match="is of type module"):
        written(root)


# XCom


@dataclasses.dataclass
class Scaled:
    size: object

    def __post_init__(self):
        self.size = self.size * 2 if isinstance(self.size, int) else self.size


def test_airflows_own_form_is_used_only_where_it_is_exact():
    allow_in_xcom(Scaled)
    exact = [dt.datetime(2026, 1, 2, tzinfo=it) for it in (dt.timezone.utc, ZoneInfo("Europe/Paris"))]
    exact += [dt.date(2026, 1, 2), np.float64(0.5), pd.DataFrame({"a": [1]}), {"a": (1, {2})}, Scaled("a"), 1e22]
    assert "xcom_value" not in json.dumps(stored(for_xcom(exact[:4] + exact[5:], {})))
    assert "xcom_value" not in json.dumps(stored(for_xcom(Value(written(exact[4]), {}), {})))
    for value in (Scaled(1), Scaled(Scaled("a")), 1e23):
        assert stored(xcom := for_xcom(value, {}))["__classname__"] == "airflow_sky.runtime.xcom_value.Value"
        assert pulled(xcom) == value


@pytest.mark.parametrize("source", ["{1: 'a', (2,): np.ones(1)}", "Counter('aab')", "Pair(1, np.ones(1))", "range(2)"])
def test_airflow_can_map_over_a_collection_that_xcom_lacks(node, parse, source):
    start = "\nimport numpy as np\nfrom collections import Counter, namedtuple\nPair = namedtuple('Pair', 'a b')"
    task = parse(f"{start}\n@task.sky\ndef job():\n return {source}")
    xcom = node.run(task)
    assert (is_mappable_value(xcom), len(xcom)) == (True, 2)
    assert portrait(pulled(xcom)) == portrait(task.python_callable())


def test_multiple_outputs_are_named_by_their_keys_as_text(node, parse):
    (task := parse(ECHO.replace("task.sky", "task.sky(multiple_outputs=True)"))).op_args = [{1: {2: 3}, "b": b"x"}]
    assert isinstance(xcom := node.run(task), Mapping)
    assert {key: pulled(it) for key, it in xcom.items()} == {"1": {2: 3}, "b": b"x"}
    assert pulled(xcom) == task.op_args[0]
    task.op_args = [{1: "a", "1": "b"}]
    with pytest.raises(AirflowFailException, match="two keys that are both '1' as text"):
        node.run(task)


# Classes and libraries that one side lacks


def test_a_class_that_only_jobs_have_reaches_the_next_job_and_is_never_taken_for_other_data(node, parse):
    (node.home / "workdir" / "theirs.py").write_text(
        "import collections, enum\nSplit = enum.Enum('Split', 'TRAIN')\nLevel = enum.IntEnum('Level', 'LOW')\n"
        "Output = collections.namedtuple('Output', 'loss')\nclass Version(str): pass"
    )
    task = parse(
        """
        @task.sky(multiple_outputs=False)
        def job(x=None):
            import theirs
            if x:
                return x["split"] is theirs.Split.TRAIN, [type(it) in vars(theirs).values() for it in x["equal"]]
            return {"split": theirs.Split.TRAIN, "equal": [theirs.Output(1), theirs.Level.LOW, theirs.Version("2")]}
        """
    )
    xcom = node.run(task)
    with pytest.raises(SkyError, match=r"worker needs the class theirs\.Split"):
        pulled(xcom)
    assert (pulled(xcom["equal"]), pulled(xcom["equal"])[0].loss) == ([(1,), 1, "2"], 1)
    with passed_on():
        task.op_args = [pulled(xcom)]
    assert node.run(task) == (True, [True] * 3)


def test_the_dag_files_classes_are_found_inside_what_is_stored(node, store, parse):
    task = parse(
        """
        import dataclasses, numpy as np
        @dataclasses.dataclass
        class Row:
            text: str
        @task.sky
        def job():
            return {"many": [Row("x" * 2000)] * 600, "cells": np.array([Row("a")])}
        @task.sky
        def second(rows):
            return rows["many"][0].text[:1], repr(rows["cells"][0])
        """,
        call="second(job())",
    )
    xcom, row = node.run(task), task.python_callable.__globals__["Row"]
    assert len(json.dumps(stored(xcom))) < 3000
    assert (pulled(xcom)["many"], pulled(xcom)["cells"].tolist()) == ([row("x" * 2000)] * 600, [row("a")])
    with passed_on():
        (second := task.dag.get_task("second")).op_args = [pulled(xcom)]
    assert node.run(second) == ("x", "Row(text='a')")


def test_without_its_library_a_value_is_built_only_if_it_stays_equal(monkeypatch):
    equal = [pd.Timestamp("2026-01-02", tz="Asia/Tokyo"), pd.Timedelta(days=1), np.float32(0.1), np.str_("a")]
    others = [pd.Timestamp(1), pd.Timedelta(1), np.datetime64(1, "ns"), pd.NA, np.ones(1)]
    equal_node, other_nodes = written(equal), written(others)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "numpy", None)
        patch.setitem(sys.modules, "pandas", None)
        built = ValueReader({}).decode(equal_node)
        left = ValueReader({}, lambda part: Value(part, {})).decode(other_nodes)
        for value in left:
            with pytest.raises(SkyError, match=r"worker needs (numpy|pandas)"):
                pulled(value)
    assert (built, list(map(type, built))) == (equal, [dt.datetime, dt.timedelta, float, str])
    assert portrait(pulled(left)) == portrait(others)


# Sizes


@pytest.mark.parametrize(
    "make",
    [lambda n: np.zeros(n, "u1"), lambda n: pd.DataFrame({"a": np.zeros(n, "u1")}, copy=False), bytes],
    ids=["array", "frame", "bytes"],
)
def test_an_argument_of_over_a_gigabyte_is_refused_before_it_is_copied(node, parse, make):
    (task := parse(ECHO)).op_args = [{"rows": make(1_100_000_000)}]
    tracemalloc.start()
    try:
        with pytest.raises(SkyConfigError, match=r"its argument x\['rows'\] takes .* over 1 GB"):
            node.plan(task)
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()


def test_the_limit_is_on_all_values_together():
    encoder = Encoder(room=1000)
    encoder.encode("x" * 600)
    with pytest.raises(Uncarriable, match="over 1 GB"):
        encoder.encode(b"\xff" * 350)


# What earlier releases wrote


@pytest.mark.parametrize(("source", "node"), OF_0_2_0.items(), ids=range(len(OF_0_2_0)))
def test_an_xcom_or_a_reply_of_0_2_0_is_read(source, node):
    names = {it: importlib.import_module(it) for it in ("decimal", "difflib", "http", "pathlib", "pendulum", "uuid")}
    expected = portrait(eval(source, names | {"dt": dt, "np": np, "pd": pd, "ZoneInfo": ZoneInfo}))
    assert portrait(Value.deserialize(json.dumps({"value": node, "credentials": {}}), 1)) == expected
    assert portrait(through_xcom(node)) == expected


def test_an_xcom_of_0_2_0_does_without_the_dag_files_class_as_it_did():
    row = '{"$sky": ["record", {"$sky": ["class", "airflow_sky_function", "Row"]}, [["n", 1]]]}'
    file = json.dumps({"$sky": ["json", {"$sky": ["utf-8", f"[{row}]"]}, [["digest", "s3://bucket/part"]]]})
    assert Value.deserialize(f'{{"value": {file}, "credentials": {{}}}}', 1) == [{"n": 1}]
