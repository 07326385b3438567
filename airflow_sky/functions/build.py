"""Builds the shell script that calls a function."""

from __future__ import annotations

import ast
import dataclasses
import datetime
import hashlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.context import carried_context
from airflow_sky.functions.environment import Environment
from airflow_sky.functions.files import ShippedFiles
from airflow_sky.functions.folders import CodeFolders, LocalFile
from airflow_sky.functions.objects import Objects
from airflow_sky.functions.registries import check_registries
from airflow_sky.functions.set_up_lines import Parse
from airflow_sky.functions.settings import Settings
from airflow_sky.functions.spares import Spares
from airflow_sky.functions.variables import variables
from airflow_sky.remote.encoding import tagged, tags_in
from airflow_sky.remote.rebuild import OF_A_DAG_FILE
from airflow_sky.remote.start import COMMAND
from airflow_sky.remote.values import LARGEST, LARGEST_CALL, texts_in
from airflow_sky.spec.script import Script
from airflow_sky.spec.shell import NEW_FOLDER, write_bytes, write_remote_package, zipped
from airflow_sky.spec.variables import run_variables_in

_MODULES = (
    *("call", "decoding", "encoding", "airflow_stubs", "installers", "machine", "packages", "store_urls", "rebuild"),
    *("reply", "start", "values", "arrays", "classes", "columns", "forms", "sameness", "tables", "times", "withheld"),
    "metric_lines",
)
# It uses neither `trap` nor `exit`, which would undo what is put around it. `_sky_job` is set if there is a store.
_SCRIPT = """\
_sky_call={new_folder}
{code}
{call}
"${{AIRFLOW_SKY_PYTHON:-$(command -v python3 || echo python)}}" -c "{start}" "$_sky_call" "${{_sky_job:-}}"
_sky_code=$?; rm -rf "$_sky_call"; (exit $_sky_code)
"""
_OF_THE_TRY = ("prev_", "try_number", "task_reschedule_count")


@dataclass(frozen=True)
class Call:
    """A function with all that its task says about calling it."""

    function: Callable[..., object]
    folders: CodeFolders
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    context: Mapping[str, Any]
    included: Sequence[LocalFile]
    environment: Environment
    variables: Collection[str]  # those that the task's arguments give the job


def script(call: Call, log: Log, secrets: Masker) -> Script:
    """Build a script that makes the call and needs only Python, or raise an error that says what prevents it."""
    _check_kind(call.function)
    objects = Objects(call.function, call.folders, lambda node: secrets.is_in(*texts_in(node)))
    plan = {"function": objects.send(call.function, "it")}
    arguments = _arguments(call, objects)
    _check_syntax(objects, call.environment.python_version)
    spares, plan["spare"] = Spares(objects), len(objects.steps.steps)
    spares.add_used_unseen()
    parse = Parse(objects)
    held = {"pandas"} if objects.may_hold_tables or spares.may_unpickle else set()
    spares.add_settings(Settings(parse, objects, held).to_run())
    plan["on_demand"] = len(objects.steps.steps)
    spares.add_pickled()
    has_dotenv = any(it.name.endswith(".env") for it in call.included)
    plan["variables"], needed = variables(parse.lines, objects, call.variables, has_dotenv)
    arguments |= carried_context(call.function, call.args, call.kwargs, call.context, objects)
    stored = _take_urls([arguments, objects.steps.steps])
    files = ShippedFiles(objects, call.included, [arguments, objects.steps.steps, objects.steps.kept])
    _check_constants(objects)
    steps, kept = files.relocated(objects.steps.steps), files.relocated(objects.steps.kept | files.kept)
    arguments = files.relocated(arguments, is_argument=True)
    check_registries(objects)
    plan |= {"steps": steps, "kept": kept, "lazy": objects.source.postpones_annotations}
    plan |= {
        "libraries": _libraries([arguments, steps, kept], objects.modules.mentions),
        "package": objects.source.package,
    }
    places = _places(objects, files) | _module(objects, spares.may_unpickle)
    environment = {name: value for name, value in dataclasses.asdict(call.environment).items() if name != "secrets"}
    documents = {"call": plan | places, "arguments": arguments, "environment": environment}
    contents = {f"{name}.json": json.dumps(value).encode() for name, value in documents.items()}
    if sum(map(len, [*contents.values(), *files.contents.values()])) > LARGEST_CALL:
        raise SkyConfigError("A function's arguments and files are over 1 GB. Give such data in `inputs`.")
    text, upload = script_of(archive := zipped(contents | files.contents | files.generated()))
    _tell(log, objects, files)
    context = arguments["context"]
    of_try = {key: value for key, value in context.items() if key.startswith(_OF_THE_TRY)}
    constants = [it for it in steps if it[0] != "define"]
    parts = {
        "source": [it for it in steps if it[0] == "define"],
        "constants": [constants, {**plan, "steps": None}],
        "args": arguments["args"],
        "kwargs": arguments["kwargs"],
        **{f"context {key}": value for key, value in context.items() if key not in of_try},
        **environment,
        "run variables": sorted({name for it in (contents | files.contents).values() for name in run_variables_in(it)}),
        **{f"file {name.split('/', 2)[2]}": _hash(content) for name, content in files.contents.items()},
        **({"files that stay behind": files.listed} if files.listed else {}),
    }
    return Script(
        text,
        {name: _short(value) for name, value in parts.items()},
        {f"context {key}": value for key, value in of_try.items()},
        upload,
        archive,
        stored,
        call.environment.secrets,
        objects.modules.airflow_import,
        plan["variables"],
        needed,
        _given(arguments),
        _values(arguments, [constants, kept, plan["variables"]], environment),
        inspect.signature(call.function).bind_partial(*call.args, **call.kwargs).arguments,
    )


