"""Runs a user's own pytest files, in an Airflow of their own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.environments import PROJECT
from tests.support.functions import write


def run_users_tests(home, files, **env):
    """Write the files, and return what pytest has printed. The DAGs are in `dags/`."""
    write(home, files)
    env = os.environ | {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "0", **env}
    env["PYTHONPATH"] = os.pathsep.join([str(PROJECT), "dags"])
    for program, *arguments in (["airflow", "db", "migrate"], ["pytest", "-q", "--show-capture=stdout", "--tb=short"]):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[:6000] + done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout
