import re
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from airflow_sky.sandbox.environment import index_settings

PROJECT = Path(__file__).parents[2]


@pytest.mark.full
def test_the_demo_runs_from_a_wheel_outside_the_checkout(tmp_path, monkeypatch):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    for name, value in index_settings({}).items():
        monkeypatch.setenv(name, value)
    run(uv.find_uv_bin(), "build", "--quiet", "--out-dir", "dist", PROJECT)  # the wheel is built from the sdist
    run(uv.find_uv_bin(), "venv", "--quiet", "--python", sys.executable, "env")
    [wheel] = tmp_path.glob("dist/*.whl")
    run(uv.find_uv_bin(), "pip", "install", "--quiet", "--python", "env", f"{wheel}[sandbox]")

    said = run(tmp_path / "env/bin/airflow-sky", "demo")
    assert str(PROJECT) not in said
    assert "epoch 5 of 5" in said
    assert [re.split(" +", line) for line in said.splitlines()[-3:]] == [
        ["preprocess", "1", "data-team", "-", "SUCCEEDED", "0"],
        ["train", "2", "ml-team", "-", "SUCCEEDED", "0"],
        ["evaluate", "3", "ml-team", "evaluators", "SUCCEEDED", "0"],
    ]
