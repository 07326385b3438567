"""Limits, fallbacks, alerts and metrics on a real scheduler, through restarts, retries and clears."""

import signal
import time

import pytest

from tests.support.case import both_modes
from tests.support.proxy import SHUTTING_DOWN, Proxy
from tests.support.waiting import wait_for

full, side_by_side = pytest.mark.full, pytest.mark.side_by_side

NOTIFIER = """
from {sdk} import BaseNotifier

class Note(BaseNotifier):
    template_fields = ("text",)

    def __init__(self, text):
        super().__init__()
        self.text = text

    def notify(self, context):
        with open({path!r}, "a") as file:
            print(self.text, file=file)
"""


def with_notifier(case):
    sdk = "airflow.sdk" if case.airflow.version >= (3, 0) else "airflow.notifications.basenotifier"
    return NOTIFIER.format(sdk=sdk, path=str(case.folder / "notes"))


def notes(case):
    return (case.folder / "notes").read_text().splitlines() if (case.folder / "notes").exists() else []


def metrics(case, last):
    return wait_for(lambda: last in (found := case.airflow.statsd.of(case.name)) and found, f"the metric {last}", 90)


@side_by_side
def test_a_retry_gets_its_fallback_and_each_job_is_counted_once(case):
    case.proxy.on("/jobs/launch", lambda exchange: exchange.reply(503, SHUTTING_DOWN), times=1)
    options = {
        "spec": {"resources": {"accelerators": "L4:2"}, "run": "[ $SKYPILOT_NUM_GPUS_PER_NODE = 1 ] || exit 137"},
        "fallbacks": [{"on": 137, "sky_resources": {"accelerators": "{{ params.larger }}", "cpus": "{{ none }}"}}],
        **{"retries": 1, "deferrable": True, "logs": "off", "params": {"larger": "H100:1"}},
    }
    note = "Note('{{ exception.job.exit_codes }} {{ exception.job.cost }}')"
    case.start_dag(f"{with_notifier(case)}\nSkyJobOperator(task_id='job', on_retry_callback={note}, **{options!r})")
    assert case.wait_for_end() == "success"
    jobs, sent = case.jobs(), metrics(case, "jobs.ended.succeeded")
    assert [job["resources"] for job in jobs] == ["1x[L4:2]", "1x[H100:1]"]
    assert "gave nothing" in case.log()
    assert (sent["jobs.launched"], sent["jobs.ended.failed"], sent["jobs.ended.succeeded"]) == ([1, 1], [1], [1])
    assert (notes(case), sent["jobs.cost"][1]) == ([f"[137] {sent['jobs.cost'][0]}"], case.xcom("cost"))
    assert sent["jobs.accelerator_seconds"][1] * 7.2 / 3600 == pytest.approx(case.xcom("cost"))
    assert sent["jobs.run_time"] == pytest.approx([job["job_duration"] * 1000 for job in jobs], abs=1)
    assert (len(sent["jobs.queue_time"]), sent["jobs.queue_time"][1]) == (
        2,
        pytest.approx(case.xcom("queue_time") * 1000),
    )
    assert case.airflow.statsd.of(None)["calls.retried"]


@full
@side_by_side
def test_a_clear_starts_again_without_the_fallbacks(case):
    fallbacks = [{"on": 3, "envs": {"CODE": 0}}]
    case.use("managed-blocking").run("exit $CODE", envs={"CODE": 3}, fallbacks=fallbacks, retries=1)
    assert case.wait_for_run() == "success"
    case.clear()
    case.wait_for_statuses("FAILED", "SUCCEEDED", "FAILED", "SUCCEEDED", timeout=400)


@full
@side_by_side
def test_a_retry_attaches_to_the_job_that_has_a_fallback_and_run_timeout_goes_on(case):
    script = f'[ -n "$MORE" ] || exit 3\n{case.script(hold=True)}'
    case.use("managed-blocking").run(script, fallbacks=[{"on": 3, "envs": {"MORE": 1}}], run_timeout=90, retries=2)
    case.wait_for_runs()
    wait_for(lambda: case.jobs()[1]["job_duration"] > 45, "the job to have run for a while", interval=2)
    case.signal_worker("SIGKILL")
    case.expect("failed", 1, "FAILED", "CANCELLED")
    assert ("run_timeout" in case.error(), "code has changed" in case.log()) == (True, False)
    assert case.jobs()[1]["job_duration"] < 130
    assert metrics(case, "jobs.ended.cancelled")["jobs.launched"] == [1, 1]


