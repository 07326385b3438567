"""One launch is not one row: SkyPilot reruns launches, hands jobs over late or never, and lets policies change them."""

import time
from dataclasses import replace

import pytest

from airflow_sky.client.label import Label
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.launcher import Launcher
from airflow_sky.jobs.owner import Fingerprint, Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.spec.model import Spec
from tests.support.jobs import row
from tests.support.scripted import Scripted, after, controller, table
from tests.support.virtual_time import now, run

SPEC = Spec({}, [{"run": "true"}])
FIRST = Owner("ours", "dag", "run", "task", -1, 0.0, 1, 1, spec_hash=SPEC.digest, send_id="first")
RETRY = replace(FIRST, try_number=2)
NAME = FIRST.job_name()
INACTIVE = {"schedule_state": "INACTIVE"}


def ours(job_id, status, owner=FIRST, **values):
    return row(status, **{"job_id": job_id, "job_name": NAME, "metadata": owner.to_metadata(), **values})


def on_cluster(status, **values):
    return {"job_id": 1, "job_name": NAME, "status": status, "submitted_at": 1.0, "metadata": {}, **values}


def server_with(*rows, **routes):
    """A separate controller, with the given rows. A launch makes job 99."""
    rows = list(rows)

    def cancel(body):
        for it in rows:
            it["status"] = "CANCELLED" if it["job_id"] in body["job_ids"] else it["status"]

    def jobs(body):
        return table(*(it for it in rows if it["job_id"] in body.get("job_ids", [it["job_id"]])))

    server = Scripted({"/jobs/queue/v2": jobs, "/jobs/cancel": cancel, "/jobs/launch": {"job_id": [99]}, **routes})
    server.rows = rows
    return server


def launch(server, owner, ranks=1):
    client = server.client()
    return run(Launcher(ManagedBackend(client), owner, 600).launch(LaunchPlan(SPEC, ranks=ranks)))


def cancelled(server):
    return [job_id for body in server.sent("/jobs/cancel") for job_id in body["job_ids"]]


def sent_owner(body):
    return Owner.from_metadata(Label.parse(body["entrypoint_command"]).values)


def test_a_first_try_clears_the_rows_of_a_rerun_and_keeps_the_one_that_is_coming():
    def rerun(body):
        server.rows += [ours(job_id, "PENDING", sent_owner(body), **INACTIVE) for job_id in (1, 2, 3)]
        return {"job_id": [3]}

    server = server_with(**{"/jobs/launch": rerun})
    assert (launch(server, FIRST).job_ids, cancelled(server)) == ([3], [1, 2])


def test_a_launch_inside_the_api_server_costs_no_look_at_the_queue():
    server = server_with(**{"/jobs/events": [{"new_status": "PENDING"}]})
    assert (launch(server, FIRST).job_ids, server.sent("/jobs/queue/v2")) == ([99], [])


