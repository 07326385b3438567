"""Which files of a folder are not uploaded: those that its .skyignore names, or without one those that git ignores."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import LARGEST_FILE, decode
from airflow_sky.spec.reading import read_file

if TYPE_CHECKING:
    from airflow_sky.spec.skyignore import SkyIgnore

Ignored = Callable[[tuple[str, ...], bool], bool]  # takes a path's parts, and whether it is a folder
# What holds in a folder, the innermost last. Each starts at the folder that has this many parts.
_Rules = list[tuple[int, Callable[[tuple[str, ...], bool], bool | None]]]


def ignore_rules(folder: Path) -> Ignored:
    """Return the test for a folder's paths. It is asked only about paths whose own folder is not ignored."""
    if (listing := folder / ".skyignore").exists():
        from airflow_sky.spec.skyignore import SkyIgnore  # no trigger needs pathspec

        if not listing.is_file():
            raise SkyConfigError(f"{listing} is no plain file.")
        return SkyIgnore(decode(read_file(listing), str(listing)), str(listing))
    return _GitIgnored(folder.resolve())


def gitignore(content: bytes, origin: str) -> SkyIgnore:
    """Read a .gitignore, in any encoding in which an editor may have saved it."""
    from airflow_sky.spec.skyignore import SkyIgnore

    if len(content) > LARGEST_FILE:
        raise SkyConfigError(f"{origin} is over {LARGEST_FILE:,} bytes, the limit for such a file.")
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    return SkyIgnore(text, origin, as_git=True)


class _GitIgnored:
    """Asks git in a checkout, since it knows which files are tracked. Anywhere else it reads each .gitignore."""

    def __init__(self, folder: Path) -> None:
        self._top = folder.parts
        self._found = {self._top: _ask_git(folder) or (_rules_above(folder) + _own_rules(folder), False)}

    def __call__(self, path: tuple[str, ...], is_dir: bool) -> bool:
        whole = self._top + path
        return _decide(self._in(whole[:-1])[0], whole, is_dir)

    def _in(self, parts: tuple[str, ...]) -> tuple[_Rules, bool]:
        """Return a folder's rules, and whether they are git's own answer."""
        if parts not in self._found:
            (rules, is_gits), folder = self._in(parts[:-1]), Path(*parts)
            if os.path.lexists(folder / ".git"):  # git does not look into a submodule, or any other checkout
                self._found[parts] = _ask_git(folder) or (_own_rules(folder), False)
            else:
                self._found[parts] = rules if is_gits else rules + _own_rules(folder), is_gits
        return self._found[parts]


def _decide(rules: _Rules, path: tuple[str, ...], is_dir: bool) -> bool:
    verdicts = (rule(path[start:], is_dir) for start, rule in reversed(rules))
    return next((it for it in verdicts if it is not None), False)


def _own_rules(folder: Path) -> _Rules:
    if not os.path.isfile(file := folder / ".gitignore"):
        return []
    return [(len(folder.parts), gitignore(read_file(file), str(file)).verdict)]


def _rules_above(folder: Path) -> _Rules:
    """Return the rules of the folders that lead to one. Those that ignore it whole are dropped, as it was asked for."""
    rules: _Rules = []
    for inner in (*reversed(folder.parents[:-1]), folder):
        rules += _own_rules(inner.parent)
        if os.path.lexists(inner / ".git") or _decide(rules, inner.parts, True):
            rules = []
    return rules


def _ask_git(folder: Path) -> tuple[_Rules, bool] | None:
    """None without git, outside a repository, and in a folder that is itself ignored."""
    # A DAG folder often belongs to another user, whose repository must not get to run a program of its choice.
    command = ["git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false", "-C", str(folder)]
    command += ["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        done = subprocess.run(command, capture_output=True, env={**os.environ, "LC_ALL": "C"}, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        return None
    problem = done.stderr.decode(errors="replace").strip()
    if done.returncode and "not a git repository" not in problem and "directory entry not superset" not in problem:
        raise SkyConfigError(
            f"git could not say what it ignores in {folder}: {problem}. A .skyignore there avoids git."
        )
    if done.returncode or b"./" in (names := done.stdout.split(b"\0")[:-1]):
        return None
    ignored = {Path(os.fsdecode(name)).parts for name in names}
    return [(len(folder.parts), lambda path, is_dir: path in ignored)], True
