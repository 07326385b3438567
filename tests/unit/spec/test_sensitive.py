"""No key, and none of the worker's own credentials, is uploaded. All of them here are made up."""

import datetime
import json
import os
import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.bundle import Bundle
from airflow_sky.spec.load import load_spec
from tests.support.functions import write

OWN, A_KEY = "the Airflow worker's own credentials", "a private key or a login"
PRIVATE = ec.generate_private_key(ec.SECP256R1())
PEM = PRIVATE.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
LOGIN = "machine example.invalid login somebody password " + "made-up-" * 4


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("AIRFLOW_HOME", str(home / "airflow"))
    write(tmp_path, {"code/train.py": ""})
    return home


@pytest.fixture
def upload(tmp_path):
    return lambda kind="job", **task: Bundle(load_spec(task, base_dir=tmp_path, kind=kind).sources).paths()


@pytest.mark.parametrize(
    "name",
    [
        *(".ssh/deploy", ".aws/credentials", ".aws/sso/cache/a.json", ".config/gcloud/credentials.db", ".kube/config"),
        *(".docker/config.json", ".netrc", ".sky/generated/ssh-keys/a", "airflow/airflow.cfg", "airflow/airflow.db"),
    ],
)
def test_the_workers_own_files_are_refused_by_every_way_in(upload, home, tmp_path, name):
    write(home, {name: "made up"})
    (tmp_path / "link").symlink_to(home / name)
    sources = [f"~/{name}", os.path.dirname(f"~/{name}"), "link", {"name": "bucket", "source": ["code", f"~/{name}"]}]
    for task in [{"workdir": "~"}, *({"file_mounts": {"/a": it}} for it in sources)]:
        with pytest.raises(SkyConfigError, match=rf"would upload {OWN} \({home / name}\)\. .* `secrets`"):
            upload(**task)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("GOOGLE_APPLICATION_CREDENTIALS", "{}"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "{}"),
        ("KUBECONFIG", "/absent:{}"),
        ("DOCKER_CONFIG", "{0.parent}"),
        ("AIRFLOW_CONFIG", "{}"),
        ("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "sqlite:///{}?timeout=1"),
        ("AIRFLOW__SECRETS__BACKEND_KWARGS", '{{"connections_file_path": "{}"}}'),
    ],
)
def test_so_is_a_file_that_a_variable_names(upload, tmp_path, monkeypatch, variable, value):
    (file := tmp_path / "code/config.json").write_text("made up")
    monkeypatch.setenv(variable, value.format(file))
    with pytest.raises(SkyConfigError, match=rf"{OWN} \({file}\)\. Move that"):
        upload(workdir="code")
    write(tmp_path, {"code/.gitignore": "config.json"})
    assert upload(workdir="code") == [f"{tmp_path}/code/.gitignore", f"{tmp_path}/code/train.py"]


def test_so_is_the_database_that_airflows_settings_name(upload, home, tmp_path):
    write(home, {"airflow/airflow.cfg": f"[database]\nsql_alchemy_conn = sqlite:///{tmp_path}/code/meta\n"})
    write(tmp_path, {"code/meta": "", "code/meta-wal": "rows"})
    with pytest.raises(SkyConfigError, match=rf"\({tmp_path}/code/meta, {tmp_path}/code/meta-wal\)"):
        upload(workdir="code")


@pytest.mark.parametrize("way", ["copy", "hard link", "the home's is a link to it"])
def test_so_is_the_same_file_at_another_path(upload, home, tmp_path, way):
    write(home, {".aws/credentials": LOGIN})
    own, other = home / ".aws/credentials", tmp_path / "code/notes.md"
    (os.link if way == "hard link" else shutil.copy)(own, other)
    if way == "the home's is a link to it":  # as a Kubernetes secret's files are
        own.unlink()
        own.symlink_to(other)
    with pytest.raises(SkyConfigError, match=OWN):
        upload(workdir="code")


def key_store(key):
    name, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.datetime(2026, 1, 1)
    certificate = x509.CertificateBuilder(name, name, PRIVATE.public_key(), 1, day, day).sign(PRIVATE, hashes.SHA256())
    password = serialization.BestAvailableEncryption(b"a")
    return pkcs12.serialize_key_and_certificates(b"a", key, None, [certificate], password)


