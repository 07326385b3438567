"""Prices from the catalogue, and what `max_cost` asks before a launch."""

import uuid
from dataclasses import replace

import httpx
import pytest

from airflow_sky.client.label import Label
from airflow_sky.errors import SkyConfigError, SkyRequestError, SkyUnavailableError
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.cost.budget import read_spent
from airflow_sky.jobs.cost.lookup import read_charges, read_costs
from airflow_sky.jobs.launch.earlier_tries import EarlierTries
from airflow_sky.jobs.launch.launcher import Launcher
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.model import Spec
from tests.support.jobs import job, rental, row
from tests.support.scripted import IDLE, Failed, Scripted, controller, meter_of, table
from tests.support.virtual_time import run

HOUR = 3600
OWNER = Owner("prod", "dag", "run", "task", -1, 1.0, 3, 1, send_id="first", sent_at=100.0)
OFFERS = {
    "H100": [
        ["AWS", "p5.48xlarge", "H100", 8.0, 192, 80, 2048, 56.0, 20.0, "us-east-1"],
        ["AWS", "p5.48xlarge", "H100", 8.0, 192, 80, 2048, 72.0, float("nan"), "eu-west-2"],
        ["AWS", "p5.4xlarge", "H100", 1.0, 16, 80, 256, 6.0, None, "us-east-1"],
        ["Lambda", "gpu_8x_h100", "H100", 8.0, 208, 80, 1800, 24.0, None, "us-west-3"],
        ["Kubernetes", None, "H100", 8, None, None, None, 0.0, 0.0, "ours"],
    ],
    "T4": [
        ["AWS", "g4dn.xlarge", "T4", 1.0, 4, 16, 16, 0.5, 0.2, "us-east-1"],
        ["AWS", "g4dn.16xlarge", "T4", 1.0, 64, 16, 256, 4.0, 1.5, "us-east-1"],
    ],
}
BROKEN = Failed("ConnectionError", "Failed to fetch the catalog")


def server(clouds=("aws",), prices=None, **routes):
    def offers(body):
        return {name: [it for it in rows if it[0].lower() in body["clouds"]] for name, rows in OFFERS.items()}

    known = {"/cost_report": [], "/jobs/queue/v2": table(), "/enabled_clouds": clouds, "/list_accelerators": offers}
    scripted = Scripted(known | routes)
    (client := scripted.client()).prices = prices
    return scripted, client


def an_hour(resources, infra="-", **values):
    times = {"start_at": HOUR, "end_at": 2 * HOUR, "job_duration": HOUR}
    return row("SUCCEEDED", resources=resources, infra=infra, **times | values)


def cost(stage, **options):
    _, client = server(("aws", "lambda", "kubernetes"), **{"/jobs/queue/v2": table(stage)} | options)
    return run(read_costs(meter_of(ManagedBackend(client), client.prices), [job(stage | {"infra": None})], 0))[7]


@pytest.mark.parametrize(
    ("resources", "infra", "dollars"),
    [
        ("2x[H100:8]", "AWS (us-east-1a)", 112),
        ("1x[H100:8]", "AWS (eu-west-2b)", 72),
        ("1x[H100:8][Spot]", "AWS (us-east-1a)", 20),
        ("1x[H100:8][Spot]", "AWS (eu-west-2b)", 72),
        ("1x[H100:8][On-demand|Spot]", "AWS (us-east-1a)", 56),
        ("1x[H100:1]", "AWS (us-east-1a)", 6),
        ("1x[H100:2]", "Lambda (us-west-3)", 6),
        ("1x[H100:8]", "Kubernetes (ours)", 24),
        ("1x[T4:1, H100:1]", "AWS (us-east-1a)", 6),
        ("1x[T4:1, OURS:1]", "AWS (us-east-1a)", None),
        ("1x[CPU:4+]", "AWS (us-east-1a)", None),
    ],
)
def test_a_separate_controllers_job_has_the_catalogues_price_for_where_it_ran(resources, infra, dollars):
    found = cost(an_hour(resources, infra))
    assert (found.dollars, found.is_estimate) == (dollars, dollars is not None)


