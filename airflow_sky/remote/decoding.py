"""Reads what `encoding.py` has written. It builds only the kinds of value that are listed here."""

from __future__ import annotations

import base64
import collections
import contextlib
import decimal
import enum
import functools
import importlib
import json
import pathlib
import uuid
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from .classes import as_subclass
from .columns import Columns
from .encoding import STAND_IN, TAG, Libraries, class_in, is_model, is_record, tags_in
from .forms import Lacking

_SIMPLE: dict[str, Callable[..., Any]] = {
    "base64": base64.b64decode,
    "bytearray": bytearray,
    "complex": lambda parts: complex(*parts),
    "decimal": decimal.Decimal,
    "dict": lambda keys, items: dict(zip(keys, items)),
    "float": float,
    "frozenset": frozenset,
    "int": lambda digits: int(digits, 16),
    "path": lambda text, is_concrete: (pathlib.Path if is_concrete else pathlib.PurePosixPath)(text),
    "set": set,
    "text": json.loads,
    "tuple": tuple,
    "utf-8": str.encode,
    "uuid": uuid.UUID,
}


class Absent(NamedTuple):
    """A class that this process does not have."""

    module: str
    qualname: str


class Decoder(Libraries):
    """Builds values from their written form.

    An instance of a class that is not to be had becomes plain data only if that is equal to it.
    """

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {key: self.decode(item) for key, item in node.items()}
        kind, *fields = node[TAG]
        # A job installs these now. Without them, the fields could be built as Python's own types.
        if kind == "table" and fields[0]:
            self.library("pyarrow")
        if kind == "table" or hasattr(Columns, f"_{kind}"):
            self.library("pandas")
        return _SIMPLE[kind](*self.decode(fields)) if kind in _SIMPLE else self.build(kind, map(self.decode, fields))

    def _json(self, content: bytes, *lists: list[Any]) -> Any:
        """Build a value from a file. The lists have its classes, as triples, and its stored parts, as pairs."""
        node = json.loads(content)
        classes = {(it[0], it[1]): it[2] for each in lists for it in each if len(it) == 3}
        for tag in [it for it in tags_in(node) if it[0] == "class"] if classes else ():
            tag.append(classes[tag[1], tag[2]])
        return self.decode(node)

    # Instances. None of the class's own code runs, except where Airflow would run it.

    def _class(self, module: str, qualname: str, known: Any = None) -> Any:
        return known or class_in(self._namespace_of(module), qualname) or Absent(module, qualname)

    def _namespace_of(self, module: str) -> Mapping[str, Any]:
        with contextlib.suppress(ImportError):
            return vars(importlib.import_module(module))
        return {}

    def _without_class(self, cls: Any, plain: Any) -> Any:
        """Refuse an instance whose class is not here, as its plain data would not be equal to it."""
        name = f"{cls.module}.{cls.qualname}" if isinstance(cls, Absent) else cls.__qualname__
        raise Lacking(f"the class {name}")

    def _enum(self, cls: Any, name: str | None, value: Any, is_equal: bool = False) -> Any:
        if isinstance(cls, Absent) or not issubclass(cls, enum.Enum):
            return value if is_equal else self._without_class(cls, value)
        return cls[name] if name in cls.__members__ else cls(value)

    def _record(self, cls: Any, fields: list[Any]) -> Any:
        if isinstance(cls, Absent) or not is_record(cls):
            return self._without_class(cls, dict(fields))
        record = object.__new__(cls)
        for name, value in fields:
            object.__setattr__(record, name, value)
        return record

    def _model(self, cls: Any, fields: list[Any], given: list[str], private: list[Any]) -> Any:
        if isinstance(cls, Absent) or not is_model(cls):
            return self._without_class(cls, dict(fields))
        model = (getattr(cls, "model_construct", None) or cls.construct)(_fields_set=set(given), **dict(fields))
        for name, value in private:
            setattr(model, name, value)
        return model

    def _namedtuple(self, cls: Any, items: list[Any], names: Sequence[str] = (), attributes: Any = ()) -> Any:
        if isinstance(cls, Absent):
            cls = _stand_in(cls, tuple(names)) if names else tuple
        return as_subclass(cls, tuple(items), attributes)

    def _subclass(self, cls: Any, plain: Any, attributes: list[Any], is_equal: bool) -> Any:
        if isinstance(cls, Absent):
            return plain if is_equal else self._without_class(cls, plain)
        return as_subclass(cls, plain, attributes)

    def _serialized(self, cls: Any, data: Any, version: int) -> Any:
        return cls.deserialize(data, version) if hasattr(cls, "deserialize") else self._without_class(cls, data)


@functools.lru_cache(maxsize=None)
def _stand_in(cls: Absent, names: tuple[str, ...]) -> type:
    """Make a named tuple's class with the same name and fields."""
    own = {"__module__": cls.module, "__qualname__": cls.qualname, STAND_IN: True}
    return type(cls.qualname.rpartition(".")[2], (collections.namedtuple("Fields", names, rename=True),), own)
