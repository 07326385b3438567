"""Limits, fallbacks and the alert for a slow start, on the real server."""

import json

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyJobFailedError, SkyTimeoutError
from airflow_sky.operators import SkyClusterJobOperator, SkyletJobOperator
from tests.support.case import both_modes
from tests.support.real_case import FOR_LONG, RealCase
from tests.support.waiting import wait_for

full, side_by_side = pytest.mark.full, pytest.mark.side_by_side
DOLLAR_A_MINUTE = {"accelerators": "H100:8"}  # $57.60 an hour


def sent(case):
    return [row["resources"] for row in case.rows()]


@side_by_side
def test_run_timeout_adds_up_the_runs_before_and_after_a_recovery(case):
    task = case.start(FOR_LONG, run_timeout=25, logs="off", deferrable=True)
    case.preempt()
    with pytest.raises(SkyTimeoutError, match=r"over run_timeout \(25 s\)\. It has been cancelled") as raised:
        task.result()
    [row] = case.rows()
    assert (row["status"], row["recovery_count"], raised.value.job["recoveries"]) == ("CANCELLED", 1, 1)
    assert 25 <= row["job_duration"] < row["end_at"] - row["start_at"]


@side_by_side
def test_a_job_that_repeats_one_line_is_not_silent_until_it_stops(case):
    run = f"yes same | head -600; for _ in $(seq 15); do echo same; sleep 1; done; echo last; {FOR_LONG}"
    with pytest.raises(SkyTimeoutError, match=r"(?s)printed nothing for no_output_timeout \(5 s\).*\) last"):
        case.run(run, no_output_timeout=5, logs="final")
    assert [row["status"] for row in case.rows()] == ["CANCELLED"]
    assert not any(it.json()["follow"] for it in case.proxy.seen if it.route == "/jobs/logs")


@full
@side_by_side
@both_modes
def test_a_log_that_cannot_be_read_is_not_silence(case, deferrable):
    def only_when_ended(exchange):
        exchange.reply(200, "") if exchange.json()["tail"] else exchange.forward()

    case.proxy.on("/jobs/logs", only_when_ended)
    assert case.run("sleep 20", no_output_timeout=3, logs="final", deferrable=deferrable)["status"] == "SUCCEEDED"
    assert case.log.text.count("no_output_timeout waits until the job's log can be read") == 1


@full
@side_by_side
def test_a_group_is_silent_only_when_all_its_members_are(case):
    talker = {"name": "talker", "run": f"for i in $(seq 15); do echo $i; sleep 1; done; {FOR_LONG}"}
    group = [{"name": "pair", "execution": "parallel"}, {"name": "quiet", "run": FOR_LONG}, talker]
    with pytest.raises(SkyTimeoutError, match="no_output_timeout"):
        case.run(group, no_output_timeout=5, logs="final", deferrable=True)
    assert min(row["job_duration"] for row in case.rows()) > 15


@full
@side_by_side
@pytest.mark.parametrize("limit", ["run_timeout", "no_output_timeout"])
def test_a_cluster_goes_when_its_job_reaches_a_limit(case, limit):
    with pytest.raises(SkyTimeoutError, match=limit):
        case.run(f"seq 600; {FOR_LONG}", SkyClusterJobOperator, **{limit: 5})
    assert [row["status"] for row in case.report()] == [None]


@full
@pytest.mark.parametrize("limit", ["run_timeout", "no_output_timeout"])
def test_a_skylets_job_has_limits_and_no_cost(sky_sandbox, skylet, limit):
    with RealCase(limit, sky_sandbox) as case, pytest.raises(SkyTimeoutError, match=limit) as raised:
        case.run(None, SkyletJobOperator, command=f"seq 600; {FOR_LONG}", sky_conn_id="skylet_default", **{limit: 3})
    assert (raised.value.job["status"], raised.value.job["cost"]) == ("CANCELLED", None)


