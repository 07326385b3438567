"""An output is saved whole and once, whatever it holds, however many nodes write it, and however often a job starts."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_sky.remote import saving, turns
from airflow_sky.remote.made import Made
from airflow_sky.remote.parts import PART
from airflow_sky.remote.saving import Saving, Stage, share_out
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.remote.turns import Node
from tests.support.pythons import find_python
from tests.support.waiting import wait_for

OUT = {"out": "~/out"}
buckets = pytest.mark.parametrize("kind", ["disk", *(pytest.param(it, marks=pytest.mark.full) for it in ("s3", "gcs"))])


@pytest.fixture
def quick_turns(monkeypatch):
    monkeypatch.setattr(turns, "_BEAT", 0.02)
    monkeypatch.setattr(turns, "_SILENCE", 0.6)


def folder_with(node, files):
    folder = Path(node.folder, os.urandom(8).hex())
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save(node, store, outputs, who=None, stage=(0, True), result="1"):
    paths = {name: it if isinstance(it, Path) else folder_with(node, it) for name, it in outputs.items()}
    own = Saving(Transfer(store, 0, print), Stage(node.execution / 0, 1, *stage), who or Node())
    return own.save(paths, time.time() + 60, [result])


def fetched(node, name, store=None):
    """Return the files that a later job would get, which has checked them against the manifest."""
    path = node.folder / os.urandom(8).hex()
    Transfer(store or Disk(), 0, print).fetch(node.execution / 0 / name, path)
    files = {str(it.relative_to(path)): it.read_text() for it in path.rglob("*") if it.is_file()}
    return path.read_text() if path.is_file() else files


def manifests(node):
    names = node.store.names(str(node.execution / 0))
    return [it.removesuffix(".manifest.json") for it in names if it.endswith(".manifest.json")]


def before_each_file(store, action):
    """Have a store call `action` with the name of each file of an output that it is about to write."""
    write = store.write

    def watched(key, content, once=False):
        if "/0/out/" in key:
            action(key.rpartition("/")[2])
        write(key, content, once)

    store.write = watched
    return store


def run_python_as(node, line):
    node.python = node.folder / "bin/python3"
    node.python.parent.mkdir()
    node.python.write_text(f"#!/bin/bash\n{line}\n")
    node.python.chmod(0o755)


# Another start of the job


def test_a_start_after_the_save_runs_nothing_and_gives_the_result_that_goes_with_the_outputs(node):
    node.run("echo first > ~/out; echo ::sky-result::1", outputs=OUT)
    for name in ("out.manifest.json", "result.1.0.json"):  # as if it was preempted just before it wrote them
        node.store.delete(node.url(name))
    lines = node.printed("echo ran; echo second > ~/out; echo ::sky-result::2", outputs=OUT, again=True)
    assert (lines, node.result(), fetched(node, "out")) == (["::sky-result::1"], "1", "first\n")


def test_of_two_copies_the_one_that_ends_last_changes_nothing(node):
    with node.paused("true", "echo late > ~/out; echo ::sky-result::2", outputs=OUT) as late:
        node.run("echo first > ~/out; echo ::sky-result::1", outputs=OUT)
    results = [it for it in late.said.splitlines() if it.startswith("::")]
    assert (late.returncode, results[-1], node.result(), fetched(node, "out")) == (0, "::sky-result::1", "1", "first\n")


@pytest.mark.full
def test_a_start_whose_outputs_are_anothers_fails_if_it_cannot_have_that_ones_result(node):
    node.run("touch ~/out; echo ::sky-result::1", outputs=OUT, keeps_result=False)
    assert "::sky-result::" not in node.run("true", outputs=OUT, keeps_result=False, again=True, code=242)


@buckets
def test_a_start_that_is_cut_off_in_its_upload_is_overtaken_and_then_touches_nothing(node, opened, kind, quick_turns):
    if kind == "gcs":
        honour_conditions(opened)
    is_cut, goes_on = threading.Event(), threading.Event()

    class CutOff:
        """Its writes hang from the moment when one file is on its way, and arrive much later."""

        def __getattr__(self, name):
            def call(key, *arguments):
                if name == "write" and key.endswith("/out/a"):
                    is_cut.set()
                assert name != "write" or not is_cut.is_set() or goes_on.wait(60)
                return getattr(opened, name)(key, *arguments)

            return call

    with ThreadPoolExecutor(1) as thread:
        old = thread.submit(save, node, CutOff(), {"out": {"a": "old", "stale": "old"}}, result="old")
        try:
            assert is_cut.wait(60)
            new = save(node, opened, {"out": {"a": "new"}}, result="new")
            published = {it: node.store.get(node.url(it)) for it in ("out/a", "out.manifest.json")}
        finally:
            goes_on.set()
    assert (old.result().result, new.result, fetched(node, "out", opened)) == (["new"], ["new"], {"a": "new"})
    assert {it: node.store.get(node.url(it)) for it in published} == published


def honour_conditions(store):
    """Google's emulator ignores ifGenerationMatch, so this answers as Google's own service does."""
    from google.api_core.exceptions import PreconditionFailed

    make = store._bucket.blob

    def blob(key, **options):
        made = make(key, **options)
        upload = made.upload_from_string

        def upload_if(content, kind, if_generation_match):
            if if_generation_match == 0 and made.exists():
                raise PreconditionFailed(key)
            upload(content, kind)

        made.upload_from_string = upload_if
        return made

    store._bucket.blob = blob


def test_a_start_that_is_only_slow_keeps_its_turn(node, monkeypatch):
    monkeypatch.setattr(turns, "_BEAT", 0.02)
    is_slow, looks, disk = threading.Event(), [], Disk()
    disk.read = lambda key: looks.append(Disk().read(key)) or looks[-1]

    def linger(name):
        is_slow.set()
        wait_for(lambda: len(set(looks) - {None}) > 2, "the other start to see the turn renewed", 60, 0.02)

    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(save, node, before_each_file(Disk(), linger), {"out": {"a": "slow"}})
        assert is_slow.wait(60)
        assert save(node, disk, {"out": {"a": "other"}}).start == slow.result().start
    assert fetched(node, "out") == {"a": "slow"}


@buckets
def test_what_an_interrupted_start_has_left_is_replaced(node, opened):
    for name in ("out/a", "out/stale/b", "single/c"):
        node.store.put(node.url(name), b"old")
    save(node, opened, {"out": {"a": "new"}, "single": folder_with(node, {"f": "file"}) / "f"})
    kept = ["out.manifest.json", "out/a", "saved.0.json", "saving.0/1", "single", "single.manifest.json"]
    assert (node.store.names(str(node.execution / 0)), fetched(node, "single", opened)) == (kept, "file")


@pytest.mark.full
def test_a_manifest_alone_keeps_its_files_from_being_replaced(node):
    save(node, Disk(), {"out": {"a": "published"}})
    node.store.delete(node.url("saved.0.json"))
    with pytest.raises(TransferError, match="has been published"):
        save(node, Disk(), {"out": {"a": "junk"}})
    assert fetched(node, "out") == {"a": "published"}


def test_a_pipeline_publishes_at_its_end_what_each_stage_has_made_last(node):
    save(node, Disk(), {"out": {"a": "draft", "b": "draft"}, "data": {"a": "data"}}, stage=(0, False))
    save(node, Disk(), {}, stage=(1, False))
    assert manifests(node) == []
    save(node, Disk(), {"out": {"a": "tuned"}, "data": node.folder / "absent"}, stage=(2, True))
    assert (fetched(node, "out"), fetched(node, "data")) == ({"a": "tuned"}, {"a": "data"})


def test_no_manifest_is_written_for_an_earlier_stages_file_that_has_gone(node):
    save(node, Disk(), {"out": {"a": "1", "b": "2"}}, stage=(0, False))
    node.store.delete(node.url("out/b"))
    record = save(node, Disk(), {"report": {"a": "1"}}, stage=(1, True))
    assert (manifests(node), record.failed) == (["report"], {"out": [f"{node.url('out/b')} is no longer in the store"]})


# Several nodes


def on_nodes(node, store, *outputs):
    with ThreadPoolExecutor(len(outputs)) as threads:
        nodes = [Node(rank, len(outputs), "start") for rank in range(len(outputs))]
        return next(iter(list(threads.map(lambda who, own: save(node, store, own, who), nodes, outputs))))


@buckets
def test_the_files_of_all_nodes_are_one_output_and_a_clash_loses_neither(node, opened):
    first = {"out": {"shard0": "0", "config": "same", "log": "of 0", "x": "file"}, "only": node.folder / "absent"}
    second = {"out": {"shard1": "1", "config": "same", "log": "of 1", "x/y": "in a folder"}, "only": {"a": "of 1"}}
    record = on_nodes(node, opened, first, second, {"out": node.folder / "absent"})
    assert fetched(node, "out", opened) == first["out"] | {"shard1": "1"}
    assert fetched(node, "out.node-1", opened) == {"log": "of 1", "x/y": "in a folder"}
    assert (fetched(node, "only", opened), record.missing, record.failed) == ({"a": "of 1"}, [], {})
    note = f"node 1 has other content for log, x/y. That is saved to {node.url('out.node-1')}"
    assert json.loads(node.store.get(node.url("out.manifest.json")))["notes"] == [note]
    assert [it for it in node.store.names(str(node.execution)) if "meetings" in it] == []


def test_nodes_on_one_disk_share_the_upload(node):
    folder, written = folder_with(node, dict.fromkeys("abcd", "same")), []
    store = before_each_file(Disk(), written.append)
    on_nodes(node, store, {"out": folder}, {"out": folder})
    assert (sorted(written), manifests(node)) == (list("abcd"), ["out"])
    offer = {"out": (dict.fromkeys("abcd", "same"), [])}
    assert [it["out"][1] for it in share_out([offer, offer])] == [["a", "c"], ["b", "d"]]


def test_a_folder_is_empty_only_if_it_is_on_every_node():
    shares = share_out(
        [{"out": ({}, [""])}, {"out": ({"a/b": "1", "f": "1"}, ["c"])}, {"out": ({}, ["a", "c/d", "f"])}]
    )
    assert [it["out"][1:] for it in shares] == [([], ["c/d"]), (["a/b", "f"], []), ([], [])]


def test_a_shard_that_is_not_saved_leaves_its_output_without_a_manifest(node):
    def refuse(name):
        if name == "shard1":
            raise PermissionError("refused")

    outputs = [{"out": {f"shard{rank}": ""}, "other": {str(rank): ""}} for rank in range(2)]
    record = on_nodes(node, before_each_file(Disk(), refuse), *outputs)
    assert (manifests(node), record.failed) == (["other"], {"out": [f"{node.url('out/shard1')}: refused"]})


def test_a_node_of_another_start_has_no_part_in_the_output(node, quick_turns):
    with ThreadPoolExecutor(2) as threads:
        stray = threads.submit(save, node, Disk(), {"out": {"shard1": "old"}}, Node(1, 2, "old"))
        head = threads.submit(save, node, Disk(), {"out": {"shard0": "new"}}, Node(0, 2, "new"))
        turn, seen = Path((node.execution / 0).key, "saving.0/1"), set()
        wait_for(lambda: (turn.exists() and seen.add(turn.read_text())) or len(seen) > 5, "some renewals", 60, 0.02)
        save(node, Disk(), {"out": {"shard1": "new"}}, Node(1, 2, "new"))
    assert (stray.result(), head.result().failed, fetched(node, "out")) == (
        None,
        {},
        {"shard0": "new", "shard1": "new"},
    )


def test_a_node_that_has_another_disk_than_the_first_is_stopped_before_the_program(node, monkeypatch):
    def rehearse(folder, rank):
        Saving(Transfer(Disk(), 0, print), Stage(folder, 1), Node(rank, 2, "start")).rehearse(Path(__file__))

    monkeypatch.setattr(saving, "_LONGEST_ROLL_CALL", 0)
    rehearse(node.execution / 0, 0)
    rehearse(node.execution / 0, 1)
    with pytest.raises(TransferError, match="All nodes must have the same store"):
        rehearse(node.execution / "elsewhere", 1)


@pytest.mark.parametrize("shares_a_disk", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_node_saves_what_is_written_to_its_disk_after_its_own_program_has_ended(node, shares_a_disk):
    node.python, homes = (
        find_python("3.8"),
        [node.folder / "head", node.folder / ("head" if shares_a_disk else "other")],
    )
    ranks = [{"SKYPILOT_NODE_RANK": str(rank), "SKYPILOT_NUM_NODES": "2"} for rank in range(2)]
    late = f"echo late > {homes[1]}/out/late; mkdir -p ~/out; echo 0 > ~/out/0"
    with node.paused("true", late, outputs=OUT, home=homes[0], env=ranks[0]) as head:
        other = node.start("mkdir ~/out; echo 1 > ~/out/1; echo ended", outputs=OUT, home=homes[1], env=ranks[1])
        assert other.stdout.readline() == "ended\n"
    assert (head.returncode, other.communicate(timeout=60)[0], other.returncode) == (0, "", 0), head.said
    assert fetched(node, "out") == {"0": "0\n", "1": "1\n", "late": "late\n"}


# Odd files


def test_odd_links_cost_nothing_and_bring_in_only_what_the_job_has_written(node):
    home = node.home_with({"key": "secret", "data/old": "data", "logs/old": "old", "logs/in/new": ""})
    run = """mkdir -p ~/out/in ~/.cache; cd ~/out; echo w > weights; echo log | tee ~/.cache/core.log > ~/logs/in/new
    ln -s ~/.cache/core.log core.log; ln -s ~/key ~/data ~/logs .; ln -s gone dangling; ln -s loop loop; ln -s / root
    ln -s .. in/up; ln -s in latest; mkfifo pipe; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("s")'"""
    said = node.run(run, outputs=OUT, home=home)
    assert fetched(node, "out") == {"weights": "w\n", "core.log": "log\n", "logs/in/new": "log\n"}
    named = sorted(it.split()[3].removeprefix(f"{home}/out/") for it in said.splitlines() if "left out" in it)
    assert named == ["dangling", "data", "in/up", "key", "logs", "loop", "root"]
    assert f"when input ~/in was saved: {home}/out/dangling is left out" in node.run("true", {"~/in": node.url("out")})


