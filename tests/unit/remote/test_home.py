"""A job on a pool or a shared cluster finds its own files, however its code looks for them."""

import os
import signal
import socket
import subprocess
import venv

import pytest

from airflow_sky.remote.home import OwnHome
from tests.support.pythons import find_python
from tests.support.waiting import wait_for

COPY = """import os, pathlib, sys
root = {root}
(root / "out").write_text((root / "data/x").read_text())"""
RESOLVED = "pathlib.Path(__file__).resolve().parents[{}]".format


@pytest.mark.parametrize(
    ("script", "root", "run", "folder"),
    [
        ("sky_workdir/train.py", RESOLVED(0), "python3 train.py", ""),
        ("sky_workdir/train.py", "pathlib.Path(sys.path[0])", "python3 train.py", ""),
        ("sky_workdir/src/train.py", RESOLVED(1), "python3 -m src.train", ""),
        ("sky_workdir/src/train.py", "pathlib.Path('..')", "cd src; python3 train.py", ""),
        ("sky_workdir/train.py", RESOLVED(1), "python3 train.py", "~/"),
        ("repo/src/lib/train.py", RESOLVED(2), "cd ~/repo/src/lib; python3 train.py", "~/repo/"),
        ("repo/src/train.py", RESOLVED(2), "cd ~/repo/src; python3 train.py", "~/"),
        ("repo/src/train.py", RESOLVED(1), "python3 ~/absolute; python3 ~/relative", "~/repo/"),
        ("repo/src/train.py", RESOLVED(1), "python3 -m train", "~/repo/"),
        (".hidden/train.py", RESOLVED(1), "python3 $HOME/.hidden/train.py", "~/"),
    ],
)
def test_a_script_reads_and_writes_the_jobs_own_files_beside_itself(node, script, root, run, folder):
    node.python, real = find_python("3.8"), folder.removeprefix("~/") if folder else "sky_workdir/"
    home = node.home_with({script: COPY.format(root=root), f"{real}data/x": "the pool's"})
    (home / "absolute").symlink_to(home / script)
    (home / "relative").symlink_to(script)
    files = {f"{folder}data": node.source("in", {"x": "the input"})}, {"out": f"{folder}out"}
    node.run(run, *files, home, {"PYTHONPATH": f"{home}/repo/src"}, shared=True)
    assert node.store.get(node.url("out")) == b"the input"
    assert ((home / real / "data/x").read_text(), (home / real / "out").exists()) == ("the pool's", False)


FINDER = """import importlib.util, sys
MAPPING = {{"train": "{}/train"}}
class Finder:
    def find_spec(name, *_):
        return importlib.util.spec_from_file_location(name, MAPPING[name] + ".py") if name in MAPPING else None
sys.meta_path.append(Finder)"""


@pytest.mark.parametrize("way", ["path file", "finder", "PATH"])
def test_code_that_setup_has_installed_in_place_finds_the_jobs_own_files(node, way):
    script = "#!/usr/bin/env python3\n" + COPY.format(root=RESOLVED(1))
    home = node.home_with({"repo/src/train.py": script, "repo/data/x": "the pool's"})
    (home / "repo/src/train.py").chmod(0o755)
    venv.create(home / "venv", symlinks=True)
    [site], source = home.glob("venv/lib/*/site-packages"), home / "repo/src"
    (site / "__editable___repo_finder.py").write_text(FINDER.format(source))
    (site / "repo.pth").write_text("import __editable___repo_finder" if way == "finder" else str(source))
    (site / "sitecustomize.py").write_text("print('customized')")
    run = "train.py" if way == "PATH" else "~/venv/bin/python -c 'import train'"
    env = {"PATH": f"{node.python.parent}:{source}:/usr/bin:/bin", "PYTHONPATH": str(site)}
    files = {"~/repo/data": node.source("in", {"x": "the input"})}, {"out": "~/repo/out"}
    assert node.printed(run, *files, home, env, shared=True) == ["customized"]
    assert node.store.get(node.url("out")) == b"the input"


def test_a_lists_folder_has_only_its_items(node):
    home = node.home_with({"parts/0": "the pool's", "parts/1": "the pool's"})
    inputs = {"~/parts": [node.source("in", {"x": "the input"}) + "/x"]}
    assert node.printed("cat ~/parts/*", inputs, home=home, shared=True) == ["the input"]


