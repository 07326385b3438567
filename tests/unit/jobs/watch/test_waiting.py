"""Why a job waits, from events and logs as SkyPilot 0.14.3 wrote them on Kubernetes, and what ends such a wait."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_sky.client.masking import HideAll
from airflow_sky.jobs.backends.history import History, Setback
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.jobs.launch.earlier_tries import EarlierTries
from airflow_sky.jobs.limits import Limits
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.watch.explanation import explain_wait
from airflow_sky.jobs.watch.loop import WatchOptions, watch_to_completion
from airflow_sky.jobs.watch.waiting import WaitCheck
from airflow_sky.spec.fallback import Fallback
from airflow_sky.spec.load import load_spec
from tests.support.jobs import job, row
from tests.support.scripted import Failed, Scripted, after, table
from tests.support.virtual_time import now, run

HOUR = 3600
PULL = 'ErrImagePull: {}failed to pull and unpack image "r/x:1": failed to resolve reference "r/x:1": {}'
ABSENT = PULL.format("rpc error: code = NotFound desc = ", "r/x:1: not found")
DENIED = "pull access denied, repository does not exist or may require authorization"
SHORT = "Timed out while waiting for nodes. Pod status: Pending Details: '0/1 nodes: 1 Insufficient nvidia.com/gpu.' "
OOM = "Cluster is abnormal because x-head is not ready (Terminated unexpectedly.\nContainer errors: OOMKilled)."
GPUS = [["ours", [["H100", [1.0, 8.0], 16, 10], ["L4", [1.0], 4, 4]]]]
ASKING, BACKOFF = "Provisioning on kubernetes in ours", ("PENDING", "Job is in backoff")
STARTED, RESTARTING = ("RUNNING", "Job has started"), ("RECOVERING", "Job is restarting")
IN_BACKOFF = {"status": "PENDING", "submitted_at": 90.0, "details": "Job is in backoff", "resources": "1x[H100:12]"}
PULLING = {"status": "STARTING", "details": "Launching (1 pod(s) pending due to Pulling)", "resources": "1x[H100:12]"}


def failed(*reasons):
    place = "✗ Kubernetes (c{}) — (cpus=1)\n  Failed to acquire.\n  Reason: {}\n  Hint: x\n"
    return "Provision failed: Reasons:\n\n" + "".join(place.format(*it) for it in enumerate(reasons))


def events(*oldest_first):
    """An event is a status with its reason, or a cluster's reason alone."""
    pairs = (("STARTING", it) if isinstance(it, str) else it for it in oldest_first)
    return [{"task_id": 0, "new_status": it[0], "reason": it[1], "timestamp": at} for at, it in enumerate(pairs)][::-1]


def server(**routes):
    return Scripted({"/realtime_kubernetes_gpu_availability": GPUS, "/jobs/logs": "", "/jobs/cancel": None} | routes)


def watch(state, mask=None, limits=None, **routes):
    """Watch a job whose row has these values, until it succeeds after two hours."""

    def queue(body):
        if scripted.sent("/jobs/cancel"):
            return table(row("CANCELLED"))
        return table(row("SUCCEEDED") if now() > 2 * HOUR else row(**state))

    scripted = server(**{"/jobs/queue/v2": queue} | routes)

    async def timed():
        client = scripted.client()
        client.mask = mask or client.mask
        handle, options = JobHandle([7], "train", time.time()), WatchOptions(30, HOUR, limits=limits)
        outcome = await watch_to_completion(ManagedBackend(client), handle, options, {})
        return SimpleNamespace(limit=outcome.limit, message=outcome.message, took=now(), server=scripted)

    return run(timed())


@pytest.mark.parametrize(
    ("state", "history", "said"),
    [
        (
            IN_BACKOFF,
            [ASKING, failed(SHORT), BACKOFF],
            "PENDING: Job is in backoff. Kubernetes (c0): 0/1 nodes: 1 Insufficient nvidia.com/gpu. "
            "Free GPUs: 10 of 16 H100 in context ours.",
        ),
        (IN_BACKOFF, [ASKING, failed(ABSENT), BACKOFF], f"PENDING: Job is in backoff. Kubernetes (c0): {ABSENT}."),
        (PULLING, [ASKING], f"STARTING: {ASKING}. Free GPUs: 10 of 16 H100 in context ours."),
        (PULLING, [ASKING, PULLING["details"]], f"STARTING: {PULLING['details']}."),
        (
            PULLING,
            [failed(SHORT), BACKOFF, ASKING, "Setting up SkyPilot runtime"],
            "STARTING: Setting up SkyPilot runtime.",
        ),
        (
            PULLING | {"resources": "1x[CPU:1]"},
            [failed("No quota"), BACKOFF, ASKING],
            f"STARTING: {ASKING}. The last attempt has failed: Kubernetes (c0): No quota.",
        ),
    ],
    ids=["no-gpus", "no-image", "unschedulable", "pulling", "pulled", "again"],
)
def test_a_wait_is_told_in_kubernetess_words(state, history, said):
    backend = ManagedBackend(server(**{"/jobs/events": events(*history)}).client())
    assert run(explain_wait(backend, job(row(**state)))) == f"Job 7 (train) is {said}"


