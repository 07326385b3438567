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
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70


def upload(folder, task=None, **options):
    """The files of a task's upload, and its warnings."""
    log = Recorder()
    spec = find_spec(options.pop("yaml_file", None), task, Overrides(**options), log, folder=folder)
    packed = bundle.Bundle(spec.sources)
    paths, log.lines[:] = packed.paths(), [*log.lines, *packed.warnings]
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


def test_a_private_key_or_the_workers_credentials_get_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    files = {"home/.ssh/id_rsa": KEY, "home/.aws/config": "", "w/deploy": KEY, "w/ca.pem": KEY.replace("PRIVATE", "A")}
    write(tmp_path, files | {"w/sa.json": repr(KEY)})
    said = upload(tmp_path, {"workdir": "w", "file_mounts": {"/k": "~/.ssh/id_rsa", "/a": "~/.aws"}})[1].splitlines()
    assert f"looks like a private key: {tmp_path}/w/deploy, {tmp_path}/w/sa.json. List it" in said[0]
    assert ["the Airflow worker's own credentials" in line for line in said] == [False, True, True]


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
