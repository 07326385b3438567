"""Gives a job on a shared machine a home of its own, in which only its inputs and outputs differ from the real one.

A script that follows a symlink to itself would find the real home's files beside it. So the workdir and other folders
with code are made anew, with hard links to their files. That also keeps the code as it was at the job's start, since
rsync and git replace a file, and do not write into it. Every other folder is one symlink.
"""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import pkgutil
import shlex
import shutil
import time
from pathlib import Path
from typing import Callable, Dict, List, Sequence

from .folders import entries_in, is_folder, make_folder, remove
from .imports import in_own_home, own_copy
from .machine import cache_folder
from .scripts import CODE, SMALL, Survey, is_code, is_environment, scripts_named

_WATCH_INTERVAL = 0.5
_MOST_ROUNDS = 120
_LARGEST_COPY = 1 << 20  # of a file that cannot have a hard link
_OURS = 0o1000  # the sticky bit tells our folder from one made in its place, which may have the same inode

# For each name: the inode that was made, its time unless it is a hard link, and the inode of the real file if that is
# not only pointed to. For a folder, nothing.
Made = Dict[str, List[int]]


class OwnHome:
    """A job's home. Names in here are paths from the top of either home, and start with a slash."""

    def __init__(self, path: Path) -> None:
        self._own, self._real = str(path), os.path.realpath(Path.home())
        self._names = [self._real, str(Path.home())]  # of the real home
        self._ours = path / ".airflow-sky-home"
        self._record = self._ours / "made.json"

    def make(self, private: Sequence[Path], workdir: Path, run: bytes) -> None:
        """Fill it with all that the real home holds, except at the ``private`` paths."""
        hidden, start = {str(path)[len(self._own) :] for path in private}, str(workdir)[len(self._own) :]
        on_the_way = {name[:at] for name in hidden for at, letter in enumerate(name) if letter == "/"}
        survey = Survey(self._real, bulk=str(cache_folder()))
        survey.note_code(self._real + start)
        for script in scripts_named(os.fsdecode(run), self._real, self._real + start):
            survey.note_code(os.path.dirname(script))
        trees: dict[str, Made] = {}  # the folders that are not on the way, so that what the job does there counts
        left: list[tuple[str, bool, Made | None]] = [("", False, None)]
        while left:
            folder, in_code, tree = left.pop()
            entries = [it for it in entries_in(self._real + folder) if f"{folder}/{it.name}" not in hidden]
            in_code = in_code or folder == start or (folder != "" and any(map(is_code, entries)))
            siblings = sum(it.is_dir(follow_symlinks=False) for it in entries)
            kinds = (CODE, SMALL) if in_code else (CODE,)
            for entry in entries:
                name = f"{folder}/{entry.name}"
                if name in on_the_way:
                    self._make_way(name)
                    left += [(name, in_code, None)] if entry.is_dir() else []
                elif entry.is_dir(follow_symlinks=False) and survey.kind(entry.path, siblings) in kinds:
                    os.mkdir(self._own + name, 0o777 | (_OURS if tree is None else 0))
                    made = trees.setdefault(name, {}) if tree is None else tree
                    made[name] = []
                    left.append((name, in_code, made))
                else:
                    with contextlib.suppress(FileNotFoundError):  # another job has just removed it
                        ({} if tree is None else tree)[name] = self._link(entry, name)
        self._ours.mkdir()
        call = f"redirect({self._names!a}, {self._own!a})\n".encode()
        (self._ours / "sitecustomize.py").write_bytes((pkgutil.get_data(__package__, "imports.py") or b"") + call)
        self._record.write_text(json.dumps(trees))

    def way_in(self, workdir: Path) -> str:
        """Return the shell lines that move a job into it."""
        lines = [
            f"export HOME={shlex.quote(self._own)}; cd {shlex.quote(str(workdir))}",
            f"export PYTHONPATH={shlex.quote(str(self._ours))}${{PYTHONPATH:+:$PYTHONPATH}}",
        ]
        for path in os.get_exec_path():  # the shell's own PATH is changed, as a shim may have added to this one
            copy = own_copy(path, self._names, self._own)
            if copy != path:
                lines.append(f"_sky_old={shlex.quote(f':{path}:')} _sky_new={shlex.quote(f':{copy}:')} PATH=:$PATH:")
                lines.append('PATH=${PATH/"$_sky_old"/$_sky_new}; PATH=${PATH:1:${#PATH}-2}')
        return "".join(f"{line}\n" for line in lines)

    def give_up(self, say: Callable[[str], None]) -> None:
        """Hand what the job has done in the folders with code to the real home, and remove this one."""
        try:
            trees = json.loads(self._record.read_text())
            self._record.unlink()  # a second time, what has been removed here would look like the job's doing
        except (OSError, ValueError):
            trees = {}
        for top, made in trees.items():
            try:
                self._hand_back(top, made, say)
            except OSError as error:
                say(f"what the job has changed in ~{top} could not all be kept on this machine: {error}.")
        with contextlib.suppress(OSError):  # it is tried again when the job has ended
            remove(Path(self._own))

    def give_up_after(self, process: int, scratch: Path) -> None:
        """Make the empty home, and give it up with a scratch folder once a process has ended, however it ends.

        A cancel kills the job's process group and its descendants, so this is done by a process that is in neither.
        """
        make_folder(self._own)
        child = os.fork()
        if child:
            os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if not os.fork():
                os.chdir("/")
                os.closerange(0, 1024)  # the job ends only when nothing holds its output open
                self._outlive(process, scratch)
        finally:
            os._exit(0)

    def _outlive(self, process: int, scratch: Path) -> None:
        while not _has_ended(process):
            time.sleep(_WATCH_INTERVAL)
        for _ in range(_MOST_ROUNDS):  # the job's other processes may still be writing
            self.give_up(lambda message: None)
            with contextlib.suppress(OSError):
                remove(scratch)
            if not (os.path.exists(self._own) or scratch.exists()):
                return
            time.sleep(_WATCH_INTERVAL)

    def _make_way(self, name: str) -> None:
        real = self._real + name
        if os.path.islink(real) or os.path.ismount(real):  # the job's other writes would not reach it
            raise OSError(f"{real} is a mount or a link, which other jobs share. Use a path outside it")
        os.mkdir(self._own + name)

    def _link(self, entry: os.DirEntry[str], name: str) -> list[int]:
        """Put what stands for an entry of the real home into this one, and return that as `Made` has it."""
        own = self._own + name
        if entry.is_symlink():
            os.symlink(self._target(entry.path), own)
        elif not entry.is_file() or name == f"/.{entry.name[1:]}":  # the user's settings stay where they are
            os.symlink(entry.path, own)
        else:
            with contextlib.suppress(OSError):  # it is another user's, or on another disk
                os.link(entry.path, own)
                inode = os.lstat(own).st_ino
                return [inode, 0, inode]
            if entry.stat().st_size <= _LARGEST_COPY and os.access(entry.path, os.R_OK):
                shutil.copy2(entry.path, own)
            else:
                os.symlink(entry.path, own)
        stat = os.lstat(own)
        return [stat.st_ino, stat.st_mtime_ns, 0 if os.path.islink(own) else entry.inode()]

    def _target(self, link: str) -> str:
        """Return where the copy of a symlink leads: to the same place in this home, if that is in the real one."""
        text = os.readlink(link)
        if os.path.isabs(text):
            return in_own_home(text, self._names, self._own)
        path = os.path.join(os.path.dirname(link), text)
        return text if f"{os.path.normpath(path)}/".startswith(f"{self._real}/") else path

    def _hand_back(self, top: str, made: Made, say: Callable[[str], None]) -> None:
        if not is_folder(self._own + top):
            return
        files = [_is_unchanged(self._own + name, mark) for name, mark in made.items() if mark]
        if files and not any(files) and not os.stat(self._own + top).st_mode & _OURS:
            return  # the job has put something of its own in the folder's place
        for name in reversed(made):
            if not os.path.lexists(self._own + name):
                self._remove_real(name, made[name])
        left = [top]
        while left:
            folder = left.pop()
            entries = entries_in(self._own + folder)
            if made.get(folder) != []:  # the job has made it
                if any(map(is_environment, entries)):
                    continue  # an environment has this home's path in its files
                if folder in made and not is_folder(self._real + folder):
                    remove(Path(self._real + folder))
                make_folder(self._real + folder)
            for entry in entries:
                name = f"{folder}/{entry.name}"
                if entry.is_dir(follow_symlinks=False):
                    left.append(name)
                elif not _is_unchanged(entry.path, made.get(name)):
                    self._keep_namesake(name, made, say)
                    self._move_to_real(name)

    def _keep_namesake(self, name: str, made: Made, say: Callable[[str], None]) -> None:
        """Put aside a small file that another job has made meanwhile. Both may have meant to append to one file."""
        own, real = self._own + name, self._real + name
        if name in made or "/__pycache__/" in name or "/.git/" in name or not all(map(os.path.isfile, (own, real))):
            return
        if os.path.getsize(real) <= _LARGEST_COPY and not filecmp.cmp(own, real, shallow=False):
            os.replace(real, f"{real}.{os.getpid()}")
            say(f"another job has also made ~{name}. That one is now ~{name}.{os.getpid()}.")

    def _remove_real(self, name: str, mark: list[int]) -> None:
        with contextlib.suppress(OSError):  # it is gone, or holds what another job has put there
            if not mark:
                os.rmdir(self._real + name)
            elif os.lstat(self._real + name).st_ino == mark[2]:
                os.unlink(self._real + name)

    def _move_to_real(self, name: str) -> None:
        own, real = self._own + name, self._real + name
        if os.path.islink(own):
            target = os.readlink(own).replace(self._own, self._real, 1)
            if os.path.realpath(os.path.join(os.path.dirname(real), target)) == os.path.realpath(real):
                return
            os.unlink(own)
            os.symlink(target, own)
        make_folder(os.path.dirname(real))
        try:
            os.replace(own, real)
        except OSError:  # the homes may be on two disks
            shutil.copy2(own, f"{real}.{os.getpid()}.new", follow_symlinks=False)
            os.replace(f"{real}.{os.getpid()}.new", real)


def _is_unchanged(path: str, mark: list[int] | None) -> bool:
    if not mark or not os.path.lexists(path):
        return False
    stat = os.lstat(path)
    return stat.st_ino == mark[0] and mark[1] in (0, stat.st_mtime_ns)


def _has_ended(process: int) -> bool:
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True