def test_a_link_to_an_earlier_starts_checkpoint_is_no_empty_success(node):
    home, run = (
        node.home_with({"large": "w" * 2_000_000, "small": "w"}),
        "mkdir -p ~/out; ln -sf ~/{} ~/out/model".format,
    )
    assert "leads out of" in node.run(run("small"), outputs=OUT, home=home, code=242)
    node.run(run("large"), outputs=OUT, home=home)
    assert fetched(node, "out") == {"model": "w" * 2_000_000}


def test_an_output_whose_disk_goes_during_the_save_is_not_whole(node):
    folder = folder_with(node, {"a": "1", "b": "2"})
    made = Made(folder, 0)
    folder.rename(folder.with_name("unmounted"))
    sent = made.send(Transfer(Disk(), 0, print), node.execution / "out", ["a", "b"], lambda: None)
    assert (sent["files"], len(sent["flaws"])) == ({}, 2)


def test_a_later_stage_does_not_replace_an_output_with_the_folder_of_one_inside_it(node):
    outputs = {"out": "~/out", "metrics": "~/out/metrics"}
    node.run("printf 1 | tee ~/out/model > ~/out/metrics", outputs=outputs, stage=(0, 2))
    node.run("true", outputs=outputs, stage=(1, 2))
    assert fetched(node, "out") == {"model": "1", "metrics": "1"}


