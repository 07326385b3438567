"""A function's script, run by bash on this machine, and the reading of what it prints."""

import datetime
import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.decorators._reply import returned
from airflow_sky.errors import SkyConfigError, SkyUnavailableError
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.logs.result import Results
from airflow_sky.spec.function import script
from tests.support.pythons import bare_python, wheel

LIMIT = 3
TICKET = JobHandle([7], "fit", 0)


@pytest.fixture
def shell(tmp_path):
    parsing = threading.Lock()  # Python 3.11's `ast.parse` can fail when two threads are in it

    def shell(function, *args, requirements="", python=sys.executable, **kwargs):
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "AIRFLOW_SKY_PYTHON": str(python)}
        with parsing:
            text = script(function, args, kwargs, requirements).text
        return subprocess.run(["bash", "-e"], input=text, env=env, cwd=tmp_path, capture_output=True, text=True)

    return shell


def results(done):
    texts = [line[14:] for line in done.stdout.split("\n") if line.startswith("::sky-result::")]
    return Results(texts[-1:] or [None])


def value(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return returned(TICKET, results(done), False, False)


def test_text_stays_text(shell):
    def echo(first: "NotHere", *rest, last=(1, 2)) -> datetime.date:  # noqa: F821
        """Indented, with a string that is not:
        END_OF_FILE
        # and no comment"""
        print("no line end", end="")
        return [first, rest, last, echo.__doc__]

    typed = "'\"$(exit 3)` \\ \nEND_OF_FILE\n é ✓"
    assert value(shell(echo, typed, {"a": None}, 1e22)) == [typed, [{"a": None}, 1e22], [1, 2], echo.__doc__]


def test_what_a_function_may_hold(shell, tmp_path):
    (tmp_path / "helpers.py").write_text("TWO = 2")

    async def function(n):
        import dataclasses
        import io
        import sys

        import helpers

        @dataclasses.dataclass
        class Box:
            size: int = 1
            double = size * helpers.TWO

        sys.stdout = io.StringIO()
        return Box.double if n == 0 else n * await function(n - 1)

    assert (value(shell(function, 3)), value(shell(returns_nothing))) == (12, None)


def returns_nothing():
    print("::sky-result::1")


def test_a_traceback_has_the_files_own_lines(shell):
    def fails():
        return {}["missing"]

    done = shell(fails)
    expected = f'File "{__file__}", line {fails.__code__.co_firstlineno + 1}, in fails\n    return {{}}["missing"]\n'
    assert done.returncode == 1
    assert done.stderr.startswith(f"Traceback (most recent call last):\n  {expected}")
    assert results(done).last["raised"] == done.stderr


def evaluates(expression):
    import datetime  # noqa: F401
    import os  # noqa: F401
    import sys  # noqa: F401

    print("::sky-result::null", flush=True)
    return eval(expression)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("{'day': [datetime.date.today()]}", r"return value\['day'\]\[0\] is of type datetime.date"),
        ("{1: 2}", "key of type int"),
        ("float('nan')", "is nan"),
        ("'x' * 2**20", "over 1 MB"),
        ("sys.exit(0)", "without returning"),
        ("os._exit(0)", "without returning"),
    ],
)
def test_no_value_is_never_taken_for_none(shell, expression, cause):
    with pytest.raises(AirflowFailException, match=cause):
        value(shell(evaluates, expression))


def test_an_exit_code_passes(shell):
    assert shell(evaluates, "sys.exit(99)").returncode == 99


def test_a_value_that_changed_or_was_not_read(shell):
    [text] = results(shell(evaluates, "'abc'")).texts
    with pytest.raises(AirflowFailException, match="other output"):
        returned(TICKET, Results([text.replace("abc", "a.bc")]), False, False)
    with pytest.raises(AirflowFailException, match="returned a str, and multiple_outputs needs a dict"):
        returned(TICKET, Results([text]), False, True)
    with pytest.raises(SkyUnavailableError):
        returned(TICKET, Results([None], unread=True), False, False)


def uses_a_module():
    return [os.getcwd() for _ in range(1)]


def uses_a_default(limit=LIMIT):
    return limit


def uses_in_a_class():
    class Inner:
        limit = LIMIT


def id():
    return 0


def uses_a_shadowed_builtin():
    return id()


def closure(limit):
    def inner():
        return limit

    return inner


@functools.wraps(returns_nothing)
def wrapped():
    pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (uses_a_module, rf"test_function.py, line {uses_a_module.__code__.co_firstlineno + 1}: uses_a_module uses os "),
        (uses_a_default, "uses LIMIT from outside"),
        (uses_in_a_class, "uses LIMIT from outside"),
        (uses_a_shadowed_builtin, "uses id from outside"),
        (closure(1), "uses limit from outside"),
        (wrapped, "another decorator"),
        (lambda: 1, "written with `def`"),
    ],
)
def test_what_cannot_be_shipped_is_refused(function, cause):
    with pytest.raises(SkyConfigError, match=cause):
        script(function, [], {}, "")


@pytest.mark.parametrize(
    ("argument", "cause"),
    [([{1}], r"argument expression\[0\] is of type set"), (b"", "type bytes"), ("x" * 2**20, "over 1 MB")],
    ids=["set", "bytes", "large"],
)
def test_arguments_are_json(argument, cause):
    with pytest.raises(SkyConfigError, match=cause):
        script(evaluates, [argument], {}, "")


def versions():
    import importlib.util
    import sys

    import above
    import below

    return [above.VERSION, below.VERSION, list(sys.version_info[:2]), bool(importlib.util.find_spec("airflow"))]


def test_requirements_install_once_on_top_of_an_old_pythons_own(shell, tmp_path):
    python = bare_python("3.8", tmp_path / "image", wheel(tmp_path / "its own", "below"))
    wheel(tmp_path / "wheels", "above", needs="below")  # there is no `below` to be had there
    requirements = f"--no-index\n--find-links {tmp_path}/wheels\nabove"
    broken = shell(versions, requirements=requirements + "==9", python=python)
    assert (broken.returncode, "could not be installed" in broken.stderr) == (1, True)
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: shell(versions, requirements=requirements, python=python), range(3)))
    assert list(map(value, runs)) == [["1.0", "1.0", [3, 8], False]] * 3
    assert sorted("Successfully installed above" in run.stdout for run in runs) == [False, False, True]
