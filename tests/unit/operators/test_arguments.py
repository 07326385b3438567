"""What a task sends for its arguments and their templates, and what it says of a slip."""

import json

import pytest
from airflow.sdk import DAG, ObjectStoragePath

from airflow_sky.compat import AirflowFailException
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators import SkyJobOperator, SkyletJobOperator, SkyPoolApplyOperator, SkyServiceApplyOperator
from tests.support import stores, tasks
from tests.support.functions import write
from tests.support.virtual_time import Recorder

PARAMS = {"config": {"rate": 0.1, "on": True}, "version": "3.10", "nothing": None, "empty": "", "number": 7}
GPUS = {"run": "x", "resources": {"accelerators": "H100:8"}, "envs": {"X": "own"}}
SERVICE = {"run": "x", "resources": {"ports": 8080}, "service": {"readiness_probe": "/"}}


@pytest.fixture(params=[False, True], ids=["text", "native"])
def plan(request, tmp_path):
    def plan(kind=SkyJobOperator, **arguments):
        dag = DAG("dag", render_template_as_native_obj=request.param)
        dag.fileloc, plan.log, context = str(tmp_path / "dag.py"), Recorder(), tasks.context() | {"params": PARAMS}
        context["ti"].xcom_pull = lambda task_ids: None
        task = plan.log(kind(task_id="task", dag=dag, **arguments))
        task.render_template_fields(context)
        return task.check_arguments(context)

    return plan


def envs(plan):
    return {name: value for name, value in plan.spec.tasks[0]["envs"].items() if name not in plan.spec.run_envs}


@pytest.mark.parametrize("template", ["{{ params.nothing }}", "{{ params.get('absent') }}", " {{ params.empty }}"])
def test_a_template_that_gives_nothing_removes_no_resource(plan, template):
    assert plan(spec=GPUS, sky_resources={"accelerators": template}).spec.describe() == [
        "1 node with accelerators H100:8"
    ]
    assert "sky_resources['accelerators'] gave nothing" in plan.log.text


@pytest.mark.parametrize("value", [None, "none", "{{ 'none' }}"])
def test_none_itself_removes_it(plan, value):
    assert plan(spec=GPUS, sky_resources={"accelerators": value}).spec.describe() == ["1 node with no accelerators"]
    assert plan.log.text == ""


@pytest.mark.parametrize("argument", ["envs", "sky_resources"])
def test_a_value_that_another_task_has_not_given_is_an_error(plan, argument):
    with pytest.raises(SkyConfigError, match=rf"The task before this one gave nothing for {argument}\['cpus'\]"):
        plan(spec=GPUS, **{argument: {"cpus": "{{ ti.xcom_pull(task_ids='before') }}"}})


def test_an_env_is_never_none(plan):
    given = {"X": "{{ params.nothing }}", "Y": "{{ params.nothing }}", "Z": "{{ params.empty }}"}
    assert envs(plan(spec=GPUS, envs=given)) == {"X": "own", "Z": ""}
    assert plan.log.text.count("gave nothing") == 2
    assert envs(plan(SkyletJobOperator, command="x", envs=given)) == {"Z": ""}


@pytest.mark.parametrize(
    "arguments",
    [
        {"spec": GPUS, "envs": {"X": "s3://bucket/{{ params.nothing }}"}},
        {"spec": GPUS, "sky_resources": {"accelerators": "{{ params.nothing }}:8"}},
        {"spec": GPUS, "sky_resources": {"any_of": [{"accelerators": "{{ params.nothing }}"}]}},
        {"spec": {"run": "x", "resources": {"accelerators": "{{ params.nothing }}"}}},
        {"spec": [{"run": "x", "envs": {"X": "{{ params.nothing }}"}}]},
        {"spec": "run: x\nresources:\n  accelerators: {{ params.empty }}"},
        {"yaml_file": "t.yaml", "render_yaml": True},
    ],
)
def test_nothing_where_no_other_value_stands_fails(plan, tmp_path, arguments):
    write(tmp_path, {"t.yaml": "run: x\nenvs:\n  X: {{ params.nothing }}"})
    with pytest.raises(SkyConfigError, match=r"gave (nothing|None)\. Give .* a default"):
        plan(**arguments)


