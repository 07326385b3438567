"""When a checkpoint's folder counts as holding a whole save. The clock is the test's own."""

import json
import os
import random
import subprocess
import time
from types import SimpleNamespace

import pytest

from airflow_sky.remote import settling
from airflow_sky.remote.keeping import _Offer, _together
from airflow_sky.remote.settling import PATIENCE, Settling, scan

LARGE = 10_000


class Program:
    """Writes to a folder that is looked at ten times a second. `saves` has each state that counted as whole."""

    def __init__(self, root):
        self.root, self.now, self.saves = root, 1000.0, []
        self.folder = Settling(root, scan(root), [], self.now)

    def write(self, name, step, size=LARGE):
        (path := self.root / name).parent.mkdir(exist_ok=True)
        path.write_text(f"{step} ".ljust(size))
        os.utime(path, (self.now, self.now))

    def wait(self, seconds, tick=0.1):
        for _ in range(round(seconds / tick)):
            before = self.folder.whole
            self.folder.look(self.now)
            self._note(before)
            self.now += tick

    def end(self, code, stopped_at=None):
        before = self.folder.whole
        self.folder.look_last(self.now, code, stopped_at)
        self._note(before)
        return self.saves[-1] if self.saves else None

    def save(self, step, pause=0.0, names=("model", "optimizer"), tick=0.1):
        for name in names:
            self.write(name, step)
            self.wait(pause, tick)

    def _note(self, before):
        if self.folder.whole is not before:
            files = (it for it in self.root.rglob("*") if it.is_file() and not self.folder.is_log(it.name))
            self.saves.append({str(it.relative_to(self.root)): it.read_text().partition(" ")[0] for it in files})


@pytest.fixture(autouse=True)
def cpu(monkeypatch):
    """The watcher's CPU time, which passes only if a test says so."""
    clock = SimpleNamespace(spent=0.0, thread_time=lambda: clock.spent)
    monkeypatch.setattr(settling, "time", clock)
    return clock


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path)


@pytest.mark.parametrize("is_open", [False, True])
def test_frequent_saves_are_seen_where_the_search_for_writers_is_slow(program, cpu, monkeypatch, is_open):
    def writers_of(root, names):
        cpu.spent += 0.13  # as among 15,000 open files
        return {"model": {os.getpid()}} if is_open else {}

    monkeypatch.setattr(settling, "writers_of", writers_of)
    while (step := int(program.now - 1000)) < 50:
        program.write("model", step)
        os.utime(program.root / "model", (step, step))
        program.wait(program.folder.pause, program.folder.pause)
    assert not program.saves if is_open else len(program.saves) > 10
    assert cpu.spent < 0.06 * 50


@pytest.mark.parametrize(("pause", "between", "tick"), [(0.3, 1, 0.1), (1, 5, 0.1), (45, 600, 5)])
def test_a_pause_within_a_save_makes_no_mix_of_two(program, pause, between, tick):
    chance = random.Random(1)
    for step in range(12):
        program.wait(between * chance.uniform(0.9, 1.2), tick)
        program.save(step, pause, tick=tick)
    assert len(program.saves) >= 6
    assert [it for it in program.saves if len(it) != 2 or it["model"] != it["optimizer"]] == []


def test_a_file_that_changes_at_each_step_neither_holds_up_a_save_nor_splits_it(program):
    def train(seconds):
        for _ in range(seconds):
            program.write("progress", program.now, 20)
            program.wait(1, 0.5)

    for step in range(3):
        train(200)
        program.write("model", step)
        train(20)
        program.write("optimizer", step)
    train(70)
    saves = {(it.get("model"), it.get("optimizer")) for it in program.saves}
    assert saves == {(None, None), ("0", "0"), ("1", "1"), ("2", "2")}


def test_a_folder_of_shards_counts_only_with_all_of_them(program):
    for step in range(1, 4):
        program.wait(300, 5)
        program.save(step, 20, [f"step-{step}00/shard-{it}" for it in range(4)], 5)
    program.wait(70, 5)
    assert list(map(len, program.saves)) == [4, 8, 12]


def test_a_long_start_does_not_keep_frequent_saves_waiting_for_long(program):
    program.wait(900, 10)
    for step in range(20):
        program.write("model", step)
        program.wait(10, 1)
    assert len(program.saves) >= 6


def test_a_file_that_comes_only_with_the_first_save_holds_up_only_the_second(program):
    program.write("config", 0)
    for step in range(4):
        program.write("model", step)
        program.wait(5)
    assert [it["model"] for it in program.saves] == ["0", "2", "3"]


def test_a_file_that_is_open_for_writing_is_never_saved_and_a_log_is(program):
    with open(program.root / "model", "wb", 0) as model, open(program.root / "said.txt", "w", 1) as log:
        model.write(bytes(LARGE))
        log.write("step 1\n")
        program.wait(10 * PATIENCE, 20)
        assert (program.saves, program.folder.hindrance) == ([], "model is open for writing")
        model.close()
        program.wait(2 * PATIENCE, 20)
        assert (len(program.saves), program.folder.is_log("said.txt")) == (1, True)


