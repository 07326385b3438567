"""A job's definition, checked and with its overrides applied."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.values import MARKER, SECRET_NAMES
from airflow_sky.spec.bundle import Bundle, Source
from airflow_sky.spec.files import Files
from airflow_sky.spec.git import REF_VARIABLES, GitWorkdir
from airflow_sky.spec.once import once
from airflow_sky.spec.resources import describe, service_port
from airflow_sky.spec.script import Script

Document = dict[str, Any]

# Ray's driver waits only half a second for a job's last lines, and a result is often the very last.
_LINGER = "\n\n{ _sky_code=$?; set +x; } 2>/dev/null; sleep 2; (exit $_sky_code)\n"
_OF_FUNCTION = "fn-"
_DOCKER = ("SKYPILOT_DOCKER_PASSWORD", "SKYPILOT_DOCKER_SERVER", "SKYPILOT_DOCKER_USERNAME")


@dataclass(frozen=True)
class Spec:
    """A job's definition: its tasks, and the local files and git repositories that they need."""

    header: Document  # what a pipeline or a group says of itself, without its name
    tasks: list[Document] = field(repr=False)
    sources: list[Source] = field(default_factory=list)
    repositories: dict[int, GitWorkdir] = field(default_factory=dict)  # by task
    name: str | None = None  # the header's, which the job does not keep
    run_envs: frozenset[str] = frozenset()  # the envs that describe the Airflow run, some of which differ between tries
    expects_result: bool = False
    function: Script | None = None  # the call that `run` makes, which stands for it in the digest
    files: Files | None = None
    config: Document = field(default_factory=dict, repr=False)  # SkyPilot's settings for the launch
    warnings: list[str] = field(default_factory=list, repr=False)  # about what is probably wrong
    bundle: Bundle | None = field(default=None, repr=False)  # the sources as they were when the spec was pinned
    secret_envs: frozenset[str] = frozenset()  # the envs that hold a secret, and so are sent among the secrets

    @property
    def secrets(self) -> list[str]:
        return [value for task in self.tasks for value in secrets_of(task).values() if value is not None]

    @property
    def digest(self) -> str:
        """A hash that is the same if two tries would run the same thing. A rotated secret does not change it."""
        tasks = []
        for task in self.tasks:
            envs = {name: value for name, value in task.get("envs", {}).items() if name not in self.run_envs}
            tasks.append(task | {"envs": envs, "secrets": sorted(secrets_of(task)), "file_mounts_mapping": None})
        tasks = [task | {"run": self.function.call} for task in tasks] if self.function else tasks
        digest = hashlib.sha256(_dump([self.header, *tasks, *filter(None, [self.config])]).encode()).hexdigest()[:12]
        return (_OF_FUNCTION if self.function else "") + digest + (self.files.tags if self.files else "")

    def describe(self) -> list[str]:
        """Return a line for each task, with its number of nodes and its hardware."""
        lines = []
        for index, task in enumerate(self.tasks):
            stage, nodes = f"{task.get('name') or index + 1}: " if len(self.tasks) > 1 else "", task.get("num_nodes", 1)
            lines.append(f"{stage}{nodes} node{'' if nodes == 1 else 's'} with {describe(task.get('resources', {}))}")
        return lines

    def completed(self, server_url: str | None = None) -> Spec:
        """Add what is sent and does not count in the digest."""
        tasks = []
        for index, task in enumerate(self.tasks):
            envs = dict(task.get("envs", {}))
            if repository := self.repositories.get(index):
                envs = {name: value for name, value in envs.items() if name not in REF_VARIABLES} | repository.envs()
            if server_url and task.get("api_server_access", True):
                envs.setdefault("SKYPILOT_API_SERVER_ENDPOINT", server_url)
            if self.function and secrets_of(task):
                envs[SECRET_NAMES] = " ".join(name.removeprefix("secrets:") for name in secrets_of(task))
            run = task.get("run") or ""
            lingers = run and (self.expects_result or MARKER in run)
            if self.files:
                run = self.files.around(run, index, len(self.tasks))
            if run:
                task = task | {"run": run + _LINGER if lingers else run}
            tasks.append(_as_secrets(task | {"envs": envs}, self.secret_envs) if envs else task)
        return replace(self, tasks=tasks)

    def hidden(self, mask: Callable[[str], str]) -> Spec:
        """Hide the secrets, and ``mask`` every other text before YAML quotes and folds it."""

        def hide(task: Document) -> Any:
            secrets = {name: None if value is None else "***" for name, value in secrets_of(task).items()}
            return masked(task | {"secrets": secrets} if secrets else task, mask)

        return replace(self, header=masked(self.header, mask), tasks=[hide(task) for task in self.tasks])

    def to_yaml(self, name: str, metadata: Mapping[str, str], send_id: str = "") -> str:
        """Return the YAML of a managed job's launch.

        Only a header names a job, and any key that SkyPilot does not expect there makes the header a task. Without
        ``metadata`` the YAML is only to be read or checked, and each ``run`` stays as it is.
        """
        tasks = self.tasks
        if metadata:
            tasks = [task | {"run": once(task["run"], send_id)} if task.get("run") else task for task in tasks]
            tasks = [_marked(task, metadata) for task in tasks]
        return _dump([{"name": name, **self.header}, *tasks])

    def to_cluster_yaml(self, name: str, metadata: Mapping[str, str], more_idle_minutes: int = 0) -> str:
        """Return the YAML of a launch on a cluster.

        A task with no ``run`` gets one, or it would make no job to watch.
        """
        [task] = copy.deepcopy(self.tasks)
        if more_idle_minutes:
            task["resources"]["autostop"]["idle_minutes"] += more_idle_minutes
        return marked_yaml(task | {"name": name, "run": task.get("run") or "true"}, metadata)

    def as_pool(self, workers: int | None) -> Document:
        """Return the task as a pool, with ``workers`` in it. The server ignores a number sent beside the YAML."""
        if len(self.tasks) > 1:
            raise SkyConfigError("A pool is described by one YAML document, not by a pipeline.")
        task = self.tasks[0] if workers is None else self.tasks[0] | {"pool": {"workers": workers}}
        if "pool" not in task or not isinstance(task["pool"] or {}, dict):
            raise SkyConfigError("A pool needs `workers`, or a `pool:` section in its YAML.")
        return task | {"pool": task["pool"] or {}}

    def as_service(self) -> Document:
        """Return the task, if it describes a service, with the port that gets requests.

        SkyPilot's CLI fills that in. Its server accepts a service without one, and then never starts a replica.
        """
        if len(self.tasks) > 1:
            raise SkyConfigError("A service is described by one YAML document, not by a pipeline.")
        [task] = self.tasks
        section = task.get("service")
        if not isinstance(section, dict) or "readiness_probe" not in section:
            raise SkyConfigError("A service needs a `service:` section with a `readiness_probe`, such as /health.")
        if not task.get("run"):
            raise SkyConfigError("A service needs a `run` that starts its server.")
        return task | {"service": section | {"ports": service_port(task.get("resources", {}), section.get("ports"))}}


