"""Which files are uploaded, what is refused, and what gets a warning."""

import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from airflow_sky.cli import main
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.launch.source import find_spec
from airflow_sky.spec import bundle
from airflow_sky.spec.load import Overrides
from tests.support.functions import write
from tests.support.virtual_time import Recorder

TREE = ["a.py", "a.log", ".env", "data/x.log", "data/.keep", "data/deep/a.py", ".git2/a.log", "src/data", "src/[1].txt"]


def upload(folder, task=None, **options):
    """The files of a task's upload, and its warnings."""
    log = Recorder()
    spec = find_spec(options.pop("yaml_file", None), task, Overrides(**options), log, folder=folder)
    paths = bundle.Bundle(spec.sources).paths()
    return sorted(path.removeprefix(f"{folder}/") for path in paths), log.text


def kept(folder, rules, names=TREE):
    write(folder, dict.fromkeys(names, "") | {".skyignore": rules})
    return upload(folder, {"workdir": "."})[0]


def test_a_bang_brings_a_file_back_and_a_wildcard_matches_dot_names(tmp_path):
    names = ["model.json", "other.json", ".env", ".certs/a.pem"]
    assert kept(tmp_path, "*.json\n!model.json\n*.env\n*.pem\n", names) == ["model.json"]


@pytest.mark.parametrize(
    ("rule", "name"),
    [("a/b", "src/a/b"), ("  a", "a"), ("./a", "x/a"), ("a/**/", "a/b"), ("!a", "!a"), ("a\\b", "a\\b"), ("[a", "[a")],
)
def test_what_only_skypilots_rules_leave_out_stays_out(tmp_path, rule, name):
    assert kept(tmp_path, rule, [name, "other"]) == ["other"]


PARTS = st.sampled_from(["*", "**", "*.log", ".*", "data", "deep", "a.??", "src", "\\[1].txt", ".git2", "[!a]*"])
LINES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["/", "/**/", "!", "!/"]),
    st.lists(PARTS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "/"]),
).filter(lambda line: line.startswith("!") or not line.endswith("**/"))


@seed(17)
@settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(lines=st.lists(LINES, max_size=4))
def test_otherwise_the_rules_are_gits(tmp_path, lines):
    ours = kept(tmp_path / "tree", "\n".join(lines))
    git = ["git", f"--git-dir={tmp_path}/git", f"--work-tree={tmp_path}/tree"]
    if not (tmp_path / "git").exists():
        subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output([*git, "ls-files", "-o", "-X", tmp_path / "tree/.skyignore"], text=True).split()
    assert ours == sorted(set(listed) - {".skyignore"})


GIT_LINES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "", "/", "**/", "!", "!/", " ", "./", "#"]),
    st.lists(PARTS, min_size=1, max_size=2).map("/".join),
    st.sampled_from(["", "/", " ", "\r"]),
)


@seed(18)
@settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(rules=st.fixed_dictionaries({it: st.lists(GIT_LINES, max_size=3) for it in (".", "data", "data/deep")}))
def test_outside_a_checkout_each_gitignore_counts_as_it_would_in_one(tmp_path, rules):
    write(tree := tmp_path / "tree", dict.fromkeys([*TREE, "src/data2/deep/a.py"], ""))
    write(tree, {f"{folder}/.gitignore": "\n".join([*lines, "!/a.py"]).encode() for folder, lines in rules.items()})
    git = ["git", f"--git-dir={tmp_path}/git", f"--work-tree={tree}"]
    if not (tmp_path / "git").exists():
        subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output([*git, "ls-files", "-o", "--exclude-per-directory=.gitignore"], text=True).split()
    assert upload(tree, {"workdir": "."})[0] == sorted(listed)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_gitignore_counts_as_windows_saves_it(tmp_path, encoding):
    write(tmp_path, {".gitignore": ".env\r\n# clé\r\n*.log\r\n".encode(encoding), ".env": "", "a.log": "", "a.py": ""})
    assert upload(tmp_path, {"workdir": "."})[0] == [".gitignore", "a.py"]


@pytest.mark.parametrize("git", ["is installed", "is missing"])
def test_the_gitignore_above_a_workdir_counts_in_git_syncs_worktree(tmp_path, monkeypatch, git):
    files = {".git": "gitdir: /absent/.git/worktrees/abc", ".gitignore": ".env\n/dags/code/out", "dags/code/a.py": ""}
    write(tmp_path / ".worktrees/abc", files | {"dags/code/.env": "", "dags/code/out": "", "dags/code/in/out": ""})
    write(tmp_path, {".gitignore": "*.py"})  # of no concern to the repository
    (tmp_path / "repo").symlink_to(".worktrees/abc")
    if git == "is missing":
        monkeypatch.setenv("PATH", "")
    assert upload(tmp_path / "repo/dags", {"workdir": "code"})[0] == ["code/a.py", "code/in/out"]


def test_a_checkout_inside_an_upload_has_its_own_rules(tmp_path):
    write(
        tmp_path,
        {"lib/.gitignore": "*.env", "lib/a.env": "", "lib/tracked.env": "", "lib/new/b.env": "", "lib/new/c": ""},
    )
    subprocess.run("git init -q && git add -f tracked.env", shell=True, cwd=tmp_path / "lib", check=True)
    for _ in ("outside another", "inside another"):
        found = [it for it in upload(tmp_path, {"workdir": "."})[0] if ".git" not in it]
        assert found == ["lib/new/c", "lib/tracked.env"]
        subprocess.run(["git", "init", "-q", tmp_path], check=True)


