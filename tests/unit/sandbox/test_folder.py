import json

import pytest

from airflow_sky.cli import main
from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox import Sandbox


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "run").mkdir()
    with pytest.raises(SkySandboxError, match="is not empty and is not a sandbox"):
        Sandbox(tmp_path).up()
    Sandbox(tmp_path).down()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_path_that_a_shell_would_split_is_refused(tmp_path):
    with pytest.raises(SkySandboxError, match="contains ' '"):
        Sandbox(tmp_path / "my files").up()


def test_a_newer_format_is_named(tmp_path):
    (tmp_path / "sandbox.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SkySandboxError, match="has format 2"):
        Sandbox(tmp_path).status()


def test_the_command_says_that_nothing_is_up(tmp_path, capsys):
    assert main(["sandbox", "status", "--dir", str(tmp_path)]) == 1
    assert "airflow-sky sandbox up" in capsys.readouterr().err
