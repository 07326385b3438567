"""SkyPilot's own parser makes the same of what we send as of the original with the same overrides."""

import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from airflow_sky.sandbox.environment import ensure_environment
from airflow_sky.spec import warnings
from airflow_sky.spec.ignore import ignore_rules
from airflow_sky.spec.load import Overrides, load_spec
from tests.support.skypilots_parser import Parser

FIXTURES = sorted((Path(__file__).parents[1] / "fixtures/tasks").glob("*.yaml"))
FLAGS = [
    {},
    {"gpus": "T4:2", "use_spot": False},
    {"infra": "azure/eastus", "cpus": "none", "disk_size": 100},
    {"infra": "*", "gpus": "none", "priority": "urgent"},
    {"zone": "none", "memory": "32+", "priority": "5", "ports": ["9000"]},
]
EXPLORE = settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    parser = Parser(ensure_environment(print), tmp_path_factory.mktemp("parser"))
    yield parser
    parser.close()


def compare(parser, text, envs=None, secrets=None, flags=None, num_nodes=None):
    theirs = parser.ask(text=text, envs=envs, secrets=secrets, flags=flags, num_nodes=num_nodes)
    assert "error" not in theirs, theirs
    spec = load_spec(text.encode(), Overrides(envs or {}, secrets or {}, flags or {}, num_nodes), base_dir=Path("/"))
    assert parser.ask(text=spec.to_yaml("job", {})) == theirs


@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_fixtures(parser, path, flags):
    extra = {"envs": {"BUCKET": "other", "TEAM": "007"}, "secrets": {"HELD_BY_THE_SERVER": "x"}, "num_nodes": 3}
    compare(parser, path.read_text(), flags=flags, **(extra if flags else {}))


TRICKY = ["0:20:00", "1:20", "Y", "no", "007", "0x1F", "1e-5", "2026-01-31", "null", "~", "", " a ", "a: b", "# c", "="]
TEXT = (
    st.sampled_from(TRICKY)
    | st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
    | st.text(" \t\r\n\x85a")
)
NAMES = st.sampled_from(["A", "B_2", "Y", "ON"])
VALUES = TEXT | st.integers() | st.floats() | st.booleans() | st.dates()
CANDIDATE = st.fixed_dictionaries(
    {},
    optional={
        "infra": st.sampled_from(["aws", "gcp/us-west1", "aws/*/us-east-1a", "k8s/a/b", "ssh/rack"]),
        "accelerators": st.sampled_from(["L4", "A100:8", {"V100": 2}]),
        "use_spot": st.booleans(),
        "cpus": st.sampled_from([4, "2+"]),
    },
)
CHOICE = st.builds(
    lambda base, kind, choices: {**base, kind: choices},
    CANDIDATE,
    st.sampled_from(["any_of", "ordered"]),
    st.lists(CANDIDATE, min_size=1, max_size=3),
)
TASK = st.fixed_dictionaries(
    {"run": TEXT, "envs": st.dictionaries(NAMES, VALUES).map(lambda envs: {**envs, "BUCKET": "data"})},
    optional={
        "setup": TEXT,
        "secrets": st.dictionaries(st.sampled_from(["KEY", "OFF"]), VALUES | st.none()),
        "resources": CANDIDATE | CHOICE,
        "file_mounts": st.dictionaries(
            st.sampled_from(["/a", "/b/$BUCKET"]),
            st.sampled_from(["s3://$BUCKET/x", "gs://${BUCKET}_2/$UNSET", "./$BUCKET", {"name": "b-$BUCKET"}]),
        ),
    },
)