@pytest.mark.parametrize("history", [[], [ASKING, BACKOFF]], ids=["separate controller", "no event says why"])
@pytest.mark.parametrize(
    ("logged", "said"),
    [
        (
            "Failed to acquire resources in all zones in us-east-1",
            "Failed to acquire resources in all zones in us-east-1",
        ),
        ("CommandError\nFailed to rsync up: planted\n  Traceback: x", "Failed to rsync up: ***"),
        ("File mount source is outside\n  Traceback: x", "X: File mount source is outside"),
        (None, "Its last launch has failed, and the job's controller log in SkyPilot's dashboard says why"),
    ],
)
def test_in_backoff_is_never_all_that_is_said(history, logged, said):
    log = (
        f"Failed to launch a cluster with error: X:\n{logged}\nRetrying to launch the cluster in 6 s.\n"
        if logged
        else ""
    )
    backend = ManagedBackend(server(**{"/jobs/events": events(*history), "/jobs/logs": log}).client(["planted"]))
    assert run(explain_wait(backend, job(row(**IN_BACKOFF)))).endswith(f"Job is in backoff. {said}.")


@pytest.mark.parametrize(
    ("reasons", "is_absent"),
    [
        ([ABSENT], True),
        ([ABSENT, ABSENT], True),
        ([PULL.format("", f"{DENIED}: server message: insufficient_scope: authorization failed")], True),
        ([PULL.format("", f"{DENIED}: denied: Your authorization token has expired")], False),
        (["ErrImagePull: initializing source docker://r/x:1: reading manifest 1 in r/x: manifest unknown"], True),
        (['InvalidImageName: Failed to apply default image tag "X"'], True),
        ([ABSENT, SHORT], False),
        ([PULL.format("", "failed with status code [manifests 1]: 503 Service Unavailable")], False),
        ([PULL.format("", "failed to do request: dial tcp: lookup r: no such host")], False),
        ([PULL.format("", "unexpected status code: 429 Too Many Requests")], False),
        ([PULL.format("", "failed to authorize: 401 Unauthorized")], False),
        (["ErrImagePull: code = NotFound desc = failed to copy: content at https://r/blobs/x not found"], False),
        ([], False),
    ],
)
def test_only_a_registrys_own_no_in_every_place_is_a_verdict(reasons, is_absent):
    assert Setback(failed(*reasons)).lacks_its_image is is_absent


@pytest.mark.parametrize("mask", [None, HideAll()], ids=["masked", "hidden"])
def test_a_job_without_its_image_is_cancelled_at_once(mask):
    ended = watch(IN_BACKOFF, mask, **{"/jobs/events": events(ASKING, failed(ABSENT), BACKOFF)})
    assert (ended.limit, ended.took < 30, "r/x:1: not found" in ended.message) == ("ErrImagePull", True, not mask)


@pytest.mark.parametrize(
    "history",
    [
        events(failed(ABSENT), BACKOFF, ASKING, failed(SHORT), BACKOFF),
        events(failed(ABSENT), BACKOFF, STARTED, ("RECOVERING", "Cluster preempted")),
        events(failed(ABSENT), BACKOFF, ASKING),
        Failed("OperationalError", "database is locked"),
        lambda body: after(HOUR, [])(body) if body.get("include_cluster_events") else [],
    ],
    ids=["pushed since", "has run since", "tried again", "unreadable", "slow"],
)
def test_a_job_that_may_get_better_waits_on_and_is_asked_about_ever_more_seldom(history):
    ended = watch(IN_BACKOFF, **{"/jobs/events": history})
    asked = [it for it in ended.server.sent("/jobs/events") if it.get("include_cluster_events")]
    assert (ended.limit, ended.took > 2 * HOUR, 10 < len(asked) < 35) == (None, True, True)


