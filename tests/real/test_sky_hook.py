import hashlib

import pytest

from airflow_sky.errors import SkyConfigError, SkyNotFoundError
from airflow_sky.hooks import SkyHook
from tests.support.environments import sky_release
from tests.support.proxy import FROM_SKYPILOT, SHUTTING_DOWN
from tests.support.waiting import wait_for


def test_launch_then_queue_logs_and_events(raw):
    hook = SkyHook(user_name="ml@example.com")
    stages = [{"name": "one", "run": "echo $WORD $KEY"}, {"name": "two", "run": "seq 3; exit 5"}]
    job = hook.launch(spec=stages, name="both", envs={"WORD": "hello"}, secrets={"KEY": "k"})
    raw.wait(job)

    rows = sorted(hook.queue([job])["jobs"], key=lambda row: row["task_id"])
    assert [(row["task_name"], row["status"]) for row in rows] == [("one", "SUCCEEDED"), ("two", "FAILED")]
    assert rows[0]["job_name"].startswith("both-")
    assert (rows[0]["user_name"], rows[0]["user_hash"]) == (
        "ml@example.com",
        hashlib.md5(b"ml@example.com").hexdigest()[:8],
    )
    assert "failure_reason" not in hook.queue([job], fields=["pool"])["jobs"][0]
    assert hook.queue([])["jobs"] == hook.queue([10**6])["jobs"] == []

    output = [line.partition(") ")[2] for line in hook.logs(job) if "pid=" in line]
    assert output == ["hello k", "1", "2", "3"]
    assert next(line for line in hook.logs(job, stage=1, tail=2) if "pid=" in line).endswith(") 3")
    failures = [event["reason"] for event in hook.events(job) if event["new_status"] == "FAILED"]
    assert ["exit code 5" in reason for reason in failures] == [sky_release() >= "0.14"]
    assert len(hook.events(job, limit=2)) == 2


def test_paging_and_a_cancel_that_reaches_another_workspace(raw):
    raw.workspace("research")
    hook = SkyHook(user_id="pager", workspace="research")
    jobs = [hook.launch(spec="run: sleep 300", name="paged") for _ in range(3)]
    pages = [hook.queue(name_match="paged", page=page, limit=2) for page in (1, 2)]
    assert [[row["job_id"] for row in page["jobs"]] for page in pages] == [jobs[:0:-1], jobs[:1]]
    assert (pages[0]["total"], pages[0]["jobs"][0]["workspace"]) == (3, "research")

    with pytest.raises(SkyNotFoundError, match="no job 999999"):
        SkyHook().cancel([jobs[0], 999999])
    SkyHook().cancel(jobs)
    assert [row["status"] for row in raw.rows(*jobs)] == ["CANCELLED"] * 3


def test_a_user_given_by_id_keeps_the_name_that_they_have(sky_sandbox):
    assert "as Team K (team-k)" in SkyHook(user_id="team-k", user_name="Team K").test_connection()[1]
    SkyHook(user_id="team-k", user_name="Team K").queue([])
    assert "as Team K (team-k)" in SkyHook(user_id="team-k").test_connection()[1]


@pytest.mark.parametrize(
    ("fault", "sends"),
    [
        pytest.param(lambda it: it.reply(503, SHUTTING_DOWN, FROM_SKYPILOT), 2, id="refused"),
        pytest.param(lambda it: (it.deliver(), it.hang_up()), 1, id="reply lost"),
        pytest.param(lambda it: (it.deliver(), it.reply(503, "upstream reset")), 1, id="a proxy's 503"),
        pytest.param(lambda it: it.reply(504, "timed out"), 2, id="never arrived"),
    ],
)
def test_a_launch_is_resent_only_if_it_made_no_job(proxy, fault, sends):
    proxy.on("/jobs/launch", fault, times=1)
    job = SkyHook().launch(spec="run: sleep 300", name=f"once{proxy.url[-5:]}")
    assert [row["job_id"] for row in SkyHook().queue(name_match=f"once{proxy.url[-5:]}")["jobs"]] == [job]
    assert proxy.count("/jobs/launch") == sends
    SkyHook().cancel(job)


def test_a_launch_that_skypilot_rejects_says_why(sky_sandbox):
    with pytest.raises(SkyConfigError, match="rnu"):
        SkyHook().launch(spec={"rnu": "true"})


@pytest.mark.full
def test_a_pool_is_applied_resized_and_taken_down(sky_sandbox, logged):
    hook = logged(SkyHook())
    hook.pool_apply("hooked", spec={"setup": "true", "secrets": {"KEY": "planted-secret"}}, workers=1)
    [pool] = wait_for(lambda: [p for p in hook.pool_status("hooked") if p["status"] == "READY"], "the pool")
    assert [worker["status"] for worker in pool["replica_info"]] == ["READY"]
    assert "planted-secret" not in str(hook.pool_status())

    hook.pool_apply("hooked", workers=0)
    wait_for(lambda: hook.pool_status("hooked")[0]["target_num_replicas"] == 0, "the resize")
    with pytest.raises(SkyConfigError, match="every pool that it matches"):
        hook.pool_down("*")
    hook.pool_down("hooked")
    wait_for(lambda: hook.pool_status("hooked") == [], "the pool to go")