def test_nothing_elsewhere_in_a_spec_is_left_alone(plan):
    spec = "run: x {{ params.empty }}\nresources: {accelerators: , cpus: 4{{ params.empty }}}"
    assert plan(spec=spec).spec.tasks[0]["resources"] == {"accelerators": None, "cpus": 4}


def test_envs_arrive_as_json_and_text_stays_text(plan):
    given = {"A": PARAMS["config"], "B": "{{ params.config }}", "C": "{{ params.config | tojson }}"}
    given |= {"V": "{{ params.version }}", "L": ["é", "{{ ti.task_id }}"]}
    for found in (plan(spec={"run": "x"}, envs=given), plan(spec={"run": "x", "envs": given})):
        assert [json.loads(envs(found)[name]) for name in "ABC"] == [PARAMS["config"]] * 3
        assert (envs(found)["V"], envs(found)["L"]) == ("3.10", '["é", "task"]')
    assert plan(spec=GPUS, job_name_prefix="{{ params.version }}").name_prefix == "3.10"
    assert plan(spec=GPUS, job_name_prefix=7).name_prefix == "7"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"spec": {"setup": "pip install a"}}, "has no `run`"),
        ({"spec": GPUS, "envs": {"BIG": "x" * 200_000}}, "BIG has 200,003 bytes.*Argument list too long"),
        ({"spec": GPUS, "sky_resources": {"accelerators": "H1000:x"}}, "sky_resources: an accelerator is a name and"),
        ({"spec": GPUS, "sky_pool": "a pool"}, "sky_pool must start with a letter"),
        ({"spec": GPUS, "num_nodes": 0}, "num_nodes must be a whole number from 1 up"),
        ({"spec": GPUS, "secrets": {"KEY=hf_secret": None}}, r"^'KEY=\.\.\.' in `secrets` cannot name a variable"),
        ({"spec": GPUS, "envs": {"KEY hf_secret": ""}}, r"^'KEY \.\.\.' in `envs` cannot name a variable"),
        ({"spec": {"workdir": "a\0b"}}, "a NUL"),
        ({"spec": "run: x\nnum_nodes: 0x" + "f" * 4000}, "`num_nodes` is too long for a number"),
        ({"spec": {"file_mounts": {"/a": "${DIR}"}, "envs": {"DIR": ""}}}, "starts with env DIR, which is empty"),
        ({"spec": {"workdir": "$DIR/", "envs": {"DIR": ""}}}, "starts with env DIR, which is empty"),
        ({"spec": {"workdir": "$A" * 20_000, "envs": {"A": "x" * 60_000}}}, "expanded, `workdir` is past the limit"),
        ({"spec": "name:\xa0p\n---\nrun: x"}, "line 1: here is a no-break space"),
        ({"yaml_file": "s3://bucket/t.yaml"}, "give yaml_file as an ObjectStoragePath"),
        ({"spec": GPUS, "env_file": "absent.env"}, "absent.env cannot be read"),
        ({"spec": GPUS, "env_file": "home.env"}, "home.env, line 3: no earlier line sets HOME"),
        ({"spec": GPUS, "env_file": "bad.env"}, "bad.env, line 2: a line of an env file is NAME=value"),
        ({"spec": GPUS, "sky_config": ["a=b"]}, "sky_config must be a dict"),
        ({"spec": GPUS, "sky_config": {"active_workspace": "a"}}, "Give it as `workspace`"),
    ],
)
def test_what_is_certainly_wrong_is_refused(plan, tmp_path, arguments, cause):
    write(tmp_path, {"home.env": "A=1\n\nB=${HOME}", "bad.env": "A=1\nB 2"})
    with pytest.raises(SkyConfigError, match=cause):
        plan(**arguments)


