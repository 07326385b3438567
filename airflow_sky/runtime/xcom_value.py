"""Carries through XCom what Airflow has no form for. The class's full name is in users' XComs, so it cannot change."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from airflow_sky.errors import SkyError
from airflow_sky.remote.encoding import Encoded
from airflow_sky.remote.forms import Lacking

_VERSION = 2
_is_passed_on: ContextVar[bool] = ContextVar("is_passed_on", default=False)


class Value(Encoded):
    """A value in its written form. The task that pulls it gets the value itself.

    :param credentials: The connections through which its job has reached the store, by cloud.
    """

    __version__ = _VERSION

    def __init__(self, node: Any, credentials: Mapping[str, str]) -> None:
        super().__init__(node)
        self.credentials = dict(credentials)

    def __repr__(self) -> str:
        text = json.dumps(self.node)
        return f"<a value for a job: {text if len(text) <= 500 else f'{len(text):,} characters'}>"

    def serialize(self) -> str:
        return json.dumps({"value": self.node, "credentials": self.credentials})

    @staticmethod
    def deserialize(data: str, version: int) -> Any:
        from airflow_sky.functions.value_reader import FirstVersionReader, ValueReader

        if version > _VERSION:
            raise SkyError("This XCom was written by a later release. Upgrade airflow-sky.")
        stored = json.loads(data)
        leave = (lambda node: Value(node, stored["credentials"])) if _is_passed_on.get() else None
        reader = FirstVersionReader if version == 1 else ValueReader
        try:
            return reader(stored["credentials"], leave).decode(stored["value"])
        except Lacking as error:
            advice = "Define or import it at the top of the DAG file, or have the function return plain data."
            problem = f"To read this value of a @task.sky function, Airflow's worker needs {error.what}."
            raise SkyError(f"{problem} {advice}" if error.what.startswith("the class") else problem) from None


@Sequence.register
class Items(Value):
    """A sequence in its written form. Airflow maps over it, for which it needs only the length."""

    def __init__(self, node: Any, credentials: Mapping[str, str], length: int) -> None:
        super().__init__(node, credentials)
        self._length = length

    def __len__(self) -> int:
        return self._length


class Entries(Items, Mapping[str, Any]):
    """A dict in its written form. Airflow also splits it for `multiple_outputs`, whose keys have to be text.

    :param output: Gives one of the dict's values its form in XCom.
    """

    def __init__(
        self, node: Any, credentials: Mapping[str, str], entries: Mapping[Any, Any], output: Callable[[Any], Any]
    ) -> None:
        super().__init__(node, credentials, len(entries))
        self._entries, self._output = {str(key): item for key, item in entries.items()}, output
        self._names = list(map(str, entries))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: str) -> Any:
        return self._output(self._entries[key])


# XCom stores a class's name, and reads only those that are allowed.
Items.__name__ = Items.__qualname__ = Entries.__name__ = Entries.__qualname__ = Value.__name__


@contextlib.contextmanager
def passed_on() -> Iterator[None]:
    """Have XComs keep their arrays, tables and stored parts as they are written, since only a job will use them."""
    token = _is_passed_on.set(True)
    try:
        yield
    finally:
        _is_passed_on.reset(token)
