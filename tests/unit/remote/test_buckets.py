"""What a bucket may refuse, and what it may break off."""

import contextlib
import os
from types import SimpleNamespace

import pytest
import requests
from botocore.awsrequest import AWSResponse

from airflow_sky.remote import transfer
from airflow_sky.remote.parts import PART
from airflow_sky.remote.saving import Saving, Stage, save_alone
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import Taken
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.remote.turns import Node
from tests.support.proxy import Exchange, Proxy

on_s3 = pytest.mark.parametrize("kind", ["s3"])
on_both = pytest.mark.parametrize("kind", ["s3", "gcs"])


@pytest.fixture
def slept(monkeypatch):
    """The pauses between tries, which take no time."""
    pauses = []
    monkeypatch.setattr(transfer, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses)))
    return pauses


@pytest.fixture
def large(tmp_path):
    (tmp_path / "large").write_bytes(os.urandom(2 * PART + 5))
    return tmp_path / "large"


def refuse(store, call, status):
    """Have S3 answer a call with the status that a function gives for its request, if it gives any."""

    def answer(request, **_):
        if code := status(request):
            return AWSResponse(request.url, code, {}, SimpleNamespace(stream=lambda: [b""]))

    store._client.meta.events.register(f"before-send.s3.{call}", answer)


@on_s3
@pytest.mark.parametrize(("status", "pauses"), [(503, [1, 2]), (403, [])])
def test_an_outage_is_waited_out_and_a_refusal_is_not(node, opened, slept, status, pauses):
    refuse(opened, "PutObject", lambda request: request.url.endswith("/out") and len(slept) < 2 and status)
    (node.folder / "out").write_text("kept")
    with contextlib.nullcontext() if pauses else pytest.raises(TransferError, match="403"):
        save_alone(Transfer(opened, 60, print), node.execution, {"out": node.folder / "out"})
    assert (slept, "out.manifest.json" in node.store.names(str(node.execution))) == (pauses, bool(pauses))


@on_s3
def test_an_outage_is_waited_for_once_and_not_for_each_output(node, opened, slept):
    refuse(opened, "PutObject", lambda request: request.url.endswith("-out") and 503)
    (node.folder / "out").write_text("kept")
    with pytest.raises(TransferError, match="503"):
        save_alone(Transfer(opened, 3600, print), node.execution, {f"{it}-out": node.folder / "out" for it in "abc"})
    assert 3500 < sum(slept) < 3700


@on_s3
def test_an_upload_to_s3_sends_again_only_the_part_that_broke(node, opened, slept, large, monkeypatch):
    monkeypatch.setattr("airflow_sky.remote.parts.PARTS_AT_ONCE", 1)
    sent = []

    def each_part_fails_twice(request):
        sent.append(number := request.url.partition("partNumber=")[2][0])
        return sent.count(number) <= 2 and 503

    refuse(opened, "UploadPart", each_part_fails_twice)
    Transfer(opened, 4, print).upload(large, node.execution / "large")
    assert ("".join(sent), sum(slept)) == ("111222333", 9)  # which is over twice the patience
    assert node.store.get(str(node.execution / "large")) == large.read_bytes()


