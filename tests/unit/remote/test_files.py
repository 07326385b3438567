"""The steps around a job's `run`, in a real shell, against a disk, S3 and Google's storage."""

import os
import signal
import subprocess

import pytest

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.remote.stores import Disk, Item
from airflow_sky.remote.transfer import Transfer, TransferError
from airflow_sky.store.arguments import read_inputs, read_outputs, read_store
from tests.support.pythons import find_python
from tests.support.waiting import wait_for

every_store = pytest.mark.parametrize("kind", ["disk", "s3", pytest.param("gcs", marks=pytest.mark.full)])
MAKE = """mkdir -p ~/out/{deep/er,empty} && cd ~/out
echo a > 'deep/er/é $(x) 100%.txt'; printf '#!/bin/sh\\necho ran' > tool; chmod +x tool; : > .nothing; ln -s tool link
head -c 17000000 /dev/urandom > large; cksum large > sum; echo one > ~/single"""


@every_store
def test_outputs_reach_the_next_job_as_they_were(node):
    node.run(MAKE, outputs={"model": "~/out", "single": "~/single"})
    made, model, single = node.home, node.url("model"), node.url("single")
    assert node.store.names(model) == [".nothing", "deep/er/é $(x) 100%.txt", "large", "link", "sum", "tool"]
    node.store.put(f"{node.store.url}/raw/a/b.csv", b"foreign\n")
    node.store.put(f"{node.store.url}/raw2/other.csv", b"not asked for\n")
    inputs = {"~/model": model, "parts": [single, [f"{model}/deep"], []], "~/raw": f"{node.store.url}/raw/"}
    inputs["~/b.csv"] = f"{node.store.url}/raw/a/b.csv"
    run = f"diff -r {made}/out ~/model && ~/model/tool && cat parts/0 parts/1/0/er/* ~/b.csv; ls parts/2; ls -R ~/raw"
    lines = [line for line in node.run(run, inputs).splitlines() if not line.startswith("airflow-sky: fetched")]
    assert lines == ["ran", "one", "a", "foreign", f"{node.home}/raw:", "a", "", f"{node.home}/raw/a:", "b.csv"]


@every_store
def test_an_output_that_is_damaged_or_incomplete_stops_the_job_before_its_program(node):
    node.run("mkdir ~/out; echo right > ~/out/a; echo stale > ~/out/b", outputs={"model": "~/out"})
    model = node.url("model")
    node.store.put(f"{model}/a", b"wrong\n")
    said = node.run("echo started", {"~/model": model}, code=240)
    assert ("started" in said, f"input ~/model could not be fetched: {model}/a is damaged" in said) == (False, True)
    node.store.delete(f"{model}.manifest.json")
    assert "is incomplete or has expired" in node.run("true", {"~/b": f"{model}/b"}, code=240)


def test_a_failed_program_keeps_its_exit_code_and_saves_no_output(node):
    assert "::1\n" in node.run("echo ::sky-result::1; touch ~/out; exit 7", outputs={"model": "~/out"}, code=7)
    assert "exited with 241" in node.run("exec sh -c 'exit 241'", outputs={"model": "~/out"}, code=1)
    assert node.store.names(str(node.execution)) == ["0/partial.files/model", "0/started.json"]
    node.run("exit 241", code=241)


def test_the_last_stage_names_an_output_that_no_stage_of_this_launch_has_made(node):
    outputs = {"model": "~/model", "report": "~/report"}
    node.run("touch ~/model", outputs=outputs, stage=(0, 2))
    node.run("touch ~/report", outputs=outputs, stage=(1, 2))
    said = node.run("touch ~/report", outputs=outputs, stage=(1, 2), code=241)
    assert "output model is missing: there is nothing at ~/model." in said


def test_each_rank_has_its_own_folder(node):
    node.run("echo third > ~/out", outputs={"model": "~/out"}, env={"SKYPILOT_JOB_RANK": "2"})
    assert node.store.get(node.url("model", 2)) == b"third\n"


def test_a_store_that_is_not_mounted_stops_the_job_before_its_program(node):
    os.rmdir(node.folder / "store")
    assert "this node has no folder" in node.run("touch ~/ran", outputs={"model": "~/ran"}, code=240)
    assert not (node.home / "ran").exists()
    assert "the result is only in the log" in node.run("echo ::sky-result::1")


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "/escaped"])
def test_a_name_cannot_leave_an_inputs_folder(name, tmp_path):
    class Hostile(Disk):
        def list(self, key):
            return {name: Item(0, "")}

    with pytest.raises(TransferError, match="leads out of its folder"):
        Transfer(Hostile(), 0, print).fetch(StoreUrl.parse("file:///input"), tmp_path / "input")
    assert list(tmp_path.iterdir()) == []


