"""Waiting for a service's version, in what the real server does too slowly or too seldom."""

import re
from dataclasses import replace

import pytest
import yaml

from airflow_sky.client.serve import POOL, SERVICE, service_hash
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyUnavailableError
from airflow_sky.serving import common
from airflow_sky.serving.checks import CountCheck, RolloutCheck
from airflow_sky.serving.common import replica_log, send_down
from airflow_sky.serving.failures import give_up
from airflow_sky.serving.records import Records
from airflow_sky.serving.rollout import Rollout
from airflow_sky.serving.services import NewVersion, apply_service, take_down
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.load import load_spec
from tests.support.scripted import Failed, Scripted, after, controller
from tests.support.virtual_time import now, run

ROLLOUT = Rollout("s", service_hash("ours", {}), outage_timeout=3600)
DAY = 86400
NOT_UP = Failed("ClusterNotUpError", "No live services.")


def service(*replicas, mark="ours", least=1, **more):
    """Version 2 of a service. A replica is a status, with `old ` before it if it is of version 1."""
    task = {"_metadata": {SERVICE.mark: f"1-{mark}"}, "service": {"replica_policy": {"min_replicas": least}}}
    info = [
        {"replica_id": at, "name": f"s-{at}", "status": it.removeprefix("old "), "version": 2 - it.startswith("old ")}
        for at, it in enumerate(replicas, 1)
    ]
    active = sorted({it["version"] for it in info if it["status"] == "READY"})
    fields = {"name": "s", "status": "READY", "version": 2, "active_versions": active, "target_num_replicas": least}
    return [
        fields | {"endpoint": "http://10.0.0.1:30001", "replica_info": info, "yaml_content": yaml.dump(task)} | more
    ]


def wait(before, after=None, at=1800, check=lambda records: RolloutCheck(records, ROLLOUT), **routes):
    """Return the result, and how long after the service's change it came."""
    routes = {"/serve/logs": "", **routes}
    server = Scripted({"/serve/status": lambda body: before if after is None or now() < at else after, **routes})

    async def timed():
        return await check(Records(server.client(), SERVICE)).wait(15, DAY), now() - at

    return run(timed())


@pytest.mark.parametrize(
    "meanwhile",
    [
        service("old READY"),
        service("old READY", "PROVISIONING"),
        service("old READY", "READY"),
        service("old READY", "FAILED", "STARTING", least=2),
        service("old READY", "FAILED_PROVISION", "FAILED_PROVISION"),
        service("READY", "FAILED", least=2),
        service("READY", target_num_replicas=None),
        service("READY", active_versions=[1]),
        Failed("ClusterNotUpError", "Failed to connect to serve controller, please try again later."),
    ],
)
def test_half_an_hour_of_this_decides_nothing(meanwhile):
    result, late = wait(meanwhile, service("old SHUTTING_DOWN", "READY"))
    assert (result.result, result.value["version"], 25 <= late < 75) == ("passed", 2, True)


@pytest.mark.parametrize(
    ("state", "result"),
    [
        (service("old READY", "FAILED"), "missed"),
        (service("old READY", "FAILED_INITIAL_DELAY", "FAILED", least=2), "missed"),
        (service("old READY", "FAILED_CLEANUP"), "missed"),
        (service(*["FAILED_PROVISION"] * 3, "PROVISIONING"), "missed"),
        (service(*["FAILED"] * 3, "STARTING"), "missed"),
        (service("old READY", "FAILED_CLEANUP", *["FAILED_PROVISION"] * 2, "PROVISIONING"), "missed"),
        (service("FAILED", *["FAILED_PROVISION"] * 5, "PROVISIONING", least=2), "missed"),
        (service(status="CONTROLLER_FAILED"), "missed"),
        (service("READY", mark="theirs"), "replaced"),
        ([], "replaced"),
        (service("SHUTTING_DOWN", status="SHUTTING_DOWN"), "replaced"),
        (service(least=0), "passed"),
        (service("READY", endpoint=None), "passed"),
    ],
)
def test_what_ends_the_wait(state, result):
    assert wait(state)[0].result == result


def test_a_failed_replica_is_waited_for_until_it_is_down():
    assert wait(service("FAILED", "SHUTTING_DOWN", least=2), service("FAILED", "FAILED", least=2))[1] > 0


def test_an_endpoint_with_no_address_is_waited_for():
    result, late = wait(service("READY", endpoint="http://None"), service("READY"), at=200)
    assert (result.value["endpoint"], late > 0) == ("http://10.0.0.1:30001", True)


def test_a_retry_waits_for_a_purge_but_not_for_one_that_has_no_effect():
    def retry(records):
        return RolloutCheck(records, replace(ROLLOUT, earlier_failures=[1]))

    assert wait(service("FAILED"), service("FAILED", "READY"), at=200, check=retry)[0].result == "passed"
    assert wait(service("FAILED"), check=retry)[0].result == "missed"


