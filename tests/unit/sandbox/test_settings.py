"""`Sandbox.set` and its command, on a folder that is laid out as a running sandbox's."""

import json
import sys
from pathlib import Path

import pytest

from airflow_sky.cli import main
from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox import Sandbox, folder, server
from airflow_sky.sandbox.plugin import conditions
from airflow_sky.sandbox.plugin.conditions import Conditions
from airflow_sky.sandbox.plugin.layout import Layout


@pytest.fixture
def layout(tmp_path_factory):
    layout, state = Layout(tmp_path_factory.mktemp("box")), folder.State(active=True)
    folder.claim(layout)
    server.prepare(layout, state, Path(sys.executable))
    folder.save(layout, state)
    return layout


def test_what_is_left_out_stays_and_each_setting_can_be_undone(layout, capsys):
    def command(*arguments):
        assert main(["sandbox", "set", "--dir", str(layout.root), *arguments]) == 0
        return capsys.readouterr().out

    def stored(*arguments):
        said = json.loads(command("--json", *arguments))
        return said["provision_delay"], said["out_of_stock"]

    assert stored("--out-of-stock", "H100", "--out-of-stock", "h100", "--out-of-stock", "L4") == (0, ["H100", "L4"])
    assert stored("--provision-delay", "1.5") == (1.5, ["H100", "L4"])
    assert command() == "Provision delay    1.5 s\nOut of stock       H100, L4\n"
    assert stored("--out-of-stock", "tpu-v4-8") == (1.5, ["tpu-v4-8"])
    assert stored("--restock") == (1.5, [])
    assert stored("--provision-delay", "0") == (0, [])


def test_a_name_matches_whole_and_in_any_case(layout):
    Sandbox(layout.root).set(out_of_stock="a100")
    assert conditions.load(layout).lacking(["A100", "A100-80GB", "A10"]) == ["A100"]


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf"), 1e30, "5", True])
def test_a_bad_delay_changes_nothing(layout, delay):
    with pytest.raises(SkySandboxError, match="must be a number of seconds"):
        Sandbox(layout.root).set(provision_delay=delay, out_of_stock="L4")
    assert conditions.load(layout) == Conditions()


@pytest.mark.parametrize("names", ["", "H100:8", "H100,L4", ["L4", None], 8, b"L4"])
def test_a_bad_name_changes_nothing(layout, names):
    with pytest.raises(SkySandboxError, match="is not an accelerator's name"):
        Sandbox(layout.root).set(provision_delay=1, out_of_stock=names)
    assert conditions.load(layout) == Conditions()


def test_down_resets_and_set_needs_a_sandbox(layout, tmp_path):
    box = Sandbox(layout.root)
    box.set(provision_delay=5, out_of_stock=["L4"])
    box.down()
    assert conditions.load(layout) == Conditions()
    for absent in (box, Sandbox(tmp_path / "never")):
        with pytest.raises(SkySandboxError, match="No sandbox is up"):
            absent.set(provision_delay=5)