@seed(5)
@EXPLORE
@given(
    tasks=st.lists(TASK, min_size=1, max_size=3),
    header=st.sampled_from([None, {"name": "n"}, {"name": "n", "execution": "parallel", "primary_tasks": ["t0"]}]),
    envs=st.dictionaries(NAMES, TEXT),
    bucket=st.sampled_from([{}, {"BUCKET": "other"}]),
    secrets=st.dictionaries(st.sampled_from(["KEY", "NEW"]), TEXT),
    flags=st.sampled_from([*FLAGS, {"region": "*"}, {"cloud": "aws", "region": "us-west-2", "zone": "*"}]),
    flow=st.booleans(),
)
def test_random_specs(parser, tasks, header, envs, bucket, secrets, flags, flow):
    documents = [{"name": f"t{index}", **task} for index, task in enumerate(tasks)]
    text = yaml.safe_dump_all([header, *documents] if header else documents, default_flow_style=flow, sort_keys=False)
    compare(parser, text, {**envs, **bucket} or None, secrets or None, flags)


TREE = ["a.py", "a.log", ".env", "data/x.log", "data/.keep", "data/deep/a.py", ".git2/a.log", "src/data", "src/[1].txt"]


def plant(folder):
    for name in TREE:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def compare_kept(parser, folder, names=TREE, may_leave_out_more=False):
    def kept(is_ignored):
        paths = [Path(name).parts for name in names]
        return [it for it in paths if not any(is_ignored(it[:n], n < len(it)) for n in range(1, len(it) + 1))]

    theirs = {Path(name).parts for name in parser.ask(folder=str(folder))}
    ours, skypilots = kept(ignore_rules(folder)), kept(lambda path, is_dir: path in theirs)
    assert set(ours) <= set(skypilots) if may_leave_out_more else ours == skypilots
    return {"/".join(path) for path in ours}


PARTS = st.sampled_from(
    ["*", "**", "*.log", ".*", "data", "deep", "a.??", "src", "[[]1].txt", ".git2", "a\\.py", "[^d]*", "#"]
)
LINES = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "/", " ", "./"]),
    st.lists(PARTS, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "/"]),
)


@seed(5)
@EXPLORE
@given(lines=st.lists(LINES, max_size=2))
def test_what_skypilot_leaves_out_by_a_skyignore_stays_out(parser, tmp_path, lines):
    (plant(tmp_path) / ".skyignore").write_text("\n".join(lines))
    compare_kept(parser, tmp_path, may_leave_out_more=True)


def test_the_known_keys_are_skypilots(parser):
    ours = warnings.TASK_KEYS, set(warnings.RESOURCE_KEYS) - {"gpus"}, warnings.STORAGE_KEYS
    for known, theirs in zip(ours, parser.ask(keys=True), strict=True):
        assert set(known) == {key for key in theirs if not key.startswith("_")}
    for section, known in warnings.SECTION_KEYS.items():
        assert set(known) == set(parser.ask(section=section)), section


def test_gits_ignore_rules(parser, tmp_path):
    def git(folder, *arguments):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "protocol.file.allow=always"]
        subprocess.run(["git", *settings, "-C", folder, *arguments], check=True, capture_output=True)

    library, project = plant(tmp_path / "library"), plant(tmp_path / "project")
    for folder, rules in ((library, ".env"), (project, "*.log\n!/a.log\ndeep/\n/src")):
        (folder / ".gitignore").write_text(rules)
    outside_a_checkout = compare_kept(parser, project, may_leave_out_more=True)
    for folder in (library, project):
        git(folder, "init")
        git(folder, "add", ".")
        git(folder, "commit", "-m", "first")
    git(project, "submodule", "add", library, "lib")
    (project / "lib/.env").touch()
    kept = compare_kept(parser, project, [*TREE, "lib/.env", "lib/data/x.log"])
    assert kept == {"a.py", "a.log", ".env", "data/.keep", "lib/data/x.log"} == {*outside_a_checkout, "lib/data/x.log"}
    assert compare_kept(parser, project / "data", ["x.log", ".keep"]) == {".keep"}
    assert compare_kept(parser, project / "src", ["data"]) == {"data"}
