"""Tests that need a sandbox of their own. Each start-up costs seconds, so each test tells a whole story."""

import contextlib
import json
import re
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from airflow_sky.errors import SkySandboxError
from airflow_sky.hooks import SkyHook
from airflow_sky.sandbox import Sandbox, environment
from airflow_sky.sandbox.environment import SKYPILOT_VERSIONS
from tests.support import syscalls
from tests.support.raw import Raw
from tests.support.waiting import wait_for

COMMAND = [sys.executable, "-B", str(Path(sys.executable).with_name("airflow-sky")), "sandbox"]


@pytest.fixture
def box(tmp_path_factory):
    box = Sandbox(tmp_path_factory.mktemp("own"))
    yield box
    box.down()


def cli(box, *arguments):
    return subprocess.run([*COMMAND, *arguments, "--dir", box.directory], capture_output=True, text=True, check=True)


def working_in(box):
    """Live processes whose working directory is in the sandbox: not the way that ``down`` finds them."""
    everyone = psutil.process_iter(["cwd"])
    return [process for process in everyone if f"{process.info['cwd']}/".startswith(f"{box.directory}/")]


def listening(box):
    hosts = set()
    for process in working_in(box):
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {each.laddr.ip for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    return {host.removeprefix("::ffff:") for host in hosts}


@pytest.mark.full
@pytest.mark.parametrize("version", SKYPILOT_VERSIONS)
def test_it_stays_on_loopback_and_in_its_folder(box, tmp_path, monkeypatch, version):
    assert shutil.which("strace"), "This test needs strace."
    environment.ensure_environment(print, version)  # The one step that is meant to download.
    for tool in ("aws", "az", "gcloud", "gsutil", "kubectl", "nebius"):  # Calling one writes outside the folder.
        (tmp_path / tool).write_text(f"#!/bin/sh\ntouch {tmp_path}/called-{tool}\nexit 1\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    trace, canary = tmp_path / "trace", tmp_path / "canary"
    command = [*syscalls.strace(trace), *COMMAND, "up", "--json", "--port", "0", "--dir", box.directory]
    with subprocess.Popen([*command, "--sky-version", version], stdout=subprocess.PIPE) as tracer:
        try:
            raw = Raw(json.loads(tracer.stdout.readline())["url"])
            resources = {"infra": "aws/us-east-1", "accelerators": "H100:8", "use_spot": True}
            job = raw.launch({"name": "spot", "resources": resources, "setup": "true", "run": "sleep 300"})
            raw.apply_pool("workers", resources={"infra": "gcp", "accelerators": "L4"}, setup="echo ready > ~/set-up")
            raw.wait(job, status="RUNNING")
            cli(box, "preempt", f"spot-{job}")

            # This job misbehaves harmlessly, to show that the trace sees as far as a job and that the check can fail.
            script = f"touch {canary}; python3 -c 'import socket; socket.socket().bind((\"0.0.0.0\", 0))'; cat ~/set-up"
            pooled = raw.launch(
                {"name": "pooled", "resources": {"accelerators": "80GB+"}, "run": script}, pool="workers"
            )
            assert raw.wait(pooled)[0]["status"] == "SUCCEEDED"
            assert " ready\n" in raw.log(pooled)
            raw.wait(job, status="RUNNING", recovery_count=1)
            assert listening(box) == {"127.0.0.1"}
        finally:
            box.down()
        tracer.wait(timeout=30)  # strace ends with the last process that it follows, so `down` left none.
    with trace.open() as lines:
        escapes = syscalls.escapes(lines, [box.directory, environment.cache_directory()])
    assert escapes == {f"write {canary}", "bind 0.0.0.0:0"}


@pytest.mark.full
def test_auth_a_busy_port_and_crashes(box, tmp_path, monkeypatch, connect, logged):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-callers-own")
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        busy = squatter.getsockname()[1]
        status = box.up(auth=True, port=busy)
    assert not status.url.endswith(f":{busy}")
    assert Path(status.store.removeprefix("file://"), "runs").is_dir()  # or a first task with `cache` fails
    assert box.up() == status
    with pytest.raises(SkySandboxError, match="Take it down first"):
        box.up(grpc=False)

    for credentials in ({}, {"auth": ("admin", "wrong")}, {"headers": {"Authorization": "Bearer sky_wrong"}}):
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            Raw(status.url, **credentials).call("/status")
    assert Raw(status.url, auth=("admin", box.admin_password)).call("/status") == []
    said = cli(box, "status")
    assert status.token not in said.stdout + said.stderr
    assert str(box.directory / "run/token") in said.stderr
    for secret in ("token", "admin-password", "internal-key"):
        assert stat.S_IMODE((box.directory / "run" / secret).stat().st_mode) == 0o600

    for conn_id, credentials, verdict in (
        ("basic", {"login": "admin", "password": box.admin_password}, "Connected to SkyPilot 0.14.3 as admin"),
        ("token", {"password": status.token}, "Connected to SkyPilot 0.14.3 as airflow (sa-"),
        ("none", {}, "refused the connection's credentials"),
        ("wrong_password", {"login": "admin", "password": "mistyped"}, "refused the connection's credentials"),
        ("wrong_token", {"password": "sky_mistyped"}, "refused the connection's credentials"),
    ):
        connect(conn_id, conn_type="skypilot", host=status.url, **credentials)
        assert verdict in SkyHook(conn_id).test_connection()[1]

    raw = Raw(status.url, headers={"Authorization": f"Bearer {status.token}"})
    hook = logged(SkyHook("token", user_id="team-a"))
    job = hook.launch(spec={"run": f"env; until [ -e {tmp_path}/go ]; do sleep 0.1; done"})
    assert re.search(r"files this job under airflow \(sa-\w+\), .* and not under team-a", logged.text)
    raw.wait(job, status="RUNNING")
    before = box.status()
    box.stop_server(kill=True)
    with pytest.raises(SkySandboxError, match="No sandbox is up"):
        box.status()
    assert box.up() == before
    (tmp_path / "go").touch()
    [row] = raw.wait(job)
    assert (row["status"], row["recovery_count"], row["user_name"]) == ("SUCCEEDED", 0, "airflow")
    log = raw.log(job)
    assert "SKYPILOT_TASK_ID=" in log
    assert "the-callers-own" not in log
    assert "SKYPILOT_SERVICE_ACCOUNT_TOKEN=sky_" in log
    assert any(line.endswith(" SKYPILOT_SERVICE_ACCOUNT_TOKEN=***") for line in hook.logs(job))

    raw.call("/launch", task=f"run: env -i setsid sh -c 'touch {tmp_path}/hid; sleep 300'", cluster_name="left")
    wait_for((tmp_path / "hid").exists, "the job to start")
    psutil.Process(json.loads((box.directory / "sandbox.json").read_text())["server_pid"]).kill()
    assert working_in(box)
    cli(box, "down")
    assert working_in(box) == []
    assert not (box.directory / "run/token").exists()


@pytest.mark.full
def test_a_job_outlives_a_graceful_stop_and_the_loss_of_the_port(box, tmp_path):
    first = box.up(port=0)
    job = Raw(first.url).launch({"name": "survivor", "run": f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"})
    Raw(first.url).wait(job, status="RUNNING")
    box.stop_server()
    with socket.create_server(("127.0.0.1", httpx.URL(first.url).port)):
        second = box.up()
    assert second.url != first.url
    (tmp_path / "go").touch()
    assert [(row["status"], row["recovery_count"]) for row in Raw(second.url).wait(job)] == [("SUCCEEDED", 0)]


@pytest.mark.full
def test_skypilots_default_path_without_grpc_in_a_long_folder(tmp_path):
    box = Sandbox(tmp_path / ("long" * 30))
    try:
        raw = Raw(box.up(grpc=False, port=0).url)
        job = raw.launch({"name": "slow", "setup": "echo setting", "run": "echo hello; exit 3"})
        [row] = raw.wait(job)
        assert "exit code 3" in row["failure_reason"]
        assert " hello\n" in raw.log(job)
    finally:
        box.down()
