"""The sensors and SkyCancelOperator, on each kind of job and connection."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException

from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks import SkyHook, SkyletHook
from airflow_sky.operators import SkyCancelOperator
from airflow_sky.sensors import SkyJobExitCodeSensor, SkyJobStatusSensor
from tests.support.environments import sky_release
from tests.support.grpc_proxy import Call
from tests.support.raw import Raw
from tests.support.tasks import context, execute
from tests.support.waiting import wait_for

ROUTES = {
    "managed over REST": {},
    "managed over gRPC": {"sky_conn_id": "controller", "managed": True},
    "cluster over REST": {"cluster": "warm"},
    "cluster over gRPC": {"sky_conn_id": "skylet_default"},
}


def status(**options):
    return SkyJobStatusSensor(task_id="s", **{"poke_interval": 0.3, "timeout": 120, **options})


def exit_code(**options):
    return SkyJobExitCodeSensor(task_id="s", **{"poke_interval": 0.3, "timeout": 120, **options})


def cancel(**options):
    return execute(SkyCancelOperator(task_id="c", **options))


@pytest.fixture(scope="module")
def failed(sky_sandbox, warm_cluster):
    """A managed job and a cluster's job, both called `exits-3`."""
    raw, task = Raw(sky_sandbox.status().url), {"name": "exits-3", "run": "exit 3"}
    return {"managed": raw.launch(task), "cluster": raw.call("/exec", task=str(task), cluster_name="warm")["job_id"]}


@pytest.fixture
def waiting(sky_sandbox, controller):
    """Makes managed jobs that stay PENDING."""
    hook, made = SkyletHook("controller"), []

    def make(name, **options):
        made.append((hook.set_job_info_without_job_id(name, **options), options.get("workspace", "default")))
        return made[-1][0][0]

    yield make
    controller.heal()
    for ids, workspace in made:
        hook.cancel_managed_jobs(ids, workspace=workspace)


@pytest.mark.parametrize("route", ROUTES)
def test_a_failed_job_is_judged_alike_on_every_route(failed, skylet, controller, logged, route):
    job, where = failed[route.split()[0]], ROUTES[route]
    if (
        route == "managed over gRPC" and sky_release() < "0.14"
    ):  # only the log has the code, and a controller has no log
        with pytest.raises(AirflowFailException, match="SkyPilot cannot say what its exit code was"):
            execute(exit_code(job_id=job, allowed_exit_codes=[0, 3], **where))
    else:
        assert execute(exit_code(job_id=job, allowed_exit_codes=[0, 3], deferrable=True, **where)) == [3]
        with pytest.raises(AirflowFailException, match=r"exited with \[3\], and allowed_exit_codes is \[0, 100\]"):
            execute(exit_code(job_id=str(job), allowed_exit_codes=[0, 100], **where))
    passed = execute(logged(status(job_name="exits-3", target_statuses="running", **where)))
    assert passed == {"job_id": job, "job_ids": [job], "name": "exits-3", "status": "FAILED"}
    assert f"The newest job of that name is {job} (exits-3), submitted 0:0" in logged.text
    with pytest.raises(AirflowFailException, match="It will never be SUCCEEDED"):
        execute(status(job_id=passed, **where))
    with pytest.raises(AirflowFailException, match="There is no job 99999 on "):
        execute(status(job_id=[job, 99999], **where))


def test_an_old_skylet_falls_back_on_the_log(failed, skylet):
    skylet.on("GetJobExitCodes", lambda call: call.fail("UNIMPLEMENTED"))
    with pytest.raises(AirflowSkipException, match="skip_on_exit_code"):
        execute(exit_code(job_id=failed["cluster"], skip_on_exit_code=3, sky_conn_id="skylet_default"))


def test_a_name_is_waited_for_and_older_jobs_do_not_count(failed, waiting, logged):
    now = datetime.now(timezone.utc)
    sensor = status(job_name="exits-3", submitted_after=now.isoformat(), target_statuses=["PENDING"], deferrable=True)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(execute, logged(sensor))
        wait_for(lambda: "no job named exits-3" in logged.text, "a first look", 60)
        waiting("exits-33")
        job = waiting("exits-3")
    assert running.result()["job_id"] == job


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_timeout_leaves_the_job_alone_and_soft_fail_skips(waiting, deferrable):
    options = {"job_id": waiting("stays"), "timeout": 1, "deferrable": deferrable}
    with pytest.raises(AirflowSensorTimeout):
        execute(status(**options))
    with pytest.raises(AirflowSkipException):
        execute(exit_code(soft_fail=True, **options))
    with pytest.raises(AirflowFailException, match="is never FINISHED"):
        execute(status(soft_fail=True, target_statuses="finished", **options))
    assert SkyHook().queue([options["job_id"]])["jobs"][0]["status"] == "PENDING"


