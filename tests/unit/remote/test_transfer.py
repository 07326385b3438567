"""Which object an input is, that it arrives in one version, and how the work grows."""

import gzip
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote import steps
from airflow_sky.remote.saving import save_alone
from airflow_sky.remote.store_urls import StoreUrl, execution_folder
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import File, Manifest, NothingThere, Transfer, TransferError
from airflow_sky.spec.files import Files
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.arguments import read_inputs
from tests.support.stores import AWS_KEYS, NO_METADATA


@pytest.mark.parametrize("kind", ["disk", "s3", "gcs"])
@pytest.mark.parametrize("changes", [1, 3])
def test_a_folder_that_is_replaced_after_its_listing_arrives_in_one_version_or_not_at_all(node, opened, changes):
    url, listing, versions = node.source("in", {"a": "0", "b": "0"}), opened.list, list(range(changes, 0, -1))

    def list_and_replace(key):
        found = listing(key)
        if versions:
            node.source("in", dict.fromkeys("ab", str(versions.pop())))
        return found

    opened.list, transfer, path = list_and_replace, Transfer(opened, 0, print), node.folder / "in"
    if changes == 3:
        with pytest.raises(TransferError, match="changed while it was being fetched"):
            transfer.fetch(StoreUrl.parse(url), path)
    else:
        assert transfer.fetch(StoreUrl.parse(url), path) == transfer.describe(StoreUrl.parse(url))
        assert [it.read_text() for it in path.iterdir()] == ["1", "1"]


@pytest.mark.parametrize("kind", ["s3"])
@pytest.mark.parametrize("new_size", [9 << 20, 1 << 20])
def test_a_file_that_is_replaced_between_its_parts_is_not_mixed(node, opened, monkeypatch, new_size):
    url, size, replaced = f"{node.store.url}/large", 9 << 20, []

    def replace(params, **_):
        if not params.get("Range", "bytes=0-").startswith("bytes=0-") and not replaced:
            replaced.append(node.store.put(url, b"2" * new_size))

    node.store.put(url, b"1" * size)
    monkeypatch.setattr("airflow_sky.remote.parts.PARTS_AT_ONCE", 1)
    opened._client.meta.events.register("provide-client-params.s3.GetObject", replace)
    Transfer(opened, 0, print).fetch(StoreUrl.parse(url), node.folder / "in")
    assert (node.folder / "in").read_bytes() == b"2" * new_size


@pytest.mark.parametrize("kind", ["s3"])
def test_only_the_part_whose_body_broke_off_is_fetched_again(node, opened):
    url, content, asked = f"{node.store.url}/large", os.urandom(17 << 20), []

    def break_the_second_twice(parsed, **_):
        asked.append(start := int(parsed["ContentRange"].split()[1].partition("-")[0]) >> 20)
        if start == 8 and asked.count(8) <= 2:
            parsed["Body"].close()

    node.store.put(url, content)
    opened._client.meta.events.register("after-call.s3.GetObject", break_the_second_twice)
    Transfer(opened, 0, print).fetch(StoreUrl.parse(url), node.folder / "in")
    assert ((node.folder / "in").read_bytes() == content, sorted(asked)) == (True, [0, 8, 8, 8, 16])


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_a_gzip_encoded_object_arrives_as_its_clouds_own_tools_give_it(node, opened, kind):
    packed, url = gzip.compress(b"a,b\n") + gzip.compress(b"1,2\n"), f"{node.store.url}/packed"
    node.store.put(f"{url}/x.csv", packed, "gzip")
    node.store.put(f"{url}/x.csv.gz", packed)
    Transfer(opened, 0, print).fetch(StoreUrl.parse(url), path := node.folder / "in")
    found = {it.name: it.read_bytes() for it in path.iterdir()}
    assert found == {"x.csv": b"a,b\n1,2\n" if kind == "gcs" else packed, "x.csv.gz": packed}


@pytest.mark.parametrize("kind", ["gcs"])
def test_the_encoding_counts_as_content_and_a_cut_archive_is_refused(node, opened):
    cut, place = gzip.compress(b"a,b\n")[:-4], StoreUrl.parse(f"{node.store.url}/cut")
    transfer, digests = Transfer(opened, 0, print), set()
    for encoding in (None, "gzip"):
        node.store.put(str(place), cut, encoding)
        digests.add(transfer.describe(place).digest)
    assert len(digests) == 2
    with pytest.raises(TransferError, match="cannot be unpacked"):
        transfer.fetch(place, node.folder / "in")


def save(node, names, text="", folders=()):
    (folder := node.folder / f"out{len(names)}{text}").mkdir()
    for name in folders:
        (folder / name).mkdir(parents=True)
    for name in names:
        (folder / name).write_text(text)
    shutil.rmtree(node.execution.key, ignore_errors=True)  # as someone who restores another backup does
    save_alone(Transfer(Disk(), 0, print), node.execution / 0, {"out": folder})
    return node.execution / 0 / "out"


