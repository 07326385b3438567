import subprocess
import sys

from airflow_sky.airflow_api.record import FilesRecord, TaskRecord
from airflow_sky.attempt.lineage import lineage
from airflow_sky.jobs.handle import JobHandle
from airflow_sky.spec.buckets import buckets
from airflow_sky.spec.load import Overrides, load_spec

TASK = """
envs: {DAY: monday}
secrets: {PLACE: planted}
file_mounts:
  /local: .
  /copied: s3://lake/raw/$DAY/
  /signed: https://me:pw@account.blob.core.windows.net/data?sig=abc
  /hidden: s3://lake/$PLACE
  /mounted: {source: "gs://checkpoints"}
  /read: {source: "s3://lake/models", config: {mount: {read_only: true}}}
  /fetched: {source: "s3://lake/labels", mode: COPY}
  /made: {name: outputs, store: gcs, mode: MOUNT_CACHED}
"""


def test_bucket_mounts_become_datasets(tmp_path):
    mounted = [bucket._asdict() for bucket in buckets(load_spec(TASK, Overrides(), base_dir=tmp_path))]
    found = lineage(TaskRecord(handle=JobHandle([7], "train", 0), backend_name="https://sky", buckets=mounted), {})
    written = [("gs://checkpoints", "/"), ("gs://outputs", "/")]
    read = [("s3://lake", name) for name in ("raw/monday", "models", "labels")]
    assert [(it.namespace, it.name) for it in found.outputs] == written
    assert {(it.namespace, it.name) for it in found.inputs} == {
        *read,
        *written,
        ("https://account.blob.core.windows.net", "data"),
    }


def test_inputs_and_outputs_become_datasets():
    files = FilesRecord("s3://a", "s3://a/b", 1, inputs={"~/x": "s3://minio@lake/raw", "~/y": "file:///mnt/y"})
    found = lineage(TaskRecord(handle=JobHandle([7], "train", 0), files=files), {"a": ["gs://b/0/a", "gs://b/1/a"]})
    assert [(it.namespace, it.name) for it in found.inputs] == [("s3://lake", "raw"), ("file", "/mnt/y")]
    assert [(it.namespace, it.name) for it in found.outputs] == [("gs://b", "0/a"), ("gs://b", "1/a")]


def test_without_the_provider_nothing_of_it_is_imported():
    script = """
import sys, airflow
sys.modules["airflow.providers.openlineage"] = None
from airflow_sky.attempt import lineage
from airflow_sky.request.context import _openlineage_parent
print(_openlineage_parent(None), [name for name in sys.modules if name.startswith("openlineage")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("{} []\n")
