import pytest

pytestmark = pytest.mark.side_by_side


def test_killing_the_task_cancels_its_job(case):
    case.start(spec={"run": case.script(hold=True)}, logs="off", retries=1)
    case.wait_for_runs()
    case.mark("failed")
    case.wait_for_statuses("CANCELLED")
