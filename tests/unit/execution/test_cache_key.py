"""Every part of a job counts in its cache key, and nothing else does."""

import copy
import json
import random
import shutil

import pytest
from airflow.sdk import DAG
from airflow.sdk import task as decorate

from airflow_sky.execution.planning import owner_of
from airflow_sky.execution.task_store import TaskStore
from airflow_sky.operators import SkyJobOperator
from airflow_sky.spec.fingerprint import differences, key_of
from tests.support.tasks import context
from tests.support.virtual_time import Recorder


@pytest.fixture(autouse=True)
def _store(connect, tmp_path):
    connect("skypilot_default", conn_type="skypilot", host="127.0.0.1:1", extra={"store": f"file://{tmp_path}"})


def parts_of(task, **where):
    found, log = context(**where), Recorder()
    plan = log(task)._with_files(task._plan(found), owner_of(found))
    return TaskStore(owner_of(found), log, lambda: None).with_cache_key(plan).cache_parts


def job(**options):
    return SkyJobOperator(task_id="task", dag=DAG("dag"), **{"cache": "v1"} | copy.deepcopy(options))


def word(chance):
    return "".join(chance.choices("ab1 é\n'", k=chance.randint(0, 4))) + chance.choice("xyz")


def random_job(chance, folder):
    for name in ("work/a", "work/deep/b", "mounted", "input/a", "input/deep/b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(word(chance))

    def stage():
        task = {key: word(chance) for key in ("name", "setup", "run")}
        return task | {"envs": {"A": word(chance)}, "resources": {"labels": {"team": word(chance)}}}

    stages = [stage() for _ in range(chance.randint(1, 3))]
    chance.choice(stages).update(workdir="work", file_mounts={"~/m": "mounted", "~/b": "s3://bucket/x"})
    options = {"spec": stages, "base_dir": folder, "cache": word(chance), "envs": {"B": word(chance)}}
    return options | {"outputs": {"model": "~/out"}, "inputs": {"~/in": f"file://{folder}/input"}}


def texts(value, trail=()):
    if isinstance(value, str):
        yield trail
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from texts(item, (*trail, key))


def changes(options):
    """Yield the options with each text changed in turn, and then with each other kind of change."""
    for *trail, last in texts(options):
        if last not in ("workdir", "~/m", "~/in"):  # these count by their content
            holder = changed = copy.deepcopy(options)
            for key in trail:
                holder = holder[key]
            holder[last] += "x"
            yield changed
    for more in ({"num_jobs": 1}, {"num_jobs": 2}, {"num_nodes": 2}, {"sky_pool": "p"}, {"logs": "off"}):
        yield options | more
    yield options | {"expect_result": True}
    yield options | {"sky_resources": {"accelerators": "L4"}}
    yield options | {"envs": {"C": options["envs"]["B"]}}
    yield options | {"secrets": {"TOKEN": "a-long-secret"}}
    yield options | {"outputs": {"other": "~/out"}}
    yield options | {"inputs": {"~/other": options["inputs"]["~/in"]}}
    yield options | {"inputs": {"~/in": [options["inputs"]["~/in"]]}}
    yield options | {"spec": [*options["spec"], {"run": "x"}]}


@pytest.mark.parametrize("seed", range(8))
def test_a_change_to_any_part_changes_the_key(seed, tmp_path):
    chance = random.Random(seed)
    options = random_job(chance, tmp_path)
    keys = [key_of(parts_of(job(**options)))]
    assert key_of(parts_of(job(**options, retries=2, deferrable=True), run_id="other", try_number=3)) == keys[0]
    keys += [key_of(parts_of(job(**changed))) for changed in changes(options)]
    for path in chance.sample(files := sorted(it for it in tmp_path.rglob("*") if it.is_file()), len(files)):
        path.write_text(path.read_text() + "x")
        keys.append(key_of(parts_of(job(**options))))
        if path.name != "mounted":
            path.rename(f"{path}-renamed")
            keys.append(key_of(parts_of(job(**options))))
    assert len(set(keys)) == len(keys) > 30


def test_a_functions_source_arguments_and_requirements_count():
    def parts(function, *args, **options):
        return parts_of(decorate.sky(task_id="task", dag=DAG("dag"), cache="v1", **options)(function)(*args).operator)

    def train(rate):
        return rate

    first, base = train, parts(train, 1)

    def train(rate):
        return rate

    assert parts(train, 1) == base  # its line does not count

    def train(rate):
        return -rate

    others = parts(train, 1), parts(first, 1.0), parts(first, True), parts(first, 1, requirements=["numpy"])
    assert [len(differences(base, other)) for other in others] == [1] * 4


def test_the_place_of_a_checkout_does_not_count(tmp_path):
    (tmp_path / "first").mkdir()
    (tmp_path / "first/code.py").write_text("pass")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    first, second = (parts_of(job(spec={"workdir": str(tmp_path / it), "run": "x"})) for it in ("first", "second"))
    assert first == second


def test_no_secret_counts_and_what_cannot_be_hashed_is_named():
    def task(secret):
        spec = {
            "resources": {"any_of": [{"image_id": "docker:torch:latest"}, {"image_id": "docker:a@sha256:00"}]},
            "workdir": {"url": "https://git.example.com/repo", "ref": "main"},
            "file_mounts": {"/data": "s3://lake/raw"},
            "run": "echo $AIRFLOW_CTX_LOGICAL_DATE",
        }
        return job(spec=spec, secrets={"KEY": secret}, envs={"URL": f"https://me:{secret}@db"}, sky_pool="gpus")

    first = task("first-password")
    assert parts_of(first) == parts_of(task("other-password"))
    [warning] = [line for line in first.log.lines if "cannot see" in line]
    named = "the bucket mounted at /data, the git branch or tag main, the image docker:torch:latest, the variable "
    assert f"{named}AIRFLOW_CTX_LOGICAL_DATE, the secret in env URL, what is installed on pool gpus." in warning
    assert "password" not in json.dumps(parts_of(first)) + warning
