"""Which hook a task uses. `tests/real/test_subclassing.py` runs jobs through one."""

from unittest import mock

from airflow_sky.hooks import SkyHook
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
