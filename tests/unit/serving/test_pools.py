"""A pool's versions, in what the real server does too slowly or too seldom."""

import json
from dataclasses import replace

import pytest
import yaml

from airflow_sky.client.serve import MADE_OF, POOL
from airflow_sky.errors import SkyConfigError, SkyTimeoutError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.serving.checks import CountCheck
from airflow_sky.serving.pools import apply_pool
from airflow_sky.serving.records import Records
from airflow_sky.spec.fingerprint import Description
from airflow_sky.spec.load import load_spec
from airflow_sky.spec.references import IMAGE, OF_POOL, Reference
from tests.support.scripted import Scripted
from tests.support.virtual_time import now, run

SPEC = load_spec("setup: get $KEY\nsecrets: {KEY: planted}\nvolumes: {/data: lake}", kind="pool")


def pool(*workers, task=None, used_by=()):
    """Version 2 of a pool. A worker is a status, with `old ` before it if it is of version 1."""
    info = [
        {"replica_id": at, "status": it.removeprefix("old "), "version": 2 - it.startswith("old "), "used_by": used_by}
        for at, it in enumerate(workers, 1)
    ]
    record = {"name": "p", "status": "READY", "version": 2, "target_num_replicas": 2, "replica_info": info}
    return [record | {"yaml_content": task or "pool: {workers: 2}"}]


def apply(status, description=None, spec=SPEC):
    """Return the tasks that an apply sends, and when it has ended."""
    server = Scripted({"/jobs/pool_status": status, "/jobs/pool_apply": None})

    async def timed():
        await apply_pool(server.client(), "p", spec, description or Description(), 2, "rolling")
        return [body["task"] for body in server.sent("/jobs/pool_apply")], now()

    return run(timed())


def sense(before, after):
    server = Scripted({"/jobs/pool_status": lambda body: before if now() < 1800 else after, "/jobs/pool_logs": ""})

    async def timed():
        check = CountCheck(Records(server.client(), POOL), "p", 1, False)
        return (await check.wait(15, 86400)).result, now() >= 1800

    return run(timed())


@pytest.mark.parametrize("old", ["old READY", "old NOT_READY", "old STARTING"])
def test_the_sensor_waits_until_no_job_can_land_on_an_older_worker(old):
    assert sense(pool(old, "READY", "STARTING"), pool("old SHUTTING_DOWN", "old FAILED", "READY")) == ("passed", True)


def test_the_sensor_fails_when_older_workers_stay_because_new_ones_keep_failing():
    assert sense(pool("old READY", "READY", *["FAILED"] * 6, "STARTING"), None) == ("missed", False)


SIX_FAILURES = ["FAILED_CLEANUP", *["FAILED_PROVISION"] * 5]


def without(worker, records):
    return [it | {"replica_info": [at for at in it["replica_info"] if at["replica_id"] != worker]} for it in records]


@pytest.mark.parametrize(
    ("meanwhile", "result"),
    [
        (pool(*SIX_FAILURES, "PROVISIONING"), "missed"),
        (pool("FAILED_CLEANUP"), "missed"),
        (pool(*SIX_FAILURES[1:], "PROVISIONING"), "passed"),
        (pool(*SIX_FAILURES, "STARTING", "PROVISIONING"), "passed"),
        (pool(*SIX_FAILURES, "NOT_READY", "PROVISIONING"), "passed"),
        (without(7, pool(*SIX_FAILURES, "READY", "PROVISIONING")), "passed"),
    ],
)
def test_the_sensor_fails_when_workers_keep_failing_but_not_for_old_failures(meanwhile, result):
    assert sense(meanwhile, pool("READY")) == (result, result == "passed")


@pytest.mark.parametrize(
    ("workers", "is_sent"),
    [
        (("old READY", "FAILED", "FAILED"), True),
        (("old READY", "FAILED_INITIAL_DELAY", "STARTING"), True),
        (("old READY", "STARTING"), False),
        (("old FAILED", "STARTING"), False),
        (("FAILED_PROVISION", "PROVISIONING"), False),
        ((*["FAILED_PROVISION"] * 6, "PROVISIONING"), True),
        (("FAILED", "READY"), False),
    ],
)
def test_the_same_spec_is_applied_again_only_to_mend_a_version_that_has_failed(workers, is_sent):
    [task], _ = apply([])
    assert apply(pool(*workers, task=task))[0] == [task] * is_sent
    assert apply(pool(*workers, task=task), spec=None)[0] == [None] * is_sent


def image(content, **doubt):
    return Description({}, {Reference(IMAGE, "private"): content}, **doubt)


def unseen(execution_id):
    return image(execution_id, unseen={Reference(IMAGE, "private"): "HTTP 401"})