KEYS = {
    "deploy": PEM,
    "keys/account.json": json.dumps({"private_key": PEM.decode()}),
    "account.p12": key_store(PRIVATE),
    "user.json": json.dumps({"type": "authorized_user", "refresh_token": "1//" + "a" * 40}),
    ".env.local": "AWS_SECRET_ACCESS_KEY=" + "aB3/" * 9 + "aB3c\n",
    "token": f"eyJ{'a' * 30}.eyJ{'b' * 30}.c\n",
    ".git/config": '[remote "origin"]\n\turl = https://somebody:made-up@example.invalid/team/dags.git\n',
}


@pytest.mark.parametrize("name", KEYS)
def test_a_key_is_refused_whichever_connection_it_is_for(upload, tmp_path, name):
    write(tmp_path / "code", {name: KEYS[name], ".skyignore": ""})
    for task in ({"workdir": "code"}, {"file_mounts": {"/a": f"code/{name}"}}):
        with pytest.raises(SkyConfigError, match=rf"{A_KEY} \({tmp_path}/code/{name}\)"):
            upload(**task)


def test_what_only_looks_like_one_is_uploaded(upload, home, tmp_path):
    write(home, {".ssh/deploy.pub": LOGIN, ".netrc": LOGIN.upper(), ".aws/config": "[default]\n"})
    files = {
        "ca.pem": PEM.replace(b"PRIVATE KEY", b"CERTIFICATE"),
        "trusted.p12": key_store(None),
        "example.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nYOUR_KEY_HERE\\n-----END PRIVATE KEY-----"}',
        "setup.cfg": "[default]\n",
        "as long as the netrc": LOGIN,
        "git/config": '[remote "origin"]\n\turl = https://somebody@example.invalid/a-team/the-dags.git\n',
    }
    write(tmp_path / "code", files)
    assert len(upload(workdir="code", file_mounts={"/a": "~/.ssh/deploy.pub"})) == len(files) + 2


def test_a_services_tls_key_is_uploaded(upload, tmp_path):
    write(tmp_path, {"tls.key": PEM, "tls.crt": ""})
    service = {"tls": {"keyfile": "tls.key", "certfile": "tls.crt"}}
    assert upload("service", service=service) == [f"{tmp_path}/tls.key", f"{tmp_path}/tls.crt"]


@pytest.mark.parametrize("name", [".env", ".env.local", "conf/prod.env"])
@pytest.mark.parametrize(
    "line",
    [
        *("DB_PASSWORD=made-up", "DB_PASS = made-up", "API_KEY=madeup1", "SECRET_KEY=123456", "URL=x://a:made@db"),
        *("export HF_TOKEN='hf_madeupmadeupmadeup'\r", "WANDB_KEY=" + "made" * 10, "PGPASSWORD=made", "AUTHTOKEN=made"),
    ],
)
def test_a_dotenv_with_a_secret_goes_only_if_it_is_named(upload, tmp_path, name, line):
    write(tmp_path / "code", {name: f"\ufeffEPOCHS=3\n{line}\n"})
    with pytest.raises(SkyConfigError, match=rf"a password or a token \({tmp_path}/code/{name}\)") as error:
        upload(workdir="code")
    assert "made" not in str(error.value)
    assert upload(file_mounts={"~/.env": f"code/{name}"}) == [f"{tmp_path}/code/{name}"]


def test_a_dotenv_without_one_and_a_sample_are_uploaded(upload, tmp_path):
    plain = "MAX_TOKEN=512\nPASSWORD=\nTOKEN=${TOKEN}\n# PASSWORD=made-up\nUSE_PASSWORD='false' # for now\n"
    plain += "S3_KEY=datasets/2024/train.parquet\nMODEL_KEY=llama-3.1-8b-instruct\nPAD_TOKEN=<pad>\nBYPASS=cache"
    write(tmp_path / "code", {".env": plain, ".env.example": "PASSWORD=change-me"})
    assert len(upload(workdir="code")) == 3
