"""Matches paths by git's rules, and for a .skyignore without letting through what SkyPilot's rules leave out.

pathspec reads each name of a pattern. They are matched a folder at a time, since its expression for a whole path takes
time that grows exponentially with the number of ``**``.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pathspec import GitIgnoreSpec

from airflow_sky.errors import SkyConfigError

MOST_PATTERNS = 10_000
_ANY_FOLDERS = "**"

_Positions = frozenset[tuple[int, int]]  # each pattern that may still match in a folder, and its next name


class _Pattern(NamedTuple):
    names: tuple[str, ...]
    only_folders: bool
    ignores: bool


class SkyIgnore:
    """Says whether a path is ignored. The last pattern that matches it decides."""

    def __init__(self, text: str, origin: str, as_git: bool = False) -> None:
        written = re.split(r"\r*\n|\r+$", text) if as_git else map(str.lstrip, text.splitlines())
        lines = [line for line in written if line and not line.startswith("#")]
        if len(lines) > MOST_PATTERNS:
            raise SkyConfigError(f"{origin} is past the limit of {MOST_PATTERNS:,} patterns.")
        read = _gits_patterns if as_git else _patterns
        self._patterns = [pattern for line in lines for pattern in read(line) if pattern.names]
        self._folders: dict[tuple[str, ...], _Positions] = {}
        self._folders[()] = self._skipping((at, 0) for at in range(len(self._patterns)))
        self._name = functools.cache(_name)
        self._deciders, self._steps = functools.cache(self._new_deciders), functools.cache(self._new_steps)

    def __call__(self, path: tuple[str, ...], is_dir: bool) -> bool:
        return bool(self.verdict(path, is_dir))

    def verdict(self, path: tuple[str, ...], is_dir: bool) -> bool | None:
        """Return whether a path is ignored, or None if no pattern matches it."""
        name = f"{path[-1]}/"
        anything, runs = self._deciders(self._positions(path[:-1]), is_dir)
        return next(ignores for ignores, run in runs if run.match(name)) if anything.match(name) else None

    def _positions(self, folder: tuple[str, ...]) -> _Positions:
        if folder not in self._folders:
            staying, steps = self._steps(self._positions(folder[:-1]))
            moved = [after for name, after in steps if name.match(f"{folder[-1]}/")]
            self._folders[folder] = staying | self._skipping(moved) if moved else staying
        return self._folders[folder]

    def _skipping(self, positions: Iterable[tuple[int, int]]) -> _Positions:
        """Add the position after each ``**``, which may stand for no folder."""
        found = frozenset(positions)
        return found | {(at, step + 1) for at, step in found if self._patterns[at].names[step] == _ANY_FOLDERS}

    def _new_steps(self, positions: _Positions) -> tuple[_Positions, list[tuple[re.Pattern[str], tuple[int, int]]]]:
        """Return the positions that hold in every subfolder, and those that a subfolder of some name leads to."""
        inner = [(at, step, names[step]) for at, step in positions if step + 1 < len(names := self._patterns[at].names)]
        staying = self._skipping((at, step) for at, step, name in inner if name == _ANY_FOLDERS)
        return staying, [(self._name(name), (at, step + 1)) for at, step, name in inner if name != _ANY_FOLDERS]

    def _new_deciders(
        self, positions: _Positions, is_dir: bool
    ) -> tuple[re.Pattern[str], list[tuple[bool, re.Pattern[str]]]]:
        """Return one expression for all the patterns that end here, and one for each run of a kind, the last first."""
        ending = [self._patterns[at] for at, step in sorted(positions) if step + 1 == len(self._patterns[at].names)]
        ending = [it for it in reversed(ending) if is_dir or not it.only_folders]

        def any_of(patterns: Iterable[_Pattern]) -> re.Pattern[str]:
            return re.compile("|".join(self._name(it.names[-1]).pattern for it in patterns) or "(?!)")

        return any_of(ending), [(kind, any_of(run)) for kind, run in itertools.groupby(ending, lambda it: it.ignores)]


def _patterns(line: str) -> Iterator[_Pattern]:
    """Yield a line as SkyPilot reads it, which has no escapes, no ``[^a]`` and no ``!``, and then as git does."""
    plain, line = line.rstrip(), line if line.endswith("\\ ") else line.rstrip()
    if line.startswith("!") or "\\" in line or "[^" in line:
        yield _pattern(plain.replace("\\", "\\\\").replace("[^", "[\\^"), ignores=True)
    yield _pattern(line.removeprefix("!"), ignores=not line.startswith("!"))


def _gits_patterns(line: str) -> Iterator[_Pattern]:
    """Yield a line as git reads it. One with ``./`` or ``//`` in it matches nothing."""
    glob = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
    if not {"", "."} & {*glob.removeprefix("/").removesuffix("/").split("/")}:
        yield _pattern(glob, ignores=False)._replace(ignores=not line.startswith("!"))


def _pattern(line: str, ignores: bool) -> _Pattern:
    names, only_folders = [name for name in line.split("/") if name not in ("", ".")], line.endswith("/")
    # To SkyPilot, only a leading slash ties a pattern to the top folder. To git, so does one in the middle.
    is_tied = line.startswith("/") if ignores else "/" in line.rstrip("/")
    if names[-1:] == [_ANY_FOLDERS]:  # to SkyPilot, `a/**/` is `a` too
        only_folders &= not ignores or set(names) == {_ANY_FOLDERS}
        names.append("*")
    names = names if is_tied or not names else [_ANY_FOLDERS, *names]
    kept = (name for before, name in itertools.pairwise(["", *names]) if not before == name == _ANY_FOLDERS)
    return _Pattern(tuple(kept), only_folders, ignores)


def _name(glob: str) -> re.Pattern[str]:
    """Return the expression for one name with a slash after it. What is no valid glob stands for itself."""
    try:
        read: Any = GitIgnoreSpec.from_lines([f"/{re.sub('[*]+', '*', glob)}/"]).patterns
        return re.compile(re.sub(r"\(\?P<\w+>", "(?:", read[0].regex.pattern))
    except (AttributeError, IndexError, ValueError, re.error):
        return re.compile(f"{re.escape(glob)}/")