@side_by_side
def test_max_cost_counts_all_tries_and_ends_the_retries(case):
    limits = {"sky_resources": DOLLAR_A_MINUTE, "max_cost": 1.2, "max_tries": 3, "logs": "off"}
    with pytest.raises(SkyJobFailedError) as first:
        case.run("exit 1", **limits)
    with pytest.raises(AirflowFailException, match=r"and earlier tries \$.*max_cost \(\$1.20\)") as second:
        case.run(FOR_LONG, try_number=2, deferrable=True, **limits)
    assert first.value.job["cost"] < 1.2 <= first.value.job["cost"] + second.value.job["cost"]
    with pytest.raises(AirflowFailException, match="so no job is launched") as third:
        case.run("true", try_number=3, **limits)
    assert ([row["status"] for row in case.rows()], third.value.job) == (["FAILED", "CANCELLED"], None)


@full
@side_by_side
def test_max_cost_remembers_the_clusters_of_earlier_tries_until_a_clear(case):
    limits = {"kind": SkyClusterJobOperator, "sky_resources": DOLLAR_A_MINUTE, "max_cost": 0.8, "logs": "off"}
    with pytest.raises(SkyJobFailedError):
        case.run("exit 1", max_tries=2, **limits)
    with pytest.raises(AirflowFailException, match="and earlier tries"):
        case.run(FOR_LONG, try_number=2, max_tries=2, **limits)
    with pytest.raises(AirflowFailException, match="so no job is launched"):
        case.run("true", try_number=3, max_tries=2, **limits)
    assert case.run("true", try_number=4, max_tries=5, **limits)["status"] == "SUCCEEDED"


@full
@side_by_side
def test_max_cost_is_refused_without_a_price_and_takes_the_connections(case):
    limits = {"sky_resources": {"accelerators": "OURS:2"}, "max_cost": 0.01, "logs": "off"}
    with pytest.raises(AirflowFailException, match=f'no price for OURS.*connection {case.name}.*"prices": {{"OURS"'):
        case.run("true", **limits)
    assert case.rows() == []
    case.connect(prices={"ours": 18})
    with pytest.raises(AirflowFailException, match="reaches max_cost"):
        case.run(FOR_LONG, run_id="priced", **limits)


@full
@side_by_side
def test_max_cost_takes_the_catalogue_where_the_report_lacks_the_machines(case):
    def as_under_a_separate_controller(exchange):
        exchange.body = json.dumps(exchange.json() | {"cluster_names": ["none"]}).encode()
        exchange.forward()

    case.proxy.on("/cost_report", as_under_a_separate_controller)
    with pytest.raises(AirflowFailException, match="reaches max_cost") as raised:
        case.run(FOR_LONG, sky_resources={"accelerators": "h100:8", "use_spot": True}, max_cost=0.05, logs="off")
    by_hand = case.rows()[0]["job_duration"] * 8 * 3.6 / 3600
    assert (raised.value.job["cost"], raised.value.job["cost_is_estimate"]) == (pytest.approx(by_hand, abs=1e-4), True)
    assert (by_hand > 0.05, "costs $28.80 an hour" in case.log.text) == (True, True)
    case.proxy.heal()
    with pytest.raises(AirflowFailException, match="reaches max_cost"):  # the report will price this node
        case.run(FOR_LONG, max_cost=0.001, logs="off", run_id="no accelerators")


@side_by_side
def test_a_job_that_waits_for_capacity_is_told_once_and_costs_nothing(case):
    told = []
    alert = {"slow_start_after": 1, "on_slow_start_callback": [told.append], "deferrable": True}
    with pytest.raises(SkyTimeoutError, match="start_timeout") as raised:
        case.run("true", sky_resources={"accelerators": "SCARCE:1"}, start_timeout=30, **alert)
    assert (len(told), told[0]["ti"].task_id, bool(told[0]["reason"])) == (1, "task", True)
    assert (raised.value.job["queue_time"] > 30, raised.value.job["cost"] or None) == (True, None)


