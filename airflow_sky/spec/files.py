"""A job's inputs and outputs: checks them, and puts the steps that move them around its ``run``."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.folders import overlap
from airflow_sky.remote.places import OUTPUT_NAME, RETURN_VALUE, Place, launch_folder
from airflow_sky.remote.values import NOT_READY
from airflow_sky.spec.shell import NEW_FOLDER, REMOTE_PACKAGE, write_remote_package, write_text

MOST_INPUTS = 10_000
WORKDIR = "~/sky_workdir"
_MODULES = (
    *("access", "folders", "hand_back", "home", "imports", "inputs", "libraries", "machine", "made", "parts"),
    *("places", "relay", "saving", "scripts", "steps", "stores", "transfer", "turns", "values"),
)
_START = "import sys, pathlib; job = pathlib.Path(sys.argv[1]); sys.path.append(str(job / 'code.zip'))"
_STEP = f"{_START}; from {REMOTE_PACKAGE}.steps import run; run(sys.argv[2], job, int(sys.argv[3]))"
_RELAY = f"{_START}; from {REMOTE_PACKAGE}.relay import relay; relay(job / 'result')"
# The job's own script runs in a subshell, so it keeps the shell's functions, and may use `exit`, `exec` and `trap`.
# It may also remove the Python that was found before it.
_SCRIPT = """\
_sky_job={new_folder}; : > "$_sky_job/enter"
{files}
_sky_find_python() {{
  hash -r; for _sky_python in python3 "$(cat "${{SKY_RUNTIME_DIR:-$HOME}}/.sky/python_path" 2>/dev/null)" ""; do
    "$_sky_python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null && break
  done
}}
_sky_find_python
if [ -z "$_sky_python" ]; then
  {without_python}
else
  {before} && {{
    ( . "$_sky_job/enter" && . "$_sky_job/run" ) 2>&1 | "$_sky_python" -IS -c "{relay}" "$_sky_job"
    _sky_code=${{PIPESTATUS[0]}}; _sky_find_python; {step} after "$_sky_code"
  }}
fi
_sky_code=$?; rm -rf "$_sky_job"; (exit $_sky_code)
"""
_NO_PYTHON = f"echo 'airflow-sky: inputs and outputs need Python 3.8 or later on the node.'; (exit {NOT_READY})"


class Inputs(dict[str, Place | None]):
    """What goes to each path. ``lists`` has the paths that were given a list, and hold nothing but its items."""

    lists: Sequence[str] = ()


@dataclass(frozen=True)
class Files:
    """What a job takes from a store, and what it leaves there."""

    store: Place
    folder: Place  # the execution's own
    try_number: int
    patience: float
    inputs: Mapping[str, Place | None] = field(default_factory=dict)  # by path. None stands for an empty list.
    outputs: Mapping[str, str] = field(default_factory=dict)  # paths, by name
    shared: bool = False  # whether other jobs use the machine
    by_rank: bool = False  # whether each output is a list, with a URL for each rank
    keeps_result: bool = True
    secret_names: Sequence[str] = ()  # the variables that a result must not repeat
    arguments: Mapping[str, Place] = field(default_factory=dict)  # what a function's call needs, by SHA-256
    clients: Mapping[str, Any] = field(default_factory=dict)  # the settings of each S3 bucket's connection
    on_cluster: bool = False  # whether the shared machine is a cluster, where users look for files, or a pool's worker
    digests: Mapping[str, str] = field(default_factory=dict)  # what inputs must hold, by URL
    launch_id: str | None = None  # names the folder that the job writes to, so that no other launch does
    landmark: str | None = None  # a folder in a store on a disk, by which a node knows that it has the right disk

    def __post_init__(self) -> None:
        if not (self.outputs and self.store.scheme == "s3" and self.store.conn_id):
            return
        for path, place in self.inputs.items():
            if place and place.scheme == "s3" and not place.conn_id and place.endpoint != self.store.endpoint:
                raise SkyConfigError(
                    f"Input {path} is at the service of the task's `credentials`, and the outputs go to the store, "
                    "which is at another. A node has one set of AWS keys, so copy the input to the store's service. "
                    f"If it is there already, write s3://{self.store.conn_id}@{place.bucket}."
                )

    @property
    def own_folder(self) -> Place:
        """The folder that the job writes to."""
        return launch_folder(self.folder, self.launch_id)

    @property
    def tags(self) -> str:
        """What the inputs and outputs add to a launch's digest."""
        inputs = {path: str(place) for path, place in self.inputs.items()}
        return (f".i{_short_hash(inputs)}" if inputs else "") + self.outputs_tag

    @property
    def outputs_tag(self) -> str:
        """The part of a launch's digest that shows which outputs its job saves, and where."""
        return f".o{_short_hash([str(self.folder), self.outputs])}" if self.outputs else ""

    def around(self, run: str, stage: int, stages: int) -> str:
        """Return a stage's script, with the steps before and after it."""
        moves_files = bool(self.inputs or self.outputs)
        plan = {
            "store": self.store,
            "landmark": self.landmark or self.store.key,
            "folder": self.own_folder,
            "digests": self.digests,
            "inputs": self.inputs,
            "lists": self.inputs.lists if isinstance(self.inputs, Inputs) else [],
            "outputs": self.outputs,
            "arguments": self.arguments,
            "clients": self.clients,
            "shared": self.shared,
            "on_cluster": self.on_cluster,
            "try_number": self.try_number,
            "patience": self.patience,
            "stage": stage,
            "is_last": stage == stages - 1,
            "secrets": self.secret_names,
            "keeps_result": self.keeps_result,
            # That a lone job has printed no result is not worth installing a library for.
            "keeps_no_result": moves_files or stages > 1 or self.by_rank or self.store.scheme == "file",
        }
        files = [
            write_text("$_sky_job/run", run),
            write_text("$_sky_job/plan.json", json.dumps(plan)),
            write_remote_package("$_sky_job/code.zip", *_MODULES),
        ]
        step = f'"$_sky_python" -I -c "{_STEP}" "$_sky_job"'
        return _SCRIPT.format(
            new_folder=NEW_FOLDER,
            files="\n".join(files),
            without_python=_NO_PYTHON if moves_files else '( . "$_sky_job/run" )',
            before=f"{step} before $$" if moves_files or self.arguments else "true",
            relay=_RELAY,
            step=step,
        )


