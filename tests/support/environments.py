"""Virtual environments with other releases of Airflow, Python and our dependencies."""

import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path

import uv

from airflow_sky.sandbox.environment import NIGHTLY, SKYPILOT_VERSIONS, _home, index_settings
from tests.support.pythons import find_python

PROJECT = Path(__file__).parents[2]
# Older Airflow breaks on today's releases of its own dependencies, so those are held to its time.
_THEN = ("--exclude-newer", "2026-03-15")
CLIENTS = ("psycopg2-binary>=2.9.9", "asyncpg>=0.29", "statsd>=3.3")
_COMPAT_OF_3_0 = "apache-airflow-providers-common-compat==1.7.3"  # as in its constraints
RECIPES = {
    "3.4": ("3.13", "apache-airflow==3.4.1"),
    "3.3": ("3.13", "apache-airflow==3.3.2", "apache-airflow-providers-celery", "apache-airflow-providers-redis"),
    "fab": ("3.12", "apache-airflow==3.3.2", "apache-airflow-providers-fab"),
    "3.2": ("3.12", "apache-airflow==3.2.2", "--exclude-newer", "2026-06-15"),
    "3.1": ("3.10", "apache-airflow==3.1.8", *_THEN),
    "3.0": ("3.12", "apache-airflow==3.0.6", _COMPAT_OF_3_0, "--exclude-newer", "2025-09-01"),
    "2.11": ("3.10", "apache-airflow==2.11.2", *_THEN),
    "floors": ("3.10", "--resolution", "lowest-direct", "apache-airflow-providers-common-compat>=1.13", *_THEN),
}


def nightly_version():
    """Return the version of the nightly build that is installed, if one is."""
    found = next(_home(NIGHTLY).glob("lib/python*/site-packages/skypilot_nightly-*.dist-info"), None)
    return found.stem.partition("-")[2] if found else None


def sky_release():
    """Return the version that the sandbox's server reports. A nightly's, 1.0.0.devN, sorts after the releases."""
    chosen = os.environ.get("AIRFLOW_SKY_SANDBOX_VERSION") or SKYPILOT_VERSIONS[0]
    return nightly_version() if chosen == NIGHTLY else chosen


def run_uv(*arguments, cwd=None):
    command, env = [uv.find_uv_bin(), *map(str, arguments)], os.environ | index_settings(os.environ)
    return subprocess.run(command, env=env, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def environment(name, folder):
    """The folder of programs of a recipe's environment, which has this checkout. With no name, the tests' own."""
    if not name:
        return Path(sys.executable).parent
    python, *arguments = RECIPES[name]
    run_uv("venv", "--quiet", "--python", find_python(python), folder)
    ours = ("--requirements", PROJECT / "pyproject.toml", "--editable", PROJECT)  # the first makes them direct
    run_uv("pip", "install", "--quiet", "--python", folder, *ours, *CLIENTS, *arguments)
    return folder / "bin"


def start_loopback():
    """Switch on the loopback interface, which is off in a new network namespace."""
    set_interface_flags, up = 0x8914, 1
    request = b"lo".ljust(16, b"\0") + up.to_bytes(2, sys.byteorder)
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, request.ljust(40, b"\0"))
