"""Reading task files: as people save them, and when they are wrong."""

import codecs
import enum
import io
import os
import subprocess
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import yaml
from airflow.sdk import DAG

from airflow_sky.airflow_api.credentials import credential_masks
from airflow_sky.cli import main
from airflow_sky.client.masking import Masker
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.launch.source import find_spec
from airflow_sky.operators import SkyJobOperator
from airflow_sky.request.source import plan_task
from airflow_sky.spec import bundle
from airflow_sky.spec.load import Overrides, load_spec
from tests.support import tasks
from tests.support.proxy import Proxy
from tests.support.virtual_time import Recorder

VALUES = Path(__file__).parents[2] / "fixtures/tasks/values.yaml"


def load(text, folder=None, **overrides):
    data = text.encode() if isinstance(text, str) else text
    return load_spec(data, Overrides(**overrides), origin="t.yaml", base_dir=folder)


def sent(spec):
    return list(yaml.safe_load_all(spec.completed().to_yaml("job", {})))


def spec_of(context=None, dag=None, **arguments):
    task = SkyJobOperator(task_id="t", dag=DAG("d", **(dag or {})), **arguments)
    task.render_template_fields(context or {})
    running = task._task_context({**tasks.context(), **(context or {})})
    return plan_task(task._source(), running, "job", running.run_variables(running.owner())).spec


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
    ],
)
def test_a_file_gives_the_same_job_however_it_was_saved(mark, encoding, line_end):
    [_, task] = sent(load(mark + VALUES.read_text().replace("\n", line_end).encode(encoding)))
    assert task["run"] == "a=(1 2 3)\necho ${#a[@]} {{.Names}} {% raw %}\npython train.py \\\n  --config cfg.yaml\n"
    assert list(task["envs"].values()) == [
        *("0:20:00", "4800", "Y", "007", "1e-5", "1e-05", "2026-01-31", "True", "", "prod.yaml", "Zürich 東京 🚀")
    ]
    assert task["secrets"] == {"PIN": "123456", "HELD_BY_THE_SERVER": None}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("envs:\n\tA: b", 2, "indented with a tab"),
        ("run: a\nenvs:\n  A: 1\n  A: 2", 4, "`A` is already on line 3"),
        ("name: p\n---\nrun: a\n---\nenvs:\n  A: 1\n  DAY:\n", 7, "env DAY has no value"),
        ("run: a\nservice:\n  replicas: 2", 2, "Apply it with SkyServiceApplyOperator"),
        ("setup: a\npool:\n", 2, "describes a pool"),
        ("run: a\nenvs:\n  DAY: 2026-13-45", 3, "no valid timestamp"),
        ("run: a\nname: {{ name }}", 2, "set render_yaml=True"),
        ("run: a\nsecrets:\n  K: *hunter2", 3, "Put it in quotes"),
        ("run: a\nsecrets:\n  K: !hunter2 x", 3, "could not determine a constructor"),
        ("run: a\nsecrets:\n  - K=hunter2", 2, "holds only `secrets:NAME`"),
        ("run: a\nenvs: [A=b]", 2, "must map names to values"),
        ("name: a\nrun: true", 2, "must be a shell script"),
        ("run: a\n\nworkdir: ./src", 3, "only if base_dir is given"),
        ("workdir:\n  url: /srv/repo", 2, "needs a `url`"),
        ("name: a\nexecution: paralel\n---\nrun: a", 2, "serial or parallel"),
        ("run: a\nname: \x1b", 2, "control character"),
        ("run: a\nname: é".encode("cp1252"), 2, "Save the file as UTF-8"),
        ("name:\xa0a\nrun: b", 2, "no-break space"),
        ("# nothing\n- a", 2, "no SkyPilot task"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_no_value(text, line, cause):
    with pytest.raises(SkyConfigError, match=f"^t.yaml, line {line}: .*{cause}") as raised:
        load(text)
    assert "hunter2" not in str(raised.value)


def doubling(form):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('X', f'*a{n}')}\n" for n in range(60))


