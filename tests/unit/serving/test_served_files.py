"""What a service serves outlasts the store's expiry rule."""

import hashlib
import json

import pytest
from airflow.sdk import DAG

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.operators import SkyServiceApplyOperator
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.transfer import TransferError
from airflow_sky.serving.served_files import ServedFiles
from airflow_sky.spec.load import load_spec
from airflow_sky.store import access as store_module
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.planning import inputs_only
from tests.support import services, stores, tasks

FILES = {"weights": b"trained", "tokenizer/words": b"a b"}


@pytest.fixture(scope="module")
def s3():
    with stores.s3_server() as store:
        yield store


@pytest.fixture(scope="module")
def gs():
    with stores.gcs_server() as store:
        yield store


@pytest.fixture(params=["disk", *(pytest.param(it, marks=pytest.mark.full) for it in ("s3", "gs"))])
def store(request, tmp_path, monkeypatch, connect):
    (tmp_path / "store").mkdir()
    store = stores.DiskStore(tmp_path / "store") if request.param == "disk" else request.getfixturevalue(request.param)
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
    connect("google", conn_type="google_cloud_platform", extra={"keyfile_dict": getattr(store, "key", {})})
    store.named = store.url.replace("gs://", "gs://google@")
    return store


def save(store, task):
    output = f"{store.url}/runs/dag/{task}/execution-{'0' * 16}/0/model"
    for name, content in FILES.items():
        store.put(f"{output}/{name}", content)
    files = {name: [len(it), hashlib.sha256(it).hexdigest(), False] for name, it in FILES.items()}
    manifest = {"format": 1, "files": files, "folders": [], "try_number": 1}
    store.put(f"{output}.manifest.json", json.dumps(manifest).encode())
    return output


def served(store_url, inputs, warn=pytest.fail):
    plan = inputs_only(LaunchPlan(load_spec(services.spec(), kind="service")), inputs, store_url)
    return ServedFiles("s", store_url, {}, warn).with_inputs(plan).spec.files.inputs


def test_a_replica_gets_its_checked_inputs_after_the_runs_have_expired(store, tmp_path):
    output = save(store, "train")
    given = {"~/model": output, "~/parts": [f"{output}/weights"], "~/other": f"{store.url}/mine"}
    inputs = served(store.named, given)
    assert (inputs, inputs.lists, str(inputs["~/other"])) == (served(store.named, given), ["~/parts"], given["~/other"])
    for name in store.names(f"{store.url}/runs"):
        store.delete(f"{store.url}/runs/{name}")

    transfer = StoreAccess(StoreUrl.parse(store.named), {}).transfer(inputs["~/model"])
    transfer.fetch(inputs["~/model"], tmp_path / "model")
    transfer.fetch(inputs["~/parts/0"], tmp_path / "part")
    fetched = {name: (tmp_path / "model" / name).read_bytes() for name in FILES}
    assert (fetched, (tmp_path / "part").read_bytes()) == (FILES, b"trained")
    store.put(f"{inputs['~/model']}/weights", b"swapped")
    with pytest.raises(TransferError, match="is damaged"):
        transfer.fetch(inputs["~/model"], tmp_path / "later")


@pytest.mark.parametrize("store", ["disk"], indirect=True)
def test_a_damaged_output_gets_no_manifest_and_a_later_try_mends_the_copy(store):
    store.put(f"{(output := save(store, 'train'))}/weights", b"cut")
    with pytest.raises(SkyConfigError, match=r"left as it is.*weights is damaged"):
        served(store.url, {"~/model": output})
    assert not any("manifest" in name for name in store.names(f"{store.url}/served"))
    assert store.get(f"{served(store.url, {'~/model': save(store, 'train')})['~/model']}/weights") == b"trained"


@pytest.mark.full
@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_rule_that_would_delete_the_copy_too_is_refused(store, monkeypatch):
    def with_a_rule(conn_id, plain=store_module._s3_client):
        expiry = {"Expiration": 'expiry-date="Sun, 31 Jan 2027 00:00:00 GMT", rule-id="all"'}
        client = plain(conn_id)
        client.meta.events.register("after-call.s3.HeadObject", lambda parsed, **more: parsed.update(expiry))
        return client

    monkeypatch.setattr(store_module, "_s3_client", with_a_rule)
    with pytest.raises(SkyConfigError, match=r'rule-id="all".*Limit that rule'):
        served(store.url, {"~/model": save(store, "ruled")})


def test_a_store_that_only_nodes_have_is_served_from_where_it_is():
    output, warnings = f"file:///their-volume/runs/dag/train/execution-{'0' * 16}/0/model", []
    assert str(served("file:///their-volume", {"~/model": output}, warnings.append)["~/model"]) == output
    assert "from expiring" in warnings[0]


def test_the_service_is_sent_the_copy(sky_fake, monkeypatch):
    tasks.keep_xcoms_here(monkeypatch.setattr, {})
    sent, store = [], stores.DiskStore(sky_fake.store)
    monkeypatch.setattr("airflow_sky.spec.files.write_text", lambda path, text: sent.append(text) or "")
    options = {"service": "s", "spec": services.spec(), "inputs": {"~/model": save(store, "train")}}
    tasks.execute(SkyServiceApplyOperator(task_id="task", dag=DAG("dag"), **options))
    assert json.loads(sent[-1])["inputs"]["~/model"][2].startswith(f"{sky_fake.store}/served/s-")
