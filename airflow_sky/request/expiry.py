"""Refuses keys that expire, wherever they would be needed long after the launch. Nothing can renew a job's secrets."""

from __future__ import annotations

import json
from collections.abc import Iterator

from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import FROM_CREDENTIALS, LaunchPlan
from airflow_sky.remote.values import GCP_KEY
from airflow_sky.spec.model import secrets_of

_TOKENS = {
    "AWS_SESSION_TOKEN": "aws",
    "AWS_SECURITY_TOKEN": "aws",
    "CLOUDSDK_AUTH_ACCESS_TOKEN": "gcp",
    "GOOGLE_OAUTH_ACCESS_TOKEN": "gcp",
}
_SCHEMES = {"aws": "s3", "gcp": "gs"}
_LASTING = {"aws": "an IAM user's keys", "gcp": "a service account's key"}


def check_keys_for_files(plan: LaunchPlan) -> None:
    """Refuse a job whose save, or whose fetch after a recovery, would be made with keys that expire."""
    if not (files := plan.spec.files):
        return
    fetched = {it.scheme for it in (*files.inputs.values(), *files.arguments.values()) if it}
    for cloud, name in _expiring(plan):
        if cloud == "gcp" and name != GCP_KEY:  # Google's library reads no token from a variable
            continue
        saved = {"outputs": files.outputs, "checkpoint": files.checkpoint, "return value": plan.spec.function}
        if files.store.scheme == _SCHEMES[cloud] and (what := next((it for it in saved if saved[it]), None)):
            raise _refusal(plan, cloud, name, f"the job could not save its {what} after that")
        if _SCHEMES[cloud] in fetched:
            raise _refusal(plan, cloud, name, "a job that starts or recovers after that could not fetch its inputs")


def check_keys_for_replacements(plan: LaunchPlan, kind: str) -> None:
    """Refuse a pool or a service whose later machines would be given keys that have expired."""
    for cloud, name in _expiring(plan):
        machine = "worker" if kind == "pool" else "replica"
        raise _refusal(plan, cloud, name, f"a {machine} that SkyPilot starts after that would fail")


def _expiring(plan: LaunchPlan) -> Iterator[tuple[str, str]]:
    """Yield the cloud and the name of each variable that holds such keys."""
    for task in plan.spec.tasks:
        given = {**task.get("envs", {}), **(secrets_of(task) or dict.fromkeys(task.get("secrets") or ()))}
        for written, value in given.items():
            if (name := written.removeprefix("secrets:")) in _TOKENS and value != "":
                yield _TOKENS[name], name
            elif name == GCP_KEY and plan.secret_sources.get(name) == FROM_CREDENTIALS and _is_a_session(value):
                yield "gcp", name


def _is_a_session(text: str) -> bool:
    """Return whether a Google key stands for a sign-in that ends, or is only a token."""
    key = json.loads(text)
    key = key.get("source_credentials") or key
    is_token = bool({"access_token", "token"} & {*key}) and "refresh_token" not in key
    return is_token or key.get("type") == "external_account_authorized_user"


def _refusal(plan: LaunchPlan, cloud: str, name: str, harm: str) -> SkyConfigError:
    is_ours = plan.secret_sources.get(name) == FROM_CREDENTIALS
    keys = f"The keys of connection {plan.credentials[cloud]!r}" if is_ours else f"The keys that go with {name}"
    return SkyConfigError(
        f"{keys} expire, and {harm}. Leave them out and give the nodes an identity of their own, "
        f"or name a connection that has {_LASTING[cloud]} in `credentials`."
    )