@pytest.mark.parametrize(
    "text",
    [
        doubling("[X, X]"),
        doubling("{<<: [X, X]}"),
        doubling("[X]"),
        f"a: &a {'x' * 1_000_000}\nb: [{'*a, ' * 1000}]",
        "a: " + "[" * 1_000_000,
        "a: &a [*a]",
        "#" * 6_000_000,
    ],
    ids=["aliases", "merges", "deep aliases", "long aliases", "nesting", "cycle", "size"],
)
def test_a_file_past_the_limits_is_refused_in_little_memory(text):
    data = text.encode()
    tracemalloc.start()
    try:
        with pytest.raises(SkyConfigError, match=r"limit|no finished anchor"):
            load(data)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_python_values_unknown_keys_and_overrides():
    gpu = enum.Enum("Gpu", {"FAST": "H100"}, type=str)
    spec = [
        {"name": "p"},
        {"resources": {"accelerators": {"L4", gpu.FAST}, "ports": (80,)}, "future": {"a": Path("b")}},
    ]
    assert sent(load_spec(spec, Overrides({"N": 5}, {"K": "v"}, {"use_spot": "False"}))) == [
        {"name": "job"},
        {
            "resources": {"accelerators": {"H100": None, "L4": None}, "ports": [80], "use_spot": False},
            **{"future": {"a": "b"}, "envs": {"N": "5"}, "secrets": {"K": "v"}},
        },
    ]
    slurm = {"config": {"slurm": {"sbatch_options": {"account": "team-a", "exclusive": True}}}}
    assert sent(load_spec(slurm))[1] == slurm
    with pytest.raises(SkyConfigError, match=r"`envs\.A` is a object"):
        load_spec({"envs": {"A": object()}})


def test_a_file_is_a_template_only_if_asked(tmp_path):
    (tmp_path / "t.yaml").write_text("run: |\n  echo {{ ds }}\n")
    options = {
        "yaml_file": str(tmp_path / "t.yaml"),
        "context": {"ds": "today"},
        "envs": {"C": "prod.yaml", "N": "007"},
    }
    with pytest.raises(SkyConfigError, match=r"t\.yaml, line 2: the job would get the template of `ds` as it is"):
        spec_of(**options)
    (tmp_path / "dbt.yaml").write_text("run: |\n  echo {{ var('a') }} {{ name }}\n")
    of_dbt = options | {"yaml_file": str(tmp_path / "dbt.yaml")}
    plain = spec_of(dag={"render_template_as_native_obj": True}, **of_dbt).tasks[0]
    own = {name: value for name, value in plain.pop("envs").items() if not name.startswith("AIRFLOW_")}
    assert (plain, own) == ({"run": "echo {{ var('a') }} {{ name }}\n"}, {"C": "prod.yaml", "N": "007"})
    assert spec_of(render_yaml=True, **options).tasks[0]["run"] == "echo today\n"
    with pytest.raises(SkyConfigError, match=r"t\.yaml, line 2: .*'ds' is undefined"):
        spec_of(render_yaml=True, **options | {"context": {}})
    with pytest.raises(SkyConfigError, match=r"absent\.yaml cannot be read: No such file"):
        spec_of(yaml_file="absent.yaml")
    for resources in ({"cpus": 4}, {"accelerators": "L4"}):
        with pytest.raises(SkyConfigError, match="Pass sky_resources"):
            spec_of(spec="run: a", resources=resources)


