"""The triggerer's restart. It runs alone, since it hits every deferred task."""

import signal

from tests.support.waiting import wait_for


def test_a_triggerer_restart_cancels_nothing(new_case, airflow):
    with new_case("restarted") as case:
        case.use("managed-deferred").run(case.script(hold=True))
        case.wait_until_watching()
        airflow.stop("triggerer", signal.SIGTERM)
        airflow.start("triggerer")
        wait_for(lambda: case.log().count("is RUNNING") > 1, "the next triggerer to see the job")
        case.release()
        case.expect("success", 1, "SUCCEEDED")
        assert case.proxy.count("/jobs/cancel") == 0
        assert case.xcom("_sky_link") == f"{case.proxy.url}/dashboard/jobs/{case.xcom('job_id')}"
