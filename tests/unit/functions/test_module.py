"""A DAG file is a real module in the job too: it has its name, its source, and the names that code looks up in it."""

import pickle
import shutil

import pytest

from airflow_sky.errors import SkyJobFailedError
from tests.support import functions
from tests.support.functions import described, pulled

FILE = '''\
"""Trains a model."""
import dataclasses, functools, inspect, os, pickle, sys, typing
from fractions import Fraction
from pathlib import Path
import psutil, pydantic
from airflow.sdk import DAG, Variable, task

RATE, API_KEY = 0.5, "planted"
def halve(x): return x * RATE
def bucket(): return Variable.get("bucket")
def logged(function):
    return functools.wraps(function)(lambda *given: function(*given))
@logged
def scaled(x: Fraction, by: "Later" = RATE) -> typing.Optional[int]: pass
def typed(x: int, process: psutil.Process, by=RATE): pass
@dataclasses.dataclass
class Model:
    """Predicts."""
    step: object = None
    def predict(self, x: Fraction):
        return self.step(x) + RATE  # and a comment
class Later: pass
class Database:
    PASSWORD = "planted"
if not RATE:
    pass
else:
    def make():
        class Inner:
            SIZE = RATE * 2
        return Inner
INNER = make()
with DAG("dag") as dag:
    @task.sky(secrets={{"A": "planted"}} if not RATE else None)
    def job(path=None):
        {body}
    @task.sky
    def save(path):
        Path(path).write_bytes(pickle.dumps(Model(halve)))
    job({path!r}), save({path!r})
'''
LOAD = "return pickle.loads(Path(path).read_bytes()).predict(3)"


@pytest.fixture
def tasks(dags, tmp_path):
    def tasks(body, name="train.py"):
        functions.write(dags, {name: FILE.format(body=body, path=str(tmp_path / "model.pkl"))})
        return functions.load(dags / name).dag.task_dict

    return tasks


@pytest.mark.parametrize(
    "body",
    [
        "return [__name__, Path(__file__).name, __doc__, Model.__module__, Model.__doc__, repr(Model)]",
        "return [inspect.getsourcelines(it) for it in (Model, Model.predict, halve, typed, INNER)]",
        "return [inspect.getfile(it) == __file__ and os.path.isfile(__file__) for it in (Model, halve)]",
        "return [inspect.getmodule(Model) is sys.modules[Model.__module__], inspect.getmodule(halve).RATE]",
        "return [str(typing.get_type_hints(it)) for it in (scaled, Model.predict)]",
        "return str(pydantic.validate_call(Model.predict)(Model(abs), '1/2'))",
        "return [globals()['hal' + 've'](2), globals().get('RA' + 'TE', 1), globals().get('ABSENT', 1)]",
        "return [getattr(sys.modules[__name__], it, None) is None for it in ('Later', 'Absent')]",
        "return [eval('halve(RATE)'), [name for name, it in globals().items() if it is Later]]",
        "return [name for name, it in globals().items() if name[0] in 'LMRh' and isinstance(it, type)]",
    ],
)
def test_the_same_answer(node, tasks, body):
    job = tasks(body)["job"]
    assert described(pulled(node.run(job))) == described(job.python_callable())


def test_a_library_finds_annotations_that_the_file_never_reads(node, parse):
    source = """
        import psutil
        from fractions import Fraction
        from reader import kinds
        def helper(a: int, b: Fraction, c: "int", d: psutil.Process): pass
        @task.sky
        def job(): return kinds(helper)
    """
    files = {"reader.py": "def kinds(function): return list(map(repr, function.__annotations__.values()))"}
    found = ["<class 'int'>", "<class 'fractions.Fraction'>", "'int'", "'psutil.Process'"]  # the job has no psutil
    assert node.run(parse(source, files=files)) == found


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('return f\'{globals()["API_" + "KEY"]}\'', "API_KEY was not sent to the job"),
        ("try: return globals()['buc' + 'ket']()\n        except Exception: return 1", "Variable was not sent"),
        ("return globals()['buc' + 'ket']()", "Variable was not sent to the job"),
        ("return [isinstance(it, type) for it in globals().values()]", "Database was not sent"),
        ("return eval('psutil.cpu_count()')", "No module named 'psutil'"),
        ("return getattr(__import__(str(__name__)), 'RA' + 'TE', 1)", "RATE of .*train.py was not sent"),
        ("return len(Path(__file__).read_text())", "reads .*/train.py, which was not sent"),
    ],
)
def test_what_has_stayed_behind_fails_by_name(node, tasks, body, cause):
    with pytest.raises(SkyJobFailedError, match=cause):
        node.run(job := tasks(body)["job"])
    assert "planted" not in node.plan(job).spec.function.call


def test_a_pickle_passes_between_jobs_and_plain_tasks(node, tasks, tmp_path):
    found = tasks(LOAD)
    node.run(found["save"])
    assert node.run(found["job"]) == pickle.loads((tmp_path / "model.pkl").read_bytes()).predict(3) == 2
    found["save"].python_callable(tmp_path / "model.pkl")
    assert node.run(found["job"]) == 2


def test_a_pickle_comes_from_another_checkout_but_not_from_another_file(node, tasks):
    node.run(tasks(LOAD)["save"])
    assert node.run(tasks(LOAD)["job"]) == 2
    for name in ("other.py", "team/train.py"):
        job = tasks(LOAD, name)["job"]
        job.dag.relative_fileloc = name
        with pytest.raises(SkyJobFailedError, match="No module named 'unusual_prefix"):
            node.run(job)


def test_a_returned_instance_is_read_in_another_checkout(node, tasks):
    node.run(tasks("return [Model(1)]")["job"])
    other = tasks("return [Model(1)]")["job"]
    assert functions.conclude(other, node.done) == other.python_callable()


def test_a_function_of_a_local_module_keeps_that_name_in_a_new_process(node, parse):
    module = """
        import multiprocessing
        from airflow.sdk import task
        def name(): return __name__
        @task.sky
        def job():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return [pool.apply(name), "steps.train"]
    """
    files = {"steps/__init__.py": "", "steps/train.py": module}
    assert node.run(parse("\nfrom steps.train import job", files=files)) == ["steps.train"] * 2


def test_the_file_hides_no_module_of_its_name(node, tasks):
    (node.home / "workdir/train.py").write_text("OWN = 1")
    assert node.run(tasks("import train; return [train.OWN, inspect.getsource(Later)]")["job"]) == [
        1,
        "class Later: pass\n",
    ]


def test_the_parts_are_the_same_in_another_checkout(node, dags, tmp_path):
    body = "return [eval('__name__'), pickle.loads(path), Path(__file__).exists()]"
    text = FILE.format(body=body, path="").replace(
        "RATE, API", "NAME, HERE = __name__, Path(__file__).parent\nRATE, API"
    )
    functions.write(dags, {"train.py": text})
    shutil.copytree(dags, tmp_path / "other")
    functions.write(dags, {"notes.md": ""})
    first, second = (functions.load(it / "train.py").dag.get_task("job") for it in (dags, tmp_path / "other"))
    assert node.plan(first).spec.function.parts == node.plan(second).spec.function.parts