@pytest.mark.parametrize("extra", ["PENDING", "CANCELLED"])
@pytest.mark.parametrize("status", ["RUNNING", "SUCCEEDED"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_extra_rows_never_cost_a_retry_its_job(extra, status, ranks):
    owner = replace(FIRST, ranks=ranks, spec_hash=SPEC.digest + "x2" * (ranks > 1))
    left, real = list(range(1, ranks + 1)), list(range(11, ranks + 11))
    server = server_with(*(ours(n, extra, owner, **INACTIVE) for n in left), *(ours(n, status, owner) for n in real))
    assert (launch(server, RETRY, ranks).job_ids, cancelled(server)) == (real, left if extra == "PENDING" else [])


@pytest.mark.parametrize(
    ("status", "theirs", "attaches"),
    [
        ("RUNNING", {"uploads": "older", "commits": "older"}, True),
        ("RUNNING", {"arguments": "a=other"}, False),
        ("RUNNING", {"arguments": None}, True),
        ("SUCCEEDED", {}, True),
        ("SUCCEEDED", {"commits": None, "cache_key": "other"}, True),
        ("SUCCEEDED", {"uploads": "older"}, False),
        ("SUCCEEDED", {"commits": "older"}, False),
        ("SUCCEEDED", {"arguments": "a=other"}, False),
    ],
)
def test_what_keeps_a_retry_from_an_earlier_job(status, theirs, attaches, monkeypatch):
    monkeypatch.setattr(LaunchPlan, "fingerprint", same := Fingerprint("a=given", "uploaded", "committed"))
    server = server_with(ours(1, status, replace(FIRST, fingerprint=replace(same, **theirs))))
    handle = launch(server, RETRY)
    assert (handle.job_ids, cancelled(server)) == (
        [1] if attaches else [99],
        [1] * (status == "RUNNING" and not attaches),
    )
    assert handle.fingerprint == (replace(same, **theirs) if attaches else same)


def hand_over_job(status):
    return {"/status": [controller("UP")], "/queue": [on_cluster(status, metadata=FIRST.to_metadata())]}


@pytest.mark.parametrize(
    ("routes", "stranded"),
    [
        (hand_over_job("PENDING"), False),
        ({"/status": []}, False),
        (hand_over_job("FAILED"), True),
        ({"/jobs/events": [{"new_status": "PENDING"}]}, True),
    ],
    ids=["coming", "cannot tell", "failed on the controller", "failed in the API server"],
)
def test_a_job_that_is_not_handed_over_is_given_up_only_on_skypilots_word(routes, stranded):
    server = server_with(ours(1, "PENDING", **INACTIVE), **routes)
    assert (launch(server, RETRY).job_ids, cancelled(server)) == (([99], [1]) if stranded else ([1], []))

    server = server_with(ours(1, "PENDING", **INACTIVE), **routes)
    waiting = WatchOptions(15, 3600, execution_timeout=3000, deadline=time.time() + 3000)
    outcome = run(watch_to_completion(ManagedBackend(server.client()), JobHandle([1], NAME, time.time()), waiting, {}))
    assert ("will never start" if stranded else "execution_timeout") in outcome.message
    assert ("has not reached SkyPilot's scheduler" in server.log.text) != stranded


def test_a_launch_that_an_old_server_is_finishing_is_not_sent_again():
    def replaced(body):
        server.restart()
        server.routes["/jobs/queue/v2"] = lambda _: table(*[ours(1, "RUNNING", sent_owner(body))] * (now() > 55))
        return after(60, None)(body)

    server = server_with(**{"/jobs/launch": replaced})
    assert (launch(server, FIRST).job_ids, len(server.sent("/jobs/launch"))) == ([1], 1)


def test_a_job_whose_metadata_was_dropped_is_known_by_its_label():
    server = server_with(ours(1, "SUCCEEDED", metadata={}, entrypoint=str(Label(NAME, FIRST.to_metadata()))))
    assert launch(server, RETRY).job_ids == [1]
    server.rows[0]["status"] = "RUNNING"
    assert [job.owner for job in run(ManagedBackend(server.client()).live())] == [FIRST]


def test_a_persons_job_of_the_same_name_is_not_ours():
    server = server_with(ours(1, "RUNNING", metadata={}, entrypoint=f"sky jobs launch -n {NAME}"))
    assert (launch(server, RETRY).job_ids, cancelled(server)) == ([99], [])


@pytest.mark.parametrize(
    ("renamed", "dropped", "attaches"), [(True, False, True), (False, True, True), (True, True, False)]
)
def test_a_clusters_job_that_a_policy_has_changed_is_watched_with_a_warning(renamed, dropped, attaches):
    rows = []

    def policy(body):
        metadata = {} if dropped else sent_owner(body).to_metadata()
        rows.append(on_cluster("RUNNING", job_id=len(rows) + 1, job_name="x" if renamed else NAME, metadata=metadata))
        return {"job_id": len(rows)}

    server = Scripted({"/launch": policy, "/queue": rows})
    backend = ClusterBackend(server.client(), "gpus")
    first, retry = (run(Launcher(backend, it, 600).launch(LaunchPlan(SPEC))) for it in (FIRST, RETRY))
    assert (first.job_ids, retry.job_ids) == ([1], [1 if attaches else 2])
    rows[0]["status"] = "SUCCEEDED"
    assert run(watch_to_completion(backend, first, WatchOptions(15, 3600), {})).status == "SUCCEEDED"
    assert "some guarantees are off" in server.log.text


@pytest.mark.parametrize("command", [None, "sky launch x", "airflow-sky", "airflow-sky a=%%%ÿ name"])
def test_a_command_that_is_no_label(command):
    assert Label.parse(command) is None


def test_a_label_of_the_first_release_and_of_this_one():
    assert Label.parse(f"airflow-sky {NAME}") == Label(NAME)
    label = Label(NAME, {"owner": "é \"'$(x)"})
    assert (Label.parse(str(label)), str(label).endswith(FIRST.key)) == (label, True)