def test_the_connections_price_comes_before_the_catalogue_and_a_broken_one_leaves_the_hours():
    assert cost(an_hour("1x[H100:8]"), prices={"H100": 1}, **{"/list_accelerators": BROKEN}).dollars == 8
    unknown = cost(an_hour("1x[H100:8]"), **{"/list_accelerators": BROKEN})
    assert (unknown.dollars, unknown.accelerator_seconds) == (None, 8 * HOUR)


def test_a_limit_goes_by_the_machine_that_was_launched():
    stage = an_hour("1x[T4:1]", "AWS (us-east-1a)", cluster_resources="1x(gpus=T4:1, g4dn.16xlarge, ...)")
    _, client = server(**{"/jobs/queue/v2": table(stage)})
    assert [
        it.dollars
        for it in run(read_charges(meter_of(ManagedBackend(client), client.prices), [job(stage | {"infra": None})], 0))
    ] == [4]


def plan(resources, **options):
    return LaunchPlan(Spec({}, [{"run": "true", "resources": resources}]), **options)


def check(resources, cluster=None, pool=None, **options):
    _, client = server(**options)
    backend = ClusterBackend(client, cluster) if cluster else ManagedBackend(client)
    return run(
        EarlierTries(backend, meter_of(backend, backend._client.prices), OWNER, Limits(max_cost=5), None).adjust(
            plan(resources, pool=pool)
        )
    )


def pool(hardware):
    record = {"name": "p", "requested_resources_str": hardware, "replica_info": [{"name": "p-1"}]}
    return {"pool": "p", "/jobs/pool_status": [record]}


SEPARATE, K8S = {"/status": [controller("UP")]}, {"clouds": ["kubernetes"]}
MIXED = {"clouds": ["kubernetes", "aws"]}


@pytest.mark.parametrize(
    ("resources", "options"),
    [
        ({"accelerators": "h100:8"}, SEPARATE),
        ({"accelerators": {"H100": 8}}, MIXED),
        ({"gpus": ["T4:1", "OURS"]}, {"prices": {"ours": 1}}),
        ({"accelerators": "OURS:1"}, {"prices": {"OURS": 0}, "/enabled_clouds": BROKEN}),
        ({"accelerators": "nvidia:80GB+:8"}, SEPARATE),
        ({}, {}),
        ({"infra": "aws/us-east-1"}, MIXED),
        ({}, SEPARATE | {"cluster": "box"}),
        ({}, K8S | {"prices": {"CPU": 0.1}}),
        ({}, K8S | {"cluster": "box", "/cost_report": [rental("box", 1, 9, 80, status="STOPPED")]}),
        ({}, SEPARATE | pool("1x[H100:8]")),
        ({}, K8S | pool("1x[OURS:8]") | {"/cost_report": [rental("p-1", 1, 9, 80, status="UP")]}),
    ],
)
def test_a_job_that_will_have_a_price_is_launched(resources, options):
    assert check(resources, **options).spec.tasks[0]["resources"] == resources


@pytest.mark.parametrize(
    ("resources", "options", "name"),
    [
        ({"accelerators": "H100:8"}, K8S, "H100"),
        ({"accelerators": "T4", "any_of": [{"use_spot": True}, {"accelerators": "OURS:2"}]}, {}, "OURS"),
        ({"accelerators": "80GB+"}, MIXED, "an accelerator that is chosen by its memory"),
        ({"cpus": 4}, SEPARATE, "CPU"),
        ({}, {"/jobs/queue/v2": IDLE}, "CPU"),
        ({}, MIXED, "CPU"),
        ({}, {"clouds": ["ssh"], "cluster": "box"}, "CPU"),
        ({}, K8S | {"cluster": "box", "/cost_report": [rental("box", 1, 9, 0, status="UP")]}, "H100"),
        ({}, K8S | pool("1x[OURS:8]") | {"prices": {"CPU": 1}}, "OURS"),
    ],
)
def test_a_job_that_will_have_none_is_refused(resources, options, name):
    with pytest.raises(SkyConfigError, match=f"no price for {name}"):
        check(resources, **options)


