"""Our .proto files and stubs say what SkyPilot's own descriptors do."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from airflow_sky.client.proto import jobs_pb2, managed_jobs_pb2
from airflow_sky.sandbox.environment import ensure_environment

ROOT = Path(__file__).parents[2]
PROTO = Path("airflow_sky/client/proto")
# It runs the generated file alone, so that nothing else of SkyPilot is loaded.
DUMP = """
import runpy, sys, sysconfig
module = runpy.run_path(f"{sysconfig.get_path('purelib')}/sky/schemas/generated/{sys.argv[1]}_pb2.py")
sys.stdout.buffer.write(module["DESCRIPTOR"].serialized_pb)
"""


def described(serialized):
    file = FileDescriptorProto.FromString(serialized)
    for service in file.service:
        for method in service.method:
            method.ClearField("options")
    parts = [*file.message_type, *file.enum_type, *(method for service in file.service for method in service.method)]
    for message in file.message_type:
        message.field.sort(key=lambda field: field.number)
    return file.package, [service.name for service in file.service], {part.name: str(part) for part in parts}


@pytest.mark.parametrize(
    ("ours", "theirs", "calls"), [(jobs_pb2, "jobsv1", 13), (managed_jobs_pb2, "managed_jobsv1", 5)]
)
def test_every_message_field_enum_and_call_matches(ours, theirs, calls):
    serialized = subprocess.check_output([ensure_environment(print), "-c", DUMP, theirs])
    assert described(ours.DESCRIPTOR.serialized_pb) == described(serialized)
    assert [len(service.methods) for service in ours.DESCRIPTOR.services_by_name.values()] == [calls]


@pytest.mark.full
def test_the_stubs_are_what_the_proto_files_give(tmp_path):
    subprocess.run(["make", "stubs", f"STUBS={tmp_path}"], cwd=ROOT, check=True)
    made = {path.name: path.read_text() for path in (tmp_path / PROTO).iterdir()}
    assert made == {path.name: path.read_text() for path in (ROOT / PROTO).glob("*_pb2.py*")}


@pytest.mark.full
@pytest.mark.parametrize("version", ["4.25.*", "5.*", "6.*", "7.*"])
def test_the_client_works_under_each_protobuf(version, sky_sandbox):
    script = f"""
import asyncio, logging, google.protobuf
from airflow_sky.client.skylet import SkyletClient
async def main():
    client = SkyletClient({sky_sandbox.status().controller_skylet!r}, logging.getLogger())
    fields = dict(task_ids=[0], task_names=["t"], metadata_jsons=["{{}}"], is_primary_in_job_groups=[False])
    ids = await client.insert_managed_jobs(name="v", workspace="default", num_jobs=1, pool="", **fields)
    await client.cancel_managed_jobs("default", ids)
    [row] = (await client.job_table(job_ids=ids))["jobs"]
    print(google.protobuf.__version__, row["status"], repr(row["pool"]), row["user_hash"])
asyncio.run(main())
"""
    uv = [Path(sys.executable).with_name("uv"), "run", "--quiet", "--no-project", "--isolated", "-p", sys.executable]
    packages = [f"--with={name}" for name in (f"protobuf=={version}", "grpcio", "tenacity", "anyio")]
    said = subprocess.check_output([*uv, *packages, "python", "-c", script], cwd=ROOT, text=True).split()
    assert said[0].startswith(version[:-1])
    assert said[1:] == ["CANCELLED", "''", "None"]
