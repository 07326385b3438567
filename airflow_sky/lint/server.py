"""Asks a server whether it would accept the tasks, by its schema, its admin policy and its volumes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient
from airflow_sky.client.retry import Log
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.backends.upload import with_default_config
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.lint.findings import ERROR, Finding
from airflow_sky.lint.unknown import UNKNOWN
from airflow_sky.operators import SkyletJobOperator

_RETRY_TIMEOUT = 20.0


def validate(conn_id: str, plans: Sequence[tuple[LaunchPlan, Any, Finding]], log: Log) -> set[Finding]:
    """Return the server's refusals. No secret and no file is sent, and equal tasks are sent once."""

    async def ask(client: RestClient) -> set[Finding]:
        client.retry_timeout, answers, found = _RETRY_TIMEOUT, {}, set()
        await client.info()
        for plan, _, place in (it for it in plans if not isinstance(it[1], SkyletJobOperator)):
            spec = with_default_config(client, plan.spec.completed().hidden(Masker(plan.secrets)))
            for task in spec.tasks:
                task["envs"] = {name: it for name, it in task.get("envs", {}).items() if name not in spec.run_envs}
                task |= {"run": "true"} if spec.function else {}
            text = spec.to_yaml("lint", {})
            if (key := (text, json.dumps(spec.config, default=str))) not in answers:
                answers[key] = await client.validate(text, spec.config)
            if (refusal := answers[key]) and UNKNOWN not in refusal:
                found.add(place.saying(ERROR, f"SkyPilot refuses the task: {refusal}"))
        return found

    return SkyHook(conn_id).run_with_client(ask, log=log)
