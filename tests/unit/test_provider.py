import subprocess
import sys

from airflow.providers_manager import ProvidersManager
from airflow.sdk import Connection

from airflow_sky.hooks import SkyHook, SkyletHook


def test_airflow_finds_the_provider_its_connection_form_and_its_link():
    manager = ProvidersManager()
    assert type(Connection(conn_id="c", conn_type="skypilot").get_hook()) is SkyHook
    assert type(Connection(conn_id="c", conn_type="skylet").get_hook()) is SkyletHook
    assert "extra__skylet__ssh_conn_id" in manager.connection_form_widgets
    assert "extra__skypilot__workspace" in manager.connection_form_widgets
    assert "airflow_sky.operators._link.SkyJobLink" in manager.extra_links_class_names


def test_importing_an_operator_loads_no_client():
    script = """
import sys
from airflow.sdk import BaseOperator
before = set(sys.modules)
import airflow_sky.hooks, airflow_sky.operators, airflow_sky.sensors
print(sorted({"anyio", "google", "grpc", "httpx", "sky"} & {name.split(".")[0] for name in set(sys.modules) - before}))
print([name for name in sys.modules if name.startswith(("airflow_sky.client", "airflow_sky.jobs"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-2:] == ["[]", "[]"]
