"""A job prints everything secret that it has, and fails. Airflow must hold none of it."""

import json

import pytest

from tests.support.case import both_modes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.side_by_side


def stored(case):
    """Airflow's tables, other than those for secrets, and the logs of its services and of this DAG."""
    tables = ("rendered_task_instance_fields", "xcom", "trigger", "task_instance", "log", "serialized_dag", "dag_run")
    rows = [row for table in tables for (row,) in case.airflow.sql(f'SELECT t::text FROM "{table}" t')]
    logs = [*case.airflow.home.glob("*.log"), *(case.airflow.home / "logs").glob(f"dag_id={case.name}/**/*.log*")]
    return "\n".join([*rows, *(path.read_text(errors="replace") for path in logs)])


@both_modes
def test_no_secret_is_stored(case, deferrable):
    name = case.name
    planted = {kind: f"planted-{kind}-{name}" for kind in ("variable", "token", "aws", "session", "gcp")}
    key = {"project_id": "a-project", "private_key": f"-----BEGIN-----\n{planted['gcp']}\n-----END-----\n"}
    case.airflow.set_variable(name, planted["variable"])
    case.connect(f"{name}_sky", conn_type="skypilot", host=case.proxy.url, password=planted["token"])
    aws = {"login": "an-access-key", "password": planted["aws"]}
    extra = {"aws_session_token": planted["session"], "region_name": "eu-west-1"}
    case.connect(f"{name}_aws", conn_type="aws", extra=json.dumps(extra), **aws)
    case.connect(f"{name}_gcp", conn_type="google_cloud_platform", extra=json.dumps({"keyfile_dict": json.dumps(key)}))
    script = f"""
        echo $KEY $AWS_SECRET_ACCESS_KEY $AWS_SESSION_TOKEN $AWS_DEFAULT_REGION $GOOGLE_CLOUD_PROJECT |
            tee {case.folder}/got
        python -c "import json, sys; print(json.load(sys.stdin)['private_key'], end='')" \\
            < $GOOGLE_APPLICATION_CREDENTIALS
    """
    case.start(
        spec={"run": case.script(script, "exit 1", hold=True)},
        secrets={"KEY": f"{{{{ var.value.{name} }}}}"},
        credentials={"aws": f"{name}_aws", "gcp": f"{name}_gcp"},
        sky_conn_id=f"{name}_sky",
        deferrable=deferrable,
    )
    wait_for(lambda: len(case.output()) >= 4, "the job's output while it runs", interval=1)
    assert case.state() == ("deferred" if deferrable else "running")
    evidence = stored(case)
    case.release()
    assert case.wait_for_end() == "failed"
    assert "*** *** *** eu-west-1 a-project" in case.error()
    assert case.output() == ["*** *** *** eu-west-1 a-project", *["***"] * 3]
    evidence += stored(case)
    assert "JobTrigger" in evidence or not deferrable
    assert "eu-west-1" in evidence
    assert [value for value in planted.values() if value in evidence] == []
    assert (case.folder / "got").read_text().split()[:3] == [planted[kind] for kind in ("variable", "aws", "session")]
    assert case.proxy.seen[0].headers["Authorization"] == f"Bearer {planted['token']}"


@pytest.mark.full
def test_a_deferred_task_with_a_secret_in_its_file_shows_its_log_at_the_end(case):
    (case.folder / "t.yaml").write_text("secrets: {KEY: planted-in-a-file}\nrun: echo $KEY; exit 1")
    case.start(yaml_file=str(case.folder / "t.yaml"), deferrable=True)
    assert (case.wait_for_end(), case.output()) == ("failed", ["***"])
    assert "A secret is written out" in case.log()
    assert "planted-in-a-file" not in stored(case)
