"""Writes Python values as JSON. What JSON lacks becomes ``{"$sky": [kind, *fields]}``, which is a stored format."""

from __future__ import annotations

import base64
import contextlib
import copy
import dataclasses
import decimal
import enum
import functools
import itertools
import json
import math
import pathlib
import sys
import types
import uuid
import warnings
from typing import Any, Callable, Iterable, Iterator, Mapping

from .arrays import array_forms
from .classes import BUILT_IN, Classes, as_subclass, built_in_part, collection_forms, library_part
from .columns import column_forms
from .forms import Forms, Part, attributes_of
from .sameness import is_same
from .tables import Tables, table_forms
from .times import Times, time_forms
from .values import DEEPEST, LARGEST_CALL, RESERVED_KEYS, is_storable, type_name

TAG = "$sky"
STAND_IN = "_sky_stand_in"  # marks a named tuple's class that was made because the real one is not here
_BULKY = ("array", "arrow", "frame", "items", "json", "series", "stored", "table")
_WITHOUT_DEFAULT = (functools.cached_property, types.MemberDescriptorType)


class Uncarriable(Exception):
    """A value cannot be written. ``path`` leads from the whole value to the part at fault."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, ""

    def of(self, name: str) -> str:
        """Say what is wrong with the value of this name."""
        path = self.path if len(self.path) < 200 else f"{self.path[:200]}..."
        return f"{name}{path} {self.problem}"


class TooLarge(Uncarriable):
    """The values that an encoder has been given are more than a call may hold."""


class Libraries(Times, Tables, Classes):
    """Builds every kind of value that has forms."""


class Encoded:
    """A value that stays in its written form."""

    def __init__(self, node: Any) -> None:
        self.node = node


def tagged(kind: str, *fields: Any) -> dict[str, Any]:
    return {TAG: [kind, *fields]}


def tags_in(node: Any) -> Iterator[list[Any]]:
    """Yield the kind and the fields of each tagged value, as the list that is in the JSON."""
    left = [node]
    while left:
        item = left.pop()
        if isinstance(item, dict):
            if TAG in item:
                yield item[TAG]
            left.extend(item.values())
        elif isinstance(item, list):
            left.extend(item)


def is_bulky(node: Any) -> bool:
    """Return whether a written value has an array, a table or a stored part."""
    return any(tag[0] in _BULKY for tag in tags_in(node))


def class_tag(cls: type) -> dict[str, Any]:
    return tagged("class", cls.__module__, cls.__qualname__)


def class_in(namespace: Mapping[str, Any], qualname: str) -> type | None:
    first, *rest = qualname.split(".")
    found = functools.reduce(lambda it, name: getattr(it, name, None), rest, namespace.get(first))
    return found if isinstance(found, type) else None


def is_record(cls: type) -> bool:
    """Return whether a class is a dataclass, or is made with attrs."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def is_model(cls: type) -> bool:
    """Return whether a class is a pydantic model."""
    return any(it.__name__ == "BaseModel" and it.__module__.startswith("pydantic.") for it in cls.__mro__)


