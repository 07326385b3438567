"""Calls the function, and prints how that went as the job's result."""

from __future__ import annotations
import __future__

import contextlib
import inspect
import json
import linecache
import os
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from .values import LARGEST, MARKER, checksum, flaw

# The result is {"function": FORMAT, <kind>: ..., "checksum": ...}. A later release must read what this one prints.
FORMAT = 1
RETURNED, RAISED, REFUSED = "returned", "raised", "refused"

START = "import sys; sys.path.append(sys.argv[1]); from _airflow_sky.call import main; main()"

_LONGEST_TRACEBACK = 20_000
_IN_ENVIRONMENT = "_AIRFLOW_SKY_REQUIREMENTS"


def compile_function(source: str, file: str, line: int) -> types.CodeType:
    """Compile the function at its own line of its own file. Its annotations are never evaluated."""
    lead = "\n" * (line - 2) + "if True:\n" if source[0].isspace() else "\n" * (line - 1)
    flags: int = __future__.annotations.compiler_flag
    code: types.CodeType = compile(lead + source, file, "exec", flags, dont_inherit=True)
    return code


def main() -> None:
    """Run the call. ``sys.argv[1]`` is the folder that holds this package and the call."""
    call = json.loads(Path(sys.argv[1], "call.json").read_text())
    if call["requirements"] and not os.environ.pop(_IN_ENVIRONMENT, None):
        from .packages import environment

        programs = environment(call["requirements"]) / "bin"
        os.environ.update({_IN_ENVIRONMENT: "1", "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"})
        os.execv(programs / "python", [str(programs / "python"), "-c", START, sys.argv[1]])
    sys.argv, output, process = [call["file"]], os.dup(1), os.getpid()
    kind, content = _outcome(call)
    if os.environ.get("SKYPILOT_NODE_RANK", "0") == "0" and os.getpid() == process:
        _report(output, kind, content)
    sys.exit(1 if kind == RAISED else 0)


def _outcome(call: dict[str, Any]) -> tuple[str, Any]:
    source, file, line = call["source"], call["file"], call["line"]
    linecache.cache[file] = (0, None, ["\n"] * (line - 1) + [f"{text}\n" for text in source.split("\n")], file)
    module = sys.modules["airflow_sky_function"] = types.ModuleType("airflow_sky_function")
    try:
        exec(compile_function(source, file, line), vars(module))
        value = vars(module)[call["name"]](*call["args"], **call["kwargs"])
        if inspect.iscoroutine(value):
            import asyncio

            value = asyncio.run(value)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != file:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
        print(text, end="", file=sys.__stderr__)
        return RAISED, _shortened(text)
    problem = flaw(value, "its return value")
    if not problem and len(json.dumps(value)) > LARGEST - 100:
        problem = "its return value is over 1 MB. Write it to a bucket, and return its address"
    return (REFUSED, problem) if problem else (RETURNED, value)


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
