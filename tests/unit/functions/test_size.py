"""A function that uses very much: depth is no limit, and the work grows in step with the size."""

import sys

import pytest

from airflow_sky.errors import SkyConfigError
from tests.support import functions, long_chains

KINDS = ("helpers", "classes", "modules")


def chain(dags, kind, length):
    for name in [it for it in sys.modules if it.startswith("step_")]:
        del sys.modules[name]
    functions.write(dags, long_chains.files(kind, length))
    return functions.load(dags / "dag.py").dag.get_task("job")


def calls_made_by(work):
    counted = [0]

    def count(frame, event, argument):
        counted[0] += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return counted[0]


@pytest.mark.parametrize("kind", [KINDS[0], *(pytest.param(it, marks=pytest.mark.full) for it in KINDS[1:])])
def test_a_chain_of_a_thousand(node, dags, kind):
    assert node.run(chain(dags, kind, 1000)) == 1000


@pytest.mark.parametrize("kind", KINDS)
def test_the_work_grows_in_step(node, dags, kind):
    def work(length):
        task = chain(dags, kind, length)
        return calls_made_by(lambda: node.plan(task))

    _, small, middle, large = map(work, (3, 30, 60, 90))
    assert large - middle < 1.05 * (middle - small)


def test_a_chain_of_base_classes_that_is_too_long_is_named(node, parse):
    classes = "".join(f"\nclass C{at + 1}(C{at}): pass" for at in range(300))
    with pytest.raises(SkyConfigError, match="nested too deep"):
        node.plan(parse(f"\nclass C0: pass{classes}\n@task.sky\ndef job(): return C300.__name__"))


def test_imports_that_are_too_deep_for_python_are_named(node, parse):
    files = {f"step_{at}.py": f"import step_{at + 1}" for at in range(400)}
    with pytest.raises(Exception, match="import each other deeper than Python can"):
        node.run(parse("\n@task.sky\ndef job():\n import step_0", files=files))
