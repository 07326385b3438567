"""What has stayed in Airflow fails in the job when it is used, so that no code goes on with a default in its place."""

from __future__ import annotations

import builtins
import contextlib
import datetime
import decimal
import hashlib
import os
import pathlib
import sys
import sysconfig
import uuid
from typing import Any, Iterable, Iterator

_PLACEHOLDER = "<This file was not sent to the job. Add it to the task's include.>\n"
_READS = frozenset({"open", "os.listdir", "os.scandir"})
_WRITTEN_OUT = (bool, int, complex, datetime.date, datetime.time, decimal.Decimal, uuid.UUID, type(None))
_PIECE = 1 << 20


class NotSent(RuntimeError):
    """The function has used something that its job did not get."""

    marked: str | None = None  # the placeholder that was first marked as read by this


class StandIn:
    """Stands for a global that could not be sent or made.

    :param kind: The built-in class that it passes for, in code that searches a module's names. Without one, that fails.
    :param is_absent: Whether it stands for a library that the job does not have.
    """

    ignores_settings = False
    used: str | None = None  # the problem of one that was used, in case that error was caught

    def __init__(self, problem: str, kind: str | None = None, is_absent: bool = False) -> None:
        vars(self).update(_problem=problem, _kind=kind, _is_absent=is_absent)

    def __repr__(self) -> str:
        return "<not in the job>" if self._kind == "object" else str(self)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if not self._kind:
            raise NotSent(self._problem)
        return getattr(builtins, self._kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(self._problem)
        return self._fail()

    def _fail(self, *arguments: Any, **keywords: Any) -> Any:
        if StandIn.ignores_settings and self._is_absent:
            return self
        StandIn.used = self._problem
        raise NotSent(self._problem)

    __call__ = __contains__ = __eq__ = __getitem__ = __hash__ = __iter__ = __len__ = __setitem__ = __str__ = _fail


class Placeholders:
    """Empty folders and short files in place of those that were not sent. Their times are 0 until they are touched.

    :param names: Under ``folder``. One that ends in a slash is a folder whose content is not known.
    :param partial: The DAG file, if the job has only the definitions of it.
    """

    def __init__(self, folder: pathlib.Path, names: Iterable[str], partial: str | None) -> None:
        self._folder, self._partial, self._paths = str(folder), partial, {f"{folder}/{name}" for name in names}
        self._library, self._real_folder = sysconfig.get_path("stdlib"), os.path.realpath(folder)
        self._appended: set[str] = set()

    def lay(self) -> None:
        for path in self._paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if not path.endswith("/"):
                pathlib.Path(path).write_text(_PLACEHOLDER)
        for path in self._paths:
            os.utime(path, (0, 0))

    def guard(self) -> None:
        """Have this process raise when it reads one."""
        if self._paths or self._partial:
            sys.addaudithook(lambda event, given: self._check(*given) if event in _READS else None)

    def check_unread(self) -> None:
        """Raise if one was read, also by another program, or by code that has caught the error."""
        for path in sorted(self._paths):
            if (times := _times(path)) and times[0] and not times[1]:
                raise self._error(path)

    def _check(self, path: Any, mode: Any = None, flags: int = 0) -> None:
        if path is None or isinstance(path, int):
            return
        path = os.path.abspath(os.fsdecode(path)).replace(self._real_folder, self._folder, 1)
        if not path.startswith(self._folder):
            return
        if flags & os.O_TRUNC:
            self._appended.discard(path)
        elif flags & os.O_WRONLY:
            self._appended.update([path] if path in self._paths and self._is_untouched(path) else ())
        elif path == self._partial and self._is_read_by_the_user():
            raise self._error(path)
        else:
            for place in (path, f"{path}/", *(f"{it}/" for it in pathlib.PurePath(path).parents)):
                if place in self._appended or (place in self._paths and self._is_untouched(place)):
                    error = self._error(path)
                    error.marked = None if os.stat(place).st_atime else place
                    os.utime(place, (1, 0))
                    raise error

    def _is_untouched(self, path: str) -> bool:
        return bool((times := _times(path)) and not times[1])

    def _is_read_by_the_user(self) -> bool:
        """Return whether the reader is not a library, which wants no more than the source of a class or a function."""
        frame: Any = sys._getframe(3)  # noqa: SLF001
        while frame and os.path.dirname(frame.f_code.co_filename).startswith(self._library):
            if "-packages/" in frame.f_code.co_filename or frame.f_globals["__name__"] == "linecache":
                return False
            frame = frame.f_back
        return bool(frame and frame.f_code.co_filename.startswith(f"{self._folder}/files/"))

    def _error(self, path: str) -> NotSent:
        name = path.replace(f"{self._folder}/modules/", "")
        return NotSent(f"The function reads {name}, which was not sent to its job. Add it to the task's `include`.")


@contextlib.contextmanager
def unused(placeholders: Placeholders) -> Iterator[None]:
    """Raise at the end of the block if it has used what has stayed behind, and has gone on."""
    try:
        yield
    finally:
        if not isinstance(sys.exc_info()[1], NotSent):
            placeholders.check_unread()
            if StandIn.used:
                raise NotSent(StandIn.used)


def large(value: Any, name: str, digest: str, at_once: bool) -> Any:
    """Return a value that was too large to send, if it has come out as it did in Airflow."""
    problem = (
        f"{name} is over 100 kB, so the job has computed it again, and has got another value than Airflow. "
        "Compute it in a function, or pass it as an argument."
    )
    return value if digest_of(value) == digest else _failing(problem, at_once)


def secret(value: Any, name: str, variables: list[str], at_once: bool) -> Any:
    """Return a secret that the job has computed, if it had something to compute it from."""
    missing = [it for it in variables if it not in os.environ]
    if missing or (type(value) in (str, bytes, type(None)) and not value):
        problem = f"{name} may be a secret, so it was not sent. Pass {', '.join(missing) or 'it'} in `secrets`."
        return _failing(problem, at_once)
    return value


def _failing(problem: str, at_once: bool) -> StandIn:
    if at_once:
        raise NotSent(problem)
    return StandIn(problem)


def digest_of(value: Any) -> str | None:
    """Return a hash of plain data that no version of Python or of a library changes, or None for anything else."""
    digest = hashlib.sha256()
    try:
        for piece in _pieces(value):
            digest.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    except (NotSent, RecursionError, TypeError):
        return None
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, (str, bytes, bytearray)):
        yield f"{len(value)}'"
        yield from (value[at : at + _PIECE] for at in range(0, len(value), _PIECE))
    elif isinstance(value, float):  # the last digits differ between processors
        yield f"{value:.7g},"
    elif isinstance(value, (*_WRITTEN_OUT, pathlib.PurePath)):  # a path may lead to the job's copy
        yield f"{getattr(value, 'name', value)},"
    elif isinstance(value, (dict, list, tuple, set, frozenset)):
        yield f"{len(value)}["
        items = sorted(map(str, map(digest_of, value))) if isinstance(value, (set, frozenset)) else value
        for item in value.items() if isinstance(value, dict) else items:
            yield from _pieces(item)
    else:
        yield from _scientific_pieces(value)


def _scientific_pieces(value: Any) -> Iterator[Any]:
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if library == "pandas" and kind in ("DataFrame", "Series"):
        for name, column in [("", value.index), *(value.items() if kind == "DataFrame" else [("", value)])]:
            yield from _pieces([str(name), column.to_numpy()])
    elif library == "numpy" and hasattr(value, "flat"):
        yield str(value.shape)
        for at in range(0, value.size, _PIECE):
            part = value.flat[at : at + _PIECE]
            dtype = {"b": "?", "c": "<c8", "f": "<f4", "i": "<i8", "u": "<u8", "M": "<M8[us]"}.get(part.dtype.kind)
            yield from [part.astype(dtype).tobytes()] if dtype else _pieces(part.tolist())
    elif library == "pandas" and kind == "NAType":
        yield "None,"
    else:
        raise TypeError(kind)


def _times(path: str) -> tuple[float, float] | None:
    """Return when a file was read and when it was written."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_atime, found.st_mtime
