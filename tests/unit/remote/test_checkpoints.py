"""A checkpoint's way through the store, with the real script in a real shell."""

import json
import os
import signal
import uuid

import pytest

from airflow_sky.remote import partial
from airflow_sky.remote.checkpoints import Origin
from airflow_sky.remote.parts import PART
from airflow_sky.remote.resuming import Finish
from airflow_sky.remote.store_urls import checkpoint_folder, enclosing_output, launch_folder, partial_folder
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from airflow_sky.remote.turns import Node
from airflow_sky.spec.files import Checkpoint
from tests.support.saving import OUT, buckets, folder_with, manifests
from tests.support.waiting import wait_for

FIRST = Origin("first", "given", {"`run`": "1", "the volume /data": "first"}, unseen=["the volume /data"])
SHOW = "cd ~/ckpt; grep -r . | sort; exit 3"


class Task:
    """Launches one task instance's jobs."""

    def __init__(self, node):
        self.node, self.folder = node, checkpoint_folder(node.place(node.store.url), "dag", "task", uuid.uuid4().hex)

    def options(self, origin=FIRST, is_new=True, **more):
        if is_new:
            self.node.execution = launch_folder(self.node.execution, uuid.uuid4().hex[:16])
        return {"checkpoint": Checkpoint("~/ckpt", self.folder, origin), "again": True, **more}

    def run(self, script, code=3, **options):
        return self.node.run(script, code=code, **self.options(**options))

    def restored(self, **options):
        said = self.run(SHOW, **options).splitlines()
        return [it for it in said if it and not it.startswith("airflow-sky")]

    def stored(self, kind=""):
        return [f"{self.folder}/{it}" for it in self.node.store.names(str(self.folder)) if f"/{kind}" in it]

    def on_nodes(self, *scripts, **options):
        """Start a job, with a script for each node."""
        options, start = self.options(**options), {"SKYPILOT_NUM_NODES": str(len(scripts)), "SKYPILOT_NODE_IPS": "same"}
        envs = ({"SKYPILOT_NODE_RANK": str(rank), **start} for rank in range(len(scripts)))
        return [self.node.start(it, env=env, **options) for it, env in zip(scripts, envs, strict=True)]

    def save_on_nodes(self, *scripts):
        jobs = self.on_nodes(*(f"{it}; sleep 200" for it in scripts))
        wait_for(lambda: self.stored("saves"), "a save")
        list(map(kill, jobs))


@pytest.fixture
def task(node):
    return Task(node)


def kill(job):
    os.killpg(job.pid, signal.SIGKILL)
    return job.communicate()[0]


@buckets
def test_it_is_saved_while_the_job_runs_and_is_back_as_it_was(task):
    make = """cd ~/ckpt; mkdir step-1 empty; echo w > step-1/w; touch -d @1000 step-1/w; echo true > go; chmod +x go
    ln -s step-1 latest; ln -s ~/ckpt/go whole; sleep 60"""
    job = task.node.start(make, **task.options())
    wait_for(lambda: task.stored("saves"), "a save")
    assert "starts afresh: there is no checkpoint" in kill(job)
    said = task.run("cd ~/ckpt; ./whole && ls -d empty && readlink latest whole; stat -c %Y step-1 latest/w; exit 3")
    assert [it for it in said.split("\n") if it and "airflow-sky" not in it] == [
        "empty",
        "step-1",
        "go",
        "1000",
        "1000",
    ]
    assert "resumes from the checkpoint of try 1, saved" in said


def test_only_what_has_changed_is_sent_and_two_saves_are_kept(task):
    base = f"head -c {PART + 1} /dev/urandom > base"
    scripts = [base, "cp base copy", "echo 1 > step", "echo 2 > step", "echo 3 > step"]
    sent = []
    for script in scripts:
        before = set(task.stored("files"))
        task.run(f"cd ~/ckpt; {script}; exit 3")
        sent.append(sum(len(task.node.store.get(it)) for it in set(task.stored("files")) - before))
    assert (sent, len(task.stored("saves")), len(task.stored("files"))) == ([PART + 1, 0, 2, 2, 2], 2, 3)


@pytest.mark.parametrize("damage", ["content", "missing", "save"])
def test_the_older_save_is_taken_if_the_newer_is_damaged(task, damage):
    for step in "12":
        task.run(f"echo {step} > ~/ckpt/step; exit 3")
    store = task.node.store
    [newer] = [it for it in task.stored("files") if store.get(it) == b"2\n"]
    if damage == "missing":
        store.delete(newer)
    else:
        store.put(newer if damage == "content" else task.stored("saves")[-1], b"9\n")
    said = task.run(SHOW)
    assert ("step:1" in said, "is passed over" in said) == (True, True)


