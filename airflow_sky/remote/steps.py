"""What a job with a store does before and after its own ``run``. The shell script in `spec/files.py` calls this."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator

from .access import check_keys_last, open_store, set_up
from .folders import make_folder, overlap, walk
from .home import OwnHome
from .inputs import Spot, open_source
from .partial import MOST_SECONDS, save_partial
from .saving import Record, Saving, Stage
from .store_urls import RETURN_VALUE, StoreUrl, partial_folder, result_file
from .stores import Disk
from .transfer import Manifest, Transfer, TransferError
from .turns import Node
from .values import (
    FILE_CODES,
    MARKER,
    NOT_READY,
    OUTPUT_MISSING,
    OUTPUT_NOT_SAVED,
    UNMOUNTED,
    holds_a_secret,
    secret_parts,
)

if TYPE_CHECKING:
    from .checkpoint_steps import CheckpointSteps

_RESULT_FORMAT = 1
_RESULT_PATIENCE = 15.0  # the log has it too
_SHORTEST_SECRET = 5  # a shorter one is in a metric's name by chance
_LOG_DELAY = 2.0  # Ray's driver waits only half a second for a job's last lines


class Job:
    """One stage on one node. ``scratch`` holds what the script has written, and what the steps leave for each other."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._plan: dict[str, Any] = json.loads((scratch / "plan.json").read_text())
        self._folder = StoreUrl(*self._plan["folder"])
        self._rank = os.environ.get("SKYPILOT_JOB_RANK") or "0"
        self._is_head = os.environ.get("SKYPILOT_NODE_RANK", "0") == "0"
        self._has_files = bool(self._plan["inputs"] or self._plan["outputs"] or self._plan["checkpoint"])
        self._has_own_home = self._plan["shared"] and self._has_files
        self._home = OwnHome.path_for(scratch) if self._has_own_home else Path.home()
        self._transfer = functools.lru_cache(maxsize=None)(self._open)
        set_up(scratch, self._plan["clients"])

    def before(self, shell: int) -> None:
        """Fetch the inputs, and make sure that the outputs can be saved before any time is spent on them."""
        inputs = self._inputs()
        if self._has_own_home:
            with _failing(NOT_READY, "the job's own home could not be made"):
                self._make_home(shell, list(inputs))
        if self._saves:
            what = "outputs" if self._plan["outputs"] else "checkpoint"
            with _failing(NOT_READY, f"the store cannot be used for the {what}"):
                check_keys_last(self._folder)
                saving = self._begin()
                if (run := self._instead_of_run(saving)) is not None:
                    (self._scratch / "run").write_text(run, "utf-8")
                    return _say("an earlier start of this job has run to its end, so the program is not run again.")
                saving.rehearse(self._scratch / "plan.json")
        self._fetch_inputs(inputs)
        if checkpoint := self.checkpoint:
            with _failing(NOT_READY, "the checkpoint could not be restored"):
                checkpoint.restore(self._has_own_home)
        for name, written in self._plan["outputs"].items():
            with _failing(NOT_READY, f"the folder for output {name} could not be made"):
                make_folder(self._path(written).parent)
        for name, fields in self._plan["arguments"].items():
            with _failing(NOT_READY, "the function's arguments could not be fetched"):
                self._fetch(StoreUrl(*fields), path := self._scratch / "given" / name)
                if hashlib.sha256(path.read_bytes()).hexdigest() != name:
                    raise TransferError(f"{StoreUrl(*fields)} is not the value that the task was given")
        (self._scratch / "began").touch()

    def after(self, code: int) -> int:
        """Save what the run has made, and return the job's exit code."""
        if code:
            if code in FILE_CODES and self._has_files:
                _say(f"the program exited with {code}, which is kept for inputs and outputs, so the job exits with 1.")
                code = 1
            self._save_partial(code)
            return code
        checkpoint = self.checkpoint
        try:
            self._check_inputs()
            self._save()
        except SystemExit:
            if checkpoint:
                checkpoint.save_at_the_end()
            raise
        if checkpoint:
            checkpoint.remove(self._result(quietly=True) if self._is_head else [])
        return 0

    def report_metrics(self) -> None:
        """Keep the metrics that come on standard input in the store. As with results, only those of rank 0 count."""
        from .reporting import Start, keep_reporting

        plan = self._plan
        if not (plan["metrics"] and self._is_head and self._rank == "0"):
            return
        folder, run_started, max_tries = plan["metrics"]
        start = Start(run_started, plan["try_number"], plan["stage"], time.time(), max_tries, plan["launch_id"])
        start = start._replace(has_resumed=bool(self.checkpoint and self.checkpoint.has_resumed))
        secrets = [
            it for it in secret_parts(os.getenv(it, "") for it in plan["secrets"]) if len(it) >= _SHORTEST_SECRET
        ]
        problem, said = self._scratch / "unreported", "airflow-sky: the last metrics are only in the log, as the store"
        problem.write_text(f"{said} has not answered.\n")
        try:
            lines, place = sys.stdin.buffer, StoreUrl(*folder)
            keep_reporting(lines, start, place, self._to_store, lambda text: any(it in text for it in secrets))
            problem.unlink()
        except Exception as error:
            problem.write_text(
                f"{said} cannot be written: {error}.\n",
                "utf-8",
                "backslashreplace",
            )

    @functools.cached_property
    def checkpoint(self) -> CheckpointSteps | None:
        if not self._plan["checkpoint"]:
            return None
        from .checkpoint_steps import CheckpointSteps  # only such a job has it

        node, path = _this_node(), self._path(self._plan["checkpoint"]["path"])
        return CheckpointSteps(self._scratch, self._plan, self._rank, node, path, self._to_store, _say)

    @property
    def _saves(self) -> bool:
        return bool(self._plan["outputs"] or (self._plan["checkpoint"] and not self._plan["checkpoint"]["copy_of"]))

    def _instead_of_run(self, saving: Saving) -> str | None:
        """Return the script that takes the place of a program which an earlier start has run to its end."""
        if saving.record():
            return ""
        if self.checkpoint is None or (result := self.checkpoint.result_if_finished()) is None:
            return None
        return "".join(f"printf '%s\\n' {shlex.quote(MARKER + it)}" for it in result if it and self._is_head)

    def _save_partial(self, code: int) -> None:
        """Save what there is of the outputs. Whatever goes wrong, the job ends in time and with its own code."""
        if self._plan["outputs"]:
            signal.signal(signal.SIGALRM, lambda *_: os._exit(code))
            signal.alarm(MOST_SECONDS + 5)
            paths = {name: self._path(written) for name, written in self._plan["outputs"].items()}
            try:
                transfer, folder = self._to_store(_RESULT_PATIENCE), partial_folder(self._folder, self._rank)
                save_partial(transfer, folder, paths, _this_node().rank, self._began, _say)
            except Exception as error:
                _say(f"what there is of the outputs could not be saved: {error}.")
            signal.alarm(0)

    @property
    def _began(self) -> float:
        began = self._scratch / "began"
        return began.stat().st_mtime if began.exists() else time.time()

    def clean_up(self, code: object) -> None:
        if self._has_own_home:  # a cluster keeps the outputs in any case
            OwnHome(self._home).give_up(_say, is_wanted=code == OUTPUT_NOT_SAVED and not self._plan["on_cluster"])

    def _make_home(self, shell: int, inputs: list[str]) -> None:
        home, run = OwnHome(self._home), (self._scratch / "run").read_bytes()
        home.give_up_after(shell, self._scratch)
        home.give_up_abandoned(_say)
        made = [*self._plan["outputs"].values(), *([it["path"]] if (it := self._plan["checkpoint"]) else ())]
        private = ([self._path(written) for written in paths] for paths in (inputs, made))
        home.make(*private, workdir=self._path("."), run=run, keeps_all=self._plan["on_cluster"])
        (self._scratch / "enter").write_bytes(os.fsencode(home.way_in(self._path("."))))

    def _inputs(self) -> dict[str, dict[str, StoreUrl | None]]:
        """Return what each key of ``inputs`` gets, by its name in there. Only a list has other names than ""."""
        inputs: dict[str, dict[str, StoreUrl | None]] = {written: {} for written in self._plan["lists"]}
        for written, fields in self._plan["inputs"].items():
            outer = written
            while outer not in inputs and "/" in outer:
                outer = outer.rpartition("/")[0]
            key = outer if outer in inputs else written
            inputs.setdefault(key, {})[written[len(key) + 1 :]] = fields and StoreUrl(*fields)
        return inputs

    def _fetch_inputs(self, inputs: dict[str, dict[str, StoreUrl | None]]) -> None:
        if self._has_own_home:  # where nothing is at their paths, and nobody else looks
            for written, places in inputs.items():
                self._fill(written, places, self._path(written))
            return
        spots = {written: Spot(self._path(written)) for written in inputs}
        both = overlap((written, str(spot.path)) for written, spot in spots.items())
        if both:
            _fail(NOT_READY, f"the inputs {both[0]} and {both[1]} would overwrite each other")
        run = [self._folder, self._rank, self._plan["try_number"], self._plan["stage"], *_of_this_start()]
        receipts = {}
        for written, places in inputs.items():
            with _failing(NOT_READY, f"input {written} could not be fetched"):
                receipts[written] = spots[written].provide(
                    [run, places],
                    functools.partial(self._describe, places),
                    functools.partial(self._fill, written, places),
                    _say,
                )
        (self._scratch / "receipts.json").write_text(json.dumps(receipts))

    def _describe(self, places: dict[str, StoreUrl | None]) -> object:
        def digest(place: StoreUrl) -> str:
            return self._transfer(place._replace(key="")).describe(place, self._plan["digests"].get(str(place))).digest

        return [(name, place, place and digest(place)) for name, place in places.items()]

    def _fill(self, written: str, places: dict[str, StoreUrl | None], path: Path) -> object:
        """Fetch a key of ``inputs`` to a path, and return what `_describe` would have."""
        content: list[object] = []
        for name, place in places.items():
            shown, digest = f"{written}/{name}" if name else written, None
            with _failing(NOT_READY, f"input {shown} could not be fetched"):
                if place is None:  # an empty list
                    make_folder(path / name)
                else:
                    manifest = self._fetch(place, path / name)
                    digest = manifest.digest
                    _say(f"fetched input {shown} ({manifest.amount}) from {place}")
                    for note in manifest.notes:
                        _say(f"when input {shown} was saved: {note}.")
            content.append((name, place, digest))
        return content

    def _fetch(self, place: StoreUrl, path: Path) -> Manifest:
        return self._transfer(place._replace(key="")).fetch(place, path, self._plan["digests"].get(str(place)))

    def _open(self, bucket: StoreUrl) -> Transfer:
        return Transfer(open_source(bucket, _say), self._plan["patience"], _say)

    def _check_inputs(self) -> None:
        """Fail if another job that shares a disk with this one has put something else at an input's path."""
        kept = self._scratch / "receipts.json"
        for written, receipt in json.loads(kept.read_text()).items() if kept.exists() else ():
            if Spot.was_replaced(*receipt):
                _fail(1, f"another job replaced input {written} while this one ran. Give each job a path of its own")

    def _path(self, written: str) -> Path:
        if written.startswith("~/"):
            return self._home / written[2:]
        if self._has_own_home:
            return self._home / Path.cwd().relative_to(Path.home().resolve()) / written
        return Path.cwd() / written

    def _to_store(
        self, patience: float, warn: Callable[[str], None] | None = None, anchor: StoreUrl | None = None
    ) -> Transfer:
        store = StoreUrl(*self._plan["store"])
        if store.scheme != "file":
            return Transfer(open_store(store), patience, warn or _say)
        if not (anchor or os.path.isdir(self._plan["landmark"])):  # or the files would go with the node's own disk
            raise TransferError(f"this node has no folder {self._plan['landmark']}. {UNMOUNTED}")
        return Transfer(Disk(anchor.key if anchor else self._plan["landmark"]), patience, warn or _say)

    def _begin(self) -> Saving:
        mark = "started.json" if self._is_head else f"started.{self._node.rank}.json"
        self._to_store(self._plan["patience"]).write(self._folder / self._rank / mark, b"{}")
        return self._saving()

    def _saving(self, has_run_for: float = 0.0) -> Saving:
        """The store is waited for as long as it would take to do the work again, or for the plan's time at least."""
        plan, folder = self._plan, self._folder / self._rank
        stage = Stage(folder, plan["try_number"], plan["stage"], plan["is_last"])
        return Saving(self._to_store(max(plan["patience"], has_run_for), anchor=folder), stage, self._node)

    @property
    def _node(self) -> Node:
        return _this_node() if self._plan["outputs"] else Node()  # or only the node of rank 0 has anything to save

    def _save(self) -> None:
        """Save the outputs and a function's large values, and then the result. The last stage checks that all exist."""
        outputs, value = self._plan["outputs"], self._scratch / RETURN_VALUE
        paths = {name: self._path(written) for name, written in outputs.items()}
        if self._plan["stage"]:  # a folder that was only made for an output inside it replaces no earlier stage's
            made = {folder for path in paths.values() for folder in path.parents}
            paths = {name: it for name, it in paths.items() if it not in made or _holds_a_file(it)}
        if self._is_head:
            paths = {} if (self._scratch / "skipped").exists() else paths
            paths.update({RETURN_VALUE: value} if value.exists() else {})
        result = self._result() if self._is_head else []
        if outputs or paths:
            shown = f"{(self._scratch / 'shown').read_text('utf-8')}\n" if RETURN_VALUE in paths else ""
            with _failing(OUTPUT_NOT_SAVED, f"{shown}{'the outputs' if outputs else 'this value'} could not be saved"):
                since = self._began
                if not outputs:
                    self._begin()
                saving = self._saving(time.time() - since)
                record = saving.save(paths, since, result)
            if record:
                self._report(record, shown)
                result = result if record.start == saving.start else self._result_of(record)
        if self._is_head:
            self._save_result(result)

    def _report(self, record: Record, shown: str) -> None:
        """Say what has become of each output, and fail unless all are whole."""
        folder, titles = self._folder / self._rank, {RETURN_VALUE: "the return value"}
        for name, stored in record.outputs.items():
            manifest, title = Manifest.decode(stored), titles.get(name, f"output {name}")
            _say(f"saved {title} ({manifest.amount}) to {folder / name}")
            for note in manifest.notes:
                _say(f"{title}: {note}.")
        problems = [f"output {it} is missing: there is nothing at {self._plan['outputs'][it]}" for it in record.missing]
        for name, flaws in record.failed.items():
            title = f"{shown}this value" if name == RETURN_VALUE else f"output {name}"
            problems.append(f"{title} could not be saved: {'; '.join(flaws)}. Any other files are at {folder / name}")
        if problems:
            _fail(OUTPUT_NOT_SAVED if record.failed else OUTPUT_MISSING, "; ".join(problems))

    def _result(self, quietly: bool = False) -> list[str | None]:
        """Return the result as a `Record` has it."""
        kept = self._scratch / "result"
        if not kept.exists():
            return [None]
        text = kept.read_text("utf-8", "replace")
        if self._plan["keeps_result"] and holds_a_secret(text, [os.getenv(it, "") for it in self._plan["secrets"]]):
            if not quietly:
                _say("the result is not kept in the store, as it may hold a secret.")
            return []
        return [text] if self._plan["keeps_result"] else []

    def _result_of(self, record: Record) -> list[str | None]:
        """Print the result of the start whose outputs count."""
        _say("these are the outputs and the result of another start of this job, which has saved them first.")
        if not record.result:
            _fail(OUTPUT_NOT_SAVED, "the result of that start is not in the store. A retry runs the job again")
        if record.result[0] is not None:
            sys.stdout.buffer.write(f"{MARKER}{record.result[0]}\n".encode())
            sys.stdout.buffer.flush()
        return record.result

    def _save_result(self, result: list[str | None]) -> None:
        if not (self._plan["keeps_result"] and result) or (result == [None] and not self._plan["keeps_no_result"]):
            return
        place = result_file(self._folder, self._rank, self._plan["try_number"], self._plan["stage"])
        try:
            content = json.dumps({"format": _RESULT_FORMAT, "text": result[0]}).encode()
            self._to_store(_RESULT_PATIENCE).write(place, content)
        except Exception as error:
            _say(f"the result is only in the log, as the store cannot be written: {error}.")


