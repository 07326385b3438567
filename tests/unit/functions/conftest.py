import sys

import pytest
from airflow.sdk._shared.secrets_masker import _secrets_masker

from tests.support import functions


@pytest.fixture(scope="package")
def python(tmp_path_factory):
    return functions.image(tmp_path_factory.mktemp("image"))


@pytest.fixture(autouse=True)
def no_earlier_secrets():
    """Airflow would mask only the start of a secret that begins with one of another test's."""
    _secrets_masker().reset_masker()


@pytest.fixture
def node(python, tmp_path, connect):
    connect("skypilot_default", conn_type="skypilot", host="127.0.0.1:1")
    return functions.Node(tmp_path / "node", python)


@pytest.fixture
def store(node, connect, tmp_path):
    (folder := tmp_path / "store").mkdir()
    connect("skypilot_default", conn_type="skypilot", host="127.0.0.1:1", extra={"store": f"file://{folder}"})
    return folder


@pytest.fixture
def dags(tmp_path, monkeypatch):
    """A bundle's folder, whose modules are forgotten after the test."""
    (folder := tmp_path / "dags").mkdir()
    monkeypatch.setattr(sys, "path", [*sys.path, str(folder)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in repr(getattr(module, "__spec__", None)):
            del sys.modules[name]


@pytest.fixture
def parse(dags):
    """Write a DAG file that defines the task `job`, and other files beside it. Return the task."""

    def parse(source, *, call="job()", files=None):
        functions.write(dags, {"dag.py": source, **(files or {})})
        text = f"from airflow.sdk import DAG, task{(dags / 'dag.py').read_text()}"
        (dags / "dag.py").write_text(f"{text}\nwith DAG('dag') as dag:\n    {call}\n")
        return functions.load(dags / "dag.py").dag.get_task("job")

    return parse
