"""What a task that applies a service does with its inputs, its settings and its time limit."""

from dataclasses import replace

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.content import lookup
from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyServiceApplyOperator
from airflow_sky.testing._server import FakeGateway
from tests.support import services, tasks
from tests.support.virtual_time import Recorder


@pytest.fixture
def apply(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr, {})

    def apply(inputs, log=None, where=(), **options):
        options = {"service": "s", "spec": services.spec(), "inputs": inputs, **options}
        task = SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), **options)
        return tasks.execute((log or Recorder())(task), **dict(where))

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


@pytest.mark.parametrize(
    ("name", "inputs", "more"),
    [
        ("~/model", {"~/model": "file:///their-volume/model"}, {}),
        ("/data", {}, {"volumes": {"/data": "models"}}),
        ("/data", {}, {"file_mounts": {"/data": "r2://models/latest"}}),
        ("skypilot:gpu", {}, {"resources": {"ports": 8080, "image_id": "skypilot:gpu"}}),
    ],
)
def test_what_cannot_be_seen_makes_a_version_in_each_run_unless_it_is_named(apply, name, inputs, more):
    log, spec = Recorder(), services.spec(**more)
    tries = [{"run_id": "monday"}, {"run_id": "monday", "try_number": 2}, {"run_id": "tuesday"}]
    assert [apply(inputs, log, where, spec=spec)["version"] for where in tries] == [1, 1, 2]
    assert f'pass ignore_changes=["{name}"]' in log.text
    assert [apply(inputs, spec=spec, ignore_changes=[name])["version"] for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("name", ["workdir", "docker:registry.example.com/serve:latest"])
def test_a_branch_or_a_tag_that_has_moved_makes_a_new_version(apply, monkeypatch, name):
    now = {"workdir": "a" * 40, name: "a" * 40}
    monkeypatch.setattr(FakeGateway, "resolved", lambda _, repository: replace(repository, commit=now["workdir"]))
    monkeypatch.setattr(FakeGateway, "image_digest", lambda _, image, variables: now.get(f"docker:{image}", ""))
    resources = {"ports": 8080, "image_id": "docker:registry.example.com/serve:latest"}
    spec = services.spec(workdir={"url": "https://git.example.com/a/b", "ref": "main"}, resources=resources)

    def versions(**options):
        found = []
        for content in "aab":
            now[name] = content * 40
            found.append(apply({}, spec=spec, **options)["version"])
        return found

    assert (versions(), versions(ignore_changes=[name])) == ([1, 1, 2], [3, 3, 3])


@pytest.mark.parametrize("setting", ["sky_config", "tls", "load_balancing_policy", "load_balancer"])
def test_a_change_that_skypilot_would_ignore_fails_the_task(apply, tmp_path, setting):
    def options(changed, replicas=1):
        (tmp_path / "key").write_text(f"key {changed == 'tls'}")
        spec = services.spec(replicas)
        spec["service"] |= {
            "tls": {"keyfile": "key", "certfile": "key"},
            "load_balancing_policy": "round_robin" if changed == "load_balancing_policy" else "least_load",
            "load_balancer": {"stream_timeout_seconds": 60 + (changed == "load_balancer")},
        }
        config = {"kubernetes.provision_timeout": 60 + (changed == "sky_config")}
        return {"spec": spec, "base_dir": tmp_path, "sky_config": config}

    assert [apply({}, **options(None, replicas))["version"] for replicas in (1, 2)] == [1, 2]
    for replicas in (3, 4):  # going on without the change once does not make it the service's setting
        with pytest.raises(AirflowFailException, match=f"SkyPilot keeps the `{setting}` with which service s was"):
            apply({}, **options(setting, replicas))
        assert apply({}, **options(setting, replicas), ignore_changes=[setting])["version"] == replicas


def test_a_service_that_does_not_say_what_it_was_created_with_gets_one_version_that_does(apply, monkeypatch):
    first, second = ({"sky_config": {"kubernetes.provision_timeout": it}} for it in (1, 2))
    with monkeypatch.context() as patch:
        patch.setattr("airflow_sky.serving.services.KEPT", "elsewhere")
        apply({}, **first)
    assert [apply({}, **first)["version"] for _ in range(2)] == [2, 2]
    with pytest.raises(AirflowFailException, match="SkyPilot keeps the `sky_config`"):
        apply({}, **second)


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_version_that_scales_to_zero_is_tried_on_one_replica(apply, sky_fake, deferrable):
    options = {"spec": services.scaling_to_zero(), "deferrable": deferrable, "poll_interval": 0.01}
    assert [(it["version"], it["replicas"]) for it in (apply({}, **options), apply({}, **options))] == [(2, 0)] * 2
    sky_fake.script("task", exit_code=3, log="no model")
    with pytest.raises(SkyJobFailedError, match=r"(?s)cannot become ready.*no model"):
        apply({}, envs={"MODEL": "broken"}, **options)


def test_there_is_one_trial_of_a_service_whose_mount_keeps_changing(apply, monkeypatch):
    listings = iter("abc")
    monkeypatch.setattr(lookup.Lookup, "_listing", lambda *arguments, **options: next(listings))
    done = apply({}, spec=services.scaling_to_zero(file_mounts={"/logs": "s3://logs"}))
    assert (done["version"], done["replicas"]) == (2, 0)


def test_a_version_that_serves_when_the_time_is_up_has_not_timed_out(apply, monkeypatch):
    monkeypatch.delattr(FakeGateway, "settle_time")
    assert apply({}, start_timeout=0.1, poll_interval=1)["replicas"] == 1
