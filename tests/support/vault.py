"""A secrets backend in a folder, which fails on request. The tests' Airflow has a copy of it on its path."""

import os
from pathlib import Path

from airflow.secrets import BaseSecretsBackend


class Vault(BaseSecretsBackend):
    """`NAME` holds a connection or a Variable. `NAME.down` makes it fail, and `NAME.team` hides it from triggerers."""

    def get_conn_value(self, conn_id, team_name=None):
        path = Path(os.environ["AIRFLOW_HOME"], "vault", conn_id)
        if path.with_suffix(".down").exists():
            raise ConnectionError("the vault is sealed")
        hidden = path.with_suffix(".team").exists() and os.environ.get("AIRFLOW_SKY_TEST_PART") == "triggerer"
        return path.read_text() if path.is_file() and not hidden else None

    def get_variable(self, key, team_name=None):
        return self.get_conn_value(key)
