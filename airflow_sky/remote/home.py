"""Gives a job on a shared machine a home of its own, in which only its inputs and outputs differ from the real one.

A script that follows a symlink to itself would find the real home's files beside it. So the workdir and other folders
with code are made anew, with hard links to their files. That also keeps the code as it was at the job's start, since
rsync and git replace a file, and do not write into it. Every other folder is one symlink.

On a cluster, all that the job has made reaches the real home in the end. A pool's workers are nobody's own, so there
that holds only for the folders with code, and one job's leftovers are not the next one's checkpoint.
"""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import shlex
import shutil
import socket
import time
from pathlib import Path
from typing import Callable, Sequence

from .folders import entries_in, make_folder, remove
from .hand_back import LARGEST_COPY, OURS, HandBack, Made
from .imports import in_own_home, own_copy
from .machine import cache_folder, has_ended
from .scripts import CODE, SMALL, Survey, is_code, scripts_named

_WATCH_INTERVAL = 0.5
_MOST_ROUNDS = 120


class OwnHome:
    """A job's home. Names in here are paths from the top of either home, and start with a slash."""

    def __init__(self, path: Path) -> None:
        self._own, self._real = str(path), os.path.realpath(Path.home())
        self._names = [self._real, str(Path.home())]  # of the real home
        self._ours = path / ".airflow-sky-home"
        self._record = self._ours / "made.json"

    @staticmethod
    def path_for(scratch: Path) -> Path:
        return scratch.resolve().parent.parent / "homes" / scratch.name

    def make(
        self, inputs: Sequence[Path], outputs: Sequence[Path], *, workdir: Path, run: bytes, keeps_all: bool
    ) -> None:
        """Fill it with all that the real home holds, except at the paths of the inputs and the outputs."""
        hidden, start = {self._name(path) for path in (*inputs, *outputs)}, self._name(workdir)
        on_the_way = {name[:at] for name in hidden for at, letter in enumerate(name) if letter == "/"}
        survey = Survey(self._real, bulk=str(cache_folder()))
        survey.note_code(self._real + start)
        for script in scripts_named(os.fsdecode(run), self._real, self._real + start):
            survey.note_code(os.path.dirname(script))
        trees: dict[str, Made] = {"": {"": []}} if keeps_all else {}  # the folders in which what the job does counts
        left: list[tuple[str, bool, Made | None]] = [("", False, trees.get(""))]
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
                    left += [(name, in_code, tree)] if entry.is_dir() else []
                    ({} if tree is None else tree)[name] = []
                elif entry.is_dir(follow_symlinks=False) and survey.kind(entry.path, siblings) in kinds:
                    os.mkdir(self._own + name, 0o777 | (OURS if tree is None else 0))
                    made = trees.setdefault(name, {}) if tree is None else tree
                    made[name] = []
                    left.append((name, in_code, made))
                else:
                    with contextlib.suppress(FileNotFoundError):  # another job has just removed it
                        ({} if tree is None else tree)[name] = self._link(entry, name)
        self._ours.mkdir()
        call = f"redirect({self._names!a}, {self._own!a})\n".encode()
        (self._ours / "sitecustomize.py").write_bytes((pkgutil.get_data(__package__, "imports.py") or b"") + call)
        made_by_job = [self._name(path) for path in outputs]
        borrowed = [self._name(self._ours), *hidden.difference(made_by_job)]
        self._record.write_text(json.dumps([_this_start(), trees, borrowed, made_by_job]))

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

    def give_up(self, say: Callable[[str], None], is_wanted: bool = False) -> None:
        """Hand what the job has done to the real home, and remove this one.

        It is set aside instead if something cannot be handed over, or if it ``is_wanted`` for its unsaved outputs.
        """
        try:
            _, trees, borrowed, outputs = json.loads(self._record.read_text())
            self._record.unlink()  # a second time, what has been removed here would look like the job's doing
        except (OSError, ValueError):
            trees, borrowed, outputs = {}, [], []
        with contextlib.suppress(OSError):  # it is tried again when the job has ended
            errors = HandBack(self._own, self._real, borrowed, outputs, say).run(trees)
            if errors or is_wanted:
                os.rename(self._own, left := f"{self._own}.left")
                what = f"some files could not be moved to ~: {errors[0]}" if errors else "the outputs stay here"
                say(f"{what}. They are in {left}.")
                for name in borrowed:
                    remove(Path(left + name))
            remove(Path(self._own))

    def give_up_abandoned(self, say: Callable[[str], None]) -> None:
        """Give up the homes of the jobs that were running when this machine was last stopped."""
        host, boot = _this_start()
        for entry in entries_in(os.path.dirname(self._own)):
            other = OwnHome(Path(entry.path))
            with contextlib.suppress(OSError, ValueError):  # it is being made, or has just gone
                its_host, its_boot = json.loads(other._record.read_text())[0]
                if its_host == host and its_boot != boot:
                    other.give_up(say)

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
        while not has_ended(process):
            time.sleep(_WATCH_INTERVAL)
        for _ in range(_MOST_ROUNDS):  # the job's other processes may still be writing
            self.give_up(lambda message: None)
            with contextlib.suppress(OSError):
                remove(scratch)
            if not (os.path.exists(self._own) or scratch.exists()):
                return
            time.sleep(_WATCH_INTERVAL)

    def _name(self, path: Path) -> str:
        return str(path)[len(self._own) :]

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
            if entry.stat().st_size <= LARGEST_COPY and os.access(entry.path, os.R_OK):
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


def _this_start() -> list[str]:
    """Return what tells this machine from others that share its home, and from itself before a restart."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return [socket.gethostname(), boot.read_text() if boot.exists() else ""]
