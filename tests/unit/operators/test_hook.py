"""Which hook a task uses. `tests/real/test_subclassing.py` runs jobs through one."""

from unittest import mock

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks import SkyHook, SkyletHook
from airflow_sky.jobs.backends.base import BackendRef
from airflow_sky.operators import SkyJobOperator


def task():
    return SkyJobOperator(task_id="task", spec="run: ls", user_name="team-a", workspace="research")


def test_the_default_hook_follows_the_tasks_arguments():
    operator = task()
    assert operator.hook is operator.hook
    operator.sky_conn_id = "other"
    assert (operator.hook.sky_conn_id, operator.hook.workspace) == ("other", "research")


def test_a_replaced_hook_gets_the_tasks_user_and_workspace_unless_it_has_its_own():
    operator = task()
    with mock.patch.object(operator, "hook", plain := SkyHook("other")):
        assert operator._connector().ref == BackendRef("other", None, "team-a", "research")
        assert plain.workspace is None
    assert operator.hook.sky_conn_id == "skypilot_default"
    operator.hook = SkyHook(user_id="b", workspace="serving")
    assert operator._connector().ref == BackendRef("skypilot_default", "b", None, "serving")


@pytest.mark.parametrize("other", [object(), SkyletHook()])
def test_a_hook_for_something_else_is_refused(other):
    (operator := task()).hook = other
    with pytest.raises(SkyConfigError, match="must be one for a skypilot connection"):
        operator._connector()
