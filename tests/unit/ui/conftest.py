import pytest

from airflow_sky.airflow_api import identity


@pytest.fixture(autouse=True)
def _an_airflow_with_no_id(monkeypatch):
    monkeypatch.setattr(identity, "of_server", identity.Identity)
