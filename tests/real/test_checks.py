"""What is said and sent before a launch, and what the real server refuses."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.operators import SkyJobOperator
from tests.support.functions import write
from tests.support.tasks import execute


def job(file, **options):
    dag = DAG("dag")
    dag.fileloc = str(file)
    return SkyJobOperator(task_id="task", dag=dag, poll_interval=1, **options)


def test_the_log_says_what_is_sent_and_the_clis_habits_reach_the_job(proxy, connect, raw, tmp_path, logged):
    default = {"gcp.vpc_name": "of-connection", "kubernetes": {"provision_timeout": 5}}
    connect("skypilot_default", conn_type="skypilot", host=proxy.url, extra={"sky_config": default})
    files = {"code/.skyignore": "*.env\n!keep.env", "code/.env": "A=file", "code/keep.env": "kept"}
    write(tmp_path, files | {"jobs/t.yaml": "workdir: .\nrun: echo got $A $(ls -A)\nresources: {priority: 7}"})
    options = {"workdir": "code", "env_file": "code/.env", "sky_config": {"gcp.vpc_name": "of-task"}}
    options |= {"sky_resources": {"accelerators": "H100:8"}, "user_name": "ml"}
    returned = execute(logged(job(tmp_path / "dag.py", yaml_file="jobs/t.yaml", **options)))
    start = next(at for at, line in enumerate(logged.lines) if line.startswith("Sending"))
    assert logged.lines[start : start + 3] == [
        "Sending a managed job, as user ml:",
        "  1 node with priority 7, accelerators H100:8",
        f"  upload {tmp_path}/code (1 file, 0.0 kB)",
    ]
    assert ") got file .skyignore keep.env" in logged.text
    [launch] = (json.loads(it.body) for it in proxy.seen if it.route == "/jobs/launch")
    sent = launch["override_skypilot_config"]
    assert (sent["gcp"], sent["kubernetes"]) == ({"vpc_name": "of-task"}, {"provision_timeout": 5})
    assert raw.wait(returned["job_id"])[0]["priority"] == 7


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"spec": "run: x", "sky_pool": "nope"}, "nope"),
        ({"spec": "run: x\nresources: {acelerators: L4}"}, "acelerators"),
        ({"spec": "run: x", "sky_config": {"gcp.vpc": "a"}}, "vpc"),
    ],
)
def test_what_the_server_refuses_uses_no_retry(sky_sandbox, tmp_path, options, cause):
    with pytest.raises(AirflowFailException, match=cause):
        execute(job(tmp_path / "dag.py", **options), max_tries=3)


@pytest.mark.full
def test_a_zipped_dag_uploads_from_its_zip(sky_sandbox, tmp_path, logged):
    with zipfile.ZipFile(tmp_path / "dags.zip", "w") as archive:
        archive.writestr("jobs/t.yaml", "workdir: .\nrun: cat word.txt")
        archive.writestr("jobs/word.txt", "zipped\n")
    execute(logged(job(tmp_path / "dags.zip/dag.py", yaml_file="jobs/t.yaml")))
    assert ") zipped" in logged.text


@pytest.mark.full
def test_lint_asks_the_server_and_sends_no_secret(proxy, tmp_path):
    dag = """
        from airflow.sdk import DAG, task
        from airflow_sky.operators import SkyJobOperator
        def one(): pass
        with DAG("d"):
            SkyJobOperator(task_id="good", spec={"run": "a", "workdir": ".", "secrets": {"KEY": "a-literal"}})
            SkyJobOperator(task_id="bad", spec={"run": "a", "resources": {"cpus": "fastest"}})
            task.sky(one)()
    """
    write(tmp_path, {"dag.py": dag})
    command = [Path(sys.executable).with_name("airflow-sky"), "lint", ".", "--json", "--conn-id", "skypilot_default"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    errors = [it for it in json.loads(done.stdout)["findings"] if it["severity"] == "error"]
    assert [(it["task_id"], "SkyPilot refuses" in it["message"], "fastest" in it["message"]) for it in errors] == [
        ("bad", True, True)
    ]
    asked = [it.body for it in proxy.seen if it.route == "/validate"]
    assert (len(asked), any(b"a-literal" in body for body in asked), done.returncode) == (3, False, 1)