def test_jobs_on_one_machine_see_only_their_own_files_and_leave_none(node):
    home, gate = node.folder / "worker", node.folder / "gate"
    for name in ("data/shared", "out/old", "sky_workdir/code.py"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("the worker's\n")
    before, jobs = sorted(home.rglob("*")), []
    run = f"""cat ~/data/mine ~/data/shared code.py > report; mkdir ~/out; mv report ~/out; touch report
    chmod 500 ~/out; echo ready; until [ -e {gate} ]; do sleep 0.05; done; ls ~/out"""
    for rank in range(3):
        node.store.put(f"{node.store.url}/{rank}", f"job {rank}\n".encode())
        files = {"~/data/mine": f"{node.store.url}/{rank}"}, {"out": "~/out", "empty": "report"}
        jobs.append(node.start(run, *files, home, {"SKYPILOT_JOB_RANK": str(rank)}, shared=True))
        assert next(line for line in jobs[-1].stdout if "fetched" not in line) == "ready\n"
    os.killpg(jobs[2].pid, signal.SIGKILL)
    gate.touch()
    assert [job.communicate(timeout=60)[0].partition("\n")[0] for job in jobs] == ["report", "report", ""]
    for rank in range(2):
        assert node.store.get(node.url("out/report", rank)).decode() == f"job {rank}\nthe worker's\nthe worker's\n"
    ours = {home / it for it in (".airflow-sky", ".airflow-sky/jobs", ".airflow-sky/homes", "tmp")}
    wait_for(lambda: sorted(set(home.rglob("*")) - ours) == before, "the killed job's files to go", 30)


@pytest.mark.parametrize(
    ("run", "kept"),
    [
        ("echo ::sky-result::1; echo ::sky-result::[2] >&2; echo no ::sky-result::3", "[2]"),
        (r"printf '50%%\r::sky-re'; sleep 0.1; printf 'sult::\042a'; sleep 0.1; printf 'b\042'", '"ab"'),
        (r"printf '\033[0m::sky-result::1\r\n'", "1"),
        ("printf '%0300d' 0; sleep 0.1; echo ::sky-result::1", None),
        ("printf '::sky-result::\"%0900000d\"\\n' 0", f'"{"0" * 900_000}"'),
    ],
    ids=["last", "in pieces", "coloured", "in mid-line", "large"],
)
def test_the_result_is_kept_and_the_output_passes_unchanged(node, run, kept):
    plain = subprocess.run(["bash", "-c", run], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    assert (node.run(run).rstrip("\n"), node.result()) == (plain.rstrip("\n"), kept)


@pytest.mark.parametrize(
    ("secret", "result"),
    [
        ("hunter2", '{"a": "my hunter2"}'),
        ('é"x', r'["\u00e9\"x"]'),
        ('{"key": "top line\\nits middle"}', '"its middle"'),
    ],
)
def test_a_result_with_a_secret_stays_out_of_the_store(node, secret, result):
    node.run('echo "::sky-result::$RESULT"', env={"KEY": secret, "RESULT": result}, secret_names=["KEY"])
    assert node.store.names(str(node.execution)) == []


def test_a_script_keeps_its_habits_on_the_oldest_python(node):
    node.python = find_python("3.8")
    run = (
        "cat <<'END_OF_FILE'\n$x {a}\nEND_OF_FILE\nset -eu; trap 'touch ~/out' EXIT; cd /; exit 0\necho unreachable \\"
    )
    (node.folder / "home/sky_workdir").mkdir(parents=True)
    (node.folder / "home/sky_workdir/json.py").write_text("raise SystemExit('a module of the job was imported')")
    said = node.run(run, outputs={"model": "~/out"}, home=node.folder / "home", shared=True)
    assert said == f"$x {{a}}\nairflow-sky: saved output model (1 file, 0.0 kB) to {node.url('model')}\n"


def test_a_cancelled_program_can_still_say_goodbye(node):
    job = node.start("trap 'sleep 0.2; echo saved a checkpoint; exit' TERM; echo ready; sleep 60 & wait")
    assert job.stdout.readline() == "ready\n"
    os.killpg(job.pid, signal.SIGTERM)
    assert job.communicate(timeout=30)[0].endswith("saved a checkpoint\n")


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda: read_outputs({"~/out": "model"}, False), "maps names to paths"),
        (lambda: read_outputs({"../x": "~/out"}, False), "maps names to paths"),
        (lambda: read_outputs({"model": "~/../other"}, False), "without `..`"),
        (lambda: read_outputs({"model": "~/"}, False), "must name a file or a folder"),
        (lambda: read_outputs({"model": "$HOME/out"}, False), "not expanded"),
        (lambda: read_outputs({"model": "/tmp/out"}, True), "other jobs on the same machine"),
        (lambda: read_inputs({"s3://a/b": "~/data"}, False, str), "must name a file or a folder"),
        (lambda: read_inputs({"~/a": None}, False, str), "has no URL"),
        (lambda: read_inputs({"~/a": "data.csv"}, False, str), "use file_mounts"),
        (lambda: read_inputs({"~/a": "s3://id:hunter2@a/b"}, False, str), "no key in it"),
        (lambda: read_inputs({"~/a": "s3://a", "~/a/b/": "s3://b"}, False, str), "overwrite each other"),
        (lambda: read_inputs(dict.fromkeys(["a/b", "a.b", "a"], "s3://a"), False, str), "inputs a and a/b would"),
        (lambda: read_inputs({"a": "s3://a", "~/sky_workdir/a/b": "s3://b"}, False, str), "overwrite each other"),
        (lambda: read_inputs({"~/a": ["s3://a"] * 10_001}, False, str), "over 10,000"),
        (lambda: read_store("s3://a/b?secret=hunter2", "store"), "no key or options"),
        (lambda: read_store("/mnt/store", "store"), "file:///mnt/folder"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(read, cause):
    with pytest.raises(SkyConfigError, match=cause) as raised:
        read()
    assert "hunter2" not in str(raised.value)
