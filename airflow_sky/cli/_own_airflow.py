"""An Airflow in a folder of its own, with the examples as its DAGs, for the demo."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_sky.errors import SkyError

if TYPE_CHECKING:
    from airflow_sky.sandbox import Sandbox

EXAMPLES = (Path(__file__).parents[1] / "_examples").resolve()


def say(message: str) -> None:
    print(message, flush=True)


class OwnAirflow:
    """The demo's Airflow. Nothing of the user's own Airflow is read or changed."""

    def __init__(self, home: Path) -> None:
        self.home, self.database = home, home / "airflow.db"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(EXAMPLES),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            "AIRFLOW__SKYPILOT__DEPLOYMENT": "demo",
            "PYTHONUNBUFFERED": "1",
            "PYTHONWARNINGS": "ignore",
        }

    def start(self, *arguments: str, **options: Any) -> subprocess.Popen[str]:
        """Start an ``airflow`` command in this Airflow."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": self.env, **options}
        self.home.mkdir(exist_ok=True)
        # `-m` puts the working folder on the path. In a clone, its egg-info would register the plugin a second time.
        return subprocess.Popen([sys.executable, "-m", "airflow", *arguments], text=True, cwd=self.home, **options)

    def set_up(self, sandbox: Sandbox) -> str:
        """Create the database while the sandbox starts, connect the two, and return the sandbox's URL."""
        say("Creating Airflow's database")
        with self.start("db", "migrate") as migration:
            status = sandbox.up(port=0)
            said, _ = migration.communicate()
        if migration.returncode:
            raise SkyError(f"Airflow could not create its database:\n{said[-3000:]}")
        connection = {"conn_type": "skypilot", "host": status.url, "extra": {"store": status.store}}
        self.env["AIRFLOW_CONN_SKYPILOT_DEFAULT"] = json.dumps(connection)
        return status.url
