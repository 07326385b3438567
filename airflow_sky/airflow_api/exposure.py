"""Keeps known secrets out of the parts of a job that other users of the SkyPilot server can read."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.compat import masked_values
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.remote.values import texts_in

_SHORTEST_KNOWN = 8  # Airflow also masks such passwords as "airflow", which a text can have by chance
_SHORTEST_GIVEN = 5  # of the task's own secrets, among which may be a "1" or a "prod"
_WHO_READS = "holds a secret, which other users of the SkyPilot server could read in the job"


def known_secrets() -> Masker:
    """Return the secrets that Airflow masks in this process."""
    return Masker(it for it in masked_values() if len(it) >= _SHORTEST_KNOWN)


def is_in_value(secrets: Masker, node: Any) -> bool:
    """Return whether any part of an encoded value has one of the secrets in it."""
    return any(secrets.is_in(*texts) for texts in _texts(node))


def secrets_to_refuse(plan: LaunchPlan) -> Masker:
    """Return Airflow's secrets and a plan's own, without those that a text can have by chance."""
    return known_secrets().including(it for it in Masker(plan.secrets).values if len(it) >= _SHORTEST_GIVEN)


def without_open_secrets(plan: LaunchPlan) -> LaunchPlan:
    """Have each env that holds a secret sent as one, and refuse a secret in a command or in a function's values."""
    spec, mask = plan.spec, secrets_to_refuse(plan)
    for name, node in spec.function.values.items() if spec.function else ():
        if is_in_value(mask, node):
            raise SkyConfigError(f"{name} {_WHO_READS}. Pass it in `secrets`, and read it from os.environ.")
    for key in ("setup",) if spec.function else ("setup", "run"):
        if mask.is_in(*(task.get(key, "") for task in spec.tasks)):
            raise SkyConfigError(f"The task's `{key}` {_WHO_READS}. Pass it in `secrets`, and write $NAME there.")
    envs = [*(task.get("envs", {}) for task in spec.tasks), *(it.envs for it in plan.fallbacks)]
    hidden = frozenset(name for it in envs for name, value in it.items() if mask.is_in(value)) - spec.run_envs
    return replace(plan, spec=replace(spec, secret_envs=hidden))


def _texts(node: Any) -> Iterator[set[str]]:
    """Yield the texts of an encoded value, and then those of its bytes and its tables, a part at a time."""
    from airflow_sky.remote.encoding import tags_in  # most tasks have no such value
    from airflow_sky.remote.tables import unpacked

    yield texts_in(node)
    for content in (base64.b64decode(tag[1]) for tag in tags_in(node) if tag[0] == "base64"):
        yield from ({it.decode(errors="replace")} for it in unpacked(content))