def test_a_bad_output_fails_the_job_and_costs_no_other_file(node):
    run = "mkdir -p ~/out/shut; echo 1 | tee ~/out/a ~/out/locked ~/out/shut/b ~/good; chmod 0 ~/out/locked ~/out/shut"
    if os.getuid() == 0:  # who may read anything
        run_python_as(node, f'exec setpriv --bounding-set -all --inh-caps -all {sys.executable} "$@"')
    try:
        said = node.run(run, outputs={"out": "~/out", "absent": "~/absent", "good": "~/good"}, code=242)
    finally:
        (node.home / "out/shut").chmod(0o700)
    assert (manifests(node), node.store.names(node.url("out"))) == (["good"], ["a"])
    for told in ("output absent is missing", "output out could not be saved", "out/locked'", "out/shut'"):
        assert told in said.splitlines()[-1]


def test_a_log_that_grows_and_a_file_that_goes_do_not_spoil_an_output(node):
    folder, disk = folder_with(node, {"log": "line\n", "lock": ""}), Disk()

    def meddle(name):
        with open(folder / "log", "a") as log:
            log.write("more\n")

    remove = disk.remove
    disk.remove = lambda key: (folder / "lock").unlink(missing_ok=True) or remove(key)  # after the folder is listed
    record = save(node, before_each_file(disk, meddle), {"out": folder})
    assert fetched(node, "out") == {"log": "line\n"}
    assert record.outputs["out"]["notes"] == [f"{folder}/lock is left out, as it was removed during the save"]


