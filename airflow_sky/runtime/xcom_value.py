"""Carries through XCom what Airflow has no form for. The class's full name is in users' XComs, so it cannot change."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from airflow_sky.errors import SkyError
from airflow_sky.remote.encoding import Encoded

_VERSION = 1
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
        from airflow_sky.runtime.value_reader import ValueReader

        if version > _VERSION:
            raise SkyError("This XCom was written by a later release. Upgrade airflow-sky.")
        stored = json.loads(data)
        leave = (lambda node: Value(node, stored["credentials"])) if _is_passed_on.get() else None
        return ValueReader(stored["credentials"], leave).decode(stored["value"])


@contextlib.contextmanager
def passed_on() -> Iterator[None]:
    """Have XComs keep their arrays, tables and stored parts as they are written, since only a job will use them."""
    token = _is_passed_on.set(True)
    try:
        yield
    finally:
        _is_passed_on.reset(token)