@pytest.mark.parametrize(
    ("before", "after", "setup", "waits"),
    [
        (unseen("monday"), unseen("tuesday"), "a", True),
        (image("first"), unseen("tuesday"), "a", True),
        (unseen("monday"), image("first"), "a", True),
        (image("first"), image("private", ignored=frozenset(["private"])), "a", True),
        (image("first"), image("second"), "a", False),
        (unseen("monday"), unseen("tuesday"), "b", False),
    ],
)
def test_a_mere_doubt_makes_new_workers_only_once_no_job_runs_on_the_old(before, after, setup, waits):
    first, second = (load_spec(f"setup: {it}", kind="pool") for it in ("a", setup))
    [task], _ = apply([], before, first)

    def status(body):
        return pool("READY", task=task, used_by=[7] * (now() < 1800))

    sent, at = apply(status, after, second)
    assert (len(sent), at >= 1800, apply(status, before, first)[0]) == (1, waits, [])


def test_a_pool_that_is_never_idle_fails_a_doubtful_apply_and_not_one_that_mends_it():
    [task], _ = apply([], unseen("monday"))
    with pytest.raises(SkyTimeoutError, match=r'would end jobs that still run there.*ignore_changes=\["private"\]'):
        apply(pool("READY", task=task, used_by=[7]), unseen("tuesday"))
    assert len(apply(pool("old READY", "FAILED", "FAILED", task=task, used_by=[7]), unseen("tuesday"))[0]) == 1


def test_a_version_says_what_its_jobs_cannot_take_for_granted():
    def made_of(description):
        return json.loads(yaml.safe_load(apply([], description)[0][0])["_metadata"][MADE_OF])

    found = [made_of(it) for it in (unseen("monday"), image("private", ignored=frozenset(["private"])))]
    assert [it["references"] for it in found] == [[["the volume", "/data", ""], [OF_POOL, "private", ""]]] * 2
    assert (found[0]["key"] == found[1]["key"] != made_of(image("first"))["key"], "planted" in str(found)) == (
        True,
        False,
    )


def test_a_setting_that_cannot_change_is_recorded_once_and_is_no_reason_for_new_workers():
    first, second = (replace(SPEC, config={"kubernetes": {"provision_timeout": it}}) for it in (1, 2))
    unrecorded = yaml.safe_load(apply([], spec=first)[0][0])
    unrecorded["_metadata"] = {POOL.mark: unrecorded["_metadata"][POOL.mark]}
    [task], _ = apply(pool("READY", task=yaml.safe_dump(unrecorded)), spec=first)
    assert apply(pool("READY", task=task), spec=first)[0] == []
    assert apply(pool("READY", task=task), Description(ignored=frozenset(["sky_config"])), second)[0] == []
    with pytest.raises(SkyConfigError, match="keeps the `sky_config` with which pool p was created"):
        apply(pool("READY", task=task), spec=second)


@pytest.mark.parametrize("ignored", ["setup: a", "file_mounts: {/a: s3://b}", "volumes: {/a: b}"])
def test_what_a_pool_would_ignore_of_a_job_is_refused(ignored):
    spec = load_spec(f"run: a\n---\nrun: b\n{ignored}")
    with pytest.raises(SkyConfigError, match=f"would ignore the `{ignored.partition(':')[0]}` of a job on pool p"):
        LaunchPlan(spec, pool="p")


def test_a_pool_whose_workers_cannot_be_listed_is_not_taken_for_idle():
    [task], _ = apply([], unseen("monday"))
    bare = [pool(task=task)[0] | {"target_num_replicas": None}]
    sent, took = apply(lambda body: bare if now() < 1800 else pool("READY", task=task), unseen("tuesday"))
    assert (len(sent), 1800 < took < 1900) == (1, True)


@pytest.mark.parametrize(
    ("answer", "since", "result"),
    [("x:1: not found", "", "missed"), ("x:1: not found", "Launching on Kubernetes.", "passed"), ("503", "", "passed")],
    ids=["absent", "being pulled", "registry down"],
)
def test_a_sensor_gives_up_on_workers_whose_image_does_not_exist(answer, since, result):
    log = f"""⚙︎ Launching on Kubernetes.
sky.exceptions.ResourcesUnavailableError: Failed to acquire resources in context ours.
Reason: ErrImagePull: failed to pull and unpack image "x:1": failed to resolve reference "x:1": {answer}

↺ Trying other potential resources.
Failed to provision all possible launchable resources. Relax the task's resource requirements.
{since}
"""
    server = Scripted({"/jobs/pool_logs": log})
    server.routes["/jobs/pool_status"] = lambda body: pool("PROVISIONING" if now() < 1800 else "READY")
    check = CountCheck(Records(server.client(), POOL), "p", 1, False)
    assert run(check.wait(30, 3600)).result == result
    assert server.log.text.count("worker has failed: Kubernetes: ErrImagePull") == (not since)
