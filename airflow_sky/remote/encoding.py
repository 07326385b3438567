"""Writes Python values as JSON. What JSON lacks becomes ``{"$sky": [kind, *fields]}``, which is a stored format."""

from __future__ import annotations

import base64
import copy
import dataclasses
import datetime
import decimal
import enum
import io
import json
import math
import pathlib
import sys
import uuid
from typing import Any, Callable, Iterable, Iterator

from .values import DEEPEST, RESERVED_KEYS, is_storable

TAG = "$sky"


class Uncarriable(Exception):
    """A value cannot be written. ``path`` leads from the whole value to the part at fault."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem, self.path = problem, ""

    def of(self, name: str) -> str:
        """Say what is wrong with the value of this name."""
        path = self.path if len(self.path) < 200 else f"{self.path[:200]}..."
        return f"{name}{path} {self.problem}"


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


def type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "", 1)


def is_record(cls: type) -> bool:
    """Return whether a class is a dataclass, or is made with attrs."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def is_model(cls: type) -> bool:
    """Return whether a class is a pydantic model."""
    return any(it.__name__ == "BaseModel" and it.__module__.startswith("pydantic.") for it in cls.__mro__)


class Encoder:
    """Writes data. As in XCom, a subclass of a built-in type loses its class.

    :param need: Is called with the name of a library before that is imported.
    """

    def __init__(self, need: Callable[[str], object] = lambda library: None) -> None:
        self._need, self._depth = need, 0

    def encode(self, value: Any) -> Any:
        """Return the value as JSON that Airflow can store, or raise `Uncarriable`."""
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is str:
            return value if is_storable(value) else tagged("text", json.dumps(value))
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

    def _object(self, value: Any) -> Any:
        for write in (self._container, self._scientific, self._instance, self._time, self._simple):
            node = write(value)
            if node is not None:
                return node
        return self._other(value)

    def _other(self, value: Any) -> Any:
        """Encode what has no kind of its own."""
        for base, convert in ((dict, dict), (list, list), (tuple, tuple), (set, set), (str, str.__str__)):
            if isinstance(value, base):
                return self.encode(convert(value))  # type: ignore[arg-type]
        if isinstance(value, (int, float)):
            return self.encode(int(value) if isinstance(value, int) else float(value))
        raise Uncarriable(f"is of type {type_name(value)}")

    def _class(self, cls: type) -> Any:
        return tagged("class", cls.__module__, cls.__qualname__)

    def _fields(self, value: Any) -> Iterable[str]:
        """Name the attributes that make up a dataclass."""
        return [it.name for it in getattr(value, "__attrs_attrs__", None) or dataclasses.fields(value)]

    def _bytes(self, content: bytes) -> Any:
        try:  # text stays text, so that a secret in it is seen
            return tagged("utf-8", self.encode(content.decode()))
        except UnicodeDecodeError:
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
            return copy.deepcopy(value.node) if isinstance(value, Encoded) else None
        items = [self.part(item, "[{!r}]", key) for key, item in value.items()]
        if all(type(key) is str and is_storable(key) and key != TAG and key not in RESERVED_KEYS for key in value):
            return dict(zip(value, items))
        return tagged("dict", [self.part(key, " has a key that") for key in value], items)

    def _instance(self, value: Any) -> Any:
        cls = type(value)
        if isinstance(value, enum.Enum):
            return tagged("enum", self._class(cls), value.name, self.part(value.value, ".value"))
        if is_model(cls):
            private = (getattr(value, "__pydantic_private__", None) or {}).items()
            given = sorted(value.model_fields_set if hasattr(cls, "model_construct") else value.__fields_set__)
            fields = {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}.items()
            return tagged("model", self._class(cls), self._attributes(fields), given, self._attributes(private))
        if is_record(cls):
            fields_ = [(name, getattr(value, name)) for name in self._fields(value) if hasattr(value, name)]
            return tagged("record", self._class(cls), self._attributes(fields_))
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return tagged("namedtuple", self._class(cls), self._items(value))
        if hasattr(cls, "serialize") and hasattr(cls, "deserialize"):  # Airflow's own protocol
            data = self.part(value.serialize(), ".serialize()")
            return tagged("serialized", self._class(cls), data, getattr(cls, "__version__", 0))
        return None

    def _time(self, value: Any) -> Any:
        library = type(value).__module__.partition(".")[0]
        if isinstance(value, datetime.datetime):
            return tagged("datetime", value.isoformat(), _zone_name(value.tzinfo), library)
        if isinstance(value, datetime.date):
            return tagged("date", value.isoformat(), library)
        if isinstance(value, datetime.time):
            return tagged("time", value.isoformat())
        if isinstance(value, datetime.timedelta):
            parts = [getattr(datetime.timedelta, it).__get__(value) for it in ("days", "seconds", "microseconds")]
            months = [] if hasattr(value, "start") else [getattr(value, it, 0) for it in ("years", "months")]
            return tagged("timedelta", parts + (months if any(months) else []), library)
        if isinstance(value, datetime.tzinfo) and (_zone_name(value) or value.utcoffset(None) is not None):
            return tagged("timezone", _zone_name(value), self.encode(value.utcoffset(None)), library)
        return None

    def _simple(self, value: Any) -> Any:
        if isinstance(value, pathlib.PurePosixPath):
            return tagged("path", self.encode(str(value)), isinstance(value, pathlib.Path))
        if type(value) is bytes:
            return self._bytes(value)
        if type(value) is bytearray:
            return tagged("bytearray", self._bytes(bytes(value)))
        if isinstance(value, (decimal.Decimal, uuid.UUID)):
            return tagged("uuid" if isinstance(value, uuid.UUID) else "decimal", str(value))
        return tagged("complex", self._items([value.real, value.imag])) if isinstance(value, complex) else None

    def _scientific(self, value: Any) -> Any:
        numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame):
            return tagged("frame", *self._table(value))
        if pandas and isinstance(value, pandas.Series):
            return tagged("series", *self._table(value.to_frame("values")), self.part(value.name, ".name"))
        if pandas and (value is pandas.NA or value is pandas.NaT):
            return tagged("missing", str(value).strip("<>"))
        if numpy and isinstance(value, numpy.generic) and value.dtype.kind != "V":
            convert = {"f": float, "c": complex}.get(value.dtype.kind, numpy.generic.item)
            return tagged("numpy", value.dtype.str, self.encode(convert(value)))
        if not numpy or type(value) not in (numpy.ndarray, numpy.memmap, numpy.recarray):
            return None
        if value.dtype.kind in "OU":
            items = [self.part(item, ".flat[{}]", at) for at, item in enumerate(value.ravel().tolist())]
            return tagged("items", value.dtype.str, list(value.shape), items)
        if value.dtype.hasobject:
            raise Uncarriable(f"is an array of dtype {value.dtype}")
        numpy.save(file := io.BytesIO(), value, allow_pickle=False)
        return tagged("array", self._bytes(file.getvalue()))

    def _table(self, frame: Any) -> tuple[Any, Any]:
        """Return a DataFrame as Parquet, and what Parquet would change: cells, names and the index's frequency."""
        names, cells = list(frame.columns), []
        for at, dtype in enumerate(frame.dtypes):
            column = frame.iloc[:, at]
            kinds = set(map(type, column)) - {type(None)} if dtype == "O" else set()
            if kinds and kinds not in ({str}, {bytes}, {datetime.date}, {sys.modules["numpy"].ndarray}):
                cells.append([at, self.part(column.tolist(), "[{!r}]", names[at])])
        is_renamed = len(set(map(type, names))) > 1 or len(set(names)) < len(names)
        rest = {"cells": cells, "names": self.encode(names) if is_renamed else None}
        rest["frequency"] = frame.index.freqstr if type(frame.index).__name__ == "DatetimeIndex" else None
        frame = frame.copy(deep=False)
        for at, _ in cells:
            frame.isetitem(at, False)
        return self._parquet(frame.set_axis(range(len(names)), axis=1) if is_renamed else frame), rest

    def _parquet(self, frame: Any) -> Any:
        try:
            self._need("pyarrow")
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.Table.from_pandas(frame), file := io.BytesIO())
        except Exception as error:
            raise Uncarriable(f"cannot be written as Parquet ({error})") from None
        return self._bytes(file.getvalue())


def _zone_name(zone: Any) -> str | None:
    """Return the IANA name that zoneinfo, pendulum or pytz has for a time zone."""
    return getattr(zone, "key", None) or getattr(zone, "zone", None)