def _values(arguments: Mapping[str, Any], constants: list[Any], environment: dict[str, Any]) -> dict[str, Any]:
    return {
        **{f"The function's argument {at + 1}": it for at, it in enumerate(arguments["args"])},
        **{f"The function's argument {name}": it for name, it in arguments["kwargs"]},
        **{f"The context's {key}": it for key, it in arguments["context"].items()},
        "A value that the function uses": constants,
        "A requirement": environment,
    }


def _given(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Hash each argument. The number of a class's slot is left out, since any edit to the code can change it."""
    named = {f"op_args {at}": it for at, it in enumerate(arguments["args"])}
    named |= {f"op_kwargs {name}": it for name, it in arguments["kwargs"]}
    return {name: _hash(re.sub(r'"slot", \d+', "", json.dumps(it)).encode()) for name, it in named.items()}


def _check_kind(function: Callable[..., object]) -> None:
    inner = inspect.unwrap(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    if not inspect.isfunction(inner) or inner.__code__.co_name == "<lambda>":
        raise SkyConfigError(f"@task.sky needs a function that is written with `def`, and {name} is not one.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SkyConfigError(f"{name} is a generator, which cannot come back from a job. Return a list.")


def _arguments(call: Call, objects: Objects) -> dict[str, Any]:
    parameters = inspect.signature(call.function).parameters.values()
    labels = [it.name for it in parameters if it.kind not in (it.KEYWORD_ONLY, it.VAR_KEYWORD)] or ["list"]
    return {
        "args": [
            objects.send(it, f"its argument {labels[min(at, len(labels) - 1)]}") for at, it in enumerate(call.args)
        ],
        "kwargs": [[name, objects.send(it, f"its argument {name}")] for name, it in call.kwargs.items()],
    }


def _take_urls(node: Any) -> dict[str, str]:
    """Take the URLs out of the stored values, which a job knows by their content alone, and return them."""
    urls: dict[str, str] = {}
    for tag in tags_in(node):
        if tag[0] in ("stored", "json") and len(tag) > 2:
            urls |= {tag[1]: tag.pop()} if tag[0] == "stored" else dict(tag.pop())
    return urls


def _check_constants(objects: Objects) -> None:
    defaults = [["default", "", it] for it in objects.steps.kept.values()]
    for step, target, *fields in [*objects.steps.steps, *defaults]:
        if step != "define" and objects.holds_secret(fields):
            what = f"The constant {target}" if step == "global" else "A value that the function uses"
            raise SkyConfigError(
                f"{what} in {objects.source.path} holds a secret, which other users of the SkyPilot server could read "
                "in the job. Pass it in `secrets`, and read it from os.environ in the function."
            )


def _check_syntax(objects: Objects, python_version: str) -> None:
    if "." not in python_version or (version := (3, int(python_version.split(".")[1]))) >= sys.version_info:
        return
    texts = (it[2] for it in objects.steps.steps if it[0] == "define")
    for text, defined in zip(texts, objects.steps.defined, strict=True):
        try:
            ast.parse(f"{'if 1:' if text[0].isspace() else ''}\n{text}", feature_version=version)
        except SyntaxError as error:
            where = f"{objects.source.path}, line {defined.line + (error.lineno or 2) - 2}"
            raise SkyConfigError(
                f"{where}: python_version is {python_version}, which lacks this: {error.msg}."
            ) from None


def _libraries(node: Any, mentions: set[str]) -> list[str]:
    """Name pendulum if the function is given its dates, and may use more of them than `datetime` has."""
    tags = [tag for tag in tags_in(node) if tag[0] in ("date", "datetime", "timedelta", "timezone")]
    if zones := {tag[-1] for tag in tags if tag[0] == "timezone"} & {"pendulum", "pytz"}:
        return sorted({*zones, *_libraries([tagged(*tag) for tag in tags if tag[0] != "timezone"], mentions)})
    if not any(tag[-1] == "pendulum" for tag in tags):
        return []
    pendulum = sys.modules.get("pendulum")
    own = {name for kind in ("DateTime", "Interval") for name in dir(getattr(pendulum, kind, None))}
    return ["pendulum"] if mentions & own.difference(dir(datetime.datetime), dir(datetime.timedelta)) else []


def _places(objects: Objects, files: ShippedFiles) -> dict[str, Any]:
    """Return where the code is written, which is no part of what the call does."""
    folders, shipped = objects.folders, objects.modules.shipped
    file = folders.find(objects.source.path)
    name = file.shipped if file else f"files/own/{os.path.basename(objects.source.path)}"
    tops = {
        top: it.shipped.removesuffix("/__init__.py") for top, (it, code) in shipped.items() if code and "." not in top
    }
    return {
        "file": objects.source.path,
        "lines": [it.line for it in objects.steps.defined],
        "shipped_file": name,
        "shown": None if name in files.contents else objects.source.excerpt(it[:2] for it in objects.steps.defined),
        "placeholders": sorted(files.placeholders),
        "folders": {it.shipped: it.path for it in folders.folders},
        "roots": [it.shipped for it in folders.roots],
        # A function that imports only inside itself may mean the copy in its workdir, with the data files beside it.
        "workdir_first": {} if objects.imports_local_modules else tops,
    }


def _module(objects: Objects, may_unpickle: bool) -> dict[str, Any]:
    """Return the names of the file's module and of what it defines, which are no part of what the call does."""
    source, found = objects.source, OF_A_DAG_FILE.fullmatch(objects.module_name)
    base, bindings = os.path.basename(source.path), source.bindings(source.tree)
    defined = (name for name, it in bindings.items() if not isinstance(it[0], ast.Import | ast.ImportFrom))
    # Another checkout's name for the file cannot be told from the name of another file with the same stem.
    is_unique = may_unpickle and sum(base in names for _, _, names in os.walk(objects.folders.folders[0].path)) <= 1
    return {
        "module": objects.module_name,
        "stem": found[1] if found and is_unique else None,
        "is_importable": objects.is_importable,
        "is_name_taken": base.removesuffix(".py") in objects.modules.imported,
        "names": [name for name in defined if name in objects.namespace and not name.startswith("__")],
    }


def script_of(archive: bytes | str) -> tuple[str, bytes | None]:
    """Return the script for a call, and the call if it has to go through the store. Text names one that is there."""
    path, upload = "$_sky_call/call.zip", archive if isinstance(archive, bytes) and len(archive) > LARGEST else None
    name = _hash(upload) if upload else archive
    call = write_bytes(path, name) if isinstance(name, bytes) else f'mv "$_sky_job/given/{name}" "{path}"'
    code = write_remote_package("$_sky_call/code.zip", *_MODULES)
    script = _SCRIPT.format(new_folder=NEW_FOLDER, code=code, call=call, start=COMMAND.format("start"))
    return script, upload


def _tell(log: Log, objects: Objects, files: ShippedFiles) -> None:
    if names := [name.split("/", 2)[2] for name in files.contents]:
        more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
        log.info("These files go with the function: %s%s.", ", ".join(names[:10]), more)
    if files.kept:
        log.info("These keep the values that they got in Airflow: %s.", ", ".join(files.kept))
    if packages := sorted(objects.modules.packages):
        log.info("The job needs, from its image or from `requirements`: %s.", ", ".join(packages))
    for path in dict.fromkeys(files.left_out):
        log.warning("%s is not sent, so the job fails if it reads it. To send it, add it to `include`.", path)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _short(value: Any) -> Any:
    text = json.dumps(value)
    return value if len(text) <= LARGEST else _hash(text.encode())
