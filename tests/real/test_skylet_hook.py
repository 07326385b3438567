"""Each of the skylet's calls, against a real one."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_sky.client.proto import jobs_pb2
from airflow_sky.errors import SkyConfigError, SkyNotFoundError, SkyUnavailableError, SkyVersionError
from airflow_sky.hooks import SkyHook, SkyletHook
from tests.support.grpc_proxy import Call
from tests.support.waiting import free_port, wait_for

PROGRAM = """
from sky.skylet import job_lib
print("Waiting for task resources on 1 node.\\nfirst\\nsecond")
job_lib.set_job_started({id})
job_lib.scheduler.schedule_step()
job_lib.set_exit_codes({id}, [0, 3])
job_lib.set_status({id}, job_lib.JobStatus.FAILED)
"""


def test_a_job_from_add_to_its_exit_codes(skylet):
    hook, before = SkyletHook(), time.time()
    job, folder = hook.add_job("by-hand", user_id="team-a", metadata={"note": "it's é"})
    assert hook.get_job_status([job, 9999]) == {job: "INIT", 9999: None}
    assert (hook.get_job_exit_codes(job), hook.get_job_status([])) == (None, {})
    assert hook.get_log_dirs_for_jobs([job])[job].endswith(f"{job}-by-hand")
    with pytest.raises(SkyNotFoundError):
        hook.get_job_ended_timestamp(job)

    hook.queue_job(job, PROGRAM.format(id=job), folder, managed_job={"name": "ignored", "pool": "", "user_id": None})
    sent = jobs_pb2.QueueJobRequest.FromString(skylet.seen[-1].body).managed_job
    assert (sent.HasField("pool"), sent.HasField("user_id")) == (True, False)
    assert list(hook.tail_logs(job, follow=True))[1:3] == ["first", "second"]
    assert next(hook.tail_logs(job, tail=1)) == "second"
    [row] = hook.get_job_queue(user_id="team-a")
    assert (row["job_id"], row["status"], row["metadata"]) == (job, "FAILED", {"note": "it's é"})
    assert before <= row["submitted_at"] <= row["start_at"] <= row["end_at"] <= time.time()
    assert abs(hook.get_job_submitted_timestamp(job) - row["submitted_at"]) <= 128
    assert abs(hook.get_job_ended_timestamp(job) - row["end_at"]) <= 128
    assert hook.get_job_exit_codes(job) == [0, 3]
    assert all(call.deadline < 2 * 24 * 3600 for call in skylet.seen)


def test_cancelling_failing_and_finding_dead_jobs(skylet):
    hook = SkyletHook()

    def start(program):
        job, folder = hook.add_job("idle")
        hook.queue_job(job, program, folder)
        return job

    sleeper = start("import time; time.sleep(60)")
    assert hook.cancel_jobs([]) == []
    assert [row["job_id"] for row in hook.get_job_queue(all_jobs=False)] == [sleeper]
    assert hook.cancel_jobs([sleeper]) == [sleeper]
    dead = start("pass")
    wait_for(lambda: hook.update_status() or hook.get_job_status([dead]) == {dead: "FAILED_DRIVER"}, "a sweep", 30)
    unqueued, _ = hook.add_job("idle")
    hook.fail_all_in_progress_jobs()
    assert hook.get_job_status([sleeper, unqueued]) == {sleeper: "CANCELLED", unqueued: "FAILED_DRIVER"}


def test_the_managed_job_table(controller):
    hook = SkyletHook("controller")
    pooled = hook.set_job_info_without_job_id("rows", sky_pool="p", user_id="u", num_jobs=2, task_names=["a", "b"])
    [empty] = hook.set_job_info_without_job_id("rows", sky_pool="", metadata={"k": "v"})
    [unset] = hook.set_job_info_without_job_id("rows")
    assert hook.get_all_job_ids_by_name("rows") == [unset, empty, *reversed(pooled)]
    rows = hook.get_job_table([pooled[0], empty, unset])["jobs"]
    assert [(row["pool"], row["user_hash"], row["metadata"]) for row in rows] == [
        *((None, None, {}), ("", None, {"k": "v"}), ("p", "u", {}), ("p", "u", {}))
    ]
    assert hook.get_job_table([])["jobs"] == []
    page = hook.get_job_table(name_match="rows", fields=["schedule_state"], page=2, limit=1)
    assert page["jobs"] == [{"job_id": empty, "task_id": 0, "status": "PENDING", "schedule_state": "INACTIVE"}]

    with pytest.raises(SkyConfigError, match="exactly one"):
        hook.cancel_managed_jobs(job_name="")
    assert "No job to cancel" in hook.cancel_managed_jobs([])
    hook.cancel_managed_jobs(sky_pool="p")
    hook.cancel_managed_jobs([empty])
    hook.cancel_managed_jobs(job_name="rows")
    assert {row["status"] for row in SkyHook().queue(name_match="rows")["jobs"]} == {"CANCELLED"}
    with pytest.raises(SkyVersionError, match=r"does not implement .*StreamLogs"):
        list(hook.stream_logs(unset))
    assert hook.get_version() == "43"


def test_a_job_table_over_4_mb_arrives(controller):
    hook = SkyletHook("controller")
    ids = hook.set_job_info_without_job_id("large", metadata={"padding": "x" * 1_000_000}, num_jobs=5)
    hook.cancel_managed_jobs(ids)
    assert sum(len(row["metadata"]["padding"]) for row in hook.get_job_table(ids)["jobs"]) == 5_000_000


@pytest.mark.parametrize("code", ["UNAVAILABLE", "RESOURCE_EXHAUSTED"])
def test_a_busy_skylet_is_tried_again(skylet, logged, code):
    skylet.on("GetVersion", lambda call: call.fail(code), times=2)
    assert logged(SkyletHook()).get_version() == "43"
    assert logged.text.count(f"{code} from the skylet") == 2


def test_a_call_that_makes_a_job_is_repeated_only_if_it_was_refused(skylet):
    hook = SkyletHook()
    skylet.on("AddJob", lambda call: call.fail("RESOURCE_EXHAUSTED"), times=1)
    job, folder = hook.add_job("once")
    skylet.on(None, Call.lose_reply, times=2)
    for call in (lambda: hook.add_job("twice"), lambda: hook.queue_job(job, "pass", folder)):
        with pytest.raises(SkyUnavailableError):
            call()
    assert (skylet.count("AddJob"), skylet.count("QueueJob")) == (3, 1)
    hook.fail_all_in_progress_jobs()


def test_text_that_would_reach_a_shell_is_refused(skylet):
    with pytest.raises(SkyConfigError, match="unquoted"):
        SkyletHook().add_job("a; touch b")
    with pytest.raises(SkyConfigError, match="unquoted"):
        SkyletHook().queue_job(1, "pass", "~/logs/$(id)")
    assert skylet.seen == []


def test_the_connection_test_names_what_is_wrong(skylet, sky_sandbox, connect):
    connect("closed", conn_type="skylet", host="127.0.0.1", port=free_port())
    connect("http", conn_type="skylet", host=sky_sandbox.status().url)
    connect("blank", conn_type="skylet")
    assert SkyletHook().test_connection() == (True, f"Connected to the skylet at {skylet.address} (version 43).")
    for conn_id, cause in {
        "closed": "no connection to the skylet",
        "http": "does not speak gRPC",
        "blank": "must be the address of a cluster's head node",
        "skypilot_default": "has the type `skypilot`",
        "missing": "with the type `skylet`",
    }.items():
        works, message = SkyletHook(conn_id).test_connection()
        assert not works
        assert cause in message


def test_a_skylet_that_has_moved_is_found_at_the_connections_new_address(warm_cluster, connect, logged):
    connect("moved", conn_type="skylet", host=f"127.0.0.1:{free_port()}")
    hook = logged(SkyletHook("moved"))
    with ThreadPoolExecutor() as pool:
        version = pool.submit(hook.get_version)
        wait_for(lambda: "no connection to the skylet" in hook.log.text, "the first failure")
        connect("moved", conn_type="skylet", host=warm_cluster)
        assert version.result(120).isdecimal()
