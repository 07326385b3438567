"""Each task of the bundle gives the next task, under `@task.sky`, what its function returns under `@task`."""

import re
import sys

import pytest
from airflow.sdk.execution_time.task_runner import set_current_context

from tests.support import functions
from tests.support.functions import BEYOND_XCOM, described, pulled

SOURCE = (functions.BUNDLE / "science.py").read_text()
NAMES = [name for name in re.findall(r"@task\b.*\n(?: *@.*\n)* *(?:async )?def (\w+)", SOURCE) if "loop" not in name]
NAMES += ["loop_default_1", "loop_default_2"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    from airflow_sky.compat import allow_in_xcom

    folder, before = functions.copy_bundle(tmp_path_factory.mktemp("dags")), set(sys.modules)
    sys.path.append(str(folder))
    plain = functions.load(folder / "science.py")
    for cls in (plain.Metrics, plain.Network):
        allow_in_xcom(cls)
    yield plain.dag, functions.load(folder / "science_sky.py").dag
    sys.path.remove(str(folder))
    for name in set(sys.modules) - before:
        if str(folder) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


def under_task(task):
    with set_current_context(context := functions.context()):
        return task.execute(context)


def test_the_bundle_has_over_forty_tasks(bundle):
    assert sorted(NAMES) == sorted(bundle[0].task_ids) == sorted(bundle[1].task_ids)
    assert len(NAMES) > 40


@pytest.mark.parametrize("name", NAMES)
def test_the_same_answer(bundle, node, name, request):
    if name == "large_value":
        request.getfixturevalue("store")
    plain, sky = (dag.get_task(name) for dag in bundle)
    try:
        expected = under_task(plain)
    except KeyError as error:
        with pytest.raises(Exception, match=f"\nKeyError: {error}$"):
            node.run(sky)
    except Exception as error:
        assert type(error).__name__ in ("AirflowSkipException", "AirflowFailException")  # noqa: PT017
        with pytest.raises(type(error)):
            node.run(sky)
        assert str(error) in node.output  # noqa: PT017
    else:
        expected = pulled(expected) if name == "times" else expected  # XCom has one object for every library's UTC
        assert described(pulled(node.run(sky))) == described(expected)


@pytest.mark.parametrize("name", sorted(BEYOND_XCOM))
def test_what_is_said_to_be_beyond_xcom_is(bundle, name):
    value = under_task(bundle[0].get_task(name))
    with pytest.raises((AssertionError, TypeError, ValueError)):
        pulled(value)


def test_logging_from_info_up_is_shown(bundle, node):
    node.run(task := bundle[1].get_task("logs"))
    name = task.python_callable.__module__
    assert node.output.split() == [f"INFO:{name}:from", "a", "logger", "INFO:root:from", "the", "root"]


def test_a_traceback_has_the_real_files_and_lines(bundle, node):
    with pytest.raises(Exception, match="KeyError") as caught:
        node.run(task := bundle[1].get_task("helper_fails"))
    frames = re.findall(r'File "(.*)", line (\d+), in \w+\n +(.*)', str(caught.value))
    assert [text for _, _, text in frames] == ["return text.broken({})", 'return row["label"]']
    assert [path for path, _, _ in frames] == [task.dag.fileloc, f"{task.dag.folder}/features/text.py"]
    for path, line, text in frames:
        with open(path) as file:
            assert file.readlines()[int(line) - 1].strip() == text
