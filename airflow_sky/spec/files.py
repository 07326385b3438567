"""The inputs and outputs that a spec carries, and the steps that it puts around its ``run`` to move them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_sky.errors import SkyConfigError
from airflow_sky.remote.checkpoints import Origin
from airflow_sky.remote.store_urls import StoreUrl, launch_folder
from airflow_sky.remote.values import NOT_READY
from airflow_sky.spec.shell import NEW_FOLDER, REMOTE_PACKAGE, write_remote_package, write_text

WORKDIR = "~/sky_workdir"
_MODULES = (
    *("access", "folders", "hand_back", "home", "imports", "inputs", "installers", "libraries", "machine", "made"),
    *("partial", "parts", "store_urls", "relay", "saving", "scripts", "steps", "stores", "transfer", "turns", "values"),
    "words",
    *("curves", "metric_lines", "reporting"),
)
_FOR_A_CHECKPOINT = ("checkpoint_steps", "checkpoints", "keeping", "resuming", "sending", "settling")
_START = "import sys, pathlib; job = pathlib.Path(sys.argv[1]); sys.path.append(str(job / 'code.zip'))"
_STEP = f"{_START}; from {REMOTE_PACKAGE}.steps import run; run(sys.argv[2], job, int(sys.argv[3]))"
_RELAY = f"{_START}; from {REMOTE_PACKAGE}.relay import relay; relay(job, sys.argv[2])"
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
  {before} && {{{beside}
    ( . "$_sky_job/enter" && . "$_sky_job/run" ) 2>&1 | "$_sky_python" -IS -c "{relay}" "$_sky_job" "{any_step}"
    _sky_code=${{PIPESTATUS[0]}};{rejoin} _sky_find_python; {step} after "$_sky_code"
  }}
fi
_sky_code=$?; rm -rf "$_sky_job"; (exit $_sky_code)
"""
# With a checkpoint, the steps have a shell that outlives a SIGTERM, so that they can save once more.
_OUTLIVING = "(\ntrap : TERM; _sky_shell=$BASHPID\n{})\n"
_REJOIN = ' echo $_sky_code > "$_sky_job/code"; while kill -0 $! 2>/dev/null; do wait $!; done;'
_NO_PYTHON = f"echo 'airflow-sky: inputs and outputs need Python 3.8 or later on the node.'; (exit {NOT_READY})"


class Inputs(dict[str, StoreUrl | None]):
    """What goes to each path. ``lists`` has the paths that were given a list, and hold nothing but its items."""

    lists: Sequence[str] = ()


@dataclass(frozen=True)
class Checkpoint:
    """A folder that is saved while the job runs, and is put back before it runs again."""

    path: str
    folder: StoreUrl  # the task instance's, in the store
    origin: Origin = Origin("", "", {})  # noqa: RUF009
    copy_of: tuple[int, int] | None = None  # a job that is being debugged gets that rank's and stage's, and saves none


class StopRule(NamedTuple):
    """The argument ``stop_early``."""

    metric: str
    mode: str  # "min" or "max"
    after: float
    min_siblings: int = 3  # as in Ray Tune's MedianStoppingRule


@dataclass(frozen=True)
class Metrics:
    """Where a job keeps its metrics."""

    folder: StoreUrl  # of all the task's instances in the run
    map_index: int
    generation: tuple[float, int]
    stop_early: StopRule | None = None

    @property
    def own_folder(self) -> StoreUrl:
        return self.folder / self.map_index


@dataclass(frozen=True)
class Files:
    """What a job takes from a store, and what it leaves there."""

    store: StoreUrl
    folder: StoreUrl  # the execution's own
    try_number: int
    patience: float
    inputs: Mapping[str, StoreUrl | None] = field(default_factory=dict)  # by path. None stands for an empty list.
    outputs: Mapping[str, str] = field(default_factory=dict)  # paths, by name
    shared: bool = False  # whether other jobs use the machine
    by_rank: bool = False  # whether each output is a list, with a URL for each rank
    keeps_result: bool = True
    secret_names: Sequence[str] = ()  # the variables that a result must not repeat
    arguments: Mapping[str, StoreUrl] = field(default_factory=dict)  # what a function's call needs, by SHA-256
    clients: Mapping[str, Any] = field(default_factory=dict)  # the settings of each S3 bucket's connection
    on_cluster: bool = False  # whether the shared machine is a cluster, where users look for files, or a pool's worker
    digests: Mapping[str, str] = field(default_factory=dict)  # what inputs must hold, by URL
    launch_id: str | None = None  # names the folder that the job writes to, so that no other launch does
    landmark: str | None = None  # a folder in a store on a disk, by which a node knows that it has the right disk
    checkpoint: Checkpoint | None = None
    metrics: Metrics | None = None

    def __post_init__(self) -> None:
        if not ((self.outputs or self.checkpoint) and self.store.scheme == "s3" and self.store.conn_id):
            return
        for path, place in self.inputs.items():
            if place and place.scheme == "s3" and not place.conn_id and place.endpoint != self.store.endpoint:
                raise SkyConfigError(
                    f"Input {path} is at the service of the task's `credentials`, and the outputs go to the store, "
                    "which is at another. A node has one set of AWS keys, so copy the input to the store's service. "
                    f"If it is there already, write s3://{self.store.conn_id}@{place.bucket}."
                )

    @property
    def own_folder(self) -> StoreUrl:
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
        moves_files = bool(self.inputs or self.outputs or self.checkpoint)
        plan = {
            "store": self.store,
            "landmark": self.landmark or self.store.key,
            "folder": self.own_folder,
            "digests": self.digests,
            "inputs": self.inputs,
            "lists": self.inputs.lists if isinstance(self.inputs, Inputs) else [],
            "outputs": self.outputs,
            "checkpoint": self.checkpoint and vars(self.checkpoint),
            "metrics": self.metrics and [self.metrics.own_folder, *self.metrics.generation],
            "launch_id": self.launch_id or "",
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
            write_remote_package("$_sky_job/code.zip", *_MODULES, *(_FOR_A_CHECKPOINT if self.checkpoint else ())),
        ]
        step = f'"$_sky_python" -I -c "{_STEP}" "$_sky_job"'
        shell = "$_sky_shell" if self.checkpoint else "$$"
        script = _SCRIPT.format(
            new_folder=NEW_FOLDER,
            files="\n".join(files),
            without_python=_NO_PYTHON if moves_files else '( . "$_sky_job/run" )',
            before=f"{step} before {shell}" if moves_files or self.arguments else "true",
            relay=_RELAY,
            any_step=_STEP,
            step=step,
            beside=f" {step} beside {shell} &" if self.checkpoint else "",
            rejoin=_REJOIN if self.checkpoint else "",
        )
        return _OUTLIVING.format(script) if self.checkpoint else script


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]
