"""What the sandbox runs, ignores and refuses, seen through SkyPilot's own REST API."""

import json
import re
import subprocess

import psutil
import pytest
import yaml

from airflow_sky.errors import SkySandboxError
from tests.support.raw import RequestFailed
from tests.support.waiting import wait_for


def output(log):
    """The job's own lines, told from SkyPilot's by the prefix that real clusters give them."""
    return re.findall(r"\x1b\[36m\((?:setup|[\w-]+,) pid=\d+\)\x1b\[0m (.*)", log)


def test_a_job_written_for_gpus_runs_and_is_told_what_was_ignored(raw):
    resources = {
        "accelerators": "H100:8",
        "cpus": "96+",
        "image_id": "docker:example/image",
        "any_of": [{"infra": "aws/us-east-1", "use_spot": True}, {"infra": "k8s/prod", "use_spot": True}],
    }
    script = 'echo "$SKYPILOT_NUM_GPUS_PER_NODE gpus"; echo oops >&2; exit 7'
    job = raw.launch({"name": "gpu", "resources": resources, "setup": "echo setting", "run": script})
    [row] = raw.wait(job)
    log = raw.log(job)
    assert row["status"] == "FAILED"
    assert "exit code 7" in row["failure_reason"]
    assert "H100:8" in row["resources"]
    assert output(log) == ["setting", "8 gpus", "oops"]
    assert re.search(r"\(setup pid=\d+\).*\n.*\(gpu, pid=\d+\)", log)
    assert "ignoring: accelerators, cpus, image_id, infra, use_spot" in log
    assert "failed with return code list:\x1b[0m [7]" in log


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ({"num_nodes": 33}, "more than 32 nodes"),
        ({"file_mounts": {"/data": {"name": "checkpoints", "mode": "MOUNT"}}}, "a mount at an absolute path"),
        ({"file_mounts": {"~/../data": "s3://corpus"}}, "a mount outside the home folder"),
        ({"file_mounts": {"/data": "s3://corpus"}}, "a mount at an absolute path .*/data"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(raw, task, named):
    with pytest.raises(RequestFailed, match=f"NotSupportedError: The sandbox cannot provide {named}"):
        raw.launch({"run": "true", **task})


def test_a_cluster_takes_uploads_runs_more_jobs_and_goes_down(raw, sky_sandbox):
    task = {
        "workdir": "/project",
        "file_mounts": {"~/conf/a.txt": "/a.txt"},
        "file_mounts_mapping": {"/project": "w", "/a.txt": "m/0"},
        "run": "bash run.sh; cat ~/conf/a.txt",
    }
    blob = raw.upload({"w/run.sh": "echo from the workdir", "m/0": "mounted\n"})

    def run(path, task, **body):
        job = raw.call(path, task=yaml.safe_dump(task), cluster_name="plain", **body)["job_id"]
        return output(raw.send("/logs", cluster_name="plain", job_id=job, follow=True, tail=0).text)

    assert run("/launch", task, file_mounts_blob_id=blob) == ["from the workdir", "mounted"]
    probe = "import importlib.util as u; print([m for m in ('sky', 'airflow', 'airflow_sky') if u.find_spec(m)])"
    script = f'python3 -c "{probe}"; pip --version >/dev/null && echo pip; echo ~'
    importable, pip, home = run("/exec", {"resources": {"accelerators": "tpu-v4-8"}, "run": script})
    assert (importable, pip) == ("[]", "pip")
    assert home.startswith(str(sky_sandbox.directory))

    job = raw.call("/exec", task="run: echo $$ > ~/pid; exec sleep 300", cluster_name="plain")["job_id"]
    pid_file = sky_sandbox.directory / home / "pid"
    pid = int(wait_for(lambda: pid_file.exists() and pid_file.read_text(), "the job's pid"))
    raw.call("/cancel", cluster_name="plain", job_ids=[job])
    wait_for(lambda: not psutil.pid_exists(pid), "the cancelled job's end", 15)

    assert sky_sandbox.status().clusters["plain"].startswith("127.0.0.1:")
    raw.call("/down", cluster_name="plain")
    assert "plain" not in sky_sandbox.status().clusters
    with pytest.raises(SkySandboxError, match="No cluster 'plain' is running"):
        sky_sandbox.preempt("plain")


@pytest.mark.full
def test_pipelines_groups_restarts_and_failed_setups(raw, tmp_path):
    pipeline = raw.launch({"name": "pipe"}, {"name": "one", "run": "echo 1"}, {"name": "two", "run": "echo 2"})
    meet = "touch {0}/{1}; timeout 100 sh -c 'until [ -e {0}/{2} ]; do sleep 0.1; done'"
    members = [{"name": me, "run": meet.format(tmp_path, me, other)} for me, other in ("ab", "ba")]
    group = raw.launch({"name": "group", "execution": "parallel"}, *members)
    second_time_lucky = f"[ -e {tmp_path}/tried ] || {{ touch {tmp_path}/tried; exit 3; }}"
    recovery = {"infra": "gcp", "job_recovery": {"max_restarts_on_errors": 1}}
    restarted = raw.launch({"name": "again", "resources": recovery, "run": second_time_lucky})
    broken = raw.launch({"name": "broken", "setup": "exit 4", "run": "true"})

    assert [row["status"] for row in raw.wait(pipeline) + raw.wait(group)] == ["SUCCEEDED"] * 4
    assert [(row["status"], row["recovery_count"]) for row in raw.wait(restarted)] == [("SUCCEEDED", 1)]
    assert raw.wait(broken)[0]["status"] == "FAILED_SETUP"


@pytest.mark.full
def test_cancelling_a_job_removes_its_cluster(raw, sky_sandbox):
    job = raw.launch({"name": "endless", "run": "sleep 300"})
    raw.wait(job, status="RUNNING")
    assert f"endless-{job}" in sky_sandbox.status().clusters
    raw.call("/jobs/cancel", job_ids=[job])
    assert raw.wait(job)[0]["status"] == "CANCELLED"
    assert f"endless-{job}" not in sky_sandbox.status().clusters


def last_line_in_the_servers_python(sandbox, code):
    server = psutil.Process(json.loads((sandbox.directory / "sandbox.json").read_text())["server_pid"])
    command = [server.cmdline()[0], "-c", code]
    return subprocess.check_output(command, env=server.environ(), text=True, timeout=120).splitlines()[-1]


CANCEL_DURING_AN_IMPORT = """
import signal, sys, time
from sky.server.requests import executor

class Cancels:
    def find_spec(self, name, path, target=None):
        if name == "grpc.aio._server":
            signal.raise_signal(signal.SIGTERM)

executor._in_request_execution = True
signal.signal(signal.SIGTERM, getattr(executor, "_gated_sigterm_handler", executor._sigterm_handler))
sys.meta_path.insert(0, Cancels())
try:
    import grpc
    time.sleep(60)
except KeyboardInterrupt:
    print("cancelled with", "all" if "grpc" in sys.modules else "half", "of grpc")
"""


def test_a_cancel_does_not_leave_a_request_worker_with_half_a_library(sky_sandbox):
    assert last_line_in_the_servers_python(sky_sandbox, CANCEL_DURING_AN_IMPORT) == "cancelled with all of grpc"


CANCEL_AS_A_CHECK_ENDS = """
import asyncio, sky.jobs.utils

async def main():
    answer = asyncio.get_running_loop().create_future()
    check = asyncio.create_task(sky.jobs.utils.asyncio.wait_for(answer, 30))
    await asyncio.sleep(0)
    answer.set_result("RUNNING")
    check.cancel()
    await asyncio.wait([check])
    print(check.cancelled())

asyncio.run(main())
"""


def test_the_controller_keeps_a_cancel_that_comes_as_a_status_check_ends(sky_sandbox):
    assert last_line_in_the_servers_python(sky_sandbox, CANCEL_AS_A_CHECK_ENDS) == "True"


@pytest.mark.full
def test_twenty_gpu_jobs_run_at_once(raw, tmp_path):
    script = f"touch {tmp_path}/$SKYPILOT_MANAGED_JOB_ID; until [ $(ls {tmp_path} | wc -l) = 20 ]; do sleep 1; done"
    jobs = [raw.launch({"name": "many", "resources": {"accelerators": "A100:8"}, "run": script}) for _ in range(20)]
    assert [raw.wait(job)[0]["status"] for job in jobs] == ["SUCCEEDED"] * 20


@pytest.mark.full
def test_an_idle_cluster_takes_itself_down(raw, sky_sandbox):
    raw.call("/launch", task="run: 'true'", cluster_name="idle", idle_minutes_to_autostop=0, down=True)
    assert "idle" in sky_sandbox.status().clusters
    wait_for(lambda: "idle" not in sky_sandbox.status().clusters, "autodown")
    assert raw.call("/status", cluster_names=["idle"], refresh="FORCE", include_credentials=False) == []