def test_no_source_is_left_for_the_server_to_find(tmp_path):
    text = """
        workdir: $SRC
        file_mounts_mapping: {src: ../../etc}
        file_mounts:
          /a: //etc/hosts
          /b: s3://$BUCKET/$KEY
          /c: {name: up, source: [src, ~/notes]}
    """
    spec = load(text, tmp_path, envs={"SRC": "src", "BUCKET": "new"}, secrets={"KEY": "hunter2"})
    assert spec.tasks[0]["file_mounts"]["/b"] == "s3://new/$KEY"
    places = {source.name: source.path.resolve() for source in spec.sources}
    assert {written: places[name] for written, name in spec.tasks[0]["file_mounts_mapping"].items()} == {
        **{"src": tmp_path / "src", "/etc/hosts": Path("/etc/hosts"), "~/notes": Path.home() / "notes"}
    }


def pack(folder):
    return bundle.Bundle(load("workdir: .", folder).sources)


def zipped(packed):
    packed.write(file := io.BytesIO())
    return file.getvalue()


def test_the_same_content_gives_the_same_upload_wherever_it_lies(tmp_path):
    for age, folder in enumerate((tmp_path / "one", tmp_path / "two")):
        (folder / "empty").mkdir(parents=True)
        (folder / "a").write_text("text")
        (folder / "link").symlink_to(folder / "a")
        os.mkfifo(folder / "pipe")
        os.utime(folder / "a", (age, age))
    (tmp_path / "current").symlink_to("two")
    one, two = pack(tmp_path / "one"), pack(tmp_path / "current")
    assert (one.contents, zipped(one)) == (two.contents, zipped(two))
    archive = zipfile.ZipFile(io.BytesIO(zipped(one)))
    assert {name: archive.read(name) for name in archive.namelist()} == {
        **{"0/": b"", "0/a": b"text", "0/empty/": b"", "0/link": b"a"}
    }
    (tmp_path / "one/a").write_text("edit")
    with pytest.raises(SkyError, match="changed while"):
        one.write(io.BytesIO())


@pytest.mark.parametrize(
    ("files", "ignore_files"),
    [
        ({"pkg/.gitignore": "*.json\n!model.json"}, {"0/.skyignore": b"", "0/pkg/.gitignore": b"*.json\n!model.json"}),
        ({".skyignore": "cache/*", "pkg/.skyignore": "*"}, {"0/.skyignore": b"", "0/pkg/.skyignore": b""}),
        ({"a": "no rules"}, {}),
    ],
)
def test_an_upload_leaves_skypilot_no_rules_to_filter_it_again_by(tmp_path, files, ignore_files):
    (tmp_path / "pkg").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    archive = zipfile.ZipFile(io.BytesIO(zipped(pack(tmp_path))))
    assert {name: archive.read(name) for name in archive.namelist() if name.endswith("ignore")} == ignore_files


@pytest.mark.parametrize("code", [0, 3])
def test_a_job_that_prints_a_result_lingers_and_keeps_its_exit_code(tmp_path, code):
    spec = load(f"run: set -x; echo ::sky-result::1; (exit {code})", tmp_path)
    script = "sleep() { echo slept; }; " + spec.completed().tasks[0]["run"]
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, "_sky" in done.stderr) == (code, "::sky-result::1\nslept\n", False)
    assert load("run: echo", tmp_path).completed().tasks[0]["run"] == "echo"


def test_a_skyignore_may_list_thousands_of_files(tmp_path):
    (tmp_path / ".skyignore").write_text("\n".join(f"part-{number}" for number in range(1200)))
    for name in ("part-1199", "part-1200"):
        (tmp_path / name).touch()
    assert pack(tmp_path).paths() == [f"{tmp_path}/part-1200"]


def test_what_cannot_be_uploaded_is_named(tmp_path):
    with pytest.raises(SkyConfigError, match=r"t\.yaml, line 1: .*absent does not exist"):
        pack(tmp_path / "absent")
    (tmp_path / "out").symlink_to(tmp_path.parent)
    with pytest.raises(SkyConfigError, match=f"the symlink {tmp_path}/out leads to {tmp_path.parent}"):
        pack(tmp_path)
    (tmp_path / ".skyignore").write_text("out\r\n")
    assert pack(tmp_path).files == 1
    with open(tmp_path / "sparse", "wb") as file:
        file.truncate(bundle.MOST_BYTES + 1)
    with pytest.raises(SkyConfigError, match="past the limit of 20 GB"):
        pack(tmp_path)


