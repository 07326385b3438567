"""What users install, in clean environments outside the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import httpx
import psutil
import pytest

from tests.support.environments import PROJECT, run_uv
from tests.support.waiting import wait_for
from tests.support.web import text_of

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist, and that from a repository with this checkout's files."""
    root = tmp_path_factory.mktemp("built")
    left_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", ".hypothesis", "*.egg-info", "__pycache__", "build")
    shutil.copytree(PROJECT, root / "repository", symlinks=True, ignore=left_out)
    git = ["git", "-C", root / "repository", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All of it"]):
        subprocess.run([*git, *command], check=True)
    run_uv("build", "--quiet", "--out-dir", root, root / "repository")
    urls = {"wheel": next(root.glob("*.whl")).as_uri(), "sdist": next(root.glob("*.tar.gz")).as_uri()}
    return root, urls | {"git": f"git+{(root / 'repository').as_uri()}"}


def install(folder, *requirements):
    if not folder.exists():
        run_uv("venv", "--quiet", "--python", sys.executable, folder)
    run_uv("pip", "install", "--quiet", "--python", folder, *requirements, cwd=folder)
    return set(run_uv("pip", "freeze", "--quiet", "--python", folder).splitlines())


def run(folder, program, *arguments):
    env = os.environ | {"AIRFLOW_HOME": str(folder / "home"), "PYTHONPATH": ""}
    command = [folder / "bin" / program, *arguments]
    return subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_we_add_little_to_airflow_and_change_none_of_it(built, tmp_path):
    def size():
        return sum(path.stat().st_size for path in (tmp_path / "env").rglob("*") if path.is_file())

    before, used = install(tmp_path / "env", "apache-airflow==3.3.2"), size()
    after = install(tmp_path / "env", built[1]["wheel"])
    assert before < after
    print(f"We add {(size() - used) / 1e6:.1f} MB in {sorted(after - before)}")
    assert size() - used < 20e6
    names = zipfile.ZipFile(next(built[0].glob("*.whl"))).namelist()
    assert {"airflow_sky/py.typed", "airflow_sky/ui/static/sky.js", "airflow_sky/ui/templates/task.html"} < set(names)
    listed = run(tmp_path / "env", "airflow", "config", "list", "--section", "skypilot", "--show-values")
    assert "outage_timeout = 3600" in listed


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_demo(built, tmp_path, source):
    install(tmp_path / "env", f"airflow-sky[sandbox] @ {built[1][source]}")
    assert "airflow-sky" in run(tmp_path / "env", "airflow", "providers", "list", "--output", "plain")
    said = run(tmp_path / "env", "airflow-sky", "demo")
    assert str(PROJECT) not in said
    assert "trained 50 trees on 800 rows" in said
    assert [re.split(" +", line) for line in said.splitlines()[-3:]] == [
        ["preprocess", "1", "data-team", "-", "SUCCEEDED", "0"],
        ["train", "2", "ml-team", "-", "SUCCEEDED", "0"],
        ["evaluate", "3", "ml-team", "evaluators", "SUCCEEDED", "0"],
    ]


def test_the_demo_with_its_ui(built, tmp_path):
    install(tmp_path / "env", f"airflow-sky[sandbox] @ {built[1]['wheel']}")
    command, env = [tmp_path / "env/bin/airflow-sky", "demo", "--ui"], os.environ | {"PYTHONPATH": ""}
    with psutil.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as demo:
        try:
            told = {}
            while "Password" not in told:
                word, _, value = next(demo.stdout).partition(" ")
                told[word] = value.strip()
            login = {"username": told["Login"], "password": told["Password"]}
            cookies = {"_token": httpx.post(f"{told['Airflow']}/auth/token", json=login).json()["access_token"]}
            with httpx.Client(base_url=told["Airflow"], cookies=cookies, timeout=60) as http:
                done = "SUCCEEDED sky_train_pipeline.evaluate"
                wait_for(lambda: done in text_of(http.get("/skypilot/").text), "the example's last job", interval=2)
            family = demo.children(recursive=True)
            sockets = [it for it in psutil.net_connections("tcp") if it.pid in {process.pid for process in family}]
            assert {it.laddr.ip for it in sockets if it.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        finally:
            demo.send_signal(signal.SIGTERM)
    assert [it for it in psutil.wait_procs(family, timeout=10)[1] if it.status() != psutil.STATUS_ZOMBIE] == []
