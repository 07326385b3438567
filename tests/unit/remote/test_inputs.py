"""An input's path holds the whole input and nothing else, whatever was there and whoever shares the disk."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from airflow_sky.remote.folders import DESK, remove
from tests.support.pythons import find_python

SHOW = "grep -r '' data | sort"
NODE_1 = {"SKYPILOT_NODE_RANK": "1"}


def set_aside(said):
    return [Path(it) for it in re.findall(r"is now at (.*)\.\n", said)]


def test_a_slower_node_on_the_same_home_leaves_the_input_of_a_running_one_alone(node):
    node.python = find_python("3.8")
    home, inputs = node.home_with({}), {"data": node.source("in", {"a": "first"})}
    with node.paused(
        "echo mine > data/cache; ls -i data/a > before", "ls -i data/a | cmp - before", inputs, home=home
    ) as job:
        node.source("in", {"a": "second"})
        slower = node.start("cat data/a data/cache", inputs, home=home, env=NODE_1)
        assert slower.communicate(timeout=60)[0].endswith("is there already.\nfirstmine\n")
    assert job.returncode == 0


def test_nodes_that_start_together_on_one_home_fetch_once(node):
    home = node.home_with({"sky_workdir/data/old": "old"})
    inputs = {"data": node.source("in", {str(number): "x" * 1000 for number in range(200)})}
    ranks = [{"SKYPILOT_NODE_RANK": str(rank)} for rank in range(4)]
    jobs = [node.start("cat data/* | wc -c", inputs, home=home, env=env) for env in ranks]
    said = [job.communicate(timeout=60)[0] for job in jobs]
    assert [it.splitlines()[-1] for it in said] == ["200000"] * 4
    assert ("".join(said).count("fetched input"), len(set_aside("".join(said)))) == (1, 1)


def test_what_was_at_the_path_is_not_read_and_is_kept(node):
    home = node.home_with({"sky_workdir/data/sample": "sample", "shared/a": "shared", "sky_workdir/parts/7": "stale"})
    (home / "linked").symlink_to(home / "shared")
    os.link(home / "shared/a", home / "hard")
    source = node.source("in", {"a": "input"})
    inputs = {"data": source, "~/linked": source, "~/hard": f"{source}/a", "parts": [f"{source}/a"]}
    said = node.run(f"{SHOW}; cat ~/linked/a ~/hard; ls -A . parts", inputs, home=home)
    assert said.endswith("data/a:input\ninputinput.:\ndata\nparts\n\nparts:\n0\n")
    kept = {path.name: path for path in set_aside(said)}
    files = [kept["data"] / "sample", kept["parts"] / "7", kept["hard"], kept["linked"] / "a", home / "shared/a"]
    assert [it.read_text() for it in files] == ["sample", "stale", "shared", "shared", "shared"]


def test_an_earlier_attempts_input_is_used_again_or_replaced_and_what_it_wrote_is_kept(node):
    home, old, new = node.home_with({}), node.source("old", {"a": "1", "b": "1"}), node.source("new", {"a": "2"})
    node.run("true", {"data": old}, home=home)
    assert "fetched" not in node.run("true", {"data": old}, home=home)
    assert node.printed(f"{SHOW}; echo 3 > data/a", {"data": new}, home=home) == ["data/a:2"]
    assert list(home.rglob("b")) == []
    said = node.run(SHOW, {"data": new}, home=home)
    assert (said.endswith(".\ndata/a:2\n"), (set_aside(said)[0] / "a").read_text()) == (True, "3\n")


def test_a_fetch_that_fails_leaves_the_path_as_it_was(node):
    home = node.home_with({"parts/mine": "mine"})
    node.run("true", {"~/parts": [node.source("in", {"a": "1"}), f"{node.store.url}/absent"]}, home=home, code=240)
    assert (os.listdir(home / "parts"), list(home.rglob("a"))) == (["mine"], [])


def test_a_job_fails_if_another_has_replaced_its_input_on_a_volume(node):
    path = node.folder / "volume/data"
    mine, other = ({str(path): node.source(name, {"a": name})} for name in ("mine", "other"))
    with node.paused("true", "true", mine) as job:
        node.run("true", mine, try_number=2)
    assert job.returncode == 0
    with node.paused("true", "touch ~/out", mine, {"out": "~/out"}) as job:
        assert node.printed(f"cat {path}/a", other) == ["other"]
    assert (job.returncode, f"another job replaced input {path}" in job.said) == (1, True)
    assert "0/out" not in node.store.names(str(node.execution))


@pytest.mark.full
def test_an_input_goes_into_a_folder_that_cannot_be_replaced_unless_that_holds_other_files(node):
    home = node.home_with({})
    for name in "ab":
        assert node.printed("ls -A", {"~/sky_workdir": node.source(name, {name: ""})}, home=home) == [name]
    (home / "sky_workdir/mine").touch()
    assert "Use a path inside it" in node.run("ls", {"~/sky_workdir": f"{node.store.url}/a"}, home=home, code=240)
    assert sorted(os.listdir(home / "sky_workdir")) == ["b", "mine"]


def test_inputs_and_outputs_may_lie_in_each_other(node):
    source, volume = node.source("in", {"a": "1"}), node.folder / "volume"
    inputs, outputs = {"data": source, f"{volume}/in": source}, {"inner": "data/out/b", "outer": str(volume)}
    assert set_aside(node.run("touch data/out/b", inputs, outputs)) == []
    assert (node.store.names(node.url("outer")), (volume / DESK).is_dir()) == (["in/a"], True)


@pytest.mark.full
def test_two_names_for_one_path_are_refused(node):
    home, source = node.home_with({}), node.source("in", {"a": "1"})
    assert "overwrite each other" in node.run("true", {"~/a": source, f"{home}/a/b": source}, home=home, code=240)


@pytest.mark.parametrize("kind", ["disk", pytest.param("s3", marks=pytest.mark.full)])
def test_a_space_at_the_end_of_a_url_counts_only_if_the_name_has_it(node):
    node.run("mkdir ~/out; cd ~/out; echo spaced > 'a b '; echo bare > 'a b'; echo c > c", outputs={"out": "~/out"})
    out, plain = node.url("out"), node.source("plain", {"d ": "d\n"})
    urls = [
        f"{out}/a b ",
        f"{out}/a b \n",
        f"\n {out}/a b\r\n  ",
        f"{out}/c \t",
        f"{plain}/d ",
        f"{out} ",
        f"{plain}/ ",
    ]
    assert node.printed("cat in/[0-4] in/5/c in/6/*", {"in": urls}) == ["spaced", "spaced", "bare", "c", "d", "c", "d"]


@pytest.mark.full
@pytest.mark.parametrize("shared", [False, True])
def test_a_deep_tree_is_saved_fetched_and_removed(node, shared):
    deep, files = "d/" * 1100, {"outputs": {"out": "~/out"}, "shared": shared}
    try:
        for text in ("first", "second"):
            node.run(f"mkdir -p ~/out/{deep}empty; echo {text} > ~/out/{deep}f", **files)
        home = node.home_with({})
        subprocess.run(["mkdir", "-p", f"{home}/sky_workdir/{deep}"], check=True)
        run = f"cat ~/in/{deep}f; ls ~/in/{deep}; touch {deep}new"
        assert node.printed(run, {"~/in": node.url("out")}, home=home, shared=shared) == ["second", "empty", "f"]
        assert (os.listdir(f"{home}/sky_workdir/{deep}"), list(home.glob(".airflow-sky/homes/*"))) == (
            ["new"],
            [],
        )
    finally:
        subprocess.run(["rm", "-rf", *node.folder.iterdir()], check=True)  # pytest's own removal recurses


def test_a_tree_that_is_deeper_than_a_path_can_be_is_removed(tmp_path):
    step = "folder/" * 300
    subprocess.run(f"for _ in 1 2 3; do mkdir -p {step}; cd -P {step}; done; touch f", shell=True, cwd=tmp_path)
    assert (tmp_path / step).is_dir()
    remove(tmp_path / "folder")
    assert list(tmp_path.iterdir()) == []
