"""Encodes and decodes the values that outlive a process: in a job's metadata, a trigger, an XCom or a Variable.

Another release may read what this one writes. So a field is never removed, and a new field has a default.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from airflow_sky.errors import SkyError

S = TypeVar("S", bound="Stored")


class UnreadableValue(SkyError):
    """Raised when a stored value is damaged, or has a format that only a later release knows."""


class Stored:
    """The base of every dataclass that is stored as JSON.

    Decoding checks the types, ignores unknown fields, and gives missing ones their defaults. Raise ``stored_format``
    only if an earlier release would misread the value. That release then refuses it.
    """

    stored_format: ClassVar[int] = 1
    stored_names: ClassVar[Mapping[str, str]] = {}  # the JSON keys that differ from their fields' names
    __pydantic_config__: ClassVar[ConfigDict]

    def __init_subclass__(cls) -> None:
        # Under native rendering, an id or a name such as "123" may have been stored as a number.
        cls.__pydantic_config__ = ConfigDict(
            coerce_numbers_to_str=True, alias_generator=lambda name: cls.stored_names.get(name, name)
        )

    def encode(self) -> dict[str, Any]:
        """Return the value as plain dicts and lists, with the number of its format."""
        return {"format": self.stored_format, **_plain(self)}

    @classmethod
    def decode(cls: type[S], data: Any) -> S:
        """Build the value from what any release has encoded. Raises `UnreadableValue`, which quotes none of it."""
        found = data.get("format", 1) if isinstance(data, Mapping) else 1
        if found not in range(1, cls.stored_format + 1):
            raise UnreadableValue(f"A stored {cls.__name__} has a format from a later release. Upgrade airflow-sky.")
        try:
            value: S = schema_of(cls).validate_python(data)  # type: ignore[arg-type]
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(map(str, problem["loc"])) or "value"
            raise UnreadableValue(f"A stored {cls.__name__} cannot be read ({field}: {problem['msg']}).") from None
        return dataclasses.replace(value)  # type: ignore[type-var]  # pydantic's own instance is several times as large


@functools.cache
def schema_of(kind: type[Stored]) -> TypeAdapter[Any]:
    """Return what checks a stored value. It takes tens of milliseconds to build."""
    return TypeAdapter(kind)


def _plain(value: Any) -> Any:
    """Convert a value to JSON's types. A field that is None, and is so by default, is left out."""
    if isinstance(value, Stored) and dataclasses.is_dataclass(value):
        return {
            value.stored_names.get(field.name, field.name): _plain(item)
            for field in dataclasses.fields(value)
            if (item := getattr(value, field.name)) is not None or field.default is not None
        }
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