@pytest.mark.parametrize(
    ("meanwhile", "seconds", "result"),
    [
        (service("FAILED", "PREEMPTED"), 1800, "passed"),
        (service("FAILED", "STARTING"), 1800, "passed"),
        (service("FAILED"), 20, "passed"),
        (service("FAILED"), 1800, "missed"),
        (service("FAILED_CLEANUP"), 1800, "missed"),
        (service(*["FAILED_PROVISION"] * 3, "PROVISIONING"), 1800, "missed"),
    ],
)
def test_a_sensor_fails_only_if_no_replica_is_replaced_or_each_one_fails(meanwhile, seconds, result):
    def sensor(records):
        return CountCheck(records, "s", 2, False)

    after = service("FAILED", "READY", "READY")
    assert wait(meanwhile, after, seconds, sensor, **{"/serve/logs": ""})[0].result == result


@pytest.mark.parametrize("kind", [POOL, SERVICE])
@pytest.mark.parametrize(
    ("status", "lasts", "purges"),
    [
        ("SHUTTING_DOWN", 1800, []),
        ("SHUTTING_DOWN", DAY, [True]),
        ("READY", DAY, [False]),
        ("FAILED_CLEANUP", DAY, [True]),
    ],
)
def test_only_what_has_failed_or_is_stuck_is_purged(kind, status, lasts, purges):
    def records(body):
        return [] if now() > lasts or server.sent(f"{kind.route}down") else service(status=status)

    server = Scripted({f"{kind.route}status": records, f"{kind.route}down": None})
    run(common.take_down(server.client(), kind, "s", purge=True))
    assert [body["purge"] for body in server.sent(f"{kind.route}down")] == purges


def test_resources_that_no_cloud_offers_make_no_version():
    server = Scripted({"/serve/status": service("READY"), "/optimize": Failed("ResourcesUnavailableError", "No H900")})
    spec = load_spec("service: {readiness_probe: /}\nrun: a\nresources: {ports: 80}", kind="service")

    async def apply(client):
        await apply_service(client, "s", await NewVersion.prepare(client, "s", spec, Description()), "rolling")

    with pytest.raises(SkyRequestError, match="No H900"):
        run(apply(server.client()))
    assert server.sent("/serve/update") == []


def serve_controller(status, ever_up=True):
    return controller(status, ever_up, "sky-serve-controller-1") | {"workspace": "default"}


def test_an_outage_ends_the_wait_without_a_verdict():
    with pytest.raises(SkyUnavailableError, match=r"The service's status.*outage_timeout"):
        wait(NOT_UP, **{"/status": [serve_controller("INIT")]})


@pytest.mark.parametrize("controllers", [[], [serve_controller("INIT", ever_up=False)]])
def test_there_is_no_service_where_no_controller_has_been_up(controllers):
    server = Scripted({"/serve/status": NOT_UP, "/status": controllers})
    run(take_down(server.client(), "s", False))
    assert ("is gone" in server.log.text, server.sent("/start")) == (True, [])
    assert server.sent("/status")[0]["cluster_names"] == ["sky-serve-controller-*"]


@pytest.mark.parametrize("status", ["INIT", "UP"])
def test_a_service_has_not_gone_because_its_controller_does_not_answer(status):
    server = Scripted({"/serve/status": NOT_UP, "/status": [serve_controller(status)]})
    with pytest.raises(SkyUnavailableError, match="serve controller"):
        run(take_down(server.client(), "s", False))


def stopped_controller(then, start):
    """A server whose serve controller answers with `then`, once it has taken half an hour to start."""
    routes = {"/serve/status": lambda body: then if now() > 1800 else NOT_UP, "/start": after(1800, start)}
    return Scripted(routes | {"/status": [serve_controller("STOPPED")]})


def test_a_down_restarts_a_stopped_controller_in_that_clusters_workspace():
    server = stopped_controller([], None)
    run(take_down(server.client(workspace="team"), "s", False))
    [start] = server.sent("/start")
    assert (start["cluster_name"], "is gone" in server.log.text) == ("sky-serve-controller-1", True)
    assert start["override_skypilot_config"] == {"active_workspace": "default"}


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (None, "CONTROLLER_FAILED. Check the cloud for its replicas"),
        (Failed("ResourcesUnavailableError", "No capacity."), "restart the serve controller.*No capacity"),
    ],
)
def test_a_service_has_not_gone_because_its_controller_was_stopped(start, message):
    server = stopped_controller(service("READY", status="CONTROLLER_FAILED"), start)
    with pytest.raises(SkyError, match=message):
        run(take_down(server.client(), "s", False))


@pytest.mark.parametrize(
    ("state", "said"),
    [
        (service("old READY", "PROVISIONING"), "Version 1 goes on serving, with 1 READY. SkyPilot goes on starting"),
        (service("FAILED_CLEANUP"), "No older one serves. Check the cloud for s-1"),
        (service("READY", "FAILED", "STARTING", least=2), "SkyPilot goes on starting"),
        (service("old READY", "FAILED_CLEANUP", *["FAILED_PROVISION"] * 2, "PROVISIONING"), "goes on starting"),
    ],
)
def test_giving_up_ends_no_replica_that_would_be_replaced_or_that_serves(state, said):
    server = Scripted({"/serve/status": state, "/serve/logs": "(s, pid=1) oh no\n"})
    assert all(it in run(give_up(server.client(), ROLLOUT)) for it in (said, "oh no"))