@pytest.mark.parametrize(("changes", "saved"), [(1, ["out"]), (9, [])])
def test_a_large_file_that_changes_is_sent_again_and_never_published_torn(node, changes, saved):
    folder, disk, left = folder_with(node, {"large": "0" * (PART + 1)}), Disk(), list(range(changes))

    def upload(*arguments):
        Disk().upload(*arguments)
        with open(folder / "large", "a") as file:
            file.write(str(left.pop()) if left else "")

    disk.upload = upload
    record = save(node, disk, {"out": folder})
    assert (manifests(node), "changed while it was being saved" in str(record.failed)) == (saved, not saved)
    assert not saved or fetched(node, "out") == {"large": (folder / "large").read_text()}


# A store that goes away


def test_a_file_that_the_store_has_swallowed_is_sent_again(node):
    disk, swallowed = Disk(), []
    disk.write = lambda key, *rest: (
        swallowed.append(key) if key.endswith("/out/b") and not swallowed else Disk().write(key, *rest)
    )
    save(node, disk, {"out": {"a": "1", "b": "2"}})
    assert (len(swallowed), fetched(node, "out")) == (1, {"a": "1", "b": "2"})


def test_a_bare_mount_point_is_not_taken_for_a_store_that_has_runs(node):
    said = node.run("touch ~/out", outputs=OUT, landmark=f"{node.folder}/store/runs", code=240)
    assert ("Mount the store's volume" in said, os.listdir(node.folder / "store")) == (True, [])


