"""One stage of a past try, as it is set up again, and what of it is no longer as it was."""

from __future__ import annotations

import base64
import re
import shlex
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from airflow_sky import __version__
from airflow_sky.debug.past_try import PastTry
from airflow_sky.debug.replay import Replay, Upload, hash_of_file
from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.build import script_of
from airflow_sky.remote.values import SECRET_NAMES, WITH_PDB
from airflow_sky.spec import references
from airflow_sky.spec.bundle import Bundle, Source
from airflow_sky.spec.model import Document, Spec
from airflow_sky.spec.variables import EXECUTION_ID

# `job` is the try's own script, beside this one. A function's script takes its stored arguments away, so gets a copy.
_RUN = """\
#!/bin/bash
# Runs the job. With --pdb, a function stops at its first line.
_sky_here=$(cd "$(dirname "$0")" && pwd)
{enter}
[ "${{1-}}" != --pdb ] || export {pdb}=1
_sky_job=$(mktemp -d "$_sky_here/run.XXXXXX"); trap 'rm -rf "$_sky_job"' EXIT
cp -R "$_sky_here/given" "$_sky_job/" 2>/dev/null; echo '{{"store": ["file", "", ""]}}' > "$_sky_job/plan.json"
cd ~/sky_workdir && ( . "$_sky_here/job" )
"""
_RUN_OF_ITS_OWN = re.compile(r"OPENLINEAGE_\w*PARENT_ID")


@dataclass(frozen=True)
class PastStage:
    """A stage of one rank.

    :param dag_folder: Where the DAG's folder is on this machine, if it is not where the worker had it.
    """

    past: PastTry
    replay: Replay
    index: int
    rank: int
    dag_folder: Path | None

    @cached_property
    def task(self) -> Document:
        """The stage, under an execution id of its own, so that what it saves by that id is not the run's."""
        task = self.replay.stages[self.index]
        envs = {name: it for name, it in task.get("envs", {}).items() if not _RUN_OF_ITS_OWN.fullmatch(name)}
        envs |= {EXECUTION_ID: uuid.uuid4().hex[:16]}
        envs |= {SECRET_NAMES: " ".join(self.replay.secrets)} if self.replay.call and self.replay.secrets else {}
        scripts = {key: _with_key_in_memory(task[key]) for key in ("setup", "run") if key in task}
        return task | scripts | {"envs": envs}

    @cached_property
    def sources(self) -> list[Source]:
        for upload in (it for it in self._uploads if not self._here(it.path).exists()):
            raise SkyConfigError(
                f"The try has uploaded {upload.path}, which this machine does not have. If the DAG's folder is "
                f"elsewhere here than {self.replay.dag_folder}, name it with --dag-folder."
            )
        return [Source(self._here(it.path), it.name, "the upload", it.must_be_folder) for it in self._uploads]

    @cached_property
    def bundle(self) -> Bundle:
        return Bundle(self.sources)

    @property
    def job_script(self) -> str:
        call = self.replay.call
        function = script_of(call if call in self.replay.arguments else base64.b64decode(call))[0] if call else ""
        return str(self.task.get("run", "")) + function

    def run_script(self, enter: str) -> str:
        """Return the script that runs the job, after the lines that ``enter`` its environment."""
        handle = self.past.record.handle
        ranks = {"SKYPILOT_JOB_RANK": self.rank, "SKYPILOT_NUM_JOBS": len(handle.job_ids)} if handle else {}
        return _RUN.format(enter=f"{enter}\n{exports(ranks)}", pdb=WITH_PDB)

    def changes(self) -> Iterator[str]:
        """Say what has changed since the try, and what cannot be compared."""
        replay, handle = self.replay, self.past.record.handle
        for upload in self._uploads:
            if self.bundle.contents.digests[upload.name] != upload.digest:
                yield f"{self._here(upload.path)} has changed. It is used as it is now."
        for path, checksum in replay.sources.items():
            if (now := hash_of_file(self._here(path))) != checksum:
                yield f"{self._here(path)} {'has changed' if now else 'is not here'}. The try's version is used."
        if handle and (
            (handle.spec_hash != replay.digest and not replay.fallback) or handle.fallback != replay.fallback
        ):
            yield "The job was launched from another version of the task, or with another fallback, than is set up."
        if replay.call and replay.release != __version__:
            yield f"The function was packed by release {replay.release}, and this is {__version__}."
        unseen = [f"input {path}" for path, url in replay.inputs.items() if url and url not in replay.digests]
        unseen += map(str, references.references_of(Spec({}, [self.task], config=replay.config)))
        unseen += [f"the secret {name}" for name in replay.secrets]
        if unseen:
            yield f"These are taken as they are now, and cannot be compared: {', '.join(unseen[:20])}."

    @property
    def _uploads(self) -> list[Upload]:
        return [it for it in self.replay.uploads if it.name in self.task.get("file_mounts_mapping", {}).values()]

    def _here(self, path: str) -> Path:
        if self.dag_folder and Path(path).is_relative_to(self.replay.dag_folder):
            return self.dag_folder / Path(path).relative_to(self.replay.dag_folder)
        return Path(path)


def exports(variables: Mapping[str, object]) -> str:
    return "\n".join(f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items())


def _with_key_in_memory(script: str) -> str:
    """Google's libraries read a key only from a file."""
    return script.replace("_sky_key=$(mktemp)", "_sky_key=$(mktemp -p /dev/shm)", 1)