@pytest.mark.parametrize("given", ["L4", "A100:0.5", "tpu-v4-8", "nvidia:80GB+:8", "32GB+", {"L4": 2}, ["L4:1", "T4"]])
def test_every_way_to_name_an_accelerator_passes(plan, given):
    assert plan(spec=GPUS, sky_resources={"accelerators": given}).spec.tasks[0]["resources"] == {"accelerators": given}


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (
            "run: x\nresources:\n  acelerators: L4",
            "line 3: the key `acelerators` is unknown. Did you mean `accelerators`?",
        ),
        ("run: x\ncpus: 4", "line 2: the key `cpus` is unknown. It belongs in `resources`."),
        ("run: x\nfuture: 1", "Only a later SkyPilot may accept it."),
        ("run: x\nfile_mounts:\n  /a: {name: b, mod: COPY}", "Did you mean `mode`?"),
        ("run: x\nenvs: {DIR: ''}\nworkdir: $DIR/src", "line 3: `workdir` starts with env DIR, which is empty"),
        ("name: idle", "The task idle has no `run`"),
        ("run: docker ps --format '{{.Names}}'\n# {{ ds }}", ""),
    ],
)
def test_what_is_probably_wrong_gets_a_warning(plan, tmp_path, text, warning):
    write(tmp_path, {"t.yaml": text})
    plan(yaml_file="t.yaml")
    assert (warning in plan.log.text, len(plan.log.lines)) == (True, bool(warning))


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_an_env_file(plan, tmp_path, encoding, line_end):
    text = "X=file\n# a comment\nexport Y='é b'\nZ=file\nBOTH=\"${X}/${ABSENT:-default}\"\nTOKEN=hidden\n"
    write(tmp_path, {".env": text.replace("\n", line_end).encode(encoding)})
    found = plan(spec=GPUS | {"secrets": {"TOKEN": None}}, env_file=".env", envs={"Z": "argument"})
    assert envs(found) == {"X": "file", "Y": "é b", "Z": "argument", "BOTH": "file/default"}
    assert (found.spec.tasks[0]["secrets"], found.secrets) == ({"TOKEN": "hidden"}, ["hidden"])


@pytest.fixture(scope="module")
def bucket():
    with stores.s3_server() as store:
        yield store


def test_a_task_file_in_a_store(plan, tmp_path, bucket, connect):
    connect("tasks", **bucket.connection)
    bucket.put("s3://store/task.yaml", b"run: remote")
    assert plan(yaml_file=ObjectStoragePath("s3://tasks@store/{{ ti.task_id }}.yaml")).spec.tasks[0]["run"] == "remote"
    with pytest.raises(SkyConfigError, match="there is no such file"):
        plan(yaml_file=ObjectStoragePath("s3://tasks@store/absent.yaml"))
    write(tmp_path, {"jobs/t.yaml": "run: x\nworkdir: ."})
    assert plan(yaml_file=ObjectStoragePath(f"file://{tmp_path}/jobs/t.yaml")).spec.sources[0].path == tmp_path / "jobs"


def test_sky_config_outranks_the_tasks_own_and_counts_in_the_digest(plan):
    spec = {"run": "x", "config": {"gcp": {"vpc_name": "own", "enable_gvnic": True}}}
    found = plan(spec=spec, sky_config={"gcp.vpc_name": "given", "aws": {"labels": {"a.b/c": "d"}}})
    assert found.spec.tasks[0]["config"] == {"gcp": {"vpc_name": "given", "enable_gvnic": True}}
    assert found.spec.config == {"gcp": {"vpc_name": "given"}, "aws": {"labels": {"a.b/c": "d"}}}
    assert plan(spec=GPUS).digest != plan(spec=GPUS, sky_config={"a": 1}).digest


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (SkyJobOperator, {"spec": {"run": "x"}}),
        (SkyPoolApplyOperator, {"sky_pool": "gpus", "spec": {"setup": "x"}, "workers": 1}),
        (SkyServiceApplyOperator, {"service": "model", "spec": SERVICE}),
    ],
)
def test_a_task_that_launches_is_refused_in_a_loop(kind, arguments, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SKYPILOT_DEFAULT", '{"conn_type": "skypilot", "host": "http://127.0.0.1:9"}')
    tasks.keep_xcoms_here(monkeypatch.setattr)
    with pytest.raises(AirflowFailException, match="cannot be in a task group's loop"):
        kind(task_id="task", dag=DAG("dag"), **arguments).execute(tasks.context() | {"loop": object()})