def test_a_running_job_keeps_its_code_when_another_workdir_is_synced(node):
    names = ["train.py", "src/model.py", "configs/a.yaml"]
    home = node.home_with({f"sky_workdir/{name}": "first\n" for name in names})
    with node.paused("true", "cat $(find . -type f); touch ~/out", {}, {"out": "~/out"}, home, shared=True) as job:
        for name in [*names, "configs/b.yaml"]:
            (home / "draft").write_text("second\n")
            (home / "draft").replace(home / "sky_workdir" / name)  # as rsync does
    assert job.said.startswith("first\nfirst\nfirst\nairflow-sky: saved")
    assert {it.read_text() for it in (home / "sky_workdir").rglob("*.*")} == {"second\n"}


def test_what_a_job_does_in_a_folder_with_code_reaches_the_real_one(node):
    names = ["train.py", "edited", "appended", "removed", "old/removed"]
    home = node.home_with({f"sky_workdir/{it}": "a\n" for it in names} | {"repo/a.py": "kept", "gone/a.py": "kept"})
    run = """sed -i s/a/b/ edited; echo b >> appended; rm -r removed old; mkdir -p logs/1 venv; echo c > logs/1/new
    ln -s "$PWD/logs/1" latest; touch venv/pyvenv.cfg ~/out
    rm -r ~/repo ~/gone; mkdir ~/repo; echo own > ~/repo/a.py"""
    node.run(run, outputs={"out": "~/out"}, home=home, shared=True)
    workdir = home / "sky_workdir"
    assert sorted(os.listdir(workdir)) == ["appended", "edited", "latest", "logs", "train.py"]
    assert [(workdir / it).read_text() for it in ("edited", "appended", "latest/new")] == ["b\n", "a\nb\n", "c\n"]
    assert [(home / it / "a.py").read_text() for it in ("repo", "gone")] == ["kept", "kept"]


@pytest.mark.parametrize("out", ["out", "~/out"])
@pytest.mark.parametrize("new", ["1.pt", "2.pt"])
def test_a_checkpoint_that_takes_the_place_of_a_folders_only_file_is_kept(node, out, new):
    home = node.home_with({"sky_workdir/saved/1.pt": "old"})
    run = f"cd saved; printf new > draft; rm 1.pt; mv draft {new}; exit 3"
    node.run(run, outputs={"out": out}, home=home, shared=True, code=3)
    assert {it.name: it.read_text() for it in (home / "sky_workdir/saved").iterdir()} == {new: "new"}


def test_a_file_that_another_job_has_made_meanwhile_is_not_lost(node):
    home = node.home_with({"sky_workdir/train.py": ""})
    run = f"echo own >> results.csv; echo other >> {home}/sky_workdir/results.csv; touch ~/out"
    node.run(run, outputs={"out": "~/out"}, home=home, shared=True)
    assert [it.read_text() for it in sorted(home.glob("sky_workdir/results.csv*"))] == ["own\n", "other\n"]


def test_a_new_cache_of_downloads_is_kept(node):
    home = node.home_with({"sky_workdir/train.py": ""})
    node.run("mkdir hub; touch hub/CACHEDIR.TAG hub/model ~/out", outputs={"out": "~/out"}, home=home, shared=True)
    assert (home / "sky_workdir/hub/model").exists()


def test_a_killed_job_leaves_its_checkpoint_in_the_workdir(node):
    home = node.home_with({"sky_workdir/train.py": ""})
    with node.paused("echo 7 > checkpoint", "true", {}, {"out": "~/out"}, home, shared=True) as job:
        os.killpg(job.pid, signal.SIGKILL)
    wait_for(lambda: not list(home.glob(".airflow-sky/homes/*")), "the job's home to go", 30)
    assert sorted(os.listdir(home / "sky_workdir")) == ["checkpoint", "train.py"]


