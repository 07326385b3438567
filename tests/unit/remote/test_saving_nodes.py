"""What several nodes write is saved as one output."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_sky.remote import saving
from airflow_sky.remote.saving import Saving, Stage, share_out
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.remote.turns import Node
from tests.support.pythons import find_python
from tests.support.saving import OUT, before_each_file, buckets, fetched, folder_with, manifests, save
from tests.support.waiting import wait_for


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