def test_a_cleared_task_resumes_only_if_it_is_made_of_the_same_things(task):
    task.run("echo 1 > ~/ckpt/step; exit 3")
    cleared = FIRST._replace(execution="second", parts=FIRST.parts | {"the volume /data": "second"})
    said = task.run(SHOW, origin=cleared._replace(parts=cleared.parts | {"`run`": "2"}))
    assert "afresh: since the checkpoint of try 1, `run` changed, and Airflow cannot see whether the volume" in said
    assert ('ignore_changes=["run", "/data"]' in said, "step:1" in said) == (True, False)
    said = task.run(SHOW, origin=cleared._replace(ignored=["/data"]))
    assert ("step:1" in said, "did not succeed and it is made of the same things" in said) == (True, True)
    assert task.restored(origin=FIRST._replace(parts={"`run`": "mended before a retry"})) == ["step:1"]
    assert task.restored(origin=FIRST._replace(arguments="other", parts={"env RATE": "2"})) == []


def test_a_success_removes_it_and_a_preemption_just_after_that_repeats_nothing(task):
    task.run("echo 1 > ~/ckpt/step; exit 3")
    assert "its checkpoints are removed" in task.run('echo 2 > ~/ckpt/step; echo "::sky-result::\\"it\'s\\""', code=0)
    assert task.stored() == []
    said = task.run("echo again", code=0, is_new=False)
    assert ("again\n" in said, '::sky-result::"it\'s"' in said, task.stored()) == (False, True, [])


def test_it_outlasts_a_stage_that_succeeds_and_an_output_that_is_missing(task):
    task.run("echo 1 > ~/ckpt/first; true", code=0, stage=(0, 2))
    task.run("echo 2 > ~/ckpt/second", code=241, stage=(1, 2), outputs=OUT)
    assert [task.restored(stage=(it, 2)) for it in (0, 1)] == [["first:1"], ["second:2"]]


def test_a_save_at_a_sigterm_is_kept_although_the_log_is_closed(task):
    script = "trap 'echo saving; sleep 0.3; echo 7 > ~/ckpt/step; exit 1' TERM; sleep 2; echo ready; sleep 60 & wait"
    job = task.node.start(script, **task.options())
    assert "ready\n" in iter(job.stdout.readline, "")
    job.stdout.close()
    os.killpg(job.pid, signal.SIGTERM)
    job.wait()
    wait_for(lambda: not list(task.node.home.glob(".airflow-sky/jobs/*")), "the job's end")
    assert task.restored() == ["step:7"]


def test_what_a_killed_program_has_left_on_the_machine_is_not_taken_for_its_checkpoint(task):
    home = task.node.home_with({"ckpt/before": "set up"})
    said = task.run("exec 3> ~/ckpt/step; echo half >&3; sleep 1.5; kill -9 $BASHPID", code=137, home=home)
    assert "may have ended in the middle of a save. There is no save" in said
    assert (task.restored(home=home), [it.name for it in home.rglob("set-aside-*/ckpt/*")]) == ([], ["before"])


def test_two_tasks_do_not_share_a_path_on_a_volume(task):
    home, other = task.node.home_with({}), Task(task.node)
    with task.node.paused("echo mine > ~/ckpt/step", "exit 3", home=home, **task.options()):
        said = (second := task.node.start("true", home=home, **other.options())).communicate(timeout=60)[0]
        assert (second.returncode, "another task's job keeps its checkpoint at" in said) == (240, True)
    assert (other.restored(home=home), [it.read_text() for it in home.rglob("set-aside-*/ckpt/*")]) == ([], ["mine\n"])


def test_a_record_without_a_line_end_is_left_out_only_while_it_is_being_written(task):
    job = task.node.start(
        "cd ~/ckpt; printf 'a\\nb' | tee closed.jsonl > open.jsonl; exec 3>> open.jsonl; echo 1 > step; sleep 200",
        **task.options(),
    )
    wait_for(lambda: task.stored("saves"), "a save")
    kill(job)
    assert task.restored() == ["closed.jsonl:a", "closed.jsonl:b", "open.jsonl:a", "step:1"]


def test_nodes_that_have_finished_in_different_starts_remove_nothing(task):
    def finish(rank, start):
        return Finish(Transfer(Disk(), 0, print), task.node.execution, Node(rank, 2, start)).note([], task.folder)

    task.run("echo 1 > ~/ckpt/step; exit 3")
    assert (finish(0, "first"), finish(1, "second"), len(task.stored("saves"))) == (None, None, 1)
    assert (finish(0, "second") > 0, task.stored("saves")) == (True, [])


def test_on_a_pool_each_job_has_a_folder_of_its_own(task):
    home = task.node.home_with({"ckpt/anothers": "1"})
    task.run("echo 1 > ~/ckpt/step; exit 3", shared=True, home=home)
    assert (task.restored(shared=True, home=home), os.listdir(home / "ckpt")) == (["step:1"], ["anothers"])


def test_a_start_that_was_taken_for_dead_saves_no_more(task):
    options = task.options()
    with task.node.paused("true", "echo old > ~/ckpt/step; exit 3", **options) as old:
        task.run("echo new > ~/ckpt/step; exit 3", is_new=False)
    assert ("has taken over its checkpoint" in old.said, task.restored()) == (True, ["step:new"])