RECOVERING = {"status": "RECOVERING", "details": "Recovering"}
TWICE = [STARTED, OOM, ("RECOVERING", OOM), STARTED, OOM, ("RECOVERING", OOM)]


@pytest.mark.parametrize(
    ("state", "history", "max_recoveries", "limit"),
    [
        (RECOVERING, [STARTED, OOM, ("RECOVERING", OOM), OOM, RESTARTING], None, None),
        (RECOVERING, [STARTED, OOM, ("RECOVERING", OOM)], 0, "OOMKilled"),
        (RECOVERING, [STARTED, ("RECOVERING", "Cluster preempted")], 0, "max_recoveries"),
        (RECOVERING | {"recovery_count": 1}, TWICE, None, "OOMKilled"),
        (RECOVERING | {"recovery_count": 1}, TWICE, 9, "OOMKilled"),
        (IN_BACKOFF, [ASKING, OOM, BACKOFF, ASKING, OOM, BACKOFF], None, "OOMKilled"),
        ({"status": "RUNNING", "recovery_count": 2, "last_recovered_at": time.time() + HOUR}, TWICE, None, "OOMKilled"),
        ({"status": "RUNNING", "recovery_count": 2, "last_recovered_at": 200.0}, [*TWICE, STARTED], None, None),
    ],
    ids=["once", "at the limit", "preempted", "twice", "below the limit", "at the start", "missed", "outlived"],
)
def test_a_second_oom_kill_ends_a_job_and_none_is_called_a_preemption(state, history, max_recoveries, limit):
    ended = watch(state, limits=Limits(max_recoveries=max_recoveries), **{"/jobs/events": events(*history)})
    assert (ended.limit, "preempted" in ended.message) == (limit, limit == "max_recoveries")


def test_a_controllers_log_shows_an_oom_kill_and_a_jobs_own_lines_show_nothing():
    lost = ["Cluster is preempted or failed (status: INIT). Recovering...", *OOM.split("\n"), "=== Recovering... ==="]
    assert History.of_log(lost).was_out_of_memory
    assert History.of_log([f"(train, pid=4) {line}" for line in lost]) == History()
    printed = events(("RECOVERING", "Last output from container x:\nOOMKilled"))
    assert not History.of_events(printed, 0).was_out_of_memory


@pytest.mark.parametrize(
    ("history", "max_recoveries", "chosen"),
    [
        (TWICE, None, "memory"),
        ([STARTED, ("RECOVERING", OOM)], 0, "memory"),
        ([STARTED, ("RECOVERING", OOM), STARTED], None, None),
        ([STARTED, ("RECOVERING", "Cluster preempted")], 0, "spot"),
    ],
    ids=["twice", "at the limit", "cancelled long after", "preempted"],
)
def test_a_retry_takes_an_oom_kill_that_has_ended_the_job_for_137(history, max_recoveries, chosen):
    owner = Owner("prod", "dag", "run", "task", -1, 1.0, 1, 1, send_id="first")
    cancelled = row("CANCELLED", job_name=owner.job_name(), metadata=owner.to_metadata())
    backend = ManagedBackend(server(**{"/jobs/queue/v2": table(cancelled), "/jobs/events": events(*history)}).client())
    fallbacks = [Fallback(frozenset([on]), envs={"WHY": why}) for on, why in (("preempted", "spot"), (137, "memory"))]
    tries = EarlierTries(backend, None, replace(owner, try_number=2), Limits(max_recoveries=max_recoveries), None)
    plan = run(tries.adjust(LaunchPlan(load_spec("run: a"), fallbacks=fallbacks)))
    assert plan.spec.tasks[0].get("envs", {}).get("WHY") == chosen


@pytest.mark.parametrize("afresh", [False, True])
def test_a_thousand_waiting_jobs_ask_one_after_another_and_count_the_gpus_together(afresh):
    scripted = server(**{"/jobs/events": events(ASKING, failed(SHORT), BACKOFF)})

    async def look():
        backend = ManagedBackend(scripted.client())
        checks = [(WaitCheck(backend), job(row(job_id=number, **IN_BACKOFF))) for number in range(1000)]
        await asyncio.gather(*(check.explained([state], afresh) for check, state in checks))
        assert now() < (21 if afresh else 6)
        await asyncio.sleep(60 - now())
        return len(scripted.sent("/jobs/events")), len(scripted.sent("/realtime_kubernetes_gpu_availability"))

    asked, counted = run(look())
    assert (50 < asked < 70, 1 <= counted <= (7 if afresh else 1)) == (True, True)
