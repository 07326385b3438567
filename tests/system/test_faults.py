"""The fault matrix: what happens to one task. Faults that hit every task at once are in test_outages.py."""

import datetime
import json
import threading
import time

import pytest

from airflow_sky.reaper.listener import INTERVAL
from tests.support.case import RUN_ID, WITH_CLUSTERS, matrix
from tests.support.proxy import FROM_SKYPILOT, SHUTTING_DOWN
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side
MANAGED = ("managed-blocking", "managed-deferred")
BLOCKING = ("managed-blocking", "skylet-blocking")
ALL_BLOCKING = (*BLOCKING, "cluster-blocking")


def launch_route(case):
    return (case.skylet, "QueueJob") if case.skylet else (case.proxy, "/launch" if case.cluster else "/jobs/launch")


def hold_launch(case, deliver):
    proxy, route = launch_route(case)
    if case.skylet and not deliver:
        route = "AddJob"
    return proxy.hold(route, deliver)


def reap(case, *flags):
    """Run the reaper on this case's own workspace, so that it cannot hide another case's leak."""
    conn_id = f"{case.name}_reaper"
    if not case.airflow.sql("SELECT 1 FROM connection WHERE conn_id = %s", conn_id):
        case.connect(conn_id, conn_type="skypilot", host=case.sky_url, extra=json.dumps({"workspace": space(case)}))
    return json.loads(case.airflow.command("reap", "--json", "--conn-id", conn_id, *flags, program="airflow-sky"))


def space(case):
    case.raw.workspace(name := case.name.replace("_", "-").lower()[-60:].strip("-"))
    return name


# A worker dies


@matrix(
    "how when",
    *((how, when) for how in ("SIGKILL", "SIGTERM") for when in ("unsent", "unanswered")),
    core=["SIGKILL unanswered managed-deferred"],
    variants=WITH_CLUSTERS,
)
def test_death_in_launch(case, how, when, variant):
    gate = hold_launch(case.use(variant), deliver=when == "unanswered")
    case.run(case.script(), retries=1)
    assert gate.arrived.wait(400)
    case.signal_worker(how)
    case.expect("success", 1, "SUCCEEDED")
    assert case.column("try_number") == 2


@matrix(
    "how", "SIGKILL", "SIGTERM", variants=ALL_BLOCKING, core=["SIGTERM managed-blocking", "SIGKILL cluster-blocking"]
)
def test_death_mid_run(case, how, variant):
    case.use(variant).run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    case.signal_worker(how)
    case.wait_for_log("Attaching to try 1's job")
    case.release()
    case.expect("success", 1, "SUCCEEDED")


@matrix("how", "SIGKILL", "SIGTERM", variants=BLOCKING)
def test_death_after_success(case, how, variant):
    case.use(variant)
    (case.skylet or case.proxy).on("GetJobStatus" if case.skylet else "/jobs/queue/v2", lambda it: it.hang_up())
    case.run(case.script(), retries=1)
    case.wait_for_statuses("SUCCEEDED")
    case.signal_worker(how)
    (case.skylet or case.proxy).heal()
    case.expect("success", 1, "SUCCEEDED")
    assert case.column("try_number") == 2


@matrix("", variants=ALL_BLOCKING, core=["skylet-blocking"])
def test_eviction_of_last_try(case, variant):
    case.use(variant).run(case.script(hold=True))
    case.wait_until_watching()
    case.signal_worker("SIGTERM")
    case.expect("failed", 1, "CANCELLED")


