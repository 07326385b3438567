"""What a task that applies a service does with its inputs, its settings and its time limit."""

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.operators import SkyServiceApplyOperator
from tests.support import services, tasks
from tests.support.virtual_time import Recorder


@pytest.fixture
def apply(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr)

    def apply(inputs, log=None, **options):
        options = {"service": "s", "spec": services.spec(), "inputs": inputs, **options}
        return tasks.execute((log or Recorder())(SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), **options)))

    return apply


def test_what_makes_a_new_version(apply, tmp_path):
    inputs = services.model(tmp_path, "one")
    changes = [
        {},
        {},
        {"spec": services.spec(2)},
        {"envs": {"A": "b"}},
        {"secrets": {"A": "b"}},
        {"secrets": {"A": "c"}},
    ]
    assert [apply(inputs, **change)["version"] for change in changes] == [1, 1, 2, 3, 4, 5]
    assert apply(services.model(tmp_path, "another"), **changes[-1])["version"] == 6


def test_only_the_order_of_file_mounts_makes_a_new_version(apply):
    def turned(mapping):
        return dict(reversed(mapping.items()))

    mounts = {"/data": "s3://a", "/data/new": "s3://b"}
    spec = services.spec(envs={"A": "1", "B": "2"}, resources={"ports": 8080, "cpus": 2}, file_mounts=mounts)
    same = turned(spec) | {key: turned(spec[key]) for key in ("envs", "resources", "service")}
    assert [apply({}, spec=it)["version"] for it in (spec, same, spec | {"file_mounts": turned(mounts)})] == [1, 1, 2]


def test_a_missing_input_leaves_the_service_alone(apply, sky_fake, tmp_path):
    with pytest.raises(AirflowFailException, match="an input is missing"):
        apply({"~/model": f"file://{tmp_path}/expired"})
    assert sky_fake.services == {}


def test_an_input_that_only_the_replicas_can_read_counts_by_its_url(apply):
    log, inputs = Recorder(), {"~/model": "file:///their-volume/model"}
    assert (apply(inputs, log)["version"], apply(inputs)["version"]) == (1, 1)
    assert "only another URL makes a new version" in log.text


def test_settings_that_an_update_would_ignore_make_no_version_but_a_warning(apply):
    logs = [Recorder(), Recorder()]
    done = [apply({}, log, sky_config={"kubernetes.provision_timeout": at}) for at, log in enumerate(logs)]
    assert [it["version"] for it in done] == [1, 1]
    assert ["keeps the sky_config" in log.text for log in logs] == [False, True]


def test_a_version_that_serves_when_the_time_is_up_has_not_timed_out(apply, monkeypatch):
    monkeypatch.setattr("airflow_sky.jobs.sensing.serve_check._SETTLE", 25)
    assert apply({}, start_timeout=0.1, poll_interval=1)["replicas"] == 1
