"""What a connection says reaches the node, or the task is refused before its launch."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from airflow.sdk import DAG, task
from airflow.sdk._shared.secrets_masker import _secrets_masker
from moto.server import create_backend_app
from werkzeug.serving import make_server

from airflow_sky.airflow_api.credentials import optional_gcp_key
from airflow_sky.compat import secret_sources
from airflow_sky.errors import SkyConfigError
from airflow_sky.operators import SkyJobOperator, SkyPoolApplyOperator, SkyServiceApplyOperator
from airflow_sky.remote.store_urls import StoreUrl
from airflow_sky.store.access import StoreAccess
from tests.support import tasks
from tests.support.stores import AWS_KEYS, NO_METADATA
from tests.support.tls import make_certificates

OUTPUT = {"outputs": {"model": "~/model"}}
SESSION = {"type": "external_account_authorized_user", "refresh_token": "made-up-token"}


@pytest.fixture(autouse=True)
def worker(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "worker"))
    yield
    _secrets_masker().reset_masker()


@pytest.fixture
def plan(connect):
    def plan(store=None, kind=SkyJobOperator, **arguments):
        connect("skypilot_default", conn_type="skypilot", host="127.0.0.1:1", extra={"store": store} if store else {})
        with DAG("dag"):
            operator = kind(task_id="task", **{"spec": "run: a"} | arguments)
        context = tasks.context() | secret_sources()
        operator.render_template_fields(context)
        return tasks.planned(operator, context)

    return plan


@pytest.fixture
def run(tmp_path):
    def run(plan):
        [job] = plan.spec.completed().tasks
        env = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", **NO_METADATA}
        env |= job["envs"] | job["secrets"] | {"TMPDIR": str(tmp_path)}
        done = subprocess.run(["bash"], input=job["run"], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def expiring(s3, connect):
    sts = {"service_config": {"sts": {"endpoint_url": s3.endpoint}}}
    for name, extra in {"role": {"role_arn": f"arn:aws:iam::{'1' * 12}:role/r", **sts}, "fixed": {}}.items():
        connect(name, conn_type="aws", extra=s3.connection["extra"] | extra)
    connect("session", conn_type="aws", extra=AWS_KEYS | {"aws_session_token": "made-up-token"})
    for name, key in {"login": SESSION, "token": {"access_token": "made-up-token"}}.items():
        connect(name, conn_type="google_cloud_platform", extra={"keyfile_dict": key})


@pytest.mark.parametrize(
    ("scheme", "given", "keys"),
    [
        ("s3", {"credentials": {"aws": "role"}}, "of connection 'role'"),
        ("s3", {"credentials": {"aws": "session"}}, "of connection 'session'"),
        ("s3", {"secrets": {"AWS_SESSION_TOKEN": "made-up-token"}}, "that go with AWS_SESSION_TOKEN"),
        ("gs", {"credentials": {"gcp": "login"}}, "of connection 'login'"),
        ("gs", {"credentials": {"gcp": "token"}}, "of connection 'token'"),
    ],
)
def test_keys_that_expire_are_refused_where_they_would_be_needed_later(plan, expiring, scheme, given, keys):
    def refused(harm):
        return pytest.raises(SkyConfigError, match=f"The keys {keys} expire, and .*{harm}.* an identity of their own")

    def function():
        pass

    store, other = f"{scheme}://store", "gs://store" if scheme == "s3" else "s3://store"
    with refused("save its outputs"):
        plan(store, **OUTPUT, **given)
    with refused("recovers"):
        plan(other, inputs={"a": f"{scheme}://data/a"}, **given)
    with refused("save its return value"):
        plan(store, lambda **options: task.sky(**options)(function)().operator, **given)
    service = {"run": "a", "service": {"readiness_probe": "/"}, "resources": {"ports": 80}}
    with DAG("dag"):
        applies = {
            "replica": SkyServiceApplyOperator(task_id="a", service="a", spec=service, **given),
            "worker": SkyPoolApplyOperator(task_id="b", sky_pool="b", spec="setup: a", workers=1, **given),
        }
    for machine, apply in applies.items():
        with refused(f"a {machine} that SkyPilot starts"):
            apply.check_arguments(tasks.context())
    assert plan(store, **given).spec.files.keeps_result  # the log has that too
    assert plan(other, **OUTPUT, **given).spec.files.outputs


@contextlib.contextmanager
def with_tls(certificates, agents):
    """The same S3, under a private CA. It adds each request's User-Agent to `agents`."""

    def serve(request, start):
        agents.append(request["HTTP_USER_AGENT"])
        return app(request, start)

    app, tls = create_backend_app("s3"), (certificates / "host.pem", certificates / "host.key")
    server = make_server("127.0.0.1", 0, serve, threaded=True, ssl_context=tls)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"https://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()