def test_an_ignored_folder_that_is_asked_for_is_never_sent_empty(tmp_path):
    write(tmp_path, {".gitignore": "data/", "data/a": "", "models/.gitignore": "*", "models/a": ""})
    assert upload(tmp_path, {"file_mounts": {"/a": "data"}})[0] == ["data/a"]
    with pytest.raises(SkyConfigError, match=r"ignore all of .*models\. To upload it, add an empty \.skyignore"):
        upload(tmp_path, {"file_mounts": {"/a": "models"}})
    (tmp_path / "models/.skyignore").touch()
    assert "models/a" in upload(tmp_path, {"file_mounts": {"/a": "models"}})[0]


def test_the_gitignore_at_the_top_of_a_zipped_dag_counts(tmp_path):
    write(tmp_path / "dags", {".gitignore": ".env", "code/.env": "", "code/a.py": ""})
    zipped = shutil.make_archive(tmp_path / "dags", "zip", tmp_path / "dags")
    assert upload(zipped, {"workdir": "code"})[0] == ["code/a.py"]


@pytest.mark.timeout(60)
def test_many_double_stars_in_a_deep_tree_end(tmp_path):
    deep = "a/" * 200
    assert kept(tmp_path, "**/a/" * 30 + "b", [f"{deep}b", f"{deep}c"]) == [f"{deep}c"]


@pytest.mark.timeout(60)
def test_what_is_past_a_limit_is_refused(tmp_path, monkeypatch):
    def refused(cause):
        with pytest.raises(SkyConfigError, match=cause):
            upload(tmp_path, {"workdir": "."})

    os.mkfifo(rules := tmp_path / ".skyignore")
    refused("is no plain file")
    rules.unlink()
    rules.touch()
    os.truncate(rules, 3_000_000_000)
    refused("is over 5,000,000 bytes")
    rules.write_text("a\n" * 10_001)
    refused("limit of 10,000 patterns")
    rules.write_text("b")
    subprocess.run(["mkdir", "-p", "a/" * 1100], cwd=tmp_path, check=True)
    try:
        refused("limit of 500 levels")
    finally:
        subprocess.run(["rm", "-r", tmp_path / "a"], check=True)
    monkeypatch.setattr(bundle, "MOST_FILES", 4)
    assert len(kept(tmp_path, "", ["a/1", "c/2", "d/3"])) == 3  # folders do not count as files
    (tmp_path / "one more").touch()
    refused("4 files")


@pytest.mark.parametrize("run", ["python src/train.py --a=1", "python -m src.train", "pip install -e . && train"])
def test_a_file_that_was_written_for_the_repositorys_root_gets_a_warning(tmp_path, run):
    write(tmp_path, {"jobs/fit.yaml": f"workdir: .\nrun: {run}", "src/train.py": "", "pyproject.toml": ""})
    assert f"not in its workdir {tmp_path}/jobs, but in {tmp_path}." in upload(tmp_path, yaml_file="jobs/fit.yaml")[1]
    assert upload(tmp_path, yaml_file="jobs/fit.yaml", workdir=".") == (
        ["jobs/fit.yaml", "pyproject.toml", "src/train.py"],
        "",
    )


def test_a_workdir_and_a_mount_of_the_same_text_each_have_their_own_start(tmp_path):
    write(tmp_path, {"jobs/fit.yaml": "file_mounts: {/a: src}", "src/top": "", "jobs/src/beside": ""})
    spec = find_spec("jobs/fit.yaml", None, Overrides(workdir="src"), Recorder(), folder=tmp_path)
    [task], paths = spec.tasks, {source.name: source.path for source in spec.sources}
    found = [paths[task["file_mounts_mapping"][it]] for it in (task["workdir"], task["file_mounts"]["/a"])]
    assert found == [tmp_path / "src", tmp_path / "jobs/src"]


def test_a_zipped_dag_uploads_what_its_folder_would(tmp_path):
    files = {"fit.yaml": "workdir: .\nfile_mounts: {/a: data/a}", "data/a": "1", "b.log": "", ".skyignore": "*.log"}
    write(tmp_path / "dags", files)
    zipped = shutil.make_archive(tmp_path / "dags", "zip", tmp_path / "dags")
    one, other = (find_spec("fit.yaml", None, Overrides(), Recorder(), folder=it) for it in (tmp_path / "dags", zipped))
    assert bundle.Bundle(one.sources).contents == bundle.Bundle(other.sources).contents
    with pytest.raises(SkyConfigError, match=r"absent\.yaml cannot be read: the zip has no such file"):
        upload(zipped, yaml_file="absent.yaml")
    with pytest.raises(SkyConfigError, match="does not hold absent"):
        upload(zipped, {"workdir": "absent"})


def test_render_lists_the_upload(tmp_path, capsys):
    write(tmp_path, {"t.yaml": "workdir: src", "src/a": "12345", "src/b/c": "", "src/d": "", "src/.skyignore": "d"})
    assert main(["render", str(tmp_path / "t.yaml"), "--files"]) == 0
    said = capsys.readouterr()
    assert said.out == f"{tmp_path}/src/a\n{tmp_path}/src/b/c\n"
    assert said.err == f"It would upload {tmp_path}/src (2 files, 0.0 kB).\n"
