"""A cluster's task, while its machines are being provisioned."""

import datetime

import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.side_by_side, pytest.mark.full]


@pytest.fixture(scope="module")
def new_case(new_case, sky_sandbox):
    sky_sandbox.set(provision_delay=75)
    yield new_case
    sky_sandbox.set(provision_delay=0)


def start(case, script, **options):
    """Start a task on a cluster named after the case, and wait until SkyPilot is provisioning it."""
    case.cluster = case.name.replace("_", "-")[-30:].strip("-")
    options = {"cluster": case.cluster, "down": True, "deferrable": True, **options}
    case.start("SkyClusterJobOperator", spec={"run": script}, **options)
    wait_for(lambda: status(case) == "INIT", "provisioning to begin", interval=2)


def status(case):
    return next((it["status"] for it in case.raw.call("/status", cluster_names=[case.cluster], all_users=True)), None)


def jobs(case):
    return [row["status"] for row in case.raw.call("/queue", cluster_name=case.cluster, all_users=True)]


def test_no_worker_is_held(case):
    start(case, case.script(after="echo ::sky-result::1"))
    case.wait_for_state("deferred")
    case.wait_for_log("SkyPilot is working on the request to launch the job")
    assert (status(case), case.xcom("job_id")) == ("INIT", None)
    assert (case.wait_for_end(), case.xcom("result"), case.xcom("job_id")) == ("success", 1, 1)
    assert (case.runs, case.proxy.count("/launch"), status(case)) == (1, 1, None)


def test_marked_on_its_own_cluster(case):
    start(case, case.script(hold=True))
    case.wait_for_log("SkyPilot is working on the request to launch the job")
    case.mark("failed")
    wait_for(lambda: status(case) is None, "the cluster to go", interval=2)
    assert case.runs == 0


def test_marked_on_a_kept_cluster(case):
    start(case, case.script(hold=True), down=False)
    case.wait_for_log("SkyPilot is working on the request to launch the job")
    case.mark("failed")
    wait_for(lambda: status(case) == "UP" and jobs(case) == ["CANCELLED"], "the job to be cancelled", interval=2)
    case.raw.call("/down", cluster_name=case.cluster)


def test_timeout_on_a_kept_cluster(case):
    start(case, case.script(hold=True), down=False, start_timeout=25)
    wait_for(lambda: status(case) == "UP" and jobs(case) == ["CANCELLED"], "the job to be cancelled", interval=2)
    assert (case.wait_for_end(), "was not launched within start_timeout" in case.error()) == ("failed", True)
    case.raw.call("/down", cluster_name=case.cluster)


def test_cleared_while_deferred(case):
    start(case, case.script(hold=True))
    case.wait_for_state("deferred")
    case.clear()
    wait_for(lambda: status(case) == "UP" and "Launched job 2" in case.log(), "the second job", 400, 2)
    wait_for(lambda: jobs(case) == ["RUNNING", "CANCELLED"], "only the second job to run", interval=2)
    case.release()
    assert (case.wait_for_end(), case.xcom("job_id")) == ("success", 2)


def test_a_retry_awaits_the_launch_of_a_killed_worker(case):
    start(case, case.script(), deferrable=False, retries=1)
    case.signal_worker("SIGKILL")
    assert (case.wait_for_end(), case.runs, case.proxy.count("/launch")) == ("success", 1, 1)
    assert "Attaching to try 1's job" in case.log()


@pytest.mark.parametrize(
    ("limit", "value"),
    [("start_timeout", 40), ("execution_timeout", datetime.timedelta(seconds=45))],
    ids=["start", "execution"],
)
def test_timeout(case, limit, value):
    start(case, case.script(), **{limit: value})
    assert (case.wait_for_end(), status(case), case.runs) == ("failed", None, 0)
    assert "was not launched within" in case.error()
    assert limit in case.error()