@pytest.mark.parametrize("kind", ["gcs"])
def test_an_upload_to_google_goes_on_from_what_has_arrived(node, opened, slept, large, monkeypatch):
    put, spans, said = requests.Session.put, [], []

    def break_off(http, url, data, headers, **options):
        """The first part arrives by half, the second without its reply, and the third at first not at all."""
        spans.append(headers["Content-Range"].split()[1].partition("-")[0].partition("/")[0])
        if len(spans) == 1:
            put(http, url, data[: PART // 2], headers={"Content-Range": f"bytes 0-{PART // 2 - 1}/{2 * PART + 5}"})
        if len(spans) not in (1, 5):
            reply = put(http, url, data, headers=headers, **options)
        if len(spans) in (1, 3, 5):
            raise requests.ConnectionError(url)
        return reply

    monkeypatch.setattr(requests.Session, "put", break_off)
    Transfer(opened, 1.5, said.append).upload(large, node.execution / "large")
    half, rest = str(PART // 2), str(3 * PART // 2)
    assert (spans, slept, "upload_id=***" in said[0]) == (["0", "*", half, "*", rest, "*", rest], [1, 1, 1], True)
    assert node.store.get(str(node.execution / "large")) == large.read_bytes()


@on_s3
def test_a_large_file_does_not_replace_another_and_leaves_no_parts(node, opened):
    node.store.put(str(place := node.execution / "large"), b"published")
    (node.folder / "late").write_text("late")
    with pytest.raises(Taken):
        Transfer(opened, 0, print).upload(node.folder / "late", place)
    parts = opened._client.list_multipart_uploads(Bucket="store", Prefix=place.key)
    assert (node.store.get(str(place)), parts.get("Uploads")) == (b"published", None)


@on_s3
def test_a_service_without_conditional_writes_can_be_the_store(node, opened, large):
    refuse(opened, "*", lambda request: "If-None-Match" in request.headers and 501)
    save_alone(Transfer(opened, 0, print), node.execution, {"out": large})
    assert node.store.get(str(node.execution / "out")) == large.read_bytes()


@on_s3
@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("PutObject", "writing a file"),
        ("UploadPart", "uploading a file in parts"),
        ("CompleteMultipartUpload", "uploading a file in parts"),
        ("ListObjectsV2", "listing and reading"),
        ("GetObject", "listing and reading"),
        ("DeleteObject", "deleting"),
    ],
)
def test_the_rehearsal_meets_each_refusal_that_a_save_could(node, opened, call, named):
    refuse(opened, call, lambda request: 403)
    (node.folder / "small").write_text("small")
    with pytest.raises(TransferError, match=f"^{named}.*403"):
        Saving(Transfer(opened, 0, print), Stage(node.execution, 1), Node()).rehearse(node.folder / "small")


@pytest.fixture
def front(node, monkeypatch):
    """What the node's requests pass on their way to the store."""
    for method in ("PUT", "DELETE"):
        monkeypatch.setattr(Exchange, f"do_{method}", Exchange.do_GET, raising=False)
    with contextlib.closing(Proxy(node.store.endpoint or node.store.env["STORAGE_EMULATOR_HOST"])) as proxy:
        yield proxy


@on_s3
@pytest.mark.full
def test_a_store_that_refuses_parts_stops_the_job_before_its_program(node, front):
    front.on(None, lambda it: it.reply(403) if "uploadId" in it.path else it.forward())
    node.execution = node.execution._replace(endpoint=front.url)
    node.endpoint = front.url
    assert "uploading a file in parts has failed" in node.run("touch ~/out", outputs={"out": "~/out"}, code=240)
    assert not (node.home / "out").exists()


@on_both
def test_a_file_that_may_be_read_and_not_listed_is_an_input(node, opened, kind, monkeypatch):
    url = node.source("granted", {"one.csv": "1"})
    if kind == "s3":
        refuse(opened, "ListObjectsV2", lambda request: 403)
    else:
        refused = (_ for _ in ()).throw
        monkeypatch.setattr(opened._bucket, "list_blobs", lambda prefix: map(refused, [opened._errors.Forbidden("")]))
    Transfer(opened, 0, print).fetch(StoreUrl.parse(f"{url}/one.csv"), node.folder / "in")
    assert (node.folder / "in").read_text() == "1"
    with pytest.raises(TransferError, match="403"):  # and not "there is nothing"
        Transfer(opened, 0, print).describe(StoreUrl.parse(url))


@on_both
def test_the_markers_of_folders_are_no_files(node, opened, kind):
    files = {"part=1/a": "x", "_SUCCESS": ""}
    url, markers = node.source("spark", files), ["part=1", "part=1/"]
    if kind == "s3":
        node.source("spark", dict.fromkeys(markers, ""))
    else:  # the emulator keeps its objects as files, so it cannot have these
        empty = {"size": 0, "content_encoding": None, "md5_hash": "-"}
        listed = [*opened._bucket.list_blobs(prefix="sky/spark/")]
        listed += [SimpleNamespace(name=f"sky/spark/{it}", **empty) for it in markers]
        opened._bucket.list_blobs = lambda prefix: listed
    assert sorted(Transfer(opened, 0, print).fetch(StoreUrl.parse(url), node.folder / "in").files) == sorted(files)


@pytest.mark.parametrize("kind", ["s3", pytest.param("gcs", marks=pytest.mark.full)])
def test_a_node_without_credentials_reads_a_public_bucket(node, kind, monkeypatch):
    url, env = node.source("public", {"a": "open\n"}), node.store.env
    if kind == "s3":
        node.store._bucket.Object("sky/public/a").Acl().put(ACL="public-read")
    bare = {name: value for name, value in env.items() if "KEY" not in name and "EMULATOR" not in name}
    monkeypatch.setattr(node.store, "env", bare | {"API_ENDPOINT_OVERRIDE": env.get("STORAGE_EMULATOR_HOST", "")})
    said = node.run("cat ~/in/a", {"~/in": url}, keeps_result=False)
    assert ("can read only what is public" in said, said.splitlines()[-1]) == (True, "open")
