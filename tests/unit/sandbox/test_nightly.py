"""SkyPilot's nightly build starts only where it can reach nothing, and its row of tests never fails the others."""

import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox import Sandbox, folder
from airflow_sky.sandbox.plugin.layout import Layout


@pytest.fixture
def interfaces(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_SKY_CACHE_DIR", str(tmp_path / "cache"))  # Empty, so nothing could be started.
    return lambda *names: monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(names, 1)))


def test_it_is_refused_beside_a_real_interface_also_on_a_restart(interfaces, tmp_path):
    interfaces("lo", "eth0")
    box = Sandbox(tmp_path / "box")
    with pytest.raises(SkySandboxError, match=r"might contact outside addresses.* also has eth0"):
        box.up(sky_version="nightly")
    folder.claim(Layout(box.directory))
    folder.save(Layout(box.directory), folder.State(active=True, sky_version="nightly"))
    with pytest.raises(SkySandboxError, match="only loopback"):
        box.up()


def test_it_must_be_installed_beforehand(interfaces, tmp_path):
    interfaces("lo", "sit0")
    with pytest.raises(SkySandboxError, match=r"not installed.*run-nightly"):
        Sandbox(tmp_path / "box").up(sky_version="nightly")


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ("unshare", "WARNING: skypilot-nightly was skipped"),
        ("python", "WARNING: skypilot-nightly could not be installed"),
        ("pytest", "WARNING: The tests failed on a build (exit code 3)"),
        (None, "nightly @tests/versions.txt -k one\nThe tests passed on a build."),
    ],
)
def test_the_row_warns_and_exits_with_0(tmp_path, monkeypatch, failing, said):
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    (tmp_path / "tests").mkdir()
    script = shutil.copy(Path(__file__).parents[2] / "run-nightly", tmp_path / "tests")
    for name, body in {
        "unshare": 'shift; [ "$1" != -- ] || shift; exec "$@"',
        "python": "echo a build",
        "pytest": 'echo $AIRFLOW_SKY_SANDBOX_VERSION "$@"',
    }.items():
        (programs / name).write_text(f"#!/bin/sh\n{'exit 3' if name == failing else body}\n")
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=":")
    result = subprocess.run([script, "-k", "one"], capture_output=True, text=True, check=True)
    assert said in result.stdout + result.stderr
