"""What the server and a real job get of the worker's secrets and files."""

import uuid

import pytest
from airflow.sdk import DAG

from airflow_sky.compat import mask_secret
from airflow_sky.operators import SkyJobOperator
from tests.support.functions import write
from tests.support.tasks import execute


@pytest.mark.full
def test_a_job_gets_a_secret_env_that_the_server_does_not_show_and_no_ignored_file(proxy, raw, tmp_path):
    mask_secret(secret := f"planted-{uuid.uuid4().hex}")
    write(tmp_path, {".gitignore": ".env\r\n".encode("utf-8-sig"), "code/.env": "", "code/a.py": ""})
    run = r'echo "::sky-result::[${#URL}, \"$(echo $(ls -A))\"]"'
    spec, envs = {"run": run, "workdir": str(tmp_path / "code")}, {"URL": f"db://{secret}", "DAY": "in-the-open"}
    job = execute(SkyJobOperator(task_id="task", dag=DAG("dag"), spec=spec, envs=envs, poll_interval=1))
    assert job["result"] == [len(envs["URL"]), "a.py"]
    shown = str(raw.wait(job["job_id"]))
    assert ("in-the-open" in shown, secret in shown) == (True, False)