@pytest.mark.full
def test_the_reaper_takes_only_what_is_forgotten(case):
    spec = {"run": case.script(hold=True)}
    case.start_dag(f"""
        common = dict(spec={spec!r}, workspace={space(case)!r}, logs="off")
        job = SkyJobOperator(task_id="job", **common)
        SkyJobOperator(task_id="retrying", retries=1, retry_delay=datetime.timedelta(hours=1), **common)
        SkyJobOperator(task_id="detached", wait_for_completion=False, **common)
        job >> SkyReapOperator(task_id="reap", workspace={space(case)!r}, cancel=True, trigger_rule="all_done")
    """)
    case.wait_for_runs(3)
    case.signal_worker("SIGKILL", task="retrying")
    case.wait_for_state("up_for_retry", task="retrying")
    case.signal_worker("SIGKILL")
    assert (case.wait_for_end(), case.wait_for_end("reap")) == ("failed", "success")
    assert [(it["task_id"], it["task_state"], it["cancelled"]) for it in case.xcom(task="reap")] == [
        ("job", "failed", True)
    ]

    time.sleep(INTERVAL + 5)  # until then the scheduler knows the task, and would cancel the job of a deleted one
    case.airflow.sql("DELETE FROM task_instance WHERE dag_id = %s AND task_id = 'retrying'", case.name)
    assert [(it["task_id"], it["task_state"], it["cancelled"]) for it in reap(case, "--cancel")] == [
        ("retrying", None, False)
    ]
    statuses = {job["owner"]["task_id"]: job["status"] for job in case.jobs()}
    assert statuses == {"job": "CANCELLED", "retrying": "RUNNING", "detached": "RUNNING"}


# The network fails


@matrix("", variants=WITH_CLUSTERS, core=["managed-blocking"])
def test_reply_dropped(case, variant):
    proxy, route = launch_route(case.use(variant))
    proxy.on(route, lambda exchange: (exchange.deliver(), exchange.hang_up()), times=1)
    case.run(case.script())
    case.expect("success", 1, "SUCCEEDED")
    assert proxy.count(route) == 1


@matrix("", variants=MANAGED)
def test_launch_overtaken_by_its_resend(case, variant):
    """No client can prevent this second job. It is cancelled when the task ends."""
    case.use(variant).proxy.on("/jobs/launch", lambda exchange: exchange.reply(504, "Gateway Timeout"), times=1)
    wait = f"mkdir {case.folder}/first || sleep 600"
    case.run(case.script(wait, hold=True))
    case.wait_until_watching()
    next(exchange for exchange in case.proxy.seen if exchange.route == "/jobs/launch").deliver()
    case.wait_for_runs(2)
    case.release()
    case.expect("success", 2, "SUCCEEDED", "CANCELLED")


@matrix("")
def test_launch_delayed(case, variant):
    proxy, route = launch_route(case.use(variant))

    def delay(exchange):
        threading.Timer(1.5, exchange.deliver).start()
        exchange.hang_up()

    proxy.on(route, delay, times=1)
    case.run(case.script())
    case.expect("success", 1, "SUCCEEDED")


@matrix("")
def test_errors_for_a_minute(case, variant):
    case.use(variant)
    replies = [(502, "Bad Gateway"), (503, SHUTTING_DOWN, FROM_SKYPILOT), (504, "Gateway Timeout"), (503, "Busy")]
    proxy, route = launch_route(case)

    def fail(exchange):
        return exchange.fail() if case.skylet else exchange.reply(*replies[len(proxy.seen) % len(replies)])

    def fail_for_a_minute():
        proxy.on(None, fail)
        time.sleep(60)
        proxy.heal()

    gate = proxy.hold(route)
    case.run(case.script(hold=True))
    assert gate.arrived.wait(400)
    gate.release.set()
    fail_for_a_minute()
    case.wait_until_watching()
    case.release()
    fail_for_a_minute()
    case.expect("success", 1, *(["FAILED_DRIVER"] if case.skylet else []), "SUCCEEDED")


# A person decides


@matrix(
    "act",
    *("failed", "success", "run failed"),
    core=["failed managed-blocking", "success managed-deferred"],
)
def test_marked(case, act, variant):
    case.use(variant).run(case.script(hold=True), retries=1)
    case.wait_until_watching()
    # The sandbox's queue is faster than a real server's, which takes longer than Airflow leaves a trigger alone.
    case.proxy.on("/jobs/queue/v2", lambda exchange: (time.sleep(3), exchange.forward()))
    if act == "run failed":
        case.airflow.api("PATCH", f"/dags/{case.name}/dagRuns/{RUN_ID}", {"state": "failed"})
    else:
        case.mark(act)
    case.expect(act.split()[-1], 1, "CANCELLED")


