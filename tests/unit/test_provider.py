import subprocess
import sys

from airflow.providers_manager import ProvidersManager
from airflow.sdk import Connection

from airflow_sky import hooks, operators, sensors, triggers
from airflow_sky.hooks import SkyHook, SkyletHook
from airflow_sky.provider_info import get_provider_info


def test_airflow_finds_the_provider_its_connection_form_and_its_link():
    manager = ProvidersManager()
    assert type(Connection(conn_id="c", conn_type="skypilot").get_hook()) is SkyHook
    assert type(Connection(conn_id="c", conn_type="skylet").get_hook()) is SkyletHook
    assert "extra__skylet__ssh_conn_id" in manager.connection_form_widgets
    assert "extra__skypilot__workspace" in manager.connection_form_widgets
    assert "airflow_sky.operators._link.SkyJobLink" in manager.extra_links_class_names


def test_the_provider_lists_every_public_module():
    info = get_provider_info()
    for kind, package in (("operators", operators), ("sensors", sensors), ("hooks", hooks), ("triggers", triggers)):
        assert set(info[kind][0]["python-modules"]) == {getattr(package, name).__module__ for name in package.__all__}


def test_what_a_dag_imports_loads_no_client():
    """Airflow has already loaded some of the heavy libraries, so this follows the import statements that run."""
    script = """
import builtins, sys
from airflow.sdk import BaseOperator
real, seen = builtins.__import__, set()
def spy(name, globals=None, *rest, **more):
    if (globals or {}).get("__name__", "").startswith("airflow_sky"):
        seen.add(name)
    return real(name, globals, *rest, **more)
builtins.__import__ = spy
import airflow_sky.hooks, airflow_sky.operators, airflow_sky.sensors, airflow_sky.decorators
print(*seen)
import airflow_sky.attempt.machine
print(*seen)
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-2:]
    heavy = ("anyio", "google", "grpc", "httpx", "pydantic", "yaml", "airflow_sky.client", "airflow_sky.jobs")
    in_a_dag, in_a_task = ({name for name in line.split() if name.startswith(heavy)} for line in lines)
    assert (in_a_dag, "httpx" in in_a_task) == (set(), True)
