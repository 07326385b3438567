"""Odd files, and a store that fails, cost no more than they must."""

import os
import shutil
import subprocess
import sys

import pytest

from airflow_sky.remote.made import Made
from airflow_sky.remote.parts import PART
from airflow_sky.remote.stores import Disk
from airflow_sky.remote.transfer import Transfer
from tests.support.saving import OUT, before_each_file, fetched, folder_with, manifests, run_python_as, save
from tests.support.waiting import wait_for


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


@pytest.mark.parametrize(("ran_for", "code"), [("1 hour", 0), ("0 seconds", 242)])
def test_a_store_that_is_down_is_waited_for_as_long_as_the_program_has_run(node, ran_for, code):
    store = node.folder / "store"
    outage = f"mv {store} {store}.away; (sleep 2; mv {store}.away {store}) >/dev/null 2>&1 &"
    node.run(f"touch ~/out; touch -d '-{ran_for}' ~/.airflow-sky/jobs/*/began; {outage}", outputs=OUT, code=code)
    wait_for(store.exists, "the store")
    assert manifests(node) == ["out"] * (code == 0)
