"""Builds the one description of what a task is made of, for the cache, for a pool and for a service."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from airflow_sky.airflow_api import settings
from airflow_sky.airflow_api.credentials import whose_credentials
from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.compat import redact
from airflow_sky.connections.connector import Connector
from airflow_sky.connections.gateway import gateway
from airflow_sky.content.lookup import Lookup, Unseen
from airflow_sky.jobs.backends.upload import pinned, with_default_config
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec import references
from airflow_sky.spec.fingerprint import Description, hash_of, spec_values
from airflow_sky.spec.model import Spec, masked, secrets_of
from airflow_sky.spec.references import Reference, references_of


def pin(plan: LaunchPlan) -> LaunchPlan:
    """Return the plan with its files and its commits as they are now. What is described is then what is sent."""
    return replace(plan, spec=pinned(plan.spec, gateway().resolved))


def describe(
    plan: LaunchPlan,
    kind: str,
    execution_id: str,
    connector: Connector,
    log: Log,
    warn: Callable[[str], None] | None = None,
    airflow_id: str | None = None,
) -> Description:
    """Describe what a pinned plan is made of, when it is sent through a connection.

    :param kind: ``job``, ``pool`` or ``service``.
    :param warn: Is told of each call to the store that is repeated.
    """
    warn = warn or functools.partial(log.warning, "%s")
    lookup = Lookup(connector, plan.credentials, lambda: variables_of(plan.spec), log, warn)
    client = connector.api_client(log, Masker())  # it says where the plan goes, and is not called
    spec, mask, user = with_default_config(client, plan.spec), secret_mask(plan), client.identity
    values = spec_values(spec) | {
        # A new version of a pool would end the jobs of another Airflow that shares it, so only a job has the id.
        "the deployment": [settings.deployment(), airflow_id] if kind == "job" else settings.deployment(),
        "the connection": [client.conn_id, client.server.url, user.user_id, user.user_name, user.workspace],
        "the credentials": [whose_credentials(*it) for it in sorted(plan.credentials.items())],
        "the references of the secrets": [
            {name: plan.secret_sources.get(name) for name in sorted(secrets_of(task) or task.get("secrets") or ())}
            for task in spec.tasks
        ],
    }
    safe = {name: masked(value, mask) for name, value in values.items()}  # a short secret can be guessed from its hash
    found, secrets = references_of(spec), _unseen_secrets(plan, [it for it in values if safe[it] != values[it]])
    if kind == "job":
        found += [*secrets, *_shared_machine(plan, lookup)]
    elif secrets:  # a version has its secrets in it, so another of them makes another version, in another execution
        safe["the secrets without references"] = execution_id
    if kind == "pool":  # its jobs read these as they are then, so new workers would see nothing more
        found = [it for it in found if it.kind not in references.LIVE]
    known = {it: it.address for it in found if it.name in plan.ignore_changes}
    found = [it if it in known or it.kind == references.GIT else _without_secrets(it, mask) for it in found]
    commits = {it.address: it.commit for it in spec.repositories.values() if it.commit}
    known = {it: commits[it.address] for it in found if it.kind == references.GIT and it.address in commits} | known
    contents = known | lookup.contents(it for it in found if it not in known)
    unseen = {it: mask(why) for it, why in contents.items() if isinstance(why, Unseen)}
    return Description(
        {mask(name): hash_of(value) for name, value in safe.items()},
        {it: execution_id if it in unseen else mask(contents[it]) if it in known else contents[it] for it in found},
        unseen,
        plan.ignore_changes,
    )


def secret_mask(plan: LaunchPlan) -> Callable[[str], str]:
    """Return what hides a plan's secrets and Airflow's in a text, and leaves any other text as it is."""
    masker = Masker(plan.secrets)
    return lambda text: str(redact(masker(text) if masker.is_in(text) else text))


def without_variables(spec: Spec, names: Collection[str]) -> Spec:
    envs = [{name: it for name, it in task.get("envs", {}).items() if name not in names} for task in spec.tasks]
    return replace(spec, tasks=[task | {"envs": own} for task, own in zip(spec.tasks, envs, strict=True)])


def variables_of(spec: Spec) -> Mapping[str, Any]:
    return {name: it for task in spec.tasks for name, it in {**task.get("envs", {}), **secrets_of(task)}.items() if it}


def _without_secrets(reference: Reference, mask: Callable[[str], str]) -> Reference:
    """Leave out an address that has a secret in it. A reference is stored, and an input's URL has been checked."""
    is_safe = reference.kind == references.INPUT or mask(reference.address) == reference.address
    return reference if is_safe else Reference(reference.kind, mask(reference.name))


def _unseen_secrets(plan: LaunchPlan, parts: list[str]) -> list[Reference]:
    """List the secrets that have no reference, and the ``parts`` that have one in their text."""
    given = (name for task in plan.spec.tasks for name, value in secrets_of(task).items() if value is not None)
    names = [name for name in given if name not in plan.secret_sources]
    names += [part.partition(" of stage ")[0].removeprefix("env ").strip("`") for part in parts]
    return [Reference(references.SECRET, name) for name in dict.fromkeys(names)]


def _shared_machine(plan: LaunchPlan, lookup: Lookup) -> list[Reference]:
    """List a job's named cluster, or its pool with what that has mounted or has not looked at."""
    if not plan.pool:
        return [Reference(references.CLUSTER, plan.cluster, plan.cluster)] if plan.cluster else []
    record = None if plan.pool in plan.ignore_changes else lookup.read_pool(plan.pool)
    return [
        Reference(references.POOL, plan.pool, plan.pool),
        *(Reference(*it) for it in (record or {}).get("references", ())),
    ]