@pytest.mark.parametrize(
    ("mode", "content", "every", "is_log"),
    [
        ("a", lambda step: f"{step},0.5\n", 0.1, True),
        ("a", lambda step: f"{step},0.5\n", 5, False),
        ("a", lambda step: "\0\n", 0.1, False),
        ("w", lambda step: json.dumps([0.5] * step, indent=1) + "\n", 0.1, False),
    ],
    ids=["lines", "a line for each save", "not text", "written anew"],
)
def test_a_file_that_gains_a_line_before_each_look_is_a_log(program, monkeypatch, mode, content, every, is_log):
    monkeypatch.setattr(settling, "writers_of", lambda root, names: {})
    for step in range(round(1.5 * PATIENCE / every)):
        if step % 100 == 0:
            program.write("model", step)
        with open(program.root / "history", mode) as file:
            file.write(content(step))
        program.wait(every)
    assert program.folder.is_log("history") == is_log
    assert (program.saves[-1:] == [{"model": "800"}]) == is_log


def test_a_file_that_its_writer_has_left_short_waits_although_the_job_goes_on(program):
    for step, size in enumerate([LARGE, LARGE, LARGE // 2]):
        program.write("model", step, size)
        program.wait(10)
    assert program.saves[-1] == {"model": "1"}
    program.wait(PATIENCE, 1)  # a checkpoint may also shrink for good
    assert program.saves[-1] == {"model": "2"}


@pytest.mark.parametrize("code", [1, 137])
@pytest.mark.parametrize(
    ("last", "saved"),
    [
        ({"model": LARGE, "optimizer": LARGE}, "2"),
        ({"model": LARGE}, "1"),
        ({"model": LARGE, "optimizer": LARGE - 1}, "1"),
        ({"model": LARGE, "optimizer": 0}, "1"),
    ],
)
def test_at_a_failure_the_last_save_counts_if_it_is_like_the_one_before(program, last, saved, code):
    program.save(1)
    program.wait(10)
    for name, size in last.items():
        program.write(name, 2, size) if size else (program.root / name).write_text("")
    assert program.end(code) == {"model": saved, "optimizer": saved}


def test_what_an_earlier_start_has_learnt_still_holds(program):
    program.save(1, names=["step-1/model", "step-1/optimizer"])
    program.wait(10)
    program.folder = Settling(program.root, scan(program.root), program.folder.habits, program.now)
    program.write("step-2/model", 2)
    assert len(program.end(1)) == 2


@pytest.mark.parametrize(
    ("code", "term", "is_saved"), [(1, None, True), (137, None, False), (143, -1, True), (143, 1, False)]
)
def test_a_first_save_counts_unless_a_signal_may_have_cut_it_off(program, code, term, is_saved):
    program.write("model", 1)
    assert bool(program.end(code, term and program.now + term)) == is_saved


def die_in_a_write(program):
    command = ["bash", "-c", "exec > model; echo half; read"]
    with subprocess.Popen(command, cwd=program.root, stdin=subprocess.PIPE) as writer:
        while not program.folder.hindrance.endswith("open for writing"):
            time.sleep(0.01)
            program.wait(0.1)
        writer.stdin.close()


def test_a_file_whose_writer_has_died_with_it_open_is_not_saved(program):
    die_in_a_write(program)
    assert program.end(1) is None


def test_nor_is_it_when_the_job_goes_on_for_long(program):
    program.write("model", 1)
    program.wait(10)
    die_in_a_write(program)
    program.wait(5 * PATIENCE, 5)
    program.write("model", 2)
    program.wait(2 * PATIENCE, 5)
    assert program.saves == [{"model": "1"}, {"model": "2"}]


def test_a_folder_that_cannot_be_read_holds_no_save_until_it_can(program, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", "ckpt/docker")

    program.write("model", 1)
    program.wait(0.1)
    with monkeypatch.context() as patch:
        patch.setattr("airflow_sky.remote.settling.entries_in", refuse)
        program.wait(10)
    assert (program.saves, program.folder.hindrance) == ([], "ckpt/docker cannot be read (Permission denied)")
    program.wait(1)
    assert program.saves == [{"model": "1"}]


@pytest.mark.parametrize(("has_saved", "belong_together"), [(True, True), (False, False)])
def test_the_last_parts_of_failed_nodes_count_only_if_all_have_saved(tmp_path_factory, has_saved, belong_together):
    nodes = [Program(tmp_path_factory.mktemp("node")) for _ in range(2)]
    for rank, node in enumerate(nodes):
        for step in range(3):
            node.wait(100, 5)
            if step < 2 or rank == 0 or has_saved:
                node.write("shard", step)
        node.wait(10, 5)
        node.end(1)
    offers = [[_Offer("", it.since, it.until, it.quiet, False)] for it in (node.folder.whole for node in nodes)]
    assert bool(_together(offers)) == belong_together
