"""What a try keeps of its launch, so that it can be set up again. It is a stored format, and holds no secret."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_sky import __version__
from airflow_sky.airflow_api.exposure import secrets_to_refuse
from airflow_sky.content.description import without_variables
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.jobs.stored import Stored, UnreadableValue
from airflow_sky.remote.checkpoints import Origin
from airflow_sky.spec.files import Inputs
from airflow_sky.spec.model import Document, Spec, masked, secrets_of
from airflow_sky.spec.script import Script
from airflow_sky.spec.sensitive import is_a_secret_env

SMALL_REPLAY = 64_000  # characters. A larger one is stored only when the job has failed.


@dataclass(frozen=True)
class Upload(Stored):
    """A local file or folder of the task. Its content is not kept."""

    path: str
    name: str
    must_be_folder: bool
    digest: str


@dataclass(frozen=True)
class Replay(Stored):
    """A rendered task, with its function's call and the URLs of its files."""

    release: str
    digest: str  # the plan's
    dag_folder: str
    stages: list[dict[str, Any]]  # a function's `run` has only what comes before the call
    config: dict[str, Any] = field(default_factory=dict)
    secrets: dict[str, str | None] = field(default_factory=dict)  # where each is from, if it has a reference
    credentials: dict[str, str] = field(default_factory=dict)
    pool: str | None = None
    fallback: str | None = None
    uploads: list[Upload] = field(default_factory=list)
    repositories: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # URLs and commits, by stage
    sources: dict[str, str] = field(default_factory=dict)  # a hash of each file that it was made from, by path
    call: str | None = None  # in base64, or the name under which `arguments` has it
    arguments: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str | None] = field(default_factory=dict)
    lists: list[str] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None  # its checkpoint's

    @classmethod
    def of(cls, plan: LaunchPlan, dag_file: str, read_from: Iterable[Path]) -> Replay:
        """Describe a pinned plan. ``read_from`` are the files that it was made from, besides the DAG's."""
        spec, files, function, mask = plan.spec, plan.spec.files, plan.spec.function, secrets_to_refuse(plan)
        given = (name for task in spec.tasks for name, value in secrets_of(task).items() if value is not None)
        # One that an env file or the YAML has is in no rendered field, and Airflow does not know it.
        envs = ((name, str(value)) for task in spec.tasks for name, value in task.get("envs", {}).items())
        hidden = spec.secret_envs | {name for name, it in envs if is_a_secret_env(name, it)}
        digests = spec.bundle.contents.digests if spec.bundle else {}
        paths = [Path(dag_file), *read_from, *(_shipped(function) if function else ())]

        def hide(text: str) -> str:
            return mask(text) if mask.is_in(text) else text

        return cls(
            *(__version__, plan.digest, str(Path(dag_file).parent)),
            stages=[masked(_bare(task, spec), hide) for task in without_variables(spec, hidden).tasks],
            config=masked(spec.config, hide),
            secrets={name: plan.secret_sources.get(name) for name in (*given, *sorted(hidden))},
            credentials=plan.credentials,
            pool=plan.pool,
            fallback=plan.fallback,
            uploads=[Upload(str(it.path), it.name, it.must_be_folder, digests[it.name]) for it in spec.sources],
            repositories={str(at): (it.url, it.commit or it.ref) for at, it in spec.repositories.items()},
            sources={str(path): checksum for path in paths if (checksum := hash_of_file(path))},
            call=_call(function) if function else None,
            arguments={name: str(it) for name, it in files.arguments.items()} if files else {},
            inputs={path: it and str(it) for path, it in files.inputs.items()} if files else {},
            lists=list(files.inputs.lists) if files and isinstance(files.inputs, Inputs) else [],
            digests=dict(files.digests) if files else {},
            outputs=dict(files.outputs) if files else {},
            origin=files.checkpoint.origin if files and files.checkpoint else None,
        )

    def packed(self) -> str:
        return base64.b64encode(zlib.compress(json.dumps(self.encode(), default=str).encode())).decode()

    @classmethod
    def unpack(cls, text: object) -> Replay:
        try:
            return cls.decode(json.loads(zlib.decompress(base64.b64decode(str(text)))))
        except (ValueError, zlib.error):
            raise UnreadableValue("What the task has kept of its launch is damaged.") from None


def hash_of_file(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    return None


def _bare(task: Document, spec: Spec) -> Document:
    """Return a stage without its secrets' values, and without the script that makes a function's call."""
    bare = dict(task)
    if secrets := secrets_of(task):
        bare["secrets"] = {name: None for name, value in secrets.items() if value is None}  # the server has these
    return bare | {"run": task["run"].replace(spec.function.text, "")} if spec.function else bare


def _call(function: Script) -> str:
    return function.upload_name if function.upload else base64.b64encode(function.archive).decode()


def _shipped(function: Script) -> Iterator[Path]:
    """Yield the paths of the files that have gone with a function."""
    with zipfile.ZipFile(io.BytesIO(function.archive)) as archive:
        folders = json.loads(archive.read("call.json"))["folders"]
        for name in archive.namelist():
            yield from (Path(real + name[len(it) :]) for it, real in folders.items() if name.startswith(f"{it}/"))
