"""What a job with a store does before and after its own ``run``. The shell script in `spec/files.py` calls this."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any, Iterator

from .access import open_store
from .folders import make_folder, overlap
from .home import OwnHome
from .inputs import Spot
from .places import RETURN_VALUE, Place, result_file
from .transfer import Manifest, Transfer, TransferError
from .values import FILE_CODES, NOT_READY, OUTPUT_MISSING, OUTPUT_NOT_SAVED, holds_a_secret

_RESULT_FORMAT = 1
_RESULT_PATIENCE = 15.0  # the log has it too
# With the plan, these tell a job's start from any other, and are the same on all its nodes.
_OF_A_RUN = ("SKYPILOT_TASK_ID", "SKYPILOT_INTERNAL_JOB_ID", "SKYPILOT_NODE_IPS")
_LOG_DELAY = 2.0  # Ray's driver waits only half a second for a job's last lines


class Job:
    """One stage on one node. ``scratch`` holds what the script has written, and what the steps leave for each other."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._plan: dict[str, Any] = json.loads((scratch / "plan.json").read_text())
        self._folder = Place(*self._plan["folder"])
        self._rank = os.environ.get("SKYPILOT_JOB_RANK") or "0"
        self._is_head = os.environ.get("SKYPILOT_NODE_RANK", "0") == "0"
        self._has_own_home = self._plan["shared"] and self._has_files
        self._home = OwnHome.path_for(scratch) if self._has_own_home else Path.home()
        self._transfer = functools.lru_cache(maxsize=None)(self._open)

    @property
    def _has_files(self) -> bool:
        return bool(self._plan["inputs"] or self._plan["outputs"])

    def before(self, shell: int) -> None:
        """Fetch the inputs, and make sure that the outputs can be saved before any time is spent on them."""
        inputs = self._inputs()
        if self._has_own_home:
            with _failing(NOT_READY, "the job's own home could not be made"):
                self._make_home(shell, list(inputs))
        saves = self._plan["outputs"] and self._is_head
        if saves:
            with _failing(NOT_READY, "the store cannot be written"):
                self._to_store(self._plan["patience"]).write(self._folder / self._rank / "started.json", b"{}")
        self._fetch_inputs(inputs)
        for name, written in self._plan["outputs"].items() if saves else ():
            with _failing(NOT_READY, f"the folder for output {name} could not be made"):
                make_folder(self._path(written).parent)
        for name, fields in self._plan["arguments"].items():
            with _failing(NOT_READY, "the function's arguments could not be fetched"):
                self._fetch(Place(*fields), self._scratch / "given" / name)

    def after(self, code: int) -> int:
        """Save the outputs and the result of a run that has succeeded, and return the job's exit code."""
        if code in FILE_CODES and self._has_files:
            _say(f"the program exited with {code}, which is kept for inputs and outputs, so the job exits with 1.")
            return 1
        if code == 0:
            self._check_inputs()
        if code == 0 and self._is_head:
            if not (self._scratch / "skipped").exists():
                self._save_outputs()
            self._save_return_value()
            self._save_result()
        return code

    def clean_up(self) -> None:
        if self._has_own_home:
            OwnHome(self._home).give_up(_say)

    def _make_home(self, shell: int, inputs: list[str]) -> None:
        home, run = OwnHome(self._home), (self._scratch / "run").read_bytes()
        home.give_up_after(shell, self._scratch)
        home.give_up_abandoned(_say)
        private = ([self._path(written) for written in it] for it in (inputs, self._plan["outputs"].values()))
        home.make(*private, workdir=self._path("."), run=run, keeps_all=self._plan["on_cluster"])
        (self._scratch / "enter").write_bytes(os.fsencode(home.way_in(self._path("."))))

    def _inputs(self) -> dict[str, dict[str, Place | None]]:
        """Return what each key of ``inputs`` gets, by its name in there. Only a list has other names than ""."""
        inputs: dict[str, dict[str, Place | None]] = {written: {} for written in self._plan["lists"]}
        for written, fields in self._plan["inputs"].items():
            outer = written
            while outer not in inputs and "/" in outer:
                outer = outer.rpartition("/")[0]
            key = outer if outer in inputs else written
            inputs.setdefault(key, {})[written[len(key) + 1 :]] = fields and Place(*fields)
        return inputs

    def _fetch_inputs(self, inputs: dict[str, dict[str, Place | None]]) -> None:
        if self._has_own_home:  # where nothing is at their paths, and nobody else looks
            for written, places in inputs.items():
                self._fill(written, places, self._path(written))
            return
        spots = {written: Spot(self._path(written)) for written in inputs}
        both = overlap((written, str(spot.path)) for written, spot in spots.items())
        if both:
            _fail(NOT_READY, f"the inputs {both[0]} and {both[1]} would overwrite each other")
        run = [self._folder, self._rank, self._plan["try_number"], self._plan["stage"], *map(os.getenv, _OF_A_RUN)]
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

    def _describe(self, places: dict[str, Place | None]) -> object:
        return [
            (name, place, place and self._transfer(place._replace(key="")).describe(place).digest)
            for name, place in places.items()
        ]

    def _fill(self, written: str, places: dict[str, Place | None], path: Path) -> object:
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
            content.append((name, place, digest))
        return content

    def _fetch(self, place: Place, path: Path) -> Manifest:
        return self._transfer(place._replace(key="")).fetch(place, path)

    def _open(self, bucket: Place) -> Transfer:
        return Transfer(open_store(bucket), self._plan["patience"], _say)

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

    def _to_store(self, patience: float) -> Transfer:
        store = Place(*self._plan["store"])
        if store.scheme == "file" and not os.path.isdir(store.key):  # or the files would go with the node's own disk
            raise TransferError(f"this node has no folder {store.key}. Mount the store's volume there")
        return Transfer(open_store(store), patience, _say)

    def _save_outputs(self) -> None:
        """Save the outputs that this stage has made. The last stage checks that some stage has made each."""
        missing = []
        for name, written in self._plan["outputs"].items():
            place, try_number = self._folder / self._rank / name, self._plan["try_number"]
            with _failing(OUTPUT_NOT_SAVED, f"output {name} could not be saved"):
                transfer = self._to_store(self._plan["patience"])
                if self._path(written).exists():
                    manifest = transfer.save(self._path(written), place, try_number)
                    _say(f"saved output {name} ({manifest.amount}) to {place}")
                elif self._plan["is_last"] and getattr(transfer.manifest(place), "try_number", None) != try_number:
                    missing.append(f"output {name} is missing: there is nothing at {written}")
        if missing:
            _fail(OUTPUT_MISSING, "; ".join(missing))

    def _save_return_value(self) -> None:
        """Save the parts of a function's return value that its result only refers to."""
        folder = self._scratch / RETURN_VALUE
        if not folder.exists():
            return
        place, shown = self._folder / self._rank / RETURN_VALUE, (self._scratch / "shown").read_text("utf-8")
        with _failing(OUTPUT_NOT_SAVED, f"{shown}\nThis return value could not be saved"):
            manifest = self._to_store(self._plan["patience"]).save(folder, place, self._plan["try_number"])
            _say(f"saved the return value ({manifest.amount}) to {place}")

    def _save_result(self) -> None:
        kept = self._scratch / "result"
        text = kept.read_text("utf-8", "replace") if kept.exists() else None
        if not self._plan["keeps_result"] or (text is None and not self._plan["keeps_no_result"]):
            return
        if text is not None and holds_a_secret(text, [os.environ.get(name, "") for name in self._plan["secrets"]]):
            _say("the result is not kept in the store, as it may hold a secret.")
            return
        place = result_file(self._folder, self._rank, self._plan["try_number"], self._plan["stage"])
        try:
            self._to_store(_RESULT_PATIENCE).write(place, json.dumps({"format": _RESULT_FORMAT, "text": text}).encode())
        except Exception as error:
            _say(f"the result is only in the log, as the store cannot be written: {error}.")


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
    sys.stdout.buffer.write(f"airflow-sky: {message}\n".encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def run(step: str, scratch: Path, number: int) -> None:
    """Run the step ``before``, with the shell's process id, or ``after``, with the exit code of the job's ``run``."""
    job = Job(scratch)
    if step == "before":
        job.before(number)
        return
    try:
        sys.exit(job.after(number))
    finally:
        job.clean_up()
