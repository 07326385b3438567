"""Asks a server whether it would accept the tasks, by its schema, its admin policy, its volumes and its nodes."""

from __future__ import annotations

import functools
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import yaml

from airflow_sky.client.masking import Masker
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log
from airflow_sky.client.text import one_line
from airflow_sky.errors import SkyConfigError, SkyRequestError
from airflow_sky.hooks import SkyHook
from airflow_sky.jobs.backends.upload import with_default_config
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.lint.findings import ERROR, Finding
from airflow_sky.lint.unknown import UNKNOWN
from airflow_sky.operators import SkyletJobOperator
from airflow_sky.spec.config import check_not_dropped
from airflow_sky.spec.model import Spec

Question = Callable[[str, Row], Awaitable[str | None]]

_RETRY_TIMEOUT = 20.0


def validate(conn_id: str, plans: Sequence[tuple[LaunchPlan, Any, Finding]], log: Log) -> set[Finding]:
    """Return the server's refusals. No secret and no file is sent, and equal tasks are sent once."""

    answers: dict[tuple[object, str, str], str | None] = {}

    async def ask(question: Question, text: str, config: Row) -> str | None:
        if (key := (question, text, json.dumps(config, default=str))) not in answers:
            answers[key] = await question(text, config)
        return answers[key]

    async def ask_all(client: RestClient) -> set[Finding]:
        client.retry_timeout, found = _RETRY_TIMEOUT, set()
        version, find_room = (await client.info()).api_version, functools.partial(_lack_of_room, client)
        for plan, _, place in (it for it in plans if not isinstance(it[1], SkyletJobOperator)):
            spec = with_default_config(client, plan.spec.completed().hidden(Masker(plan.secrets)))
            for task in spec.tasks:
                task["envs"] = {name: it for name, it in task.get("envs", {}).items() if name not in spec.run_envs}
                task |= {"run": "true"} if spec.function else {}
            try:
                check_not_dropped(spec.config, version)
            except SkyConfigError as error:
                found.add(place.saying(ERROR, str(error)))
            if refusal := await ask(client.validate, spec.to_yaml("lint", {}), spec.config):
                found |= set() if UNKNOWN in refusal else {place.saying(ERROR, f"SkyPilot refuses the task: {refusal}")}
                continue
            for what, request in _requests(plan, spec):
                if lack := await ask(find_room, request, spec.config):
                    found.add(place.saying(ERROR, f"No node can hold {what}: {lack}"))
        return found

    return SkyHook(conn_id).connector().call(ask_all, log)


def _requests(plan: LaunchPlan, spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield the machines that a task asks for, also under each fallback, as tasks that have nothing else."""
    variants = {"the task": spec} | {f"fallbacks[{at}]": it.applied_to(spec) for at, it in enumerate(plan.fallbacks)}
    for what, variant in () if plan.pool else variants.items():
        for task in variant.tasks:
            text = yaml.safe_dump({key: task[key] for key in ("resources", "num_nodes", "config") if key in task})
            if UNKNOWN not in text and task.get("resources"):
                yield what, text


async def _lack_of_room(client: RestClient, task: str, config: Row) -> str | None:
    """Return SkyPilot's words if none of its clouds has such a node, busy or not."""
    try:
        await client.check_feasible(task, config)
    except (SkyConfigError, SkyRequestError) as error:
        if getattr(error, "kind", None) == "ResourcesUnavailableError":
            return one_line(str(error).partition(": ")[2])
        client.log.warning("Whether a node can hold a task is unknown. %s", error)
    return None