def _as_secrets(task: Document, names: frozenset[str]) -> Document:
    """Move these envs to the secrets. SkyPilot wants all of a registry's login in one of the two."""
    has_login = any(name.startswith(_DOCKER) for name in names)
    moved = {name: it for name, it in task["envs"].items() if name in names or (has_login and name.startswith(_DOCKER))}
    if not moved:
        return task
    envs = {name: value for name, value in task["envs"].items() if name not in moved}
    return task | {"envs": envs, "secrets": {**moved, **(secrets_of(task) or dict.fromkeys(task.get("secrets") or ()))}}


def marked_yaml(task: Document, metadata: Mapping[str, str]) -> str:
    return _dump([_marked(task, metadata)])


def _marked(task: Document, metadata: Mapping[str, str]) -> Document:
    return task | {"_metadata": {**task.get("_metadata", {}), **metadata}}


def masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Return a copy of a document's value in which each key and each item has been masked."""
    if isinstance(value, dict):
        return {masked(key, mask): masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, mask) for item in value]
    return value if mask(str(value)) == str(value) else mask(str(value))


def same_digest(stored: str, ours: str) -> bool:
    """Return whether a stored digest counts as equal to ours.

    Release 0.1.0 hashed a function's file and line too, so its digests cannot show that one has changed. Release 0.2.0
    put the cache key after ``.k``.
    """
    return stored.partition(".k")[0] == ours or (ours.startswith(_OF_FUNCTION) and not stored.startswith(_OF_FUNCTION))


def secrets_of(task: Document) -> Mapping[str, str | None]:
    """Return a task's secrets by name. A list of references gives none."""
    secrets = task.get("secrets")
    return secrets if isinstance(secrets, dict) else {}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        # Python's YAML writer and libyaml disagree on Unicode's own line breaks, unless they are escaped.
        style = '"' if set(text) & set("\x85\u2028\u2029") else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(documents: list[Document]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)