def first_version(*replicas, **more):
    return service(*(f"old {it}" for it in replicas), version=1, **more)


@pytest.mark.parametrize(
    ("state", "after_the_down", "said"),
    [
        (first_version("FAILED"), [], "never served, so it has been taken down"),
        (first_version("PROVISIONING"), [], "never served, so it has been taken down"),
        (first_version("FAILED_CLEANUP"), service(status="FAILED_CLEANUP"), "may still be up.*Check the cloud"),
        (first_version("FAILED"), service(status="SHUTTING_DOWN"), "may still be up. Its shutdown has not ended"),
        (first_version("FAILED", uptime=1_700_000_000), None, "No older one serves"),
        (first_version("READY", "FAILED", least=2), None, "goes on starting"),
        (service("old FAILED", "FAILED"), None, "No older one serves"),
    ],
)
def test_giving_up_takes_down_only_a_first_version_that_has_never_served(state, after_the_down, said):
    def once_down(before, after):
        return lambda body: after if server.sent("/serve/down") else before

    routes = {"/serve/status": once_down(state, after_the_down), "/serve/logs": once_down("(s, pid=1) oh no\n", "")}
    server = Scripted(routes | {"/serve/down": None})
    assert re.search(f"(?s){said}.*oh no", run(give_up(server.client(), ROLLOUT)))
    assert [it["purge"] for it in server.sent("/serve/down")] == [False] * (after_the_down is not None)


def test_the_log_shown_is_that_of_the_replica_that_says_most():
    state = service("old READY", "FAILED_PROVISION", "FAILED_PROVISION", "FAILED_CLEANUP", "PROVISIONING")
    server = Scripted({"/serve/status": state, "/serve/logs": lambda body: f"no image for {body['replica_id']}\n"})
    assert run(give_up(server.client(), ROLLOUT)).endswith("no image for 3")


@pytest.mark.parametrize("changed", [{"version": 3}, {"yaml_content": None}])
def test_a_log_is_withheld_if_its_secrets_are_not_known(changed):
    server = Scripted({"/serve/status": service(**changed), "/serve/logs": "(s, pid=1) planted\n"})
    assert "is not shown" in run(replica_log(server.client(), SERVICE, "s", {"replica_id": 1, "version": 2}))


@pytest.mark.parametrize("kind", [POOL, SERVICE])
@pytest.mark.parametrize(("name", "other"), [("a_b", "a-b"), ("ab", "AB"), ("a%", "ab"), ("a*", "ab")])
def test_a_down_that_would_hit_another_is_not_sent(kind, name, other):
    server = Scripted({f"{kind.route}status": [{"name": name}, {"name": other}]})
    with pytest.raises(SkyConfigError, match="would take"):
        run(send_down(server.client(), kind, name, False))
    assert server.sent(f"{kind.route}down") == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("run: a", "needs a `service:` section"),
        ("service: {readiness_probe: /}\nresources: {ports: 80}", "needs a `run`"),
        ("service: {readiness_probe: /}\nrun: a", "resources.ports"),
        ("service: {readiness_probe: /}\nrun: a\nresources: {any_of: [{ports: 80}, {cpus: 1}]}", "resources.ports"),
        ("service: {readiness_probe: /}\nrun: a\nresources: {ports: 80-81}", "several ports"),
        ("service: {readiness_probe: /}\nrun: a\nresources: {any_of: [{ports: 80}, {ports: 81}]}", "several ports"),
        ("service: {readiness_probe: /, ports: 81}\nrun: a\nresources: {ports: 80}", "among `resources.ports`, not 81"),
        ("service: {readiness_probe: /, ports: [80]}\nrun: a\nresources: {ports: 80}", "must be one number"),
        ("service: {readiness_probe: /}\nrun: a\n---\nrun: b", "not by a pipeline"),
        ("pool: {workers: 1}", "describes a pool"),
    ],
)
def test_what_is_no_service(text, problem):
    with pytest.raises(SkyConfigError, match=problem):
        load_spec(text, kind="service").as_service()


@pytest.mark.parametrize(
    ("chosen", "resources"),
    [
        ("", "{ports: 80}"),
        ("", "{ports: ['80']}"),
        ("", "{ports: 80, any_of: [{cpus: 1}, {cpus: 2}]}"),
        ("", "{ports: 90, ordered: [{ports: 80}, {ports: 80-80}]}"),
        ("ports: 80", "{ports: [22, 70-90]}"),
    ],
)
def test_the_port_that_gets_requests_is_always_sent(chosen, resources):
    text = f"service: {{readiness_probe: /, {chosen}}}\nresources: {resources}\nrun: a"
    assert load_spec(text, kind="service").as_service()["service"]["ports"] == 80


def test_tls_files_are_uploaded(tmp_path):
    spec = load_spec("service: {tls: {keyfile: key, certfile: cert}}", base_dir=tmp_path, kind="service")
    assert (list(spec.tasks[0]["file_mounts_mapping"]), len(spec.sources)) == (["key", "cert"], 2)
