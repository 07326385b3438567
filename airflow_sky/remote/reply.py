"""Turns a function's return value into its job's result. With a store, the large parts become files for that."""

from __future__ import annotations

import hashlib
import json
import math
import os
import reprlib
from pathlib import Path
from typing import Any, Callable

from .encoding import TAG, Encoder, Uncarriable, tagged, tags_in
from .store_urls import RETURN_VALUE, StoreUrl
from .tables import unpacked
from .values import LARGEST, SECRET_NAMES, flaw, holds_a_secret, secret_parts

# The result is {"function": FORMAT, <kind>: ..., "checksum": ...}. A later release must read what this one prints.
FORMAT = 2
RETURNED, RAISED, REFUSED, SKIPPED = "returned", "raised", "refused", "skipped"

_ROOM = LARGEST - 1000
_SMALL = 4096  # bytes that are not worth a file
_SHORTEST_IN_BYTES = 6  # an array can hold a shorter secret by chance
_LONGEST_SHOWN = 100_000


class _Refused(Exception):
    pass


class Reply(Encoder):
    """Encodes one return value.

    :param job: The scratch folder of the steps around the function, if the task has a store.
    :param renamed: For each folder of shipped files, where it is on Airflow's worker.
    """

    def __init__(self, job: Path | None, renamed: dict[str, str], need: Callable[[str], object]) -> None:
        super().__init__(need, math.inf)
        self._job, self._renamed = job, renamed
        self._plan = json.loads((job / "plan.json").read_text()) if job else {}
        names = [*self._plan.get("secrets", ()), *os.environ.get(SECRET_NAMES, "").split()]
        self._secrets = [os.environ.get(name, "") for name in names]
        self._secret_parts = secret_parts(self._secrets)
        self._has_store = bool(self._plan and any(self._plan["store"][1:3]))
        self._contents: list[bytes] = []
        self._files: dict[str, bytes] = {}

    def to(self, value: Any) -> tuple[str, Any]:
        """Return the kind and the content of the result. A value that is refused is printed, or it would be lost."""
        try:
            node = self._fitted(self.encode(value))
        except Uncarriable as error:
            problem = f"{error.of('its return value')}, which cannot come back. Convert it, or save it in `outputs`"
        except _Refused as error:
            problem = str(error)
        except Exception as error:  # such as one in a class's own `serialize`
            problem = f"its return value cannot be written ({type(error).__name__}: {error})"
        else:
            self._leave_files(value)
            return RETURNED, node
        print(f"\n{shown(value)}", flush=True)
        return REFUSED, f"{problem}. The log shows the value"

    def encode(self, value: Any) -> Any:
        if type(value) is str:
            for here, real in self._renamed.items():
                value = real + value[len(here) :] if value == here or value.startswith(f"{here}/") else value
        return super().encode(value)

    def _bytes(self, content: bytes) -> Any:
        secrets = [it.encode(errors="replace") for it in self._secret_parts if len(it) >= _SHORTEST_IN_BYTES]
        if secrets and any(it in part for part in unpacked(content) for it in secrets):
            raise _Refused("its return value holds a secret, which Airflow or the store would keep")
        self._contents.append(content)
        return tagged("pending", len(self._contents) - 1)

    def _fitted(self, node: Any) -> Any:
        """Put each piece of bytes in the result or in a file, and then as much of the rest in files as is needed."""
        tags = list(tags_in(node))
        tables = {tag[1][TAG][1] for tag in tags if tag[0] == "table" and tag[1]}
        is_large = sum(map(len, self._contents)) * 2 + len(json.dumps(node)) > _ROOM
        for tag in (it for it in tags if it[0] == "pending"):
            content = self._contents[tag[1]]
            to_store = self._has_store and (tag[1] in tables or (is_large and len(content) > _SMALL))
            tag[:] = (self._file(content) if to_store else super()._bytes(content))[TAG]
        if len(json.dumps(node)) > _ROOM and self._has_store and isinstance(node, dict) and TAG not in node:
            node = {key: self._json_file(it) if len(json.dumps(it)) > _SMALL else it for key, it in node.items()}
        if len(json.dumps(node)) > _ROOM:
            if not self._has_store:
                raise _Refused("its return value is over 1 MB, which needs the connection's extra `store`")
            node = self._json_file(node)
        if problem := flaw(node, "its return value"):
            raise _Refused(problem)
        return node

    def _json_file(self, node: Any) -> Any:
        text, parts = json.dumps(node), [tag[1:] for tag in tags_in(node) if tag[0] == "stored"]
        if holds_a_secret(text, self._secrets):
            raise _Refused("its return value holds a secret, which the store would keep in clear")
        names = sorted({tuple(tag[1:]) for tag in tags_in(node) if tag[0] == "class"})
        return tagged("json", self._file(text.encode()), [[*it, tagged("class", *it)] for it in names], parts)

    def _file(self, content: bytes) -> Any:
        digest = hashlib.sha256(content).hexdigest()
        self._files[digest] = content
        rank = os.environ.get("SKYPILOT_JOB_RANK") or "0"
        return tagged("stored", digest, str(StoreUrl(*self._plan["folder"]) / rank / RETURN_VALUE / digest))

    def _leave_files(self, value: Any) -> None:
        if self._job and self._files:
            (self._job / "shown").write_text(shown(value), "utf-8")
            (self._job / RETURN_VALUE).mkdir()
            for name, content in self._files.items():
                (self._job / RETURN_VALUE / name).write_bytes(content)


def shown(value: Any) -> str:
    """Return a value as text for the log. It is cut only between items, since half a secret would not be masked."""

    class Whole(reprlib.Repr):
        def repr_instance(self, x: Any, level: int) -> str:
            try:
                text = repr(x)
            except Exception:
                text = ""
            return text if 0 < len(text) <= _LONGEST_SHOWN // 10 else f"<a {type(x).__name__}>"

        repr_str = repr_int = repr_instance

    for most in (1000, 100, 10, 3):
        printer = Whole()
        printer.maxdict = printer.maxlist = printer.maxtuple = printer.maxset = printer.maxfrozenset = most
        if len(text := printer.repr(value)) <= _LONGEST_SHOWN:
            break
    return f"The function returned: {text}".encode(errors="backslashreplace").decode()