def files_in(home):
    return {str(it.relative_to(home)): it.read_text() for it in home.rglob("*") if it.is_file()}


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("out", ["~/out", "out", "~/runs/1/out", "~/repo/out"])
def test_a_cluster_ends_up_as_it_would_without_inputs_and_outputs(node, tmp_path, out, code):
    before = {"sky_workdir/train.py": "", "runs/0": "old", "old.txt": "old", "repo/a.py": "", "gone/a.py": ""}
    before |= {f"{out[2:] if out[0] == '~' else 'sky_workdir/out'}/{name}": "old" for name in ("older", "model")}
    run = f"""mkdir -p ~/ckpt/1 {out} logs; rm -r ~/old.txt ~/gone; mkdir ~/gone
    for it in ~/ckpt/1/weights {out}/model logs/a notes ~/notes ~/runs/0 ~/runs/2 ~/gone/b.py; do echo new > $it; done
    exit {code}"""
    plain = node.home_with(before).rename(tmp_path / "plain")
    subprocess.run(["bash", "-c", run], cwd=plain / "sky_workdir", env={"HOME": str(plain)})
    home, inputs = node.home_with(before), {"~/data": node.source("in", {"x": "the input"})}
    node.run(run, inputs, {"out": out}, home, shared=True, on_cluster=True, code=code)
    assert files_in(home) == files_in(plain)
    assert files_in(home)["ckpt/1/weights"] == "new\n"


@pytest.mark.parametrize("moved", ["results.old", "archive/1"])
def test_a_folder_of_data_that_a_job_moves_on_a_cluster_is_moved(node, moved):
    home = node.home_with({"sky_workdir/train.py": "", "results/model": "old"})
    run = f"mkdir ~/archive; mv ~/results ~/{moved}; mkdir ~/results; printf new | tee ~/results/model > ~/out"
    node.run(run, outputs={"out": "~/out"}, home=home, shared=True, on_cluster=True)
    assert [(home / it / "model").read_text() for it in (moved, "results")] == ["old", "new"]


def test_an_output_that_is_a_file_takes_the_place_of_an_earlier_jobs_folder(node):
    home = node.home_with({"sky_workdir/train.py": "", "out/model": "old"})
    node.run("printf new > ~/out", outputs={"out": "~/out"}, home=home, shared=True, on_cluster=True)
    assert [it.read_text() for it in (home / "out", *home.glob("out.*/model"))] == ["new", "old"]
    assert list(home.glob(".airflow-sky/homes/*")) == []


def test_a_pools_worker_does_not_pass_one_jobs_checkpoint_to_the_next(node):
    home = node.home_with({"sky_workdir/train.py": ""})
    node.run("touch ~/ckpt ~/out", outputs={"out": "~/out"}, home=home, shared=True)
    assert list(files_in(home)) == ["sky_workdir/train.py"]


def test_a_file_that_cannot_be_moved_costs_neither_itself_nor_the_others(node):
    home = node.home_with({"sky_workdir/train.py": ""})
    run = f"echo own | tee ~/a ~/b ~/c ~/out; mkdir {home}/b; touch {home}/b/x; touch -d 2001-01-01 {home}/b"
    said = node.run(run, outputs={"out": "~/out"}, home=home, shared=True, on_cluster=True)
    [left] = home.glob(".airflow-sky/homes/*")
    assert f"They are in {left}." in said
    assert [it.read_text() for it in (home / "a", left / "b", home / "c")] == ["own\n"] * 3


def test_an_output_that_cannot_be_saved_stays_on_a_pools_worker(node):
    home, inputs = node.home_with({"sky_workdir/train.py": ""}), {"~/data": node.source("in", {"x": "the input"})}
    run = f"printf made > ~/out; mv {node.folder}/store {node.folder}/away"
    said = node.run(run, inputs, {"out": "~/out"}, home, shared=True, code=242)
    [left] = home.glob(".airflow-sky/homes/*")
    assert f"They are in {left}." in said
    assert ((left / "out").read_text(), (left / "data").exists()) == ("made", False)