def test_a_private_ca_and_config_kwargs_reach_the_node_and_the_jobs_own_code(plan, run, s3, connect, tmp_path):
    certificates, agents = make_certificates(tmp_path), []
    (both := tmp_path / "both.pem").write_text((tmp_path / "ca.key").read_text() + (tmp_path / "ca.pem").read_text())
    with with_tls(certificates, agents) as url:
        extra = {"endpoint_url": url, "verify": str(both), "config_kwargs": {"user_agent_extra": "of-our-team"}}
        connect("minio", conn_type="aws", extra=AWS_KEYS | extra)
        connect("keys", conn_type="aws", extra=AWS_KEYS)
        saves = plan("s3://minio@store", spec="run: echo 1 > ~/model", credentials={"aws": "keys"}, **OUTPUT)
        own = "python -c \"import boto3; print(boto3.client('s3').list_buckets()['Buckets'][0]['Name'])\""
        lists = plan(spec={"run": own}, credentials={"aws": "minio"})
        assert "PRIVATE" not in json.dumps(saves.spec.files.clients)
        both.unlink()
        run(saves)
        assert s3.get(f"{saves.spec.files.folder}/0/model") == b"1\n"
        assert {"of-our-team" in it for it in agents} == {True}
        assert run(lists) == "store\n"


def test_the_endpoint_of_the_jobs_credentials_is_not_used_for_another_connections_bucket(plan, s3, connect, tmp_path):
    connect("minio", **s3.connection)
    connect("aws", conn_type="aws", extra=AWS_KEYS)
    spec = plan(inputs={"a": "s3://aws@data/a", "b": "s3://data/b"}, credentials={"aws": "minio"}).spec
    # It only makes the node's clients, and sends nothing.
    code = f"""if 1:
        from pathlib import Path
        from airflow_sky.remote.access import StoreUrl, open_store, set_up
        set_up(Path.cwd(), {spec.files.clients})
        print(*(open_store(it)._client.meta.endpoint_url for it in {list(spec.files.inputs.values())}))"""
    env = {"HOME": str(tmp_path), **NO_METADATA, **spec.tasks[0]["envs"], **spec.tasks[0]["secrets"]}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=tmp_path, text=True)
    assert said.split() == ["https://s3.amazonaws.com", s3.endpoint]


def test_a_profiles_endpoint_and_region_reach_the_node(connect, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[profile r2]\nregion = auto\nendpoint_url = http://127.0.0.1:1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    connect("r2", conn_type="aws", extra={"profile_name": "r2"})
    place = StoreAccess(None, {}).for_node(StoreUrl.parse("s3://r2@store"))
    assert (place.endpoint, place.region) == ("http://127.0.0.1:1", "auto")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"verify": "/absent.pem"}, "`verify`"),
        ({"config_kwargs": {"client_cert": "/a.pem"}}, "has a certificate"),
        ({"config_kwargs": {"proxies": {"https": "http://user:made-up@127.0.0.1:1"}}}, "a proxy's login"),
        ({"profile_name": "absent"}, "the AWS profile 'absent'"),
    ],
)
def test_what_cannot_reach_the_node_is_refused(plan, connect, extra, cause):
    connect("minio", conn_type="aws", extra=extra)
    with pytest.raises(SkyConfigError, match=cause):
        plan("s3://minio@store", **OUTPUT)


@pytest.mark.parametrize("name", ["key_secret_name", "impersonation_chain", "idp_issuer_url", "is_anonymous", "new"])
def test_a_google_connection_never_falls_back_on_the_workers_identity(connect, name):
    connect("gcp", conn_type="google_cloud_platform", extra={"project": "a", "is_anonymous": "false"})
    assert optional_gcp_key("gcp") is None
    connect("gcp", conn_type="google_cloud_platform", extra={f"extra__google_cloud_platform__{name}": "true"})
    with pytest.raises(SkyConfigError, match=f"has ({name}|no key)"):
        StoreAccess(None, {}).transfer(StoreUrl.parse("gs://gcp@store"))


def test_a_credential_config_file_is_a_key(connect, tmp_path):
    key = {"type": "external_account", "credential_source": {"file": "/token"}}
    (tmp_path / "key").write_text(json.dumps(key))
    for given in (key, json.dumps(key), str(tmp_path / "key")):
        connect("gcp", conn_type="google_cloud_platform", extra={"credential_config_file": given})
        assert optional_gcp_key("gcp") == key


def test_an_env_that_holds_a_secret_is_sent_as_one_and_a_command_is_refused(plan, connect):
    connect("db", conn_type="generic", password="planted-password")
    secret = "{{ conn.db.password }}"
    login = {f"SKYPILOT_DOCKER_{it}": "a" for it in ("SERVER", "USERNAME")} | {"SKYPILOT_DOCKER_PASSWORD": secret}
    spec = {"run": "a", "secrets": ["secrets:HELD"]}
    [job] = plan(spec=spec, envs={"URL": f"db://a:{secret}@b", "DAY": "1", **login}).spec.completed().tasks
    assert (job["envs"]["DAY"], "planted" in json.dumps(job["envs"])) == ("1", False)
    assert job["secrets"].keys() == {"URL", "secrets:HELD", *login}
    assert job["secrets"]["URL"] == "db://a:planted-password@b"
    for key in ("setup", "run"):
        with pytest.raises(SkyConfigError, match=f"`{key}` holds a secret"):
            plan(spec={"run": "a", key: f"login {secret}"})