class Encoder:
    """Writes data so that it is read back the same, or refuses it.

    :param need: Is called with the name of a library before that is imported.
    :param room: How many bytes it may write, over all the values that it is given.
    """

    def __init__(self, need: Callable[[str], object] = lambda library: None, room: float = LARGEST_CALL) -> None:
        self._need, self._room, self._depth, self._is_in_extra = need, room, 0, False

    def encode(self, value: Any) -> Any:
        """Return the value as JSON that Airflow can store, or raise `Uncarriable`."""
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is str:
            self._take_room(len(value))
            if is_storable(value):
                return value
            self._take_room(6 * value.count("\0"))
            return tagged("text", json.dumps(value))
        if kind is int:
            return value if -(2**63) <= value < 2**63 else tagged("int", hex(value))
        if kind is float:
            return value if math.isfinite(value) else tagged("float", repr(value))
        if self._depth > DEEPEST:
            raise Uncarriable(f"is nested more than {DEEPEST} deep, or holds itself")
        self._depth += 1
        try:
            return self._object(value)
        finally:
            self._depth -= 1

    def part(self, value: Any, form: str, key: Any = None) -> Any:
        """Encode a part of a value. ``form`` says how the path to it is written."""
        try:
            return self.encode(value)
        except Uncarriable as error:
            error.path = form.format(key) + error.path
            raise

    def _take_room(self, size: int, is_written: bool = True) -> None:
        if size > self._room:
            raise TooLarge("takes the function's arguments and constants over 1 GB (give such data in `inputs`)")
        self._room -= size * is_written

    def _object(self, value: Any) -> Any:
        self._take_room(_size(value), is_written=type(value) in (dict, list, tuple, set, frozenset))
        for write in (self._container, self._instance, self._simple, self._of_a_library):
            node = write(value)
            if node is not None:
                return node
        return self._other(value)

    def _of_a_library(self, value: Any) -> Any:
        forms = array_forms(value), table_forms(value, self._need), column_forms(value), time_forms(value)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about a form that is only tried
            if node := self._first_exact(value, itertools.chain(*forms)):
                return node
        plain = library_part(value)
        return None if plain is None else self._subclass(value, plain, self._class(type(value)), False)

    def _first_exact(self, value: Any, forms: Forms) -> Any:
        """Write the first form from which the same value is built. Each of its fields is held to that in turn."""
        for kind, *fields in forms:
            try:
                is_exact = is_same(value, Libraries().build(kind, fields))
            except Exception:
                continue
            if is_exact:
                return tagged(kind, *map(self._field, fields))
        return None

    def _field(self, field: Any) -> Any:
        return self.part(field.value, field.path, field.key) if isinstance(field, Part) else self.encode(field)

    def _other(self, value: Any) -> Any:
        """Encode what has no kind of its own. A subclass of a built-in type can do without its class if it is equal."""
        if node := self._first_exact(value, collection_forms(value)):
            return node
        if isinstance(value, BUILT_IN):
            is_equal = (value == (plain := built_in_part(value))) is True
            if node := self._subclass(value, plain, class_tag(type(value)), is_equal):
                return node
            if is_equal:
                return self.encode(plain)
        raise Uncarriable(f"is of type {type_name(value)}")

    def _subclass(self, value: Any, plain: Any, cls: Any, is_equal: bool) -> Any:
        usual = {*attributes_of(plain), *dir(type(plain))}
        own = {name: it for name, it in attributes_of(value).items() if name not in usual}
        try:
            if not is_same(value, as_subclass(type(value), plain, own.items())):
                return None
        except Exception:  # such as for a class that is written in C
            return None
        attributes = self._extras(value, own) if is_equal else self._attributes(own.items())
        return tagged("subclass", cls, self.encode(plain), attributes, is_equal)

    def _extras(self, owner: Any, attributes: dict[str, Any]) -> list[Any]:
        """Encode attributes on which equality does not depend. One may stay behind if using it would then fail."""
        if self._is_in_extra:  # the outermost one stays behind as a whole, or a cycle would be tried on every path
            return self._attributes(attributes.items())
        found, self._is_in_extra = [], True
        try:
            for name, item in attributes.items():
                default = getattr(type(owner), name, None)
                has_default = hasattr(type(owner), name) and not isinstance(default, _WITHOUT_DEFAULT)
                with contextlib.suppress(*([] if has_default else [Uncarriable])):
                    found += self._attributes([(name, item)])
        finally:
            self._is_in_extra = False
        return found

    def _class(self, cls: type) -> Any:
        return class_tag(cls)

    def _fields(self, value: Any) -> Iterable[str]:
        """Name the attributes that make up a dataclass."""
        return [it.name for it in getattr(value, "__attrs_attrs__", None) or dataclasses.fields(value)]

    def _bytes(self, content: bytes) -> Any:
        try:  # text stays text, so that a secret in it is seen
            return tagged("utf-8", self.encode(content.decode()))
        except UnicodeDecodeError:
            self._take_room(len(content) * 4 // 3)
            return tagged("base64", base64.b64encode(content).decode())

    def _items(self, items: Iterable[Any]) -> list[Any]:
        return [self.part(item, "[{}]", at) for at, item in enumerate(items)]

    def _attributes(self, pairs: Iterable[tuple[str, Any]]) -> list[Any]:
        return [[name, self.part(item, ".{}", name)] for name, item in pairs]

    def _container(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return self._items(value)
        if kind is tuple:
            return tagged("tuple", self._items(value))
        if kind in (set, frozenset):  # sorted, or each process would have its own digest and cache key
            return tagged(kind.__name__, sorted((self.part(it, " has an item that") for it in value), key=json.dumps))
        if kind is not dict:
            return self._written(value.node) if isinstance(value, Encoded) else None
        items = [self.part(item, "[{!r}]", key) for key, item in value.items()]
        if all(type(key) is str and is_storable(key) and key != TAG and key not in RESERVED_KEYS for key in value):
            return dict(zip(value, items))
        return tagged("dict", [self.part(key, " has a key that") for key in value], items)

    def _written(self, node: Any) -> Any:
        """Copy a written value. Those of its classes that this process has are sent as any other class is."""
        node = copy.deepcopy(node)
        for tag in [it for it in tags_in(node) if it[0] == "class"]:
            if cls := class_in(getattr(sys.modules.get(tag[1]), "__dict__", {}), tag[2]):
                tag[:] = self._class(cls)[TAG]
        return node

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, enum.Enum):
            is_equal = [True] if isinstance(value, (int, float, str)) and value == value.value else []
            return tagged("enum", self._class(cls), value.name, self.part(value.value, ".value"), *is_equal)
        if is_model(cls):
            private = (getattr(value, "__pydantic_private__", None) or {}).items()
            given = sorted(value.model_fields_set if hasattr(cls, "model_construct") else value.__fields_set__)
            fields = {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}.items()
            return tagged("model", self._class(cls), self._attributes(fields), given, self._attributes(private))
        if is_record(cls) and not isinstance(value, BUILT_IN):
            own = {name: getattr(value, name) for name in self._fields(value) if hasattr(value, name)}
            others = {name: it for name, it in getattr(value, "__dict__", {}).items() if name not in own}
            return tagged("record", self._class(cls), self._attributes(own.items()) + self._extras(value, others))
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            node = class_tag(cls) if hasattr(cls, STAND_IN) else self._class(cls)
            extras = self._extras(value, attributes_of(value))
            return tagged("namedtuple", node, self._items(value), list(cls._fields), extras)
        if hasattr(cls, "serialize") and hasattr(cls, "deserialize"):  # Airflow's own protocol
            data = self.part(value.serialize(), ".serialize()")
            return tagged("serialized", self._class(cls), data, getattr(cls, "__version__", 0))
        return None

    def _simple(self, value: Any) -> Any:
        if isinstance(value, pathlib.PurePosixPath) and value == pathlib.PurePosixPath(str(value)):
            return tagged("path", self.encode(str(value)), isinstance(value, pathlib.Path))
        if type(value) is bytes:
            return self._bytes(value)
        if type(value) is bytearray:
            return tagged("bytearray", self._bytes(bytes(value)))
        if isinstance(value, (decimal.Decimal, uuid.UUID)):
            return tagged("uuid" if isinstance(value, uuid.UUID) else "decimal", str(value))
        return tagged("complex", self._items([value.real, value.imag])) if type(value) is complex else None


def _size(value: Any) -> int:
    """Return the bytes that a value has in memory, without the objects that it refers to."""
    if isinstance(value, (bytes, bytearray)):
        return len(value)
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        return 8 * len(value)
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        return sum(_size(column) for _, column in value.items())
    is_array = (numpy and isinstance(value, numpy.ndarray)) or (pandas and isinstance(value, pandas.Series))
    return int(value.nbytes) if is_array else 0