def test_a_file_at_a_url():
    backend = Proxy()
    backend.on("/moved", lambda exchange: exchange.reply(302, headers={"Location": "/t.yaml"}))
    backend.on("/t.yaml", lambda exchange: exchange.reply(503), times=1)
    backend.on("/t.yaml", lambda exchange: exchange.reply(200, "run: hello"))
    backend.on("/page", lambda exchange: exchange.reply(200, "<!DOCTYPE html><p>run: hello"))
    backend.on("/huge", lambda exchange: exchange.reply(200, "#" * 9_000_000))

    def fetch(path):
        return find_spec(f"{backend.url}{path}?signature=hunter2", None, Overrides(), Recorder())

    try:
        assert fetch("/moved").tasks == [{"run": "hello"}]
        for path, cause in (("/gone", "cannot be fetched: HTTP 404"), ("/page", "is a web page"), ("/huge", "is over")):
            with pytest.raises(SkyConfigError, match=f"^{backend.url}{path} {cause}"):
                fetch(path)
    finally:
        backend.close()


def test_render_prints_what_would_be_sent_less_its_secrets(tmp_path, capsys):
    (tmp_path / "t.yaml").write_text("workdir: {url: 'git@example.com:a/b', ref: v1}\nenvs: {DAY: }\nsecrets: {A: own}")
    assert main(["render", str(tmp_path / "t.yaml"), "--env", "DAY=a=b", "--secret", "GIT_SSH_KEY=hunter2"]) == 0
    task = list(yaml.safe_load_all(capsys.readouterr().out))[1]
    assert task["envs"] == {"DAY": "a=b", "GIT_URL": "ssh://git@example.com/a/b.git", "GIT_BRANCH": "v1"}
    assert task["secrets"] == {"A": "***", "GIT_SSH_KEY": "***"}
    assert main(["render", str(tmp_path / "t.yaml")]) == 1
    assert "line 2: env DAY has no value" in capsys.readouterr().err


def test_a_job_is_told_where_its_server_is_unless_it_declines():
    spec = load("run: a\n---\nrun: b\napi_server_access: false").completed("https://sky.example.com")
    assert [task.get("envs") for task in spec.tasks] == [
        {"SKYPILOT_API_SERVER_ENDPOINT": "https://sky.example.com"},
        None,
    ]


@pytest.mark.parametrize(
    ("connection", "cause"),
    [
        ({}, "has no key"),
        ({"keyfile_dict": "{hunter2"}, "as JSON"),
        ({"impersonation_chain": "a"}, "impersonation"),
    ],
)
def test_credentials_that_cannot_be_handed_over(connect, connection, cause):
    connect("cloud", conn_type="google_cloud_platform", extra=connection)
    for credentials, said in (
        ({"gcp": "cloud"}, cause),
        ({"aws": "absent"}, "does not have"),
        ({"x": "cloud"}, "keys"),
    ):
        with pytest.raises(SkyConfigError, match=said):
            spec_of(spec="run: a", credentials=credentials)


@pytest.mark.parametrize(("extra", "shown"), [({}, True), ({"role_arn": "arn:aws:iam::1:role/r"}, False)])
def test_keys_that_change_with_each_use_are_masked_by_their_shape(connect, extra, shown):
    connect("aws", conn_type="aws", login="an-access-key", password="a-secret-key", extra=extra)
    temporary = "ASIA" + "Z" * 16
    masked = Masker(credential_masks({"aws": "aws"}))(f"a-secret-key {temporary}")
    assert masked == f"*** {temporary if shown else '***'}"