def test_nodes_resume_from_one_save_with_each_others_files(task):
    task.save_on_nodes(*(f"cd ~/ckpt; echo 1 > shard-{rank}; echo {rank}.1 > own" for rank in (0, 1)))
    said = [it.communicate(timeout=60)[0] for it in task.on_nodes(SHOW, SHOW)]
    files = [[it for it in text.splitlines() if it and "airflow-sky" not in it] for text in said]
    assert files == [[f"own:{rank}.1", "shard-0:1", "shard-1:1"] for rank in (0, 1)]
    assert task.restored() == ["own:0.1", "shard-0:1", "shard-1:1"]  # after a fallback to one node


def test_one_nodes_part_alone_is_no_save(task):
    task.save_on_nodes(*(f"echo 1 > ~/ckpt/shard-{rank}" for rank in (0, 1)))
    whole, torn = task.on_nodes("sleep 3; echo 2 > ~/ckpt/shard-0; exit 3", "sleep 2; exec 3> ~/ckpt/shard-1; sleep 60")
    assert "not every node has sent its part" in whole.communicate(timeout=60)[0]
    kill(torn)
    assert task.restored() == ["shard-0:1", "shard-1:1"]


def test_a_node_that_only_reads_gets_the_latest_of_the_one_that_writes(task):
    task.save_on_nodes("echo 1 > ~/ckpt/model", "true")
    [offer] = task.stored("offers/1")
    before, gate = task.node.store.get(offer), f"until [ -e {task.node.folder}/go ]; do sleep 0.02; done"
    jobs = task.on_nodes(f"{gate}; echo 2 > ~/ckpt/model; exit 3", f"{gate}; exit 3")
    wait_for(lambda: task.stored("offers/1") and task.node.store.get(offer) != before, "both nodes to be running")
    (task.node.folder / "go").touch()
    for it in jobs:
        it.communicate(timeout=60)
    assert ["model:2" in it.communicate(timeout=60)[0] for it in task.on_nodes(SHOW, SHOW)] == [True, True]


@pytest.mark.full
def test_a_store_that_is_down_does_not_stop_the_program(task):
    store, gate = task.node.folder / "store", task.node.folder / "go"
    wait = f"until rm {gate} 2>/dev/null; do sleep 0.1; done"
    job = task.node.start(f"echo 1 > ~/ckpt/step; {wait}; echo 2 > ~/ckpt/step; sleep 200", **task.options())
    wait_for(lambda: task.stored("saves"), "a save")
    store.rename(away := store.with_name("away"))
    gate.touch()
    assert "The program goes on. The last save is from" in next(it for it in job.stdout if "is behind" in it)
    away.rename(store)
    assert next(it for it in job.stdout if "saved the checkpoint" in it)
    kill(job)
    assert task.restored() == ["step:2"]


def test_a_store_that_cannot_be_read_starts_nothing_afresh(task):
    task.run("echo 1 > ~/ckpt/step; exit 3")
    [save] = task.stored("saves")
    task.node.store.put(save, json.dumps({"format": 2}).encode())
    said = task.run("echo started", code=240)
    assert ("started\n" in said, "saved by a later release" in said) == (False, True)


@buckets
def test_a_failed_job_leaves_what_there_is_of_its_outputs_apart(node):
    outputs = OUT | {"log": "~/log", "absent": "~/absent"}
    said = node.run("mkdir ~/out; echo half | tee ~/out/model > ~/log; exit 3", outputs=outputs, code=3)
    place = partial_folder(node.execution, 0)
    assert (node.store.names(str(place)), manifests(node)) == (["log", "out/model"], [])
    assert (f"(2 files, 0.0 kB) is at {place}" in said, enclosing_output(place / "out")) == (True, None)


@pytest.mark.parametrize(("limit", "value", "saved"), [("MOST_BYTES", 5, ["b", "c"]), ("MOST_SECONDS", -1, [])])
def test_it_keeps_to_its_limits_and_takes_the_small_files_first(node, monkeypatch, limit, value, saved):
    monkeypatch.setattr(partial, limit, value)
    paths, said = {"out": folder_with(node, {"a": "large", "b": "1", "c": "22"})}, []
    partial.save_partial(Transfer(Disk(), 0, print), node.execution, paths, 1, 0, said.append)
    assert (node.store.names(node.url("", "out.node-1")), f"{3 - len(saved)} more could not" in said[0]) == (
        saved,
        True,
    )


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("the workdir", "workdir"),
        ("`run` of stage 2", "run"),
        ("env RATE", "RATE"),
        ("input ~/data", "~/data"),
        ("the mount /data", "mount /data"),
    ],
)
def test_the_name_that_the_log_gives_for_a_change_lets_the_job_resume(part, name):
    earlier, now = Origin("first", "", {part: "1"}), Origin("second", "", {part: "2"})
    assert now.why_not_from(earlier).endswith(f'ignore_changes=["{name}"]')
    assert now._replace(ignored=[name]).why_not_from(earlier) is None
    assert now._replace(ignored=[name[1:], "/data", ""]).why_not_from(earlier)
