"""A known secret, or a key's file, never goes with a function."""

import pathlib

import pytest
from airflow.sdk._shared.secrets_masker import _secrets_masker

from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError
from tests.support.functions import context, pulled, write

SECRET = "planted-in-an-argument"
SOURCE = """
import dataclasses, functools, os, pathlib
import numpy as np, pandas as pd
@dataclasses.dataclass
class Settings:
    url: str
@task.sky({})
def job(options): pass
"""
VALUES = [
    "S",
    "{S: 1}",
    "Settings(f'https://user:{S}@host')",
    "functools.reduce(lambda inner, _: [{'a': inner}], range(20), {S})",
    "pathlib.Path('/a') / S",
    "b'\\xff' + S.encode()",
    "np.array([S.encode()])",
    "pd.DataFrame({'a': [S[:-1], S] * 100})",
    "pd.DataFrame({'a': pd.Categorical([S[:-1], S])})",
    "['x' * 2**21 + S]",
]


@pytest.fixture(autouse=True)
def no_later_secrets():
    yield
    _secrets_masker().reset_masker()


@pytest.mark.parametrize("value", VALUES)
def test_an_argument_that_holds_a_secret_is_refused(node, store, parse, monkeypatch, value):
    monkeypatch.setenv("PLANTED", SECRET)
    task = parse(SOURCE.format(""), call=f"S = os.environ['PLANTED']; job(options={value})")
    node.plan(task)
    for secret in ("plant", SECRET):  # Airflow itself may mask only the first
        mask_secret(secret)
    with pytest.raises(SkyConfigError, match=r"argument options holds a secret.* Pass it in `secrets`") as caught:
        node.plan(task)
    assert "planted" not in str(caught.value)


@pytest.mark.parametrize(("secret", "argument", "goes"), [("hunter2", "a:hunter2@b", False), ("prod", "prod", True)])
def test_so_is_a_short_one_of_the_tasks_own(node, parse, monkeypatch, secret, argument, goes):
    monkeypatch.setenv("AIRFLOW_VAR_A", secret)
    task = parse(SOURCE.format("secrets={'A': '{{ var.value.a }}'}"), call=f"job({argument!r})")
    if goes:
        assert node.plan(task).spec.function.parts["args"] == [argument]
    else:
        with pytest.raises(SkyConfigError, match="argument 1 holds a secret"):
            node.plan(task)


def test_so_is_a_requirement(node, parse):
    mask_secret(SECRET)
    with pytest.raises(SkyConfigError, match="A requirement holds a secret"):
        node.plan(parse(SOURCE.format(f"requirements=['git+https://a:{SECRET}@host/b']"), call="job(1)"))


@pytest.mark.parametrize("kind", ["key", "dotenv", "link"])
def test_include_takes_no_key_and_nothing_of_the_workers(node, parse, dags, tmp_path, monkeypatch, kind):
    monkeypatch.setenv("HOME", str(tmp_path / "worker"))
    write(tmp_path, {"worker/.aws/credentials": "made up", "dags/data/a.csv": ""})
    if kind == "key":
        write(dags, {"data/deploy": "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70})
    elif kind == "dotenv":
        write(dags, {"data/prod.env": "DB_PASSWORD=made-up"})
    else:
        (dags / "data/aws").symlink_to(tmp_path / "worker/.aws")
    with pytest.raises(SkyConfigError, match=r"include: this would upload .*/(deploy|prod.env|credentials)\)"):
        node.plan(parse(SOURCE.format("include=['data']"), call="job(1)"))


def test_a_packages_data_leaves_out_the_workers_files_and_what_windows_has_listed(node, parse, dags, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(dags / "tools/cluster.yaml"))
    files = {f"tools/{it}": "" for it in ("__init__.py", "cluster.yaml", "local.yaml", "words.txt")}
    files["tools/.gitignore"] = "local.yaml\r\n".encode("utf-8-sig")
    parts = node.plan(parse("\nimport tools\n@task.sky\ndef job(): return tools", files=files)).spec.function.parts
    assert [it for it in parts if it.startswith("file ")] == ["file tools/__init__.py", "file tools/words.txt"]


@pytest.mark.parametrize("value", [{SECRET: 1}, {SECRET}, SECRET.encode(), pathlib.Path(SECRET)])
def test_the_summary_of_a_mapped_function_has_none(parse, monkeypatch, value):
    monkeypatch.setattr("airflow_sky.compat.mapping.mapped_arguments", lambda *_: {"options": value, "rate": {1}})
    mask_secret(SECRET)
    arguments = parse(SOURCE.format(""), call="job(1)")._xcoms(context(map_index=0)).arguments
    assert pulled(arguments) == {"options": "***", "rate": {1}}