@matrix("")
def test_dagrun_timeout(case, variant):
    case.use(variant).run(case.script(hold=True), dag={"dagrun_timeout": datetime.timedelta(hours=1)}, retries=1)
    case.wait_until_watching()
    case.airflow.sql("UPDATE dag_run SET start_date = start_date - interval '2 hours' WHERE dag_id = %s", case.name)
    case.expect("skipped", 1, "CANCELLED")


@matrix("", variants=MANAGED)
def test_marked_before_the_launch_has_ended(case, variant):
    gate = case.use(variant).proxy.hold("/api/get")
    case.run(case.script(hold=True), retries=1)
    assert gate.arrived.wait(400)
    case.mark("failed")
    case.wait_for_statuses("CANCELLED")


@matrix("", variants=MANAGED)
def test_marked_while_queued(case, variant):
    gate = hold_launch(case.use(variant), deliver=False)
    case.run(case.script(hold=True), retries=1, workspace=space(case))
    assert gate.arrived.wait(400)
    worker = case.worker()
    case.mark("failed")
    wait_for(lambda: not worker.is_running(), "the worker to end")
    gate.exchange.deliver()
    case.wait_for_runs()
    case.wait_for_statuses("RUNNING")
    assert ([it["cancelled"] for it in reap(case)], case.statuses()) == ([False], ["RUNNING"])
    assert [it["cancelled"] for it in reap(case, "--cancel")] == [True]
    case.expect("failed", 1, "CANCELLED")


@matrix("", variants=WITH_CLUSTERS, core=["managed-deferred", "cluster-deferred"])
def test_cleared_mid_run(case, variant):
    case.use(variant).run(case.script(hold=True))
    case.wait_until_watching()
    case.clear()
    case.wait_until_watching(runs=2)
    case.wait_for_statuses("CANCELLED", "RUNNING")
    case.release()
    case.expect("success", 2, "CANCELLED", "SUCCEEDED")


@matrix("", core=["skylet-blocking"])
def test_cleared_after_success(case, variant):
    case.use(variant).run(case.script())
    case.expect("success", 1, "SUCCEEDED")
    case.wait_for_run()
    case.clear()
    case.expect("success", 2, "SUCCEEDED", "SUCCEEDED")


@matrix("", variants=MANAGED)
def test_expanded_over_other_inputs(case, variant):
    inputs = case.use(variant).folder / "inputs"
    inputs.write_text("a b")
    case.start_dag(f"""
        @task
        def shards():
            return [{{"SHARD": shard}} for shard in open({str(inputs)!r}).read().split()]

        spec = {{"run": "echo $SHARD >> {case.folder}/runs"}}
        SkyJobOperator.partial(task_id="job", spec=spec, deferrable={case.deferrable}, logs="off").expand(envs=shards())
    """)
    assert [case.wait_for_end(index=index) for index in (0, 1)] == ["success"] * 2
    case.wait_for_run()
    inputs.write_text("c a")
    case.clear("shards", "job")
    assert [case.wait_for_end(index=index) for index in (0, 1)] == ["success"] * 2
    assert sorted((case.folder / "runs").read_text().split()) == ["a", "a", "b", "c"]
    assert case.statuses() == ["SUCCEEDED"] * 4


# Time runs out, or our own code fails


@matrix("", core=["skylet-deferred"])
def test_execution_timeout(case, variant):
    limit = datetime.timedelta(seconds=30 if case.use(variant).skylet else 90)
    case.run(case.script(hold=True), execution_timeout=limit)
    assert case.wait_for_end() == "failed"
    case.wait_for_statuses("CANCELLED")
    assert ("did not end within the task's execution_timeout" if case.deferrable else "Timeout") in case.error()


@matrix("", variants=MANAGED)
def test_start_timeout(case, variant):
    pool = f"empty-{variant}"
    case.raw.call("/jobs/pool_apply", pool_name=pool, mode="rolling", task="pool: {workers: 0}")
    case.use(variant).run(case.script(), sky_pool=pool, start_timeout=5)
    case.expect("failed", 0, "CANCELLED")
    assert "did not start within start_timeout (5 s). It was PENDING" in case.error()
    case.raw.call("/jobs/pool_down", pool_names=[pool])


