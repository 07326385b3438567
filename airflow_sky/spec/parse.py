"""From the bytes of a task file, or a spec written in Python, to plain documents. Errors never quote a value."""

from __future__ import annotations

import datetime
import enum
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from airflow_sky.errors import SkyConfigError

LARGEST_FILE = 5_000_000  # bytes, and characters once aliases are expanded
DEEPEST = 50
MOST_VALUES = 100_000
_MOST_BITS = 14_000  # Python does not write a longer integer as text


@dataclass
class Parsed:
    """One document, and the lines of its keys."""

    values: dict[str, Any]
    origin: str
    lines: dict[tuple[str, ...], int] = field(default_factory=dict)

    def where(self, *path: str) -> str:
        """Return the file and the line of a key, or of the nearest key above it whose line is known."""
        line = next((self.lines[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self.lines), None)
        return self.origin if line is None else f"{self.origin}, line {line}"

    def error(self, problem: str, *path: str) -> SkyConfigError:
        """Return an error that names the line of a key."""
        return SkyConfigError(f"{self.where(*path)}: {problem}")


def decode(data: bytes, origin: str) -> str:
    """Decode a task file's bytes, and refuse a file that is too large or is not Unicode."""
    if len(data) > LARGEST_FILE:
        raise SkyConfigError(f"{origin} is over {LARGEST_FILE:,} bytes, the limit for such a file.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SkyConfigError(f"{origin}, line {line}: this is not Unicode text. Save the file as UTF-8.") from None


def parse_text(text: str, origin: str) -> list[Parsed]:
    if len(text) > LARGEST_FILE:
        raise SkyConfigError(f"{origin} is over {LARGEST_FILE:,} characters, the limit for a task file.")
    try:
        lines = _PreScan(origin).run(text)
        documents = list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, origin) from None
    except (yaml.YAMLError, UnicodeError):
        found = re.search("[\0-\b\v\f\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]", text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise SkyConfigError(f"{origin}, line {line}: YAML does not allow a control character here.") from None
    return _documents(zip(documents, lines, strict=True), origin)


def parse_values(source: Any, origin: str) -> list[Parsed]:
    """Turn a task written in Python, or a list of them, into documents."""
    many = isinstance(source, list | tuple)
    return _documents(((document, {}) for document in (source if many else [source])), origin)


def plain(value: Any, origin: str) -> Any:
    """Return a copy that YAML can carry, and in which nothing is shared."""
    budget = MOST_VALUES

    def copy(item: Any, path: tuple[str, ...]) -> Any:
        nonlocal budget
        budget -= 1
        if budget < 0 or len(path) > DEEPEST:
            raise SkyConfigError(f"{origin} is past the limit of {MOST_VALUES:,} values or {DEEPEST} levels.")
        item = item.value if isinstance(item, enum.Enum) else item
        if isinstance(item, Mapping):
            return {copy(key, path): copy(inner, (*path, str(key))) for key, inner in item.items()}
        if isinstance(item, set | frozenset):  # which is what YAML makes of {A100:1, V100:1}
            return {copy(key, path): None for key in sorted(item, key=str)}
        if isinstance(item, list | tuple):
            return [copy(inner, (*path, "")) for inner in item]
        return _scalar(item, f"{origin}: `{'.'.join(filter(None, path))}`")

    return copy(value, ())


def _scalar(item: object, where: str) -> object:
    if isinstance(item, int) and item.bit_length() > _MOST_BITS:
        raise SkyConfigError(f"{where} is too long for a number. Put it in quotes if it is text.")
    if item is None or type(item) in (bool, int, float, bytes, datetime.date, datetime.datetime):
        return item
    if isinstance(item, str | os.PathLike | datetime.date):
        return "".join(str(item))
    if isinstance(item, int | float):
        return int(item) if isinstance(item, int) else float(item)
    raise SkyConfigError(f"{where} is a {type(item).__name__}, which a task cannot hold. Give it as text.")


def _documents(pairs: Iterable[tuple[object, dict[tuple[str, ...], int]]], origin: str) -> list[Parsed]:
    documents = [Parsed(plain(values, origin), origin, lines) for values, lines in pairs if values is not None]
    for document in documents or [Parsed({}, origin)]:
        if not documents or not isinstance(document.values, dict):
            if "\xa0" in str(document.values):
                raise document.error("here is a no-break space, as in text copied from a web page. Type a plain one.")
            hint = " A path goes in yaml_file." if origin == "spec" else ""
            raise document.error(f"this is no SkyPilot task. The simplest one is `run: echo hello`.{hint}")
    return documents


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """The YAML loader that SkyPilot uses, so that each value means the same to both."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, KeyError, AttributeError, OverflowError):
            problem = f"this is no valid {node.tag.rpartition(':')[2]}. Put it in quotes if it is text"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str, origin: str) -> SkyConfigError:
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    before, line = ["", *re.split(r"\r\n|[\n\r\x85\u2028\u2029]", text), "", ""][number : number + 2]
    problem = re.sub(r"'(?!<)[^' ]{4,}'", "given here", error.problem or "this is not YAML")
    if "\t" in line[: len(line) - len(line.lstrip())]:
        problem = "the line is indented with a tab, and YAML needs spaces"
    elif "\xa0" in line or "\xa0" in before:
        problem += ". Here or just above is a no-break space, as in text copied from a web page"
    elif line.startswith("```"):
        problem = "this is a Markdown fence. Remove it"
    elif "nesting depth" in problem:  # libyaml looks further ahead than we have read
        problem = f"the file is nested past the limit of {DEEPEST} levels"
    elif "{{" in line or "{%" in line:
        problem += ". If the file is a Jinja template, set render_yaml=True"
    elif error.context_mark and error.context_mark.line != number:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return SkyConfigError(f"{origin}, line {number + 1}: {problem}.")


@dataclass
class _Open:
    """A mapping or a list whose end has not come yet."""

    anchor: str | None
    keys: dict[str, int] | None  # None for a list
    start: tuple[int, int]
    height: int = 0
    items: int = 0
    key: str = ""


class _PreScan:
    """Goes through a file's events before anything is built, to find what building would hide or choke on."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._lines: list[dict[tuple[str, ...], int]] = []
        self._stack: list[_Open] = []
        self._anchors: dict[str | None, tuple[int, int, int]] = {}  # values, characters and height
        self._values = self._characters = self._line = 0

    def run(self, text: str) -> list[dict[tuple[str, ...], int]]:
        for event in yaml.parse(text, _Loader):
            self._line = event.start_mark.line + 1 if event.start_mark else self._line
            if isinstance(event, yaml.DocumentStartEvent):
                self._lines.append({})
                self._anchors = {}
            elif isinstance(event, yaml.NodeEvent):
                self._begin(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                done = self._stack.pop()
                size = self._values - done.start[0], self._characters - done.start[1], done.height + 1
                self._anchors[done.anchor] = size
                self._grow(0, 0, size[2])
        return self._lines

    def _begin(self, event: yaml.NodeEvent) -> None:
        self._lines[-1].setdefault((), self._line)
        if self._stack:
            parent = self._stack[-1]
            if parent.keys is not None and parent.items % 2 == 0 and isinstance(event, yaml.ScalarEvent):
                self._key(parent, parent.keys, event.value)
            parent.items += 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error("this alias has no finished anchor before it. Put it in quotes if it is text")
            self._grow(*self._anchors[event.anchor])
        elif isinstance(event, yaml.ScalarEvent):
            self._anchors[event.anchor] = 1, len(event.value), 0
            self._grow(1, len(event.value), 0)
        else:
            keys: dict[str, int] | None = {} if isinstance(event, yaml.MappingStartEvent) else None
            self._stack.append(_Open(event.anchor, keys, (self._values, self._characters)))
            self._grow(1, 0, 0)

    def _key(self, mapping: _Open, keys: dict[str, int], key: str) -> None:
        if key in keys:
            raise self._error(f"the key `{key[:80]}` is already on line {keys[key]}. Keep one of them")
        keys[key], mapping.key = self._line, key
        if len(self._stack) <= 2:
            self._lines[-1][tuple(level.key for level in self._stack)] = self._line

    def _grow(self, values: int, characters: int, height: int) -> None:
        self._values, self._characters = self._values + values, self._characters + characters
        if self._stack:
            self._stack[-1].height = max(self._stack[-1].height, height)
        if len(self._stack) + height > DEEPEST:
            raise self._error(f"the file is nested past the limit of {DEEPEST} levels")
        if self._values > MOST_VALUES or self._characters > LARGEST_FILE:
            limits = f"{MOST_VALUES:,} values or {LARGEST_FILE:,} characters"
            raise self._error(f"with its aliases expanded, the file is past the limit of {limits}")

    def _error(self, problem: str) -> SkyConfigError:
        return SkyConfigError(f"{self._origin}, line {self._line}: {problem}.")
