"""What it takes to apply a version of a service again. It is a stored format, and holds no secret."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_sky.airflow_api.credentials import credentials_for
from airflow_sky.airflow_api.exposure import secrets_to_refuse
from airflow_sky.airflow_api.secrets import is_reference, render_secrets, render_text
from airflow_sky.client.masking import Masker
from airflow_sky.client.serve import SERVICE, service_hash
from airflow_sky.compat import mask_secret, secret_sources
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.plan import FROM_CREDENTIALS, LaunchPlan
from airflow_sky.jobs.stored import Stored
from airflow_sky.remote.values import texts_in
from airflow_sky.spec.fingerprint import hash_of
from airflow_sky.spec.model import Document, secrets_of
from airflow_sky.spec.sensitive import is_a_secret_env


@dataclass(frozen=True)
class Upload(Stored):
    """The zip of a version's local files: in the store, or here if it is small and there is none."""

    blob_id: str
    size: int
    checksum: str
    url: str | None = None
    packed: str | None = None

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.packed or "")


@dataclass(frozen=True)
class Definition(Stored):
    """A version's task, without the values of its secrets."""

    task: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str | None] = field(default_factory=dict)  # where each is from, if it has a reference
    credentials: dict[str, str] = field(default_factory=dict)
    upload: Upload | None = None
    contents: list[tuple[str, str, str, str]] = field(default_factory=list)  # each `Reference`, and what it stood for
    copies: list[str] | None = None  # the URLs of what the store keeps for it, unless that is not known
    problem: str | None = None  # why it cannot be applied again

    @classmethod
    def of(cls, task: Document, config: Document, plan: LaunchPlan | None) -> Definition:
        """Make the definition of a task that is about to be sent."""
        envs = {name: str(value) for name, value in (task.get("envs") or {}).items()}
        names = [name for name, it in envs.items() if is_a_secret_env(name, it)]
        names += [name for name, it in secrets_of(task).items() if it is not None]
        bare = _with_values(task, dict.fromkeys(names))
        known = secrets_to_refuse(plan) if plan else Masker()
        if known.including(map(str, filter(None, secrets_of(task).values()))).is_in(*texts_in([bare, config])):
            return cls(problem="its spec has a secret written out in it")
        return cls(
            bare,
            config,
            {name: plan.secret_sources.get(name) if plan else None for name in names},
            plan.credentials if plan else {},
        )

    @classmethod
    def adopted(cls, task: Document) -> tuple[str, Definition]:
        """Make the hash and the definition of a version that was applied with no history, from SkyPilot's copy."""
        found = cls.of(task, {}, None) if "service" in task else None
        if found is None or task.get("file_mounts_mapping") or isinstance(task.get("workdir"), str):
            found = cls(problem="it was applied before its history began, and Airflow does not have its files")
        metadata = {SERVICE.mark: f"1-{hash_of(found.task)[:16]}", **(task.get("_metadata") or {})}
        spec_hash = service_hash(str(metadata[SERVICE.mark]).removeprefix("1-"), task.get("service") or {})
        return spec_hash, found if found.problem else replace(found, task=found.task | {"_metadata": metadata})

    @property
    def references(self) -> list[str] | None:
        """The templates of its secrets, as in `LaunchPlan`."""
        sources = [it for it in self.secrets.values() if it != FROM_CREDENTIALS]
        return None if None in sources else list(filter(None, sources))

    @property
    def borrowed(self) -> list[str]:
        """The secrets that cannot be read again, and so get the latest version's values."""
        return [name for name, source in self.secrets.items() if source is None]

    def with_secrets(self, latest: Document) -> tuple[Document, list[str]]:
        """Return the task and its secrets, read again. One that has no reference is that of the ``latest`` version."""
        references = {name: it for name, it in self.secrets.items() if is_reference(it)}
        found = render_secrets(references, lambda it: render_text(it, secret_sources()))
        others = {**(latest.get("envs") or {}), **secrets_of(latest), **credentials_for(self.credentials).secrets}
        given = {name: found.get(name, others.get(name)) for name in self.secrets}
        if missing := [name for name, value in given.items() if value is None]:
            raise SkyConfigError(
                f"its secret {missing[0]} has no reference, and the latest version has none of that name"
            )
        for secret in Masker(values := list(map(str, given.values()))).values:
            mask_secret(secret)
        return _with_values(self.task, given), values


def _with_values(task: Document, values: Mapping[str, object]) -> Document:
    """Return a task in which these envs and secrets have other values, and keep their places."""
    sections = {key: task[key] for key in ("envs", "secrets") if isinstance(task.get(key), dict)}
    return task | {key: {name: values.get(name, it) for name, it in own.items()} for key, own in sections.items()}