def _this_node() -> Node:
    start = hashlib.sha256(json.dumps(_of_this_start()).encode()).hexdigest()[:16]
    return Node(int(os.getenv("SKYPILOT_NODE_RANK", "0")), int(os.getenv("SKYPILOT_NUM_NODES", "1")), start)


def _of_this_start() -> list[str | None]:
    """Return what, with the plan, tells a job's start from any other, and is the same on all its nodes."""
    machines = os.getenv("SLURM_JOB_ID") or os.getenv("SKYPILOT_NODE_IPS")  # on Slurm, each node looks the IPs up
    return [os.getenv("SKYPILOT_TASK_ID"), os.getenv("SKYPILOT_INTERNAL_JOB_ID"), machines]


def _holds_a_file(path: Path) -> bool:
    return path.exists() and any(is_file for _, _, is_file in walk(path, lambda problem, is_lost: None))


@contextlib.contextmanager
def _failing(code: int, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _fail(code, f"{what}: {str(error).rstrip('.') or type(error).__name__}")


def _fail(code: int, message: str) -> None:
    _say(f"{message}.")
    time.sleep(_LOG_DELAY)
    sys.exit(code)


def _say(message: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # a cancel closes the log first
        os.write(1, f"airflow-sky: {message}\n".encode(errors="backslashreplace"))


def run(step: str, scratch: Path, number: int) -> None:
    """Run the step ``metrics``, ``before`` or ``beside`` with the shell's process id, or ``after`` with its code."""
    job = Job(scratch)
    if step == "before":
        return job.before(number)
    if step == "metrics":
        return job.report_metrics()
    if step == "beside":
        return job.checkpoint.keep(number) if job.checkpoint else None
    try:
        sys.exit(job.after(number))
    finally:
        job.clean_up(getattr(sys.exc_info()[1], "code", None))
