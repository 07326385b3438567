"""Reads a past try's secrets again. As a program, it runs a script with them, so that they are in no file."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping

from airflow_sky.airflow_api.console import with_airflow
from airflow_sky.errors import SkyConfigError, SkyError
from airflow_sky.jobs.plan import FROM_CREDENTIALS

ARE_SET = "AIRFLOW_SKY_HAS_SECRETS"


def read_secrets(sources: Mapping[str, str | None], credentials: Mapping[str, str]) -> dict[str, str]:
    """Return each secret from the variable of its name here, or else from where the task had it."""
    from airflow_sky.airflow_api.credentials import credentials_for
    from airflow_sky.airflow_api.secrets import render_secrets, render_text
    from airflow_sky.compat import secret_sources

    if missing := [name for name, it in sources.items() if it is None and name not in os.environ]:
        raise SkyConfigError(f"The task has no reference for the secret {', '.join(missing)}. Export its value here.")
    of_cloud = {name for name, it in sources.items() if it == FROM_CREDENTIALS}
    references = {name: it for name, it in sources.items() if it and name not in of_cloud and name not in os.environ}
    found = render_secrets(references, lambda it: render_text(it, secret_sources()))
    own = {name: os.environ[name] for name in sources.keys() - of_cloud - found.keys()}
    return (credentials_for(credentials).secrets if of_cloud else {}) | found | own


def _main(asked: str, *script: str) -> None:
    sources, credentials, team = json.loads(asked)
    env = dict(os.environ)
    with with_airflow():
        from airflow_sky.compat.state import Database

        try:
            with Database(team).connections():
                env |= read_secrets(sources, credentials)
        except SkyError as error:
            sys.exit(f"airflow-sky: {error}")
    os.execvpe("bash", ["bash", *script], env | {ARE_SET: "1"})


if __name__ == "__main__":
    _main(*sys.argv[1:])