def test_a_part_of_an_output_is_described_as_it_is_now(node):
    transfer = Transfer(Disk(), 0, print)
    output = save(node, ["a/b", "a.b", "a0", "ab"], folders=["a/empty"])
    empty = File(0, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855")
    parts = [transfer.describe(output / name) for name in ("a", "a0", "a/empty")]
    assert parts == [Manifest({"b": empty}, ["empty"], 1), Manifest({"": empty}, [], 1), Manifest({}, [""], 1)]
    save(node, ["a0"], "new")
    assert transfer.describe(output / "a0").files[""].size == 3
    node.store.delete(f"{output}.manifest.json")
    with pytest.raises(NothingThere, match="has no manifest"):
        transfer.describe(output / "a0")


def lines_run(work):
    """Count the lines of Python that this thread runs."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("shared", [False, True])
def test_work_grows_in_step_with_the_inputs(node, shared, monkeypatch):
    def work(count):
        output, scratch = save(node, [str(it) for it in range(count)]), node.folder / f"job{count}"
        (scratch / "sky_workdir").mkdir(parents=True)
        monkeypatch.setenv("HOME", str(scratch))
        monkeypatch.chdir(scratch / "sky_workdir")

        def launch_and_fetch():
            access = StoreAccess(node.place(node.store.url), {})
            inputs = read_inputs({f"~/{it}/a": str(output / it) for it in range(count)}, shared, access.for_node)
            assert all(access.transfer(it).describe(it).files for it in inputs.values())
            script = Files(output, node.execution, 1, 0, inputs, shared=shared).around("", 0, 1)
            (scratch / "plan.json").write_text(next(it for it in script.splitlines() if it.startswith('{"store"')))
            (scratch / "run").touch()
            steps.run("before", scratch, 0)

        return lines_run(launch_and_fetch)

    monkeypatch.setattr("airflow_sky.remote.home.OwnHome.give_up_after", lambda home, *_: steps.make_folder(home._own))
    work(1)  # it loads what is loaded once
    assert work(200) < 10.5 * work(20)


def test_threads_read_an_outputs_manifest_once(node, monkeypatch):
    output, read, keys = save(node, [str(it) for it in range(50)]), Disk.read, []
    monkeypatch.setattr(Disk, "read", lambda disk, key: keys.append(key) or read(disk, key))
    access = StoreAccess(None, {})
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda it: access.transfer(output).describe(output / it), range(50)))
    assert (len(found), keys) == (50, [f"{output.key}.manifest.json"])


MINIO, OTHER = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.fixture
def access(connect, monkeypatch):
    for name, value in NO_METADATA.items():
        monkeypatch.setenv(name, value)
    keys = {"minio": "m", "keys": "m", "twin": "m", "reader": "r", "other": "o", "aws": "a", "private": "p"}
    endpoints = {"minio": MINIO, "reader": f"{MINIO}/", "twin": OTHER, "other": OTHER}
    endpoints["private"] = "https://bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com"
    for name, key in keys.items():
        connect(name, conn_type="aws", login=key, password="secret", extra={"endpoint_url": endpoints.get(name)})
    return lambda store, conn_id: StoreAccess(StoreUrl.parse(store), {"aws": conn_id} if conn_id else {})


@pytest.mark.parametrize(
    ("store", "credentials", "url", "endpoint"),
    [
        ("s3://minio@store", "aws", "s3://store/a", MINIO),
        ("s3://minio@store", None, "s3://store/a", MINIO),
        ("s3://minio@store", "aws", "s3://data/a", ""),
        ("s3://minio@store", "other", "s3://data/a", OTHER),
        ("s3://minio@store", "reader", "s3://data/a", MINIO),
        ("s3://minio@store", "keys", "s3://data/a", MINIO),
        ("s3://minio@store", None, "s3://other@store/a", OTHER),
        ("s3://aws@store", "minio", "s3://data/a", MINIO),
        ("s3://aws@store", None, "s3://data/a", ""),
        ("s3://private@store", None, "s3://data/a", "https://bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com"),
        ("s3://store", "minio", "s3://data/a", MINIO),
    ],
)
def test_the_worker_and_the_node_ask_the_same_service_for_a_bucket(access, store, credentials, url, endpoint):
    way, place = access(store, credentials), StoreUrl.parse(url)
    of_worker = way.transfer(place)._store._client.meta.endpoint_url
    assert way.for_node(place).endpoint == endpoint
    assert of_worker == endpoint if endpoint else of_worker.endswith(".amazonaws.com")


@pytest.mark.parametrize("credentials", [None, "twin"])
def test_a_bucket_whose_service_is_in_doubt_is_refused(access, credentials):
    way = access("s3://minio@store", credentials)
    for call in (way.for_node, way.transfer):
        with pytest.raises(SkyConfigError, match=r"s3://minio@data for the store's service, or s3://conn_id@data"):
            call(StoreUrl.parse("s3://data/a"))


def test_a_job_that_would_need_the_keys_of_two_services_is_refused(access):
    way = access("s3://minio@store", "aws")
    store, inputs = (
        way.for_node(StoreUrl.parse("s3://minio@store")),
        read_inputs({"a": "s3://data"}, False, way.for_node),
    )
    folder = execution_folder(store, "dag", "task", "0" * 16)
    assert json.dumps(inputs) in Files(store, folder, 1, 0, inputs).around("", 0, 1)
    with pytest.raises(SkyConfigError, match="one set of AWS keys"):
        Files(store, folder, 1, 0, inputs, {"model": "~/out"})


def test_the_worker_sends_another_service_no_checksum_that_it_may_refuse(s3, connect):
    connect("minio", conn_type="aws", extra={"endpoint_url": s3.endpoint, **AWS_KEYS})
    place, sent = StoreUrl.parse("s3://minio@store/a"), []
    transfer = StoreAccess(place, {}).transfer(place)
    transfer._store._client.meta.events.register("before-send", lambda request, **_: sent.extend(request.headers))
    transfer.write(place, b"a")
    assert (s3.get("s3://store/a"), [it for it in sent if "checksum" in it.lower()]) == (b"a", [])