@matrix("", variants=["managed-deferred"])
def test_trigger_crash(case, variant):
    case.use(variant).run(case.script(hold=True))
    case.wait_until_watching()
    row = case.jobs()[0] | {"status": "SUCCEEDED", "schedule_state": "DONE", "start_at": "dawn", "end_at": "dusk"}
    row["run_timestamp"] = None  # or the row would only count as unreadable
    nonsense = {"status": "SUCCEEDED", "error": "null", "return_value": json.dumps({"jobs": [row]})}

    def spoil_the_status(exchange):
        """One reply would not do, as the sweep reads the queue too. The job's events pass."""
        response = exchange.deliver()
        spoils = b"jobs.queue" in response.body and case.state() == "deferred"
        exchange.reply(response.status, nonsense if spoils else response.body)

    case.proxy.on("/api/get", spoil_the_status)
    case.wait_for_log("waits for job")
    case.release()
    case.expect("success", 1, "SUCCEEDED")


@pytest.mark.full
def test_a_retry_that_cannot_start_takes_the_job_with_it(case):
    task_file = case.folder / "task.yaml"
    task_file.write_text(json.dumps({"run": case.script(hold=True)}))
    case.use("managed-blocking").start(yaml_file=str(task_file), retries=3, logs="off")
    case.wait_until_watching()
    task_file.unlink()
    case.signal_worker("SIGKILL")
    case.expect("failed", 1, "CANCELLED")
    assert case.column("try_number") == 2


# The job itself fails


@matrix("", variants=WITH_CLUSTERS, core=["skylet-deferred"])
def test_retry_after_failure(case, variant):
    case.use(variant).run(case.script(f"[ $(wc -l < {case.folder}/runs) = 2 ]"), retries=1)
    case.expect("success", 2, "FAILED", "SUCCEEDED")


@matrix("", variants=MANAGED)
def test_recoveries_and_their_logs(case, variant):
    """The first attempt is preempted, the second asks for a restart, and the first stream breaks off."""
    attempt = f"$(wc -l < {case.folder}/runs)"
    script = case.script(f"n={attempt}; seq ${{n}}01 ${{n}}40", "[ $n = 3 ] || exit 42; echo last")
    script = script.replace("\n[ $n", f"\nuntil [ -e {case.folder}/go$n ]; do sleep 0.2; done\n[ $n")
    case.proxy.on("/jobs/logs", lambda exchange: exchange.forward(cut_after=1500), times=1)
    spec = {"run": script, "resources": {"job_recovery": {"recover_on_exit_codes": [42]}}}
    case.start(spec=spec, deferrable=case.use(variant).deferrable)
    wait_for(lambda: "140" in case.output(), "the first attempt's output", interval=1)
    [cluster] = [name for name in case.sandbox.status().clusters if name.endswith(f"-{case.xcom('job_id')}")]
    case.sandbox.preempt(cluster)
    for number in (2, 3):
        wait_for(lambda n=number: f"{n}40" in case.output(), f"attempt {number}'s output", interval=1)
        (case.folder / f"go{number}").touch()
    case.expect("success", 3, "SUCCEEDED")
    assert case.output() == [*(str(100 * n + line) for n in (1, 2, 3) for line in range(1, 41)), "last"]
    assert (case.xcom("recoveries"), "has recovered (recovery 2)" in case.log()) == (2, True)


@matrix("", variants=MANAGED)
def test_each_stages_log(case, variant):
    def stage(number):
        return {"run": f"seq {number}01 {number}40; until [ -e {case.folder}/go{number} ]; do sleep 0.2; done"}

    def cut_every_other(exchange):
        exchange.forward(cut_after=1500 if case.proxy.count("/jobs/logs") % 2 else None)

    case.proxy.on("/jobs/logs", cut_every_other)
    case.start(spec=[stage(1), stage(2), {"run": "echo brief"}], deferrable=case.use(variant).deferrable)
    for number in (1, 2):
        wait_for(lambda n=number: f"{n}40" in case.output(), f"stage {number}'s output", interval=1)
        (case.folder / f"go{number}").touch()
    case.expect("success", 0, "SUCCEEDED")
    assert case.output() == [*(str(100 * n + line) for n in (1, 2) for line in range(1, 41)), "brief"]
