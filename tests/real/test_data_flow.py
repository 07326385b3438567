"""Results, the run's variables and functions, on the real server."""

import pytest
from airflow.sdk import DAG
from airflow.sdk import task as decorate
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyUnavailableError
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator, SkyletJobOperator
from tests.support.pythons import bare_python, wheel
from tests.support.tasks import execute

KNOWN = "$AIRFLOW_CTX_DAG_RUN_ID $AIRFLOW_SKY_EXECUTION_ID $AIRFLOW_CTX_TRY_NUMBER"
TELL = f"""printf '::sky-result::["%s", "%s", %s]' {KNOWN}"""


def task(kind, **options):
    return kind(task_id="task", dag=DAG("dag"), poll_interval=1, **options)


def function(python_callable, *args, **options):
    return decorate.sky(task_id="task", dag=DAG("dag"), poll_interval=1, **options)(python_callable)(*args).operator


@pytest.mark.full
def test_a_retry_reads_the_result_that_a_broken_log_withheld(proxy, logged, monkeypatch):
    spec = [{"name": "a", "run": "set -x; echo ::sky-result::1; echo ::sky-result::2"}, {"name": "b", "run": TELL}]

    def cut_short(exchange):
        exchange.reply(200, exchange.deliver().body.partition(b"::sky-result::2")[0])

    monkeypatch.setenv("AIRFLOW__SKYPILOT__RETRY_TIMEOUT", "5")
    proxy.on("/jobs/logs", cut_short)
    with pytest.raises(SkyUnavailableError, match="succeeded, but its result could not be read"):
        execute(task(SkyJobOperator, spec=spec, logs="final"), run_id="run", max_tries=1)
    proxy.heal()
    retry = logged(task(SkyJobOperator, spec=spec, deferrable=True))
    first, (run_id, _, try_number) = execute(retry, run_id="run", try_number=2, max_tries=1)["results"]
    assert (first, run_id, try_number, proxy.count("/jobs/launch")) == (2, "run", 1, 1)
    assert "sky-result" not in logged.text


def test_the_execution_id_survives_a_retry_and_not_a_clear(skylet, tmp_path):
    def attempt(**where):
        command = f"{TELL}; echo; echo $AIRFLOW_SKY_EXECUTION_ID >> {tmp_path}/ids; [ $AIRFLOW_CTX_TRY_NUMBER != 1 ]"
        return execute(task(SkyletJobOperator, command=command), run_id="ids", **where)["result"]

    with pytest.raises(Exception, match="exit code 1"):
        attempt(try_number=1, max_tries=1)
    retry, cleared = attempt(try_number=2, max_tries=1), attempt(try_number=3, max_tries=3)
    assert (tmp_path / "ids").read_text().split() == [retry[1], retry[1], cleared[1]]
    assert (retry[1] != cleared[1], retry[2], cleared[2]) == (True, 2, 3)


def test_a_result_with_a_literal_secret_on_a_cluster(warm_cluster, sky_sandbox):
    spec = {"run": r'echo "::sky-result::\"$KEY\""'}
    with pytest.raises(AirflowFailException, match="holds a secret") as raised:
        execute(task(SkyClusterJobOperator, cluster="warm", spec=spec, secrets={"KEY": "planted"}, deferrable=True))
    assert "planted" not in str(raised.value)


@pytest.mark.full
def test_non_ascii_text_is_whole_or_an_error(sky_sandbox):
    spec = {"run": """python3 -c 'print("::sky-result::" + chr(34) + chr(0x2713) * 300000 + chr(34))'"""}
    try:
        outcome = execute(task(SkyJobOperator, spec=spec, logs="final"))["result"]
    except AirflowFailException as error:
        outcome = str(error)
    assert outcome == "\u2713" * 300_000 or "damaged" in outcome


@pytest.mark.full
def test_a_function_on_a_pool_of_an_old_python(raw, tmp_path, logged):
    def measure(text):
        import importlib.util
        import os
        import sys

        import needed

        rank, airflow = int(os.environ["SKYPILOT_JOB_RANK"]), importlib.util.find_spec("airflow")
        return [rank, needed.VERSION, sys.version_info[:2], airflow, os.environ["BASE"], text]

    wheel(tmp_path, "needed")
    raw.apply_pool("functions", setup="true")
    options = {
        "spec": {"envs": {"BASE": "kept"}, "run": "exit 1"},
        "envs": {"AIRFLOW_SKY_PYTHON": str(bare_python("3.8", tmp_path / "image"))},
        "requirements": ["--no-index", f"--find-links {tmp_path}", "needed"],
    }
    text = "é'$(x)\n" * 60_000
    ranks = execute(logged(function(measure, text, sky_pool="functions", num_jobs=2, **options)))
    assert ranks == [[rank, "1.0", (3, 8), None, "kept", text] for rank in range(2)]
    assert (logged.text.count("Installing the function's"), logged.text.count("already installed on")) == (1, 1)
    raw.call("/jobs/pool_down", pool_names=["functions"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logs": "off"}, 'cannot be "off"'),
        ({"spec": [{}, {"run": "a"}, {"run": "b"}]}, "pipeline"),
        ({"requirements": 3}, "list"),
    ],
)
def test_a_function_is_refused_before_any_request(proxy, options, cause):
    def nothing():
        pass

    with pytest.raises(AirflowFailException, match=cause):
        execute(function(nothing, **options))
    assert proxy.seen == []