def test_a_catalogue_that_cannot_be_read_is_an_outage_and_does_not_keep_a_retry_from_its_job():
    scripted, client = server(**{"/list_accelerators": BROKEN})
    backend, wanted = ManagedBackend(client), plan({"accelerators": "H100:8"})

    def launch(owner):
        tries = EarlierTries(backend, meter_of(backend, backend._client.prices), owner, Limits(max_cost=5), None)
        return run(Launcher(backend, owner, 60).launch(wanted, None, lambda: tries.adjust(wanted)))

    with pytest.raises(SkyUnavailableError, match="catalogue could not be read for the price of H100"):
        launch(OWNER)
    scripted.routes["/jobs/queue/v2"] = table(row("RUNNING", job_name=OWNER.job_name(), metadata=OWNER.to_metadata()))
    assert (launch(replace(OWNER, try_number=2)).job_ids, scripted.sent("/jobs/launch")) == ([7], [])


def test_a_retry_launches_nothing_while_the_earlier_tries_cost_is_unknown():
    failed = an_hour("1x[H100:8]", job_name=OWNER.job_name(), metadata=OWNER.to_metadata()) | {"status": "FAILED"}
    scripted, client = server(**{"/jobs/queue/v2": table(failed)})
    tries = EarlierTries(
        backend := ManagedBackend(client), meter_of(backend), replace(OWNER, try_number=2), Limits(max_cost=50), None
    )
    with pytest.raises(SkyConfigError, match=r"earlier tries have cost \$56.00"):
        run(tries.adjust(plan({})))
    scripted.direct["/cost_report"] = lambda request: httpx.Response(503)
    with pytest.raises(SkyUnavailableError):
        run(tries.adjust(plan({})))


def on_kubernetes(name, scheduled_at=6 * HOUR, **values):
    """The routes for a cluster that SkyPilot bills from hour 1 to hour 7, of which its pods waited five."""
    own = rental(name, HOUR, 7 * HOUR, 0, cloud="Kubernetes", cluster_hash=uuid.uuid4().hex, **values)
    reasons = {"Provisioning on kubernetes": HOUR, "Launching (waiting for queue admission)": HOUR}
    if scheduled_at:
        reasons |= {"Launching (1 pod(s) pending due to Pulling)": scheduled_at, "Instances launched": 6.5 * HOUR}
    events = [{"reason": reason, "transitioned_at": at} for reason, at in reasons.items()]
    return {"/cost_report": [own], "/cluster_events": events}


def test_an_earlier_trys_cluster_on_kubernetes_counts_from_when_its_pods_came():
    name, retry = OWNER.cluster_name(), replace(OWNER, try_number=2)
    label = str(Label(name, OWNER.to_metadata() | {"down": "1"}))
    _, client = server(prices={"H100": 2.5}, **on_kubernetes(name, last_creation_command=label))
    assert run(read_spent(meter_of(ClusterBackend(client, name, True), client.prices), retry)) == 20
    _, client = server(**on_kubernetes(name, last_creation_command=label) | {"/cluster_events": BROKEN})
    with pytest.raises(SkyRequestError):
        run(read_spent(meter_of(ClusterBackend(client, name, True), client.prices), retry))


@pytest.mark.parametrize(
    ("scheduled_at", "events", "cost"),
    [
        (6 * HOUR, {}, (20, False)),
        (None, {}, (0, False)),
        (6 * HOUR, {"/cluster_events": [{"reason": "Provisioning on x", "transitioned_at": 5 * HOUR}]}, (5, True)),
        (6 * HOUR, {"/cluster_events": BROKEN}, (5, True)),
    ],
    ids=["held", "never scheduled", "expired", "unreadable"],
)
def test_a_job_on_kubernetes_pays_while_its_pods_have_a_node_or_else_for_its_run_time(scheduled_at, events, cost):
    ran = row("SUCCEEDED", start_at=6.75 * HOUR, end_at=7 * HOUR, job_duration=HOUR / 4, infra="Kubernetes (ours)")
    scripted, client = server(prices={"H100": 2.5}, **on_kubernetes("stage0-7", scheduled_at) | events)
    for _ in range(2):
        [found] = run(read_costs(meter_of(ManagedBackend(client), client.prices), [job(ran)], 0.0)).values()
        assert (found.dollars, found.is_estimate) == cost
    assert len(scripted.sent("/cluster_events")) == 1 + (BROKEN in events.values())
