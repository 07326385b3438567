"""Calls the function, and prints how that went as the job's result."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from . import airflow_stubs
from .encoding import tags_in
from .rebuild import FOLDER, MODULE, current_call, set_up
from .reply import FORMAT, RAISED, SKIPPED, Reply
from .values import FAILED_FOR_GOOD, MARKER, WITH_PDB, checksum
from .withheld import unused

_LONGEST_TRACEBACK = 20_000


class _Reply(Reply):
    """Names the DAG file's classes in a way that another checkout understands too."""

    def encode(self, value: Any) -> Any:
        node = super().encode(value)
        for tag in () if self._depth else tags_in(node):
            if tag[:2] == ["class", current_call().plan["module"]]:
                tag[1] = MODULE
        return node


def main() -> None:
    """Run the call. ``sys.argv[2]`` is the scratch folder of the steps around it, if there are any."""
    plan, job = current_call().plan, Path(sys.argv[2]) if sys.argv[2] else None
    sys.argv, output, process = [plan["file"]], os.dup(1), os.getpid()
    renamed = {str(FOLDER / shipped): real for shipped, real in plan["folders"].items()}
    renamed = {current_call().file: plan["file"], **renamed}
    is_head, reply = os.environ.get("SKYPILOT_NODE_RANK", "0") == "0", _Reply(job, renamed, current_call().library)
    set_up()
    airflow_stubs.show_logging()
    value, code = None, 0
    try:
        with unused(current_call().placeholders):
            value, outcome = _call(), None
    except Exception as error:
        outcome, code = _outcome_of(error, renamed, job)
    if is_head and os.getpid() == process:
        with contextlib.redirect_stdout(sys.__stderr__):  # the function may have closed or replaced its own
            outcome = outcome or reply.to(value)
        _report(output, *outcome)
    sys.exit(code)


def _call() -> Any:
    call = current_call()
    call.make_module()
    given = call.decode(json.loads((FOLDER / "arguments.json").read_text()))
    airflow_stubs.context.update(given["context"])
    kwargs = {**{name: given["context"][name] for name in given["from_context"]}, **dict(given["kwargs"])}
    function = call.decode(call.plan["function"])
    value = (_under_pdb(function) if os.environ.get(WITH_PDB) else function)(*given["args"], **kwargs)
    if inspect.iscoroutine(value):
        import asyncio

        value = asyncio.run(value)
    return value


def _under_pdb(function: Any) -> Any:
    """Have pdb stop at the function's first line, and again where it raises."""
    import pdb

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return pdb.runcall(function, *args, **kwargs)
        except Exception as error:
            print(f"The function has raised {error!r}.", flush=True)
            pdb.post_mortem(error.__traceback__)
            raise

    return run


def _outcome_of(error: Exception, renamed: dict[str, str], job: Path | None) -> tuple[tuple[str, Any], int]:
    if airflow_stubs.is_airflows(error, airflow_stubs.AirflowSkipException):
        print(f"The function skips its task: {error}", file=sys.__stderr__)
        if job:
            (job / "skipped").touch()
        return (SKIPPED, True), 0
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith(tuple(renamed)):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)) + _advice(error)
    for here, real in renamed.items():
        text = text.replace(here, real)
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    print(text, end="", file=sys.__stderr__)
    is_for_good = airflow_stubs.is_airflows(error, airflow_stubs.AirflowFailException)
    return (RAISED, _shortened(text)), FAILED_FOR_GOOD if is_for_good else 1


def _advice(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return "Add the module's package to the task's `requirements`, or a local module to its `include`.\n"
    imports = sum(frame.f_code.co_name == "<module>" for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, RecursionError) and imports > 50:
        return "The modules import each other deeper than Python can. Move some of the imports into functions.\n"
    return ""


def _shortened(text: str) -> str:
    """Cut a long traceback between lines, since part of a secret would not be recognised as one."""
    if len(text) <= _LONGEST_TRACEBACK:
        return text
    half = _LONGEST_TRACEBACK // 2
    return "\n".join([text[:half].rpartition("\n")[0], "  ...", text[-half:].partition("\n")[2]])


def _report(output: int, kind: str, content: Any) -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(Exception):  # the function may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    result = json.dumps({"function": FORMAT, kind: content, "checksum": checksum(content)})
    with open(output, "w") as file:
        file.write(f"\n{MARKER}{result}\n")
