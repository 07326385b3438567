"""Chooses the data files that go with a local package, and lists the files beside the code that stay behind."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import CodeFolders, LocalFile
from airflow_sky.spec.ignore import Ignored, gitignore, ignore_rules
from airflow_sky.spec.parse import decode
from airflow_sky.spec.sensitive import Sensitive, is_a_key, spells_a_secret

LARGEST_FILE, LARGEST_DATA = 100_000, 500_000  # bytes
_MOST_LISTED = 5_000
_BYTECODE, _CODE = (".pyc", ".pyo"), (".py", ".pyi")
_FOR_SECRETS = re.compile(
    r"(?i)\.(env|jks|p12|pfx)$|(^|[._-])(api_?keys?|credentials?|passw(or)?ds?|secrets?|token)([._-]|$)"
)
_SECRETS_FOLDERS = {"credentials", "secrets"}
_LOG = re.compile(r"\.log(\.[\d_-]+)?$")  # a parse may write to it, and would change the cache key each time


class Surroundings:
    """The files in the packages that are sent, and if the code can find them, all others of the code's folders.

    :param sent: The names of the files that are sent anyway, and of their folders.
    """

    def __init__(
        self, folders: CodeFolders, packages: Iterable[LocalFile], sent: Collection[str], is_everywhere: bool
    ) -> None:
        self._folders, self._packages, self._sent = folders, {it.shipped: it for it in packages}, sent
        self._data: list[LocalFile] = []
        self._rules, self._sensitive = functools.cache(self._new_rules), functools.cache(Sensitive)
        self.files: dict[str, LocalFile] = {}  # that stay behind
        self.closed: dict[str, LocalFile] = {}  # the folders that are not searched: hidden ones, and any too large
        self._seen: set[str] = set()
        self._room = _MOST_LISTED
        self._search(self._packages.values())
        self._search(folders.folders if is_everywhere else ())

    def take_data(self, texts: Collection[str], holds_secret: Callable[[Any], bool]) -> dict[str, bytes]:
        """Return the packages' small data files. If there are too many, those that the code names come first."""
        named, room, taken = {text.rpartition("/")[2] for text in texts}, LARGEST_DATA, {}
        for _, size, _, file in sorted((it.name not in named, it.size, it.shipped, it) for it in self._data):
            if size <= min(room, LARGEST_FILE) and not _LOG.search(file.name) and not self._is_private(file):
                with contextlib.suppress(SkyConfigError):  # it cannot be read under `@task` either
                    text = (content := file.read()).decode("latin-1")
                    if not ("PRIVATE KEY" in text or is_a_key(content) or spells_a_secret(text) or holds_secret(text)):
                        taken[file.shipped], room = content, room - size
                        del self.files[file.shipped]
        return dict(sorted(taken.items()))

    def _search(self, starts: Iterable[LocalFile]) -> None:
        left = deque((it, False) for it in starts)
        while left:
            folder, is_data = left.popleft()
            if folder.shipped in self._seen:
                continue
            self._seen.add(folder.shipped)
            if (children := self._listed(folder)) is None:
                self.closed |= {} if folder.shipped in self._sent else {folder.shipped: folder}
                continue
            is_code = any(it.name.endswith(".py") for it, _ in children)
            is_data = folder.shipped in self._packages or (is_data and not is_code)
            for child, is_folder in children:
                if is_folder:
                    left.append((child, is_data))
                elif child.shipped not in self._sent:
                    self.files[child.shipped] = child
                    self._data += [child] if is_data and not child.name.endswith(_CODE) else []

    def _listed(self, folder: LocalFile) -> list[tuple[LocalFile, bool]] | None:
        """Return what a folder has, each with whether it is a folder. Only one that holds code has no limit."""
        is_needed = folder.shipped in self._sent
        if not is_needed and (self._room <= 0 or folder.name.startswith(".") or _is_loop(folder.path)):
            return None
        try:
            # Without its `.env`, code reads the job's own variables, which is how secrets get there.
            children = [it for it in folder.children(hidden=True) if it.name != ".env" and not it.flaw]
            if not is_needed and len(children) > self._room:
                return None
            self._room -= len(children)
            return [(it, it.handle.is_dir()) for it in children if it.exists() and not it.name.endswith(_BYTECODE)]
        except OSError:
            return None

    def _is_private(self, file: LocalFile) -> bool:
        """Return whether a file is hidden, ignored, outside the code's folders, or of a kind that holds secrets."""
        _, at, *parts = file.shipped.split("/")
        folder, real = self._folders.folders[int(at)], os.path.realpath(file.path)
        is_inside = Path(real).is_relative_to(os.path.realpath(folder.path)) and file.handle.is_file()
        if not is_inside or file.name.startswith(".") or _FOR_SECRETS.search(file.name) or _SECRETS_FOLDERS & {*parts}:
            return True
        for start, name in enumerate(parts):
            for is_ignored in self._rules(folder.shipped, folder.path):
                if any(
                    is_ignored(tuple(parts[start : end + 1]), end + 1 < len(parts)) for end in range(start, len(parts))
                ):
                    return True
            folder /= name
        return self._sensitive().is_own(real, file.size)

    def _new_rules(self, shipped: str, path: str) -> list[Ignored]:
        """Return the rules that start in a folder. Those of its .gitignore also hold where there is no git."""
        from airflow_sky.spec.skyignore import SkyIgnore  # no trigger needs pathspec

        gits, skys = (self._folders.find(f"{path}/{name}") for name in (".gitignore", ".skyignore"))
        rules: list[Ignored] = [gitignore(gits.read(), gits.path)] if gits and gits.exists() else []
        rules += [SkyIgnore(decode(skys.read(), skys.path), skys.path)] if skys and skys.exists() else []
        is_top = shipped.count("/") == 1 and os.path.isdir(path)
        return [*rules, ignore_rules(Path(path))] if is_top else rules


def _is_loop(path: str) -> bool:
    return os.path.islink(path) and Path(os.path.realpath(os.path.dirname(path))).is_relative_to(os.path.realpath(path))