@full
@side_by_side
@both_modes
def test_a_job_that_is_stopped_with_its_task_is_counted(case, deferrable):
    case.use("managed-deferred" if deferrable else "managed-blocking")
    timeout = "None" if deferrable else "datetime.timedelta(seconds=100)"
    options = {"spec": {"run": case.script(hold=True)}, "deferrable": deferrable}
    case.start_dag(f"SkyJobOperator(task_id='job', execution_timeout={timeout}, **{options!r})")
    if deferrable:
        case.wait_until_watching()
        case.mark("failed")
    assert case.wait_for_end() == "failed"
    sent = metrics(case, "jobs.cost")
    assert (sent["jobs.ended.cancelled"], len(sent["jobs.cost"])) == ([1], 1)


@full
@side_by_side
def test_the_listener_counts_the_job_that_it_cancels(case):
    case.listened_to = True
    case.use("managed-blocking").run(case.script(hold=True))
    case.wait_until_watching()
    case.signal_worker("SIGKILL")
    case.wait_for_statuses("CANCELLED", timeout=240)
    sent = metrics(case, "jobs.cost")
    assert (sent["jobs.reaped"], sent["jobs.ended.cancelled"]) == ([1], [1])


@full
@side_by_side
def test_the_example_posts_why_it_has_failed(case):
    webhook = Proxy()
    webhook.on("/hook", lambda exchange: exchange.reply(200, "ok"))
    case.airflow.set_variable("alerts_webhook_secret", f"{webhook.url}/hook")
    case.use_example("guarded_training")
    case.trigger(steps=400, budget=0.5)
    assert case.wait_for_run() == "failed"
    [text] = [it.json()["text"] for it in wait_for(lambda: webhook.seen, "the message")]
    webhook.close()
    assert (case.statuses(), case.column("try_number", "train")) == (["CANCELLED"], 1)
    assert "sky_guarded_training.train, run run, try 1:" in text
    assert all(part in text for part in ("max_cost ($0.50)", "It cost $0.", "gpus=H100:8", "/dashboard/jobs/"))


@full
def test_the_reaper_counts_the_job_that_it_cancels(new_case):
    with new_case("reaped_once") as case:
        case.use("managed-blocking").run(case.script(hold=True))
        case.wait_until_watching()
        case.signal_worker("SIGKILL")
        assert case.wait_for_end() == "failed"
        for _ in range(2):
            case.airflow.command("reap", "--cancel", program="airflow-sky")
        sent = metrics(case, "jobs.cost")
        assert (sent["jobs.reaped"], sent["jobs.ended.cancelled"]) == ([1], [1])


@full
@both_modes
def test_a_slow_start_is_told_once_through_restarts(new_case, request, deferrable):
    with new_case(f"slow_start_{deferrable}".lower()) as case:
        case.sandbox.set(provision_delay=100)
        request.addfinalizer(lambda: case.sandbox.set(provision_delay=0))
        options = {"spec": {"run": case.script()}, "deferrable": deferrable, "retries": 1, "slow_start_after": 25}
        note = "Note('{{ ti.task_id }} {{ sky_job.job_id }} {{ reason }}')"
        task = f"SkyJobOperator(task_id='job', on_slow_start_callback={note}, **{options!r})"
        case.start_dag(f"{with_notifier(case)}\n{task}")
        wait_for(lambda: notes(case), "the alert")
        if deferrable:
            case.wait_for_state("deferred")
            case.airflow.stop("triggerer", signal.SIGTERM)
            case.airflow.start("triggerer")
        else:
            case.signal_worker("SIGKILL")
        case.expect("success", 1, "SUCCEEDED")
        job_id, times = case.jobs()[0]["job_id"], 1 if deferrable or case.airflow.version >= (3, 3) else 2
        assert [note.startswith(f"job {job_id} Job {job_id} (") for note in notes(case)] == [True] * times
        assert metrics(case, "jobs.cost")["jobs.launched"] == [1]


@full
def test_silence_is_counted_on_through_a_restart_of_the_triggerer(new_case):
    with new_case("silent") as case:
        case.use("managed-deferred").run(case.script(hold=True), logs="final", no_output_timeout=90)
        [[*_, since]] = wait_for(lambda: case.xcom("_sky_log_marks"), "the first read of the log").values()
        time.sleep(45)
        case.airflow.stop("triggerer", signal.SIGTERM)
        case.airflow.start("triggerer")
        case.expect("failed", 1, "CANCELLED")
        assert "no_output_timeout" in case.error()
        assert 90 <= case.jobs()[0]["end_at"] - since < 135
