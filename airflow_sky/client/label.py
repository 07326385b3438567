"""The command line that a request claims to come from, which is how we know our own.

SkyPilot shows it with the request, as a managed job's ``entrypoint`` and as a cluster's ``last_use``. An admin policy
cannot change it. It is a stored format: ``airflow-sky [key=value ...] name``, with each value in base64.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field

_START = "airflow-sky "


@dataclass(frozen=True)
class Label:
    """A name and some values, written as the command line of a request."""

    name: str
    values: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        pairs = (f"{key}={base64.urlsafe_b64encode(value.encode()).decode()}" for key, value in self.values.items())
        return _START + " ".join([*pairs, self.name])

    @classmethod
    def parse(cls, command: object) -> Label | None:
        """Read a command line. None if it is not ours."""
        if not isinstance(command, str) or not command.startswith(_START):
            return None
        *pairs, name = command.split(" ")[1:]
        try:
            parts = (pair.partition("=") for pair in pairs)
            values = {key: base64.urlsafe_b64decode(value).decode() for key, _, value in parts}
        except ValueError:
            return None
        return cls(name, values)