def test_sensors_ride_out_the_real_servers_503_and_its_restart(sky_sandbox, proxy, waiting, logged):
    job, url = waiting("outlasts"), sky_sandbox.status().url
    raw = Raw(url)

    def hold_until_refused(exchange):
        """A stopping server refuses calls for only a moment, so have one ready for it."""
        wait_for(lambda: raw.http.post("/jobs/queue/v2", content="{").status_code == 503, "a 503", 30, 0.02)
        exchange.forward()

    sensors = [logged(status(job_id=job, target_statuses="CANCELLED", deferrable=mode)) for mode in (False, True)]
    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(execute, sensor) for sensor in sensors]
        wait_for(lambda: logged.text.count("is PENDING") >= 3, "the first looks", 60)
        proxy.on("/jobs/queue/v2", hold_until_refused, times=2)
        sky_sandbox.stop_server()
        assert sky_sandbox.up().url == url
        assert cancel(job_id=job) == [job]
    assert [each.result()["status"] for each in running] == ["CANCELLED", "CANCELLED"]
    assert "HTTP 503: Server is shutting down" in logged.text


def assisted(connect, proxy, conn_id):
    connect("assisted", conn_type="skypilot", host=proxy.url, extra={"controller_conn_id": conn_id})
    return {"sky_conn_id": "assisted", "target_statuses": "CANCELLED", "deferrable": True, "poke_interval": 0.1}


def test_status_comes_from_the_controller_and_from_rest_while_that_is_down(connect, proxy, controller, waiting, logged):
    job = waiting("assisted")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(execute, logged(status(job_id=job, **assisted(connect, proxy, "controller"))))
        wait_for(lambda: controller.count("GetJobTable") > 15, "looks over gRPC", 60)
        assert proxy.count("/jobs/queue/v2") == 2  # the worker's and the trigger's first
        controller.on("GetJobTable", Call.fail)
        wait_for(lambda: "the controller's skylet is unreachable" in logged.text, "the fallback", 60)
        SkyletHook("controller").cancel_managed_jobs([job])
    assert running.result()["status"] == "CANCELLED"


def test_a_skylet_with_another_job_table_is_not_believed(connect, proxy, skylet, waiting, logged):
    job, other = waiting("twin", user_id="ours"), SkyletHook()
    ids = other.set_job_info_without_job_id("twin", user_id="theirs", num_jobs=job)
    other.cancel_managed_jobs(ids)
    assert other.get_job_table([job])["jobs"][0]["status"] == "CANCELLED"
    with pytest.raises(AirflowSensorTimeout):
        execute(logged(status(job_id=job, timeout=3, **assisted(connect, proxy, "skylet_default"))))
    assert "so that is not this server's jobs controller" in logged.text


def test_cancelling_by_ids_name_and_pool_reaches_nothing_else(raw, waiting):
    spared = [waiting("doomed-not", sky_pool="pool-10"), waiting("doomed", workspace=raw.workspace("other"))]
    first, second, named, pooled = waiting("a"), waiting("b"), waiting("doomed"), waiting("c", sky_pool="pool-1")
    assert cancel(job_id=[]) == cancel(job_name="absent") == cancel(sky_pool="pool") == []
    for empty in ({}, {"job_name": ""}, {"sky_pool": " "}, {"job_id": "None"}, {"job_id": 1, "job_name": "a"}):
        with pytest.raises(AirflowFailException):
            cancel(**empty)
    assert cancel(job_id=[first, second]) == [first, second]
    assert cancel(job_name="doomed", workspace="default") == [named]
    assert cancel(sky_pool="pool-1", sky_conn_id="controller", managed=True) == [pooled]
    assert cancel(job_id=first) == []
    statuses = {row["job_id"]: row["status"] for row in raw.rows(*spared, first, second, named, pooled)}
    assert statuses == dict.fromkeys(spared, "PENDING") | dict.fromkeys([first, second, named, pooled], "CANCELLED")


def test_a_misspelt_workspace_fails_at_once_and_a_missing_connection_may_be_retried(sky_sandbox):
    with pytest.raises(AirflowFailException, match="nowhere"):
        execute(status(job_name="any", workspace="nowhere", soft_fail=True))
    with pytest.raises(SkyConfigError, match="no connection 'absent'"):
        execute(status(job_name="any", sky_conn_id="absent"))


def test_a_name_that_several_users_have_cancels_nothing(waiting):
    waiting("shared", user_id="one"), waiting("shared", user_id="two")
    with pytest.raises(AirflowFailException, match=r"Several users \(one, two\)"):
        cancel(job_name="shared")


def test_cancelling_a_clusters_job_over_rest(raw, skylet):
    job = raw.call("/exec", task="run: sleep 300", cluster_name="warm")["job_id"]
    started = time.time()
    assert cancel(job_id=job, cluster="warm") == [job]
    row = SkyletHook().get_job_queue()[0]
    assert (row["job_id"], row["status"], row["end_at"] > started) == (job, "CANCELLED", True)


def test_a_connection_that_is_missing_for_one_poke_does_not_fail_the_sensor(waiting, monkeypatch):
    sensor, where = status(job_id=waiting("blip"), sky_conn_id="controller", managed=True), context()
    assert sensor.poke(where) is False
    with monkeypatch.context() as patch:
        patch.delenv("AIRFLOW_CONN_CONTROLLER")
        assert sensor.poke(where) is False
        with pytest.raises(SkyConfigError, match="no connection 'controller'"):  # unless it has never worked
            status(job_id=1, sky_conn_id="controller").poke(where)
    sensor.target_statuses = "PENDING"
    assert sensor.poke(where)