def test_a_program_may_remove_the_python_that_is_on_its_path(node, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    env = {"PATH": f"{tmp_path}/venv/bin:{node.python.parent}:/usr/bin:/bin"}
    node.run(f"sleep 0.3; rm -r {tmp_path}/venv; printf made > ~/out", outputs={"out": "~/out"}, env=env)
    assert node.store.get(node.url("out")) == b"made"


def test_a_job_on_a_restarted_cluster_finds_what_the_stopped_one_had_written(make, tmp_path, monkeypatch):
    own = make(["sky_workdir/train.py", "later"], keeps_all=True)
    for name in ("ckpt", "later"):
        (own / name).unlink(missing_ok=True)
        (own / name).write_text("from the job")
    (real := tmp_path / "real/later").write_text("since the restart")
    os.utime(real, (0, (own / "later").stat().st_ctime + 60))
    for start, kept in [(None, False), (["another", "boot"], False), ([socket.gethostname(), "boot"], True)]:
        if start:
            monkeypatch.setattr("airflow_sky.remote.home._this_start", lambda start=start: start)
        OwnHome(own.with_name("next")).give_up_abandoned(pytest.fail)
        assert ((tmp_path / "real/ckpt").exists(), own.exists()) == (kept, not kept)
    assert real.read_text() == "since the restart"


@pytest.mark.parametrize("shared", [False, True])
def test_a_program_may_empty_the_temporary_folder_and_the_cache(node, shared):
    home = node.home_with({"sky_workdir/train.py": "", ".cache/pip/x": ""})
    node.run("rm -rf $TMPDIR/* ~/.cache/*; printf made > ~/out", outputs={"out": "~/out"}, home=home, shared=shared)
    assert node.store.get(node.url("out")) == b"made"


def test_a_repository_stays_in_step_with_its_history(node):
    home, git = node.home_with({"repo/a.py": "1", "repo/b.py": "1"}), "git -c user.name=a -c user.email=a@b.example"
    subprocess.run(f"git init -q; git add .; {git} commit -qm first", shell=True, cwd=home / "repo", check=True)
    run = f"cd ~/repo; git status --short; git mv b.py c.py; {git} commit -qm second; touch ~/out"
    assert node.printed(run, outputs={"out": "~/out"}, home=home, shared=True) == []
    state = subprocess.check_output("git status --short; git log --format=%s; ls", shell=True, cwd=home / "repo")
    assert state.split() == [b"second", b"first", b"a.py", b"c.py"]


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Make a job's home in this process, from the names of the real home's files."""

    def make(names, keeps_all=False):
        for name in names:
            (tmp_path / "real" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "real" / name).touch()
        monkeypatch.setenv("HOME", str(tmp_path / "real"))
        (own := tmp_path / "own").mkdir()
        OwnHome(own).make([own / "in"], [], workdir=own / "sky_workdir", run=b"", keeps_all=keeps_all)
        return own

    return make


def test_environments_and_datasets_are_one_link_each_and_are_not_read_through(make, monkeypatch):
    class Counted:
        def __init__(self, path):
            self.listing = scandir(path)

        def __enter__(self):
            return (read.append(it) or it for it in self.listing)

        def __exit__(self, *error):
            self.listing.close()

    scandir, read = os.scandir, []
    monkeypatch.setattr(os, "scandir", Counted)
    monkeypatch.setattr("airflow_sky.remote.scripts._MOST_NAMES", 100)
    bulk = {
        "venv": ["pyvenv.cfg", *(f"lib/{it}.py" for it in range(500))],
        "sky_workdir/.venv": ["pyvenv.cfg", *(f"lib/{it}.py" for it in range(500))],
        "sky_workdir/flat": [f"{it}.jpg" for it in range(500)],
        "repo/classes": [f"{it // 20}/{it}.jpg" for it in range(500)],
    }
    own = make(["repo/src/lib/a.py", *(f"{folder}/{it}" for folder, names in bulk.items() for it in names)])
    assert ([it for it in bulk if not (own / it).is_symlink()], len(read) < 400) == ([], True)
    assert (own / "repo/src/lib/a.py").resolve() == own / "repo/src/lib/a.py"


def test_a_script_that_cannot_have_a_hard_link_is_copied(make, monkeypatch, tmp_path):
    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    own = make(["sky_workdir/a.py", "sky_workdir/b.py"])
    assert (own / "sky_workdir/a.py").resolve() == own / "sky_workdir/a.py"
    (own / "sky_workdir/b.py").write_text("edited")
    OwnHome(own).give_up(pytest.fail)
    assert ((tmp_path / "real/sky_workdir/b.py").read_text(), own.exists()) == ("edited", False)
