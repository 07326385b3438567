"""Pools, ranks and clusters on the real server."""

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from airflow_sky.errors import SkyError, SkyJobFailedError
from airflow_sky.hooks import SkyHook, SkyletHook
from airflow_sky.operators import (
    SkyClusterDownOperator,
    SkyClusterJobOperator,
    SkyJobOperator,
    SkyletJobOperator,
    SkyPoolApplyOperator,
    SkyPoolDownOperator,
)
from airflow_sky.sensors import SkyPoolSensor
from tests.support.raw import RequestFailed
from tests.support.tasks import execute


def task(kind, **options):
    return kind(task_id="task", dag=DAG("dag"), **options)


def ready(pool, **options):
    return execute(task(SkyPoolSensor, sky_pool=pool, poke_interval=1, timeout=200, **options))


def workers(pool):
    return {it["replica_id"] for it in SkyHook().pool_status(pool)[0]["replica_info"] if it["status"] == "READY"}


@pytest.mark.full
def test_a_pools_life(proxy, controller, tmp_path, logged):
    (tmp_path / "model").write_text("one")
    pool = {"sky_pool": "life", "spec": "workdir: .\nsetup: cat model", "base_dir": tmp_path, "workers": 1}
    proxy.on("/jobs/pool_apply", lambda exchange: (exchange.deliver(), exchange.hang_up()), times=1)
    assert execute(task(SkyPoolApplyOperator, **pool)) == "life"
    assert ready("life", deferrable=True) == 1
    execute(logged(task(SkyPoolApplyOperator, **pool)))
    assert (proxy.count("/jobs/pool_apply"), workers("life")) == (1, {1})

    script = 'echo "rank $SKYPILOT_JOB_RANK of $SKYPILOT_NUM_JOBS"; exit $((SKYPILOT_JOB_RANK * 99 % 197))'
    ranks = task(
        SkyJobOperator, spec={"run": script}, sky_pool="life", num_jobs=3, skip_on_exit_code=99, poll_interval=1
    )
    with pytest.raises(SkyJobFailedError, match=r"2 of 3 ranks .*: 1 \(job \d+, FAILED \[99\]\), 2 \(.* \[1\]\)"):
        execute(logged(ranks))
    assert [line.partition(") ")[2] for line in logged.lines if line.startswith("(")] == [
        f"rank {n} of 3" for n in range(3)
    ]
    assert proxy.count("/jobs/launch") == 1

    others = SkyletHook("controller").set_job_info_without_job_id("theirs", sky_pool="life")
    with pytest.raises(AirflowSkipException, match="left up for 1 other job"):
        execute(task(SkyPoolDownOperator, sky_pool="life"))
    SkyHook().cancel(others)
    for _ in range(2):
        execute(task(SkyPoolDownOperator, sky_pool="life"))
        assert SkyHook().pool_status("life") == []
    assert proxy.count("/jobs/pool_down") == 1


@pytest.mark.full
@pytest.mark.parametrize("mode", ["rolling", "blue_green"])
def test_a_resize_keeps_workers_and_an_update_replaces_them(sky_sandbox, mode):
    name = mode.replace("_", "-")

    def apply(**options):
        execute(task(SkyPoolApplyOperator, sky_pool=name, update_mode=mode, **options))

    with pytest.raises(AirflowFailException, match="no pool"):
        apply(workers=2)
    apply(spec="setup: echo one", workers=1)
    ready(name)
    apply(workers=2)
    assert (ready(name, min_workers=2), workers(name)) == (2, {1, 2})
    apply(spec="setup: echo two", workers=1)
    assert (ready(name), workers(name)) == (1, {3})
    execute(task(SkyPoolDownOperator, sky_pool=name))


@pytest.mark.full
def test_a_pool_whose_setup_fails_shows_that_log(sky_sandbox):
    spec = {"setup": "echo no module named $KEY; exit 1", "secrets": {"KEY": "planted"}}
    execute(task(SkyPoolApplyOperator, sky_pool="broken", spec=spec, workers=1))
    with pytest.raises(AirflowFailException, match=r"(?s)cannot reach 1.*no module named \*\*\*"):
        ready("broken", deferrable=True)
    execute(task(SkyPoolDownOperator, sky_pool="broken", purge=True))


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_jobs_and_their_cache_follow_a_pools_version_and_an_apply_mends_a_failed_update(sky_sandbox, tmp_path, logged):
    def apply(model, **options):
        # Each worker of an update is ready long after the one before it.
        in_turn = f"flock {tmp_path}/turn sleep {25 * (model != 'old')}"
        spec = {"setup": f"test ! -e {tmp_path}/broken && {in_turn} && echo {model} > ~/model"}
        execute(logged(task(SkyPoolApplyOperator, sky_pool="versions", spec=spec, workers=2, **options)))

    def answers():
        run = 'sleep 3; echo "::sky-result::\\"$(cat ~/model)\\""'
        job = task(SkyJobOperator, spec={"run": run}, sky_pool="versions", num_jobs=2, cache="v1", poll_interval=1)
        return (returned := execute(logged(job)))["results"], returned["cached"]

    try:
        apply("old")
        ready("versions", min_workers=2)
        assert [answers(), answers()] == [(["old", "old"], False), (["old", "old"], True)]
        with pytest.raises(AirflowFailException, match="keeps the `sky_config`"):
            apply("old", sky_config={"kubernetes.provision_timeout": 60})

        (tmp_path / "broken").touch()
        apply("new")
        with pytest.raises(AirflowFailException, match="cannot reach 1"):
            ready("versions")
        assert (answers(), "still has workers of an older version" in logged.text) == ((["old", "old"], False), True)

        (tmp_path / "broken").unlink()
        apply("new")
        assert ready("versions", deferrable=True) == 2
        assert [answers(), answers()] == [(["new", "new"], False), (["new", "new"], True)]
    finally:
        execute(task(SkyPoolDownOperator, sky_pool="versions", purge=True))


