"""Every part of a job counts in its cache key, and nothing else does."""

import copy
import json
import random
import shutil

import pytest
from airflow.sdk import DAG
from airflow.sdk import task as decorate

from airflow_sky.airflow_api.kill import KillSwitch
from airflow_sky.cache.task_cache import TaskCache
from airflow_sky.client.registry import image_digest
from airflow_sky.content.description import pin
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator
from airflow_sky.spec.fingerprint import differences, key_of
from airflow_sky.store.task_store import TaskStore
from tests.support.stores import s3_server
from tests.support.tasks import context, planned
from tests.support.virtual_time import Recorder


@pytest.fixture(autouse=True)
def _store(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_FIRST", "first-password")
    monkeypatch.setenv("AIRFLOW_VAR_SECOND", "second-password")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setattr("airflow_sky.content.lookup._BUCKET_PATIENCE", 0)
    monkeypatch.setattr(image_digest.retry, "sleep", lambda seconds: None)
    for name in ("skypilot_default", "other"):
        connect(name, conn_type="skypilot", host="127.0.0.1:1", extra={"store": f"file://{tmp_path}"})


def keyed(task, **where):
    found, log = context(**where), Recorder()
    plan, owner = planned(log(task), found), task._task_context(found).owner()
    return TaskCache(task._connector(), TaskStore(KillSwitch(), log), owner, False, list, log).with_key(pin(plan))


def parts_of(task, **where):
    return keyed(task, **where).cache_key.parts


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
    options["ignore_changes"] = frozenset(["~/b", "p"])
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
    for more in ({"num_jobs": 1}, {"num_jobs": 2}, {"num_nodes": 2}, {"logs": "off"}):
        yield options | more
    for more in ({"sky_conn_id": "other"}, {"workspace": "w"}, {"user_id": "u"}, {"sky_config": {"a": 1}}):
        yield options | more
    yield options | {"expect_result": True}
    yield options | {"sky_resources": {"accelerators": "L4"}}
    yield options | {"envs": {"C": options["envs"]["B"]}}
    for first, second in (("A", "B"), ("B", "A")):
        yield options | {
            "secrets": {f"KEY_{first}": "{{ var.value.first }}", f"KEY_{second}": "{{ var.value.second }}"}
        }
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


def test_the_deployment_and_what_its_connections_lead_to_count(connect, tmp_path, monkeypatch):
    def key(host="127.0.0.1:1", endpoint="http://127.0.0.1:2", password="a-first-key", **extra):
        connect("skypilot_default", conn_type="skypilot", host=host, extra={"store": f"file://{tmp_path}", **extra})
        connect("aws", conn_type="aws", login="an-access-key", password=password, extra={"endpoint_url": endpoint})
        return key_of(parts_of(job(spec="run: a", credentials={"aws": "aws"})))

    keys = [key(), key(host="127.0.0.1:3"), key(endpoint="http://127.0.0.1:3"), key(sky_config={"a": 1})]
    assert key(password="a-rotated-key") == keys[0]
    monkeypatch.setenv("AIRFLOW__SKYPILOT__DEPLOYMENT", "staging")
    assert len({*keys, key()}) == 5


def test_a_secrets_value_is_in_no_part(monkeypatch):
    options = {"spec": "run: a", "secrets": {"KEY": "{{ var.value.first }}"}, "ignore_changes": ["URL"]}
    first = parts_of(job(**options, envs={"URL": "https://me:first-password@db"}))
    monkeypatch.setenv("AIRFLOW_VAR_FIRST", "rotated-password")
    assert parts_of(job(**options, envs={"URL": "https://me:rotated-password@db"})) == first
    assert "password" not in json.dumps(first)


POD = {"spec": {"containers": [{"image": "127.0.0.1:1/side"}], "volumes": [{"name": "shm", "emptyDir": {}}]}}
NFS = {"kubernetes.pod_config.spec.volumes": [{"name": "nfs", "nfs": {}}]}
FIRST = {"secrets": {"A": "{{ var.value.first }}"}}


@pytest.mark.parametrize(
    ("kind", "name", "spec", "options"),
    [
        ("the volume", "/data", {"volumes": {"/data": "lake", "/tmp": {"size": "1Gi"}}}, {}),
        ("the bucket mounted at", "/data", {"file_mounts": {"/data": {"name": "lake"}}}, {}),
        ("the bucket copied to", "/data", {"file_mounts": {"/data": "https://127.0.0.1:1/a.csv"}}, {}),
        ("the bucket copied to", "/data", {"file_mounts": {"/data": "s3://lake/no-rights"}}, {}),
        ("the bucket copied to", "/data", {"file_mounts": {"/data": "s3://lake/$OF_THE_SERVER"}}, {}),
        ("the git", "workdir", {"workdir": {"url": "https://127.0.0.1:1/repo", "ref": "main"}}, {}),
        ("the image", "docker:127.0.0.1:1/a", {"resources": {"image_id": "docker:127.0.0.1:1/a"}}, {}),
        ("the image", "skypilot:gpu", {"resources": {"any_of": [{"image_id": "skypilot:gpu"}]}}, {}),
        ("the image", "127.0.0.1:1/side", {"config": {"kubernetes": {"pod_config": POD}}}, {}),
        ("the volume", "nfs", {}, {"sky_config": NFS}),
        ("input", "~/in", {}, {"inputs": {"~/in": "file:///their-volume/data"}}),
        ("the secret in", "KEY", {}, {"secrets": {"KEY": "written-out-password"}}),
        ("the secret in", "URL", {"envs": {"URL": "//me:first-password@db"}}, FIRST),
    ],
)
def test_what_cannot_be_seen_leaves_the_job_without_a_key_unless_it_is_named(kind, name, spec, options):
    task = job(spec={"run": "a", **spec}, **options)
    plan = keyed(task)
    [warning] = [line for line in task.log.lines if "cannot see" in line]
    assert (plan.cache_key, "AIRFLOW_CTX_DAG_RUN_ID" in plan.spec.tasks[0]["envs"]) == (None, True)
    assert (f"change in {kind} {name} (" in warning, "password" in warning) == (True, False)
    assert warning.endswith(f'pass ignore_changes=["{name}"].')
    assert keyed(job(spec={"run": "a", **spec}, **options, ignore_changes=[name])).cache_key


def test_a_bucket_with_too_many_files_is_not_listed_to_its_end(monkeypatch):
    monkeypatch.setattr("airflow_sky.content.lookup._MOST_MOUNTED", 2)
    with s3_server() as bucket:
        for name, value in (bucket.env | {"AWS_ENDPOINT_URL": bucket.endpoint}).items():
            monkeypatch.setenv(name, value)
        keys = []
        for name in "abcd":
            bucket.put(f"{bucket.url}/many/{name}", b"")
            keys.append(keyed(task := job(spec={"run": "a", "file_mounts": {"/data": f"{bucket.url}/many"}})).cache_key)
    assert (list(map(bool, keys)), "over 2 files" in str(task.log.lines)) == ([True, True, False, False], True)


@pytest.mark.parametrize(
    ("url", "is_fixed"),
    [("git+https://h/a@main", False), ("https://h/main.zip", False), (f"git+https://h/a@{'0' * 40}", True)],
)
def test_a_requirement_that_can_move_cannot_be_seen(url, is_fixed):
    def key(**options):
        @decorate.sky(task_id="task", dag=DAG("dag"), cache="v1", requirements=["numpy", f"a @ {url}"], **options)
        def function():
            pass

        return keyed(function().operator).cache_key

    assert (bool(key()), bool(key(ignore_changes=[url]))) == (is_fixed, True)


def test_a_function_gets_the_variables_of_its_run_that_its_files_mention(tmp_path):
    (tmp_path / "etl.sh").write_text("load /data/$AIRFLOW_CTX_DAG_RUN_ID")
    (dag := DAG("dag")).fileloc = str(tmp_path / "dag.py")

    @decorate.sky(task_id="task", dag=dag, cache="v1", include=["etl.sh"])
    def function():
        pass

    task = function().operator
    assert differences(*(parts_of(task, run_id=it) for it in "ab")) == ["env AIRFLOW_CTX_DAG_RUN_ID"]


def test_a_name_that_cannot_move_needs_no_lookup():
    images = [{"image_id": "docker:127.0.0.1:1/a@sha256:00"}, {"image_id": {"us-east-1": "ami-0abc"}}]
    workdir = {"url": "https://127.0.0.1:1/repo", "ref": "a" * 40}
    assert keyed(job(spec={"run": "a", "resources": {"any_of": images}, "workdir": workdir})).cache_key


def test_only_a_cluster_that_others_can_have_used_is_unseen():
    def key(**options):
        return keyed(
            SkyClusterJobOperator(task_id="task", dag=DAG("dag"), spec="run: a", cache="v1", **options)
        ).cache_key

    assert [bool(key(**it)) for it in ({}, {"down": False}, {"cluster": "warm"})] == [True, True, False]
    assert key(cluster="a", ignore_changes=["a"]).parts != key(cluster="b", ignore_changes=["b"]).parts


def run_variables(plan):
    return {name: value for name, value in plan.spec.tasks[0]["envs"].items() if name in plan.spec.run_envs}


@pytest.mark.parametrize("where", ["run", "a file", "the seam of two blocks", "by its start"])
def test_a_job_gets_only_the_run_variables_that_are_in_its_key(where, tmp_path):
    name = "AIRFLOW_CTX_DAG_R" if where == "by its start" else "AIRFLOW_CTX_DAG_RUN_ID"
    (tmp_path / "code").mkdir()
    padding = " " * (2**20 - 8) * where.startswith("the seam")
    (tmp_path / "code/etl.py").write_text("" if where == "run" else f"{padding}{name}")
    options = {"spec": {"workdir": "code", "run": f"echo ${name}" if where == "run" else "a"}, "base_dir": tmp_path}
    first, second = (keyed(job(**options), run_id=it) for it in ("monday", "tuesday"))
    assert set(run_variables(first)) == {"AIRFLOW_CTX_DAG_RUN_ID", "AIRFLOW_SKY_EXECUTION_ID"}
    assert differences(first.cache_key.parts, second.cache_key.parts) == ["env AIRFLOW_CTX_DAG_RUN_ID"]


def test_an_execution_id_is_the_keys_own_unless_it_is_read_or_named():
    def ids_and_keys(run, **options):
        plans = [keyed(job(spec={"run": run}, **options), run_id=it) for it in ("monday", "tuesday")]
        ids = {run_variables(it)["AIRFLOW_SKY_EXECUTION_ID"] for it in plans}
        return ids, {key_of(it.cache_key.parts) for it in plans}

    reads, named = "echo $AIRFLOW_SKY_EXECUTION_ID", {"ignore_changes": ["AIRFLOW_SKY_EXECUTION_ID"]}
    found = ids_and_keys("a"), ids_and_keys(reads), ids_and_keys(reads, **named)
    assert [(len(ids), len(keys)) for ids, keys in found] == [(1, 1), (2, 2), (2, 1)]
    assert ids_and_keys("a")[0] != ids_and_keys("b")[0]