UNMOUNT = """import os, sys
def at_the_hundredth_file(event, arguments):
    if event == "os.link" and str(arguments[1]).endswith("/out/100") and not os.environ.get("DONE"):
        os.environ["DONE"] = "1"
        os.system("echo unmounting; {}")
sys.addaudithook(at_the_hundredth_file)"""


@pytest.mark.parametrize("comes_back", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_store_that_is_unmounted_during_the_save(node, comes_back, monkeypatch):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this user may not make a mount namespace")
    (volume := node.folder / "volume").mkdir()
    point, popen = node.folder / "store", subprocess.Popen
    mount = f"mount --bind {volume} {point}"
    hook = UNMOUNT.format(f"umount -l {point}" + f"; (sleep 0.5; {mount}) &" * comes_back)
    (node.folder / "hook.py").write_text(hook)
    run_python_as(node, f'exec {sys.executable} "$1" -c "$(cat {node.folder}/hook.py)\n$3" "${{@:4}}"')
    with monkeypatch.context() as patch:
        inside = ["unshare", "-rm", "bash", "-c", f'{mount} && exec "$@"', "-"]
        patch.setattr(subprocess, "Popen", lambda command, **options: popen([*inside, *command], **options))
        make = "mkdir ~/out; for i in $(seq 200); do echo $i > ~/out/$i; done"
        said = node.run(make, outputs=OUT, patience=60 * comes_back, code=0 if comes_back else 242)
    assert ("unmounting" in said, os.listdir(point)) == (True, [])
    (volume / "runs").rename(point / "runs")
    assert manifests(node) == ["out"] * comes_back
    if comes_back:
        assert fetched(node, "out") == {str(it): f"{it}\n" for it in range(1, 201)}
        assert len(node.store.names(node.url("out"))) == 200
