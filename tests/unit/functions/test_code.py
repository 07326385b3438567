"""What goes with a function, and what is refused before a launch."""

import shutil
import sys

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.model import same_digest
from tests.support import functions

NEEDS_AIRFLOW = "from airflow.sdk import Variable\ndef bucket():\n    return Variable.get('bucket')\n"


def test_text_stays_text(node, parse):
    typed = "'\"$(exit 3)` \\ \nEND_OF_FILE\n é ✓"
    source = '''
        if True:
            @task.sky
            def job(first: "NotHere", *rest, last=(1, 2)):
                print("no line end", end="")
                return [first, rest, last, """indented, with a string that is not:
        END_OF_FILE
        # and no comment"""]
    '''
    text = "indented, with a string that is not:\nEND_OF_FILE\n# and no comment"
    assert node.run(parse(source, call=f"job({typed!r}, 1e22)")) == [typed, (1e22,), (1, 2), text]


def test_a_function_may_call_itself_replace_stdout_and_import_from_its_workdir(node, parse):
    (node.home / "workdir/in_the_workdir.py").write_text("TWO = 2")
    source = """
        @task.sky
        async def job(n):
            import io, sys, in_the_workdir
            sys.stdout = io.StringIO()
            return in_the_workdir.TWO if n == 0 else n * await job(n - 1)
    """
    assert node.run(parse(source, call="job(3)")) == 12


def test_the_rest_of_the_file_is_not_run(node, parse, dags):
    source = f"""
        import psutil
        with open({str(dags / "parses")!r}, "a") as file:
            file.write("x")
        @task.sky
        def job():
            import importlib.util
            return [importlib.util.find_spec(it) for it in ("airflow", "psutil")]
    """
    assert (node.run(parse(source)), (dags / "parses").read_text()) == ([None, None], "x")


def test_annotations_are_postponed_only_in_a_file_that_says_so(node, dags):
    source = """\
        from __future__ import annotations
        import dataclasses
        from typing import TYPE_CHECKING, ClassVar
        from airflow.sdk import DAG, task
        if TYPE_CHECKING:
            from airflow.sdk import Variable
        @dataclasses.dataclass
        class Settings:
            schema: ClassVar[int] = 1
            rate: float = 0.1
        with DAG("dag") as dag:
            @task.sky(multiple_outputs=False)
            def job(unused: Variable = None):
                return [Settings(0.5).rate, [it.type for it in dataclasses.fields(Settings)]]
            job()
    """
    functions.write(dags, {"dag.py": source})
    assert node.run(functions.load(dags / "dag.py").dag.get_task("job")) == [0.5, ["float"]]


def test_a_zipped_dag_brings_its_modules_data_and_requirements(node, dags, monkeypatch):
    source = """\
        from airflow.sdk import DAG, task
        from zipped_tools import read
        with DAG("dag") as dag:
            @task.sky(include=["zipped_tools/*.csv"], requirements="needs.txt")
            def job():
                return read()
            job()
    """
    files = {
        "zipped_dag.py": source,
        "needs.txt": "-r more.txt",
        "more.txt": "",
        "zipped_tools/__init__.py": "from .files import read",
        "zipped_tools/files.py": "def read(): return open(__file__.replace('files.py', 'a.csv')).read()",
        "zipped_tools/a.csv": "1,2",
    }
    functions.write(dags / "source", files)
    monkeypatch.syspath_prepend(shutil.make_archive(dags / "bundle", "zip", dags / "source"))
    shutil.rmtree(dags / "source")
    assert node.run(__import__("zipped_dag").dag.get_task("job")) == "1,2"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import tools\n@task.sky\ndef job(): return tools.bucket()", r"tools.py, line 1 imports airflow.sdk.Variable"),
        ("@task.sky\ndef job():\n import outer", r"tools.py, line 1 imports airflow.sdk.Variable"),
        ("from airflow.sdk import Variable\n@task.sky\ndef job(): Variable.get('a')", "line 2 imports airflow"),
        ("@task.sky\ndef job(ti):\n ti.xcom_push('a', 1)", "line 4: ti cannot go to a job"),
        ("@task.sky\ndef job(**context):\n return context['conn']", "line 4: conn cannot go to a job"),
        ("d = DAG('other')\n@task.sky\ndef job(): return d.dag_id", "line 4: d is Airflow's own DAG"),
        ("import queue\nq = queue.Queue()\nq.put(1)\n@task.sky\ndef job(): return q.get()", "line 4 may change q"),
        ("@task.sky\ndef job():\n yield 1", "job is a generator"),
        ("job = task.sky(task_id='job')(lambda: 1)", "written with `def`"),
        ("@task.sky(include=['nothing/*'])\ndef job(): pass", "include has 'nothing/\\*', which matches no file"),
        ("@task.sky(include=['../node'])\ndef job(): pass", "outside the DAG's bundle"),
        ("@task.sky(include=3)\ndef job(): pass", "include must be a list"),
        ("@task.sky(python_version=3.10)\ndef job(): pass", "python_version must be text"),
        ("@task.sky(python_version='3.7')\ndef job(): pass", "needs 3.8 or later"),
        ("@task.sky(python_version='3.9')\ndef job():\n match 1:\n  case _: pass", "python_version is 3.9, which"),
        ("@task.sky(requirements=['-r absent.txt'])\ndef job(): pass", "absent.txt"),
        ("@task.sky(requirements='loop.txt')\ndef job(): pass", "loop.txt includes itself"),
        ("@task.sky(index_urls_from_connection_ids=['absent'])\ndef job(): pass", "'absent'"),
        ("X = 'x' * 2**21 + __import__('os').urandom(2**21).hex()\n@task.sky\ndef job(): return X", "`store`"),
    ],
)
def test_what_cannot_work_is_refused_before_a_launch(node, parse, source, cause):
    files = {"tools.py": NEEDS_AIRFLOW, "outer.py": "import tools", "loop.txt": "-r loop.txt"}
    with pytest.raises(SkyConfigError, match=cause):
        node.plan(parse(f"\n{source}", files=files))


