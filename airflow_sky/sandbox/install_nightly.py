"""Installs the newest nightly build of SkyPilot for the sandbox: ``python -m airflow_sky.sandbox.install_nightly``."""

from __future__ import annotations

import sys

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox import environment

if __name__ == "__main__":
    try:
        environment.install(lambda message: print(message, file=sys.stderr, flush=True), environment.NIGHTLY)
    except SkySandboxError as error:
        sys.exit(str(error))
    print(f"skypilot-nightly {environment.nightly_version()}")
