"""Which files of a folder are not uploaded: those that its .skyignore names, or without one those that git ignores."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from airflow_sky.errors import SkyConfigError
from airflow_sky.spec.parse import decode
from airflow_sky.spec.reading import read_file

Ignored = Callable[[tuple[str, ...], bool], bool]  # takes a path's parts, and whether it is a folder


def ignore_rules(folder: Path, warn: Callable[[str], None]) -> Ignored:
    """Return the test for a folder's paths. It is asked only about paths whose own folder is not ignored."""
    if (listing := folder / ".skyignore").exists():
        from airflow_sky.spec.skyignore import SkyIgnore  # no trigger needs pathspec

        if not listing.is_file():
            raise SkyConfigError(f"{listing} is no plain file.")
        return SkyIgnore(decode(read_file(listing), str(listing)), str(listing))
    ignored = _git_ignored(folder)
    if ignored is None and (folder / ".gitignore").exists():
        warn(f"The .gitignore in {folder} has no effect, as git cannot use it there. A .skyignore would.")
    return lambda path, is_dir: path in (ignored or ())


def _git_ignored(folder: Path) -> set[tuple[str, ...]] | None:
    """None without git, outside a repository, and in a folder that is itself ignored."""
    listing = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    if (names := _git(folder, *listing)) is None or "./" in names:
        return None
    ignored = {Path(name).parts for name in names}
    if any(Path(it, ".gitmodules").exists() for it in (folder, *folder.resolve().parents)):  # asking takes 30 ms
        for part in _git(folder, "submodule", "foreach", "--quiet", 'printf "%s\\0" "$displaypath"') or ():
            if not part.startswith("../"):
                ignored |= {Path(part, name).parts for name in _git(folder / part, *listing) or ()}
    return ignored


def _git(folder: Path, *arguments: str) -> list[str] | None:
    # A DAG folder often belongs to another user, whose repository must not get to run a program of its choice.
    command = ["git", "-c", "safe.directory=*", "-c", "core.fsmonitor=false", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, env={**os.environ, "LC_ALL": "C"}, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        return None
    problem = done.stderr.decode(errors="replace").strip()
    if done.returncode and "not a git repository" not in problem and "directory entry not superset" not in problem:
        raise SkyConfigError(
            f"git could not say what it ignores in {folder}: {problem}. A .skyignore there avoids git."
        )
    return None if done.returncode else [os.fsdecode(name) for name in done.stdout.split(b"\0")[:-1]]
