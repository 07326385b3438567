"""Local files and git workdirs reach a real job."""

import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.backends.upload import prepare
from airflow_sky.sensors import SkyJobExitCodeSensor
from airflow_sky.spec.load import load_spec
from tests.support.sshd import Sshd
from tests.support.tasks import execute
from tests.support.tls import git_server, make_certificates


def printed(raw, job):
    assert {row["status"] for row in raw.wait(job)} == {"SUCCEEDED"}, raw.log(job, controller=True)
    return [line.partition(") ")[2] for line in SkyHook().logs(job) if line.startswith("(")]


def chunks(proxy):
    return [int(parse_qs(urlsplit(it.path).query)["chunk_index"][0]) for it in proxy.seen if it.route == "/upload_v2"]


def test_files_go_up_in_chunks_and_a_failed_one_is_resent(proxy, raw, tmp_path, monkeypatch, logged):
    monkeypatch.setattr("airflow_sky.jobs.backends.upload.CHUNK", 1_500_000)
    data = os.urandom(4_000_000)
    files = {"src/dätä.bin": data, "src/a.log": b"", "src/.skyignore": b"*.log", "conf/prod.txt": b"mounted\n"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "src/link").symlink_to("dätä.bin")
    (tmp_path / "t.yaml").write_text(
        "workdir: src\nfile_mounts: {~/c: conf/$STAGE.txt}\nenvs: {STAGE: dev}\nrun: echo *; sha256sum <link; cat ~/c"
    )
    proxy.on("/upload_v2", lambda exchange: exchange.forward(), times=1)
    proxy.on("/upload_v2", lambda exchange: exchange.hang_up(), times=1)
    job = logged(SkyHook()).launch(yaml_file=tmp_path / "t.yaml", envs={"STAGE": "prod"})
    assert printed(raw, job) == ["dätä.bin link", f"{hashlib.sha256(data).hexdigest()}  -", "mounted"]
    assert chunks(proxy) == [0, 1, 1, 2]
    assert "Uploaded 3.0 of 4.0 MB." in logged.lines


def test_tasks_that_start_together_upload_once(proxy, tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(1_000_000))
    spec = load_spec("workdir: .", base_dir=tmp_path)
    with ThreadPoolExecutor(8) as pool:
        blobs = set(pool.map(lambda _: SkyHook()._call(lambda client: prepare(client, spec, "a job"))[1], range(8)))
    assert (len(blobs), chunks(proxy)) == (1, [0])


@pytest.mark.full
def test_a_group_is_judged_by_its_primary_task(raw, sky_sandbox):
    header = {"name": "g", "execution": "parallel", "primary_tasks": ["main"], "inter_connection": False}
    job = SkyHook().launch(spec=[header, {"name": "main", "run": "true"}, {"name": "aux", "run": "sleep 600"}])
    assert [row["status"] for row in raw.wait(job)] == ["SUCCEEDED", "CANCELLED"]
    sensor = SkyJobExitCodeSensor(task_id="s", job_id=job)
    assert execute(sensor) == [0]


@pytest.mark.full
def test_git_workdirs_public_and_private(raw, tmp_path, monkeypatch, logged):
    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        return subprocess.check_output(["git", *identity, "-C", tmp_path / "public.git", *arguments], text=True).strip()

    (tmp_path / "public.git").mkdir()
    (tmp_path / "private.git").symlink_to("public.git")
    git("init", "-q", "-b", "main")
    commits = []
    for version in ("one", "two", "three"):
        (tmp_path / "public.git/version").write_text(version)
        git("add", ".")
        git("commit", "-qm", version)
        commits.append(git("rev-parse", "HEAD"))
    git("tag", "-am", "annotated", "20260101", commits[1])  # it looks like a commit
    certificates, sshd = make_certificates(tmp_path), Sshd(tmp_path)
    monkeypatch.setenv("GIT_SSL_CAINFO", str(certificates / "ca.pem"))
    run = 'echo "$(cat version) $GIT_BRANCH/$GIT_TAG/${GIT_COMMIT_HASH:0:7}"'
    try:
        with git_server(tmp_path, certificates, "the-token") as url:
            over_ssh = f"ssh://{sshd.connection()['login']}@127.0.0.1:{sshd.port}/{tmp_path}/public"
            stages = [
                {"workdir": {"url": f"{url}/public", "ref": "20260101"}},
                {"workdir": {"url": f"{url}/private.git", "ref": "main"}, "secrets": {"GIT_TOKEN": "the-token"}},
                {
                    "workdir": {"url": over_ssh, "ref": commits[0]},
                    "secrets": {"GIT_SSH_KEY": (tmp_path / "user").read_text()},
                },
            ]
            envs = {"GIT_SSL_CAINFO": certificates / "ca.pem"}
            job = logged(SkyHook()).launch(spec=[stage | {"run": run} for stage in stages], envs=envs)
            assert printed(raw, job) == [
                f"{it} //{commits[at][:7]}" for it, at in (("two", 1), ("three", 2), ("one", 0))
            ]
            assert "git cannot read" not in logged.text
            with pytest.raises(SkyConfigError, match="has no branch or tag mian"):
                SkyHook().launch(spec={"workdir": {"url": f"{url}/public", "ref": "mian"}})
    finally:
        sshd.stop()