@full
@side_by_side
def test_fallbacks_add_up_and_a_slow_start_has_skypilots_reason(case):
    told = []
    options = {
        "spec": {
            "resources": {"accelerators": "SCARCE:1"},
            "run": 'echo "::sky-result::$BATCH"; [ $BATCH = 8 ] || exit 137',
        },
        "envs": {"BATCH": 64},
        "fallbacks": [
            {"on": 137, "envs": {"BATCH": 8}},
            {"on": "no_capacity", "sky_resources": {"accelerators": "L4:1"}},
            {"on": 1, "num_nodes": 2},
        ],
        "max_tries": 2,
    }
    alert = {"slow_start_after": 55, "on_slow_start_callback": lambda context: told.append(context["reason"])}
    with pytest.raises(SkyTimeoutError, match="start_timeout"):
        case.run(start_timeout=70, deferrable=True, **alert, **options)
    with pytest.raises(SkyJobFailedError, match="137"):
        case.run(try_number=2, start_timeout=70, **options)
    assert case.run(try_number=3, start_timeout=70, **options)["result"] == 8
    assert sent(case) == ["1x[SCARCE:1]", "1x[L4:1]", "1x[L4:1]"]
    assert ["SCARCE" in reason for reason in told] == [True]


@full
@side_by_side
@pytest.mark.parametrize("allowed", [0, 1])
def test_max_recoveries_brings_the_fallback_for_a_preemption_about(case, allowed):
    fallbacks = [{"on": "preempted", "sky_resources": {"use_spot": False}, "envs": {"WAIT": 0}}]
    spec = {"resources": {"accelerators": "L4:1", "use_spot": True}, "envs": {"WAIT": 400}, "run": "sleep $WAIT"}
    options = {"max_recoveries": allowed, "fallbacks": fallbacks, "max_tries": 1, "logs": "off"}
    task = case.start(spec, deferrable=bool(allowed), **options)
    for recoveries in range(allowed + 1):
        case.preempt(recoveries)
    with pytest.raises(SkyJobFailedError, match=f"max_recoveries is {allowed}. It has been cancelled"):
        task.result()
    assert case.run(spec, try_number=2, **options)["status"] == "SUCCEEDED"
    assert sent(case) == ["1x[L4:1][Spot]", "1x[L4:1]"]


@full
@side_by_side
def test_a_job_that_a_person_cancels_brings_no_fallback(case):
    fallbacks = [{"on": ["no_capacity", "preempted", 137], "sky_resources": {"accelerators": "H100:1"}}]
    options = {"fallbacks": fallbacks, "start_timeout": 600, "max_recoveries": 0, "max_tries": 1, "logs": "off"}
    task = case.start(FOR_LONG, **options)
    [row] = wait_for(lambda: [row for row in case.rows() if row["status"] == "RUNNING"], "the job to run", interval=2)
    case.raw.call("/jobs/cancel", job_ids=[row["job_id"]])
    with pytest.raises(SkyJobFailedError, match="cancelled outside"):
        task.result()
    case.run("true", try_number=2, **options)
    assert (sent(case), "No fallback matches" in case.log.text) == (["1x[CPU:1+]"] * 2, True)


@full
@both_modes
def test_a_cluster_that_is_slow_to_come_is_told_once_and_still_runs(sky_sandbox, deferrable, request):
    sky_sandbox.set(provision_delay=40)
    request.addfinalizer(lambda: sky_sandbox.set(provision_delay=0))
    told = []

    def tell(context, reason):
        told.append(reason)
        raise RuntimeError("the pager is down")

    alert = {"slow_start_after": 28, "on_slow_start_callback": tell, "deferrable": deferrable}
    with RealCase("slow", sky_sandbox) as case:
        result = case.run("true", SkyClusterJobOperator, **alert)
    assert (result["status"], result["queue_time"] > 40, case.proxy.count("/launch")) == ("SUCCEEDED", True, 1)
    assert ["Launching on Sandbox" in reason for reason in told] == [True]