def test_a_generated_cluster_goes_with_its_task_even_after_a_lost_reply(proxy, sky_sandbox, tmp_path, logged):
    before = set(sky_sandbox.status().clusters)
    proxy.on("/launch", lambda exchange: (exchange.deliver(), exchange.hang_up()), times=1)
    spec = {"setup": "echo set up", "run": f"echo ran | tee -a {tmp_path}/runs; exit 3"}
    with pytest.raises(SkyJobFailedError, match="FAILED with exit code 3"):
        execute(logged(task(SkyClusterJobOperator, spec=spec, poll_interval=1, deferrable=True)))
    assert [line.partition(") ")[2] for line in logged.lines if line.startswith("(")] == ["set up", "ran"]
    assert ((tmp_path / "runs").read_text(), set(sky_sandbox.status().clusters) - before) == ("ran\n", set())


def test_a_named_cluster_is_reused_and_stays(raw, sky_sandbox):
    def run(**where):
        return execute(task(SkyClusterJobOperator, cluster="named", spec="run: echo", poll_interval=1), **where)

    def autostop():
        [cluster] = raw.call("/status", cluster_names=["named"], all_users=True)
        return cluster["autostop"], cluster["to_down"]

    first, retry = (run(run_id="same", try_number=number, max_tries=1) for number in (1, 2))
    assert ([first["job_id"], retry["job_id"]], first["exit_codes"], autostop()) == ([1, 1], [0], (60, False))
    detached = task(SkyClusterJobOperator, cluster="named", spec="run: echo", down=True, wait_for_completion=False)
    assert (execute(detached)["job_id"], autostop()) == (2, (10, True))
    for _ in range(2):
        execute(task(SkyClusterDownOperator, cluster="named"))
    assert "named" not in sky_sandbox.status().clusters


@pytest.mark.full
def test_a_stopped_cluster_keeps_its_autostop_its_files_and_its_jobs_result(raw, tmp_path):
    def run(command, cluster="rests", idle_minutes=None, **where):
        options = {"cluster": cluster, "idle_minutes": idle_minutes, "spec": {"run": command}, "poll_interval": 1}
        return execute(task(SkyClusterJobOperator, **options), **where)["job_id"], autostop(cluster)

    def autostop(cluster):
        return raw.call("/status", cluster_names=[cluster], all_users=True)[0]["autostop"]

    train = f"echo ran | tee ~/model >> {tmp_path}/runs"
    try:
        for number in (1, 2):
            assert run(train, run_id="same", try_number=number, max_tries=1) == (1, 60)
            raw.call("/stop", cluster_name="rests")
        assert (run("cat ~/model"), (tmp_path / "runs").read_text()) == ((2, 60), "ran\n")
        assert [run("true", idle_minutes=-1), run("true")] == [(3, -1), (4, -1)]

        raw.call("/launch", task="run: 'true'", cluster_name="theirs")
        assert run("true", "theirs") == (2, -1)
        raw.call("/autostop", cluster_name="theirs", idle_minutes=200)
        raw.call("/stop", cluster_name="theirs")
        assert run("true", "theirs") == (3, 200)
    finally:
        for cluster in ("rests", "theirs"):
            execute(task(SkyClusterDownOperator, cluster=cluster))


@pytest.mark.full
def test_a_retry_whose_cluster_cannot_restart_fails_and_launches_nothing(raw, proxy, sky_sandbox):
    def attempt(number):
        options = {"cluster": "scarce", "spec": "run: echo", "sky_resources": {"accelerators": "Recalled:1"}}
        return execute(
            task(SkyClusterJobOperator, poll_interval=1, **options), run_id="r", try_number=number, max_tries=2
        )

    try:
        attempt(1)
        raw.call("/stop", cluster_name="scarce")
        sky_sandbox.set(out_of_stock=["Recalled"])
        with pytest.raises(SkyError, match=r"(?s)could not start cluster scarce.*is not launched"):
            attempt(2)
        assert (proxy.count("/start"), proxy.count("/launch")) == (1, 1)
    finally:
        sky_sandbox.set(out_of_stock=[])
        execute(task(SkyClusterDownOperator, cluster="scarce"))


def test_a_cluster_that_is_also_used_through_its_skylet(raw, sky_sandbox, connect):
    raw.call("/launch", task="run: 'true'", cluster_name="both-ways")
    connect("skylet_default", conn_type="skylet", host=sky_sandbox.status().clusters["both-ways"])
    execute(task(SkyletJobOperator, command="true", logs="off"))
    assert [job["username"] for job in raw.call("/queue", cluster_name="both-ways", all_users=True)] == ["tester"] * 2

    SkyletHook().add_job("stray", user_id="unknown-to-the-server")
    with pytest.raises(RequestFailed, match="ValidationError"):
        raw.call("/queue", cluster_name="both-ways", all_users=True)
    options = {"cluster": "both-ways", "spec": "run: 'true'", "down": True, "logs": "off", "poll_interval": 1}
    assert execute(task(SkyClusterJobOperator, **options))["status"] == "SUCCEEDED"
