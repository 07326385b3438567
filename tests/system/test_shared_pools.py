"""Runs that overlap, as in a backfill, share one pool."""

import json

import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.full, pytest.mark.side_by_side]


def pattern(case, pool):
    return f"""
        gate = "{case.folder}/go_{{{{ dag.dag_id }}}}_{{{{ run_id }}}}"
        from airflow.providers.standard.sensors.bash import BashSensor

        prepare = BashSensor(task_id="prepare", bash_command=f"test -e {{gate}}", poke_interval=2)
        up = SkyPoolApplyOperator(task_id="up", sky_pool={pool!r}, spec={{"setup": "true"}}, workers=1)
        fit = SkyJobOperator(task_id="fit", sky_pool={pool!r}, spec={{"run": "true"}}, deferrable=True, logs="off")
        [up, prepare] >> fit >> SkyPoolDownOperator(task_id="down", sky_pool={pool!r}).as_teardown(setups=up)
    """


def states(case, task):
    rows = case.airflow.sql(
        "SELECT state FROM task_instance WHERE dag_id LIKE %s AND task_id = %s", f"{case.name}%", task
    )
    return sorted(str(state) for (state,) in rows)


def pools(case, pool):
    return case.raw.call("/jobs/pool_status", pool_names=[pool])


def test_five_runs_of_two_dags(case):
    name, runs = case.name, [("", "1"), ("", "2"), ("", "3"), ("_b", "4"), ("_b", "5")]
    for suffix in ("", "_b"):
        case.start_dag(pattern(case, "shared"), trigger=False, dag_id=name + suffix)
    for suffix, run in runs:
        case.airflow.trigger(name + suffix, run, {})
    wait_for(lambda: states(case, "up") == ["success"] * 5, "the applies", 600, 2)
    assert (case.proxy.count("/jobs/pool_apply"), [pool["version"] for pool in pools(case, "shared")]) == (1, [1])

    (case.folder / f"go_{name}_1").touch()
    wait_for(lambda: "skipped" in states(case, "down"), "the first run to leave the pool up", 600, 2)
    for suffix, run in runs:
        (case.folder / f"go_{name}{suffix}_{run}").touch()
    wait_for(lambda: set(states(case, "down")) <= {"skipped", "success", "failed"}, "the downs", 900, 2)
    assert (states(case, "fit"), set(states(case, "down"))) == (["success"] * 5, {"skipped", "success"})
    assert (pools(case, "shared"), case.proxy.count("/jobs/pool_apply")) == ([], 1)
    assert case.airflow.sql("SELECT key FROM variable WHERE key = 'airflow_sky_pool_shared'") == []


def test_the_scheduler_takes_down_the_pool_of_a_deleted_run(case):
    case.start_dag(pattern(case, "abandoned"))
    case.wait_for_state("success", task="up")
    case.airflow.sql("DELETE FROM dag_run WHERE dag_id = %s", case.name)
    claims = "SELECT key FROM variable WHERE key = 'airflow_sky_pool_abandoned'"
    wait_for(lambda: not case.airflow.sql(claims), "the sweep", 400, 2)
    assert pools(case, "abandoned") == []


def test_the_reaper_takes_down_the_pool_of_a_deleted_run(case):
    def reap(*flags):
        found = json.loads(
            case.airflow.command("reap", "--json", "--conn-id", case.name, *flags, program="airflow-sky")
        )
        return [(it["name"], it["cancelled"]) for it in found if it.get("sky_pool")]

    case.connect("short_lived", conn_type="skypilot", host=case.proxy.url)
    case.start_dag(pattern(case, "forgotten").replace("workers=1", "workers=1, sky_conn_id='short_lived'"))
    case.wait_for_state("success", task="up")
    case.airflow.sql("DELETE FROM connection WHERE conn_id = 'short_lived'")  # so the scheduler cannot sweep
    assert reap() == []
    case.airflow.sql("DELETE FROM dag_run WHERE dag_id = %s", case.name)
    case.start_dag(
        f"""
        from airflow_sky.reaper import reap as reaper

        reaper.Reaper._is_meant = lambda *_: False  # the other tests' jobs are not this one's to take
        SkyReapOperator(task_id="reap", cancel=True, sky_conn_id={case.name!r})
        """,
        dag_id=f"{case.name}_reaper",
        trigger=False,
    )
    assert reap() == [("forgotten", False)]
    case.airflow.trigger(f"{case.name}_reaper", "run", {})
    wait_for(lambda: states(case, "reap")[0] in ("success", "failed"), "the reaper", 400, 2)
    assert (states(case, "reap"), pools(case, "forgotten")) == (["success"], [])


def test_a_job_says_what_its_pool_lacks(case):
    case.raw.call("/jobs/pool_apply", pool_name="nobody", mode="rolling", task="pool: {workers: 0}")
    case.use("managed-deferred").run("true", sky_pool="nobody")
    case.wait_for_log("is waiting for pool nobody, which has no READY worker")
    case.mark("failed")
    case.wait_for_statuses("CANCELLED")
    case.raw.call("/jobs/pool_down", pool_names=["nobody"])