def test_a_module_may_import_airflow_where_the_job_never_gets(node, parse):
    tools = """
        def double(x):
            return 2 * x
        def for_the_dag():
            from airflow.sdk import Variable
    """
    source = "\nfrom tools import double\n@task.sky\ndef job(): return double(2)"
    assert node.run(parse(source, files={"tools.py": tools})) == 4


def test_a_task_that_installs_airflow_may_import_it(node, parse):
    source = "\n@task.sky(requirements=['apache-airflow'])\ndef job():\n import tools"
    assert "tools.py" in node.plan(parse(source, files={"tools.py": NEEDS_AIRFLOW})).spec.function.airflow_import


def test_an_argument_that_cannot_go_is_named(node, parse):
    task = parse("\nimport threading\n@task.sky\ndef job(options): pass", call="job({'locks': [threading.Lock()]})")
    with pytest.raises(SkyConfigError, match=r"its argument options\['locks'\]\[0\] is of type _thread.lock"):
        node.plan(task)


def test_what_the_source_does_not_show_fails_by_name_in_the_job(node, parse):
    task = parse("\ndef push(context): context['ti'].xcom_push('a', 1)\n@task.sky\ndef job(**context): push(context)")
    with pytest.raises(Exception, match=r"RuntimeError: ti.xcom_push cannot go to a job"):
        node.run(task)


@pytest.mark.parametrize("text", ["planted-in-a-constant", "//admin:planted1@db", "planted1admin admin"])
def test_a_constant_that_holds_a_secret_is_refused(node, parse, monkeypatch, text):
    from airflow.sdk._shared.secrets_masker import mask_secret

    mask_secret(["planted-in-a-constant", "admin", "planted1"])
    monkeypatch.setenv("KEY", text)
    with pytest.raises(SkyConfigError, match=r"The constant KEY in .* holds a secret") as caught:
        node.plan(parse("\nimport os\nKEY = os.environ['KEY']\n@task.sky\ndef job(): return len(KEY)"))
    assert "planted" not in str(caught.value)


def test_the_digest_follows_the_code_and_not_its_place(node, parse):
    def digest(source="\nimport tools\nN = 2\n@task.sky\ndef job(x): return tools.f(N * x)", body="x", call="job(1)"):
        sys.modules.pop("tools", None)
        task = parse(source, call=call, files={"tools.py": f"def f(x): return {body}"})
        return node.plan(task).spec.digest

    first, source = digest(), digest.__defaults__[0]
    assert same_digest(first, digest(f"\n# moved down{source}"))
    others = (
        digest(source.replace("2", "3")),
        digest(source.replace("*", "+")),
        digest(body="-x"),
        digest(call="job(2)"),
    )
    assert [same_digest(first, it) for it in others] == [False] * 4
    assert same_digest("0123456789ab", first)  # as release 0.1.0 stored it