def read_store(url: Any, where: str) -> Place:
    """Read the URL of a store. The error does not repeat it, as it may hold a key."""
    place = Place.parse(url.strip()) if isinstance(url, str) else None
    if place is None or not url.strip().isprintable() or re.search(r"[?#]|(^|/)\.\.?(/|$)", place.key):
        raise SkyConfigError(
            f"{where} must be a URL such as s3://bucket/folder, gs://bucket/folder or file:///mnt/folder, with no key "
            "or options in it. To name an AWS connection, which can have an endpoint_url, write s3://conn_id@bucket."
        )
    return place


def read_outputs(given: Mapping[Any, Any], shared: bool) -> dict[str, str]:
    """Check the argument ``outputs``, and return the paths by name."""
    if RETURN_VALUE in given:
        raise SkyConfigError(f"The output name {RETURN_VALUE} is reserved.")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(OUTPUT_NAME, name):
            raise SkyConfigError(
                f"outputs maps names to paths, as in {{'model': '~/out'}}. A name starts with a letter and has up to "
                f"100 letters, digits, _ and -, which {str(name)[:120]!r} does not."
            )
    return {name: _path(path, f"The path of output {name}", shared) for name, path in given.items()}


def read_inputs(given: Mapping[Any, Any], shared: bool, locate: Callable[[Place], Place]) -> Inputs:
    """Check the argument ``inputs``, and return what goes to each path. A list's items go to ``0``, ``1`` and so on."""
    paths = [_path(path, "A key of inputs", shared) for path in given]
    if both := overlap((path, posixpath.join("" if path.startswith("~/") else WORKDIR, path)) for path in paths):
        raise SkyConfigError(f"The inputs {both[0]} and {both[1]} would overwrite each other.")
    found = Inputs()
    for path, value in zip(paths, given.values(), strict=True):
        for inner, place in _places(path, value):
            found[inner] = place and locate(place)
            if len(found) > MOST_INPUTS:
                raise SkyConfigError(f"inputs has over {MOST_INPUTS:,} URLs. Give the URL of a folder that holds them.")
    found.lists = [path for path in paths if path not in found]
    return found


def _places(path: str, value: Any) -> Iterator[tuple[str, Place | None]]:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        items = list(value)  # a mapped task's outputs are read one by one as they are asked for
        if not items:
            yield path, None
        # In Airflow's own list, a mapped task that has failed or skipped itself is None. It leaves a gap.
        has_gaps = type(value).__module__.startswith("airflow.") and any(it is not None for it in items)
        for index, item in enumerate(items):
            yield from () if has_gaps and item is None else _places(f"{path}/{index}", item)
        return
    if value is None or value in ("", "None"):
        raise SkyConfigError(f"Input {path} has no URL. Check that the task before it declares an output of that name.")
    text = str(value) if isinstance(value, str) or hasattr(value, "protocol") else ""  # as an ObjectStoragePath has
    line = re.sub(r"[\r\n]\s*\Z", "", text.lstrip())  # a name may end in a space, which the store's listing shows
    if not (place := Place.parse(line) or Place.parse(line.rstrip())):
        raise SkyConfigError(
            f"Input {path} must be an s3://, gs:// or file:/// URL with no key in it, or a list of those. "
            "For a local file, use file_mounts."
        )
    yield path, place


def _path(given: Any, what: str, shared: bool) -> str:
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    path = posixpath.normpath(text)
    if not text.isprintable() or "://" in text or ".." in text.split("/") or path.strip("/") in ("", ".", "~"):
        raise SkyConfigError(f"{what} must name a file or a folder on the node, such as ~/data, without `..` in it.")
    if re.search(r"[$*]|^~[^/]", path):
        raise SkyConfigError(f"{what} is {path}, but variables, wildcards and ~user are not expanded.")
    if shared and path.startswith("/"):
        raise SkyConfigError(
            f"{what} is {path}, which other jobs on the same machine would see. "
            "On a pool or a shared cluster, use a path under ~ or one that is relative to the workdir."
        )
    return path


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
