"""Reads what `encoding.py` has written. It builds only the kinds of value that are listed here."""

from __future__ import annotations

import base64
import contextlib
import datetime
import decimal
import enum
import importlib
import io
import json
import pathlib
import uuid
from typing import Any, Callable

from .encoding import TAG, is_model, is_record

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
    "time": datetime.time.fromisoformat,
    "tuple": tuple,
    "utf-8": str.encode,
    "uuid": uuid.UUID,
}


class Decoder:
    """Builds values. The method ``_<kind>`` gets a kind's decoded fields.

    An instance of a class that is not to be had becomes plain data: a dict, a tuple, or an enum's value.
    """

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {key: self.decode(item) for key, item in node.items()}
        kind, *fields = node[TAG]
        build = _SIMPLE.get(kind) or (kind.isalpha() and getattr(self, f"_{kind}", None))
        if not build:
            raise ValueError(f"it has a value of the kind {kind!r}, which needs a later release of airflow-sky")
        return build(*self.decode(fields))

    def library(self, name: str, is_needed: bool = True) -> Any:
        """Import a library. Return None if there is none, and the value can do without."""
        try:
            return importlib.import_module(name)
        except ImportError:
            if is_needed:
                raise
            return None

    def _json(self, content: bytes, stored_parts: Any = None) -> Any:
        return self.decode(json.loads(content))

    # Instances. None of the class's own code runs, except where Airflow would run it.

    def _enum(self, cls: Any, name: str | None, value: Any) -> Any:
        if not (cls and issubclass(cls, enum.Enum)):
            return value
        return cls[name] if name in cls.__members__ else cls(value)

    def _record(self, cls: Any, fields: list[Any]) -> Any:
        if not (cls and is_record(cls)):
            return dict(fields)
        record = object.__new__(cls)
        for name, value in fields:
            object.__setattr__(record, name, value)
        return record

    def _model(self, cls: Any, fields: list[Any], given: list[str], private: list[Any]) -> Any:
        if not (cls and is_model(cls)):
            return dict(fields)
        model = (getattr(cls, "model_construct", None) or cls.construct)(_fields_set=set(given), **dict(fields))
        for name, value in private:
            setattr(model, name, value)
        return model

    def _namedtuple(self, cls: Any, items: list[Any]) -> Any:
        return tuple.__new__(cls if cls and issubclass(cls, tuple) else tuple, items)

    def _serialized(self, cls: Any, data: Any, version: int) -> Any:
        return cls.deserialize(data, version) if hasattr(cls, "deserialize") else data

    # Times. Each is of the library that it came from, if that is here.

    def _datetime(self, text: str, zone: str | None, library: str) -> Any:
        if library == "pandas" and (pandas := self.library("pandas", False)):
            return pandas.Timestamp(text).tz_convert(zone) if zone else pandas.Timestamp(text)
        moment = datetime.datetime.fromisoformat(_without_nanoseconds(text))
        if moment.tzinfo:
            moment = moment.astimezone(self._timezone(zone, moment.utcoffset()))
        if library == "pendulum" and (pendulum := self.library("pendulum", False)):
            return pendulum.instance(moment, tz=None)
        return moment

    def _date(self, text: str, library: str) -> Any:
        pendulum = library == "pendulum" and self.library("pendulum", False)
        return (pendulum.Date if pendulum else datetime.date).fromisoformat(text)

    def _timedelta(self, parts: list[int], library: str) -> Any:
        days, seconds, microseconds, *calendar = parts
        if calendar:  # pendulum counts them in the days, as 365 and 30
            years, months = calendar
            days -= 365 * years + 30 * months
            return self.library("pendulum").Duration(days, seconds, microseconds, years=years, months=months)
        name = {"pandas": "Timedelta", "pendulum": "Duration"}.get(library)
        cls = getattr(self.library(library, False), name, datetime.timedelta) if name else datetime.timedelta
        return cls(days=days, seconds=seconds, microseconds=microseconds)

    def _timezone(self, name: str | None, offset: Any, library: str = "") -> Any:
        if name and library in ("pendulum", "pytz") and (module := self.library(library, False)):
            return module.timezone(name)
        with contextlib.suppress(ImportError, KeyError):  # Python 3.8, or an image without the zones' data
            if name:
                return importlib.import_module("zoneinfo").ZoneInfo(name)
        if offset is None:
            raise ValueError(f"this machine does not know the time zone {name}")
        return datetime.timezone(offset)

    # numpy and pandas

    def _numpy(self, dtype: str, value: Any) -> Any:
        numpy = self.library("numpy", False)
        return numpy.array(value, dtype)[()] if numpy else value

    def _array(self, content: bytes) -> Any:
        return self.library("numpy").load(io.BytesIO(content), allow_pickle=False)

    def _items(self, dtype: str, shape: list[int], items: list[Any]) -> Any:
        array = self.library("numpy").empty(len(items), dtype)
        for at, item in enumerate(items):
            array[at] = item
        return array.reshape(shape)

    def _frame(self, content: bytes, rest: dict[str, Any]) -> Any:
        self.library("pyarrow")
        self.library("pandas")
        frame = importlib.import_module("pyarrow.parquet").read_table(io.BytesIO(content)).to_pandas()
        for at, cells in rest["cells"]:
            frame.isetitem(at, self.library("pandas").Series(self._items("O", [len(cells)], cells), frame.index, "O"))
        if rest["frequency"]:
            frame.index.freq = rest["frequency"]
        return frame if rest["names"] is None else frame.set_axis(rest["names"], axis=1)

    def _series(self, content: bytes, rest: dict[str, Any], name: Any) -> Any:
        return self._frame(content, rest)["values"].rename(name)

    def _missing(self, name: str) -> Any:
        pandas = self.library("pandas", False)
        return pandas and (pandas.NaT if name == "NaT" else pandas.NA)


def _without_nanoseconds(text: str) -> str:
    whole, point, rest = text.partition(".")
    return whole + point + rest[:6] + rest[6:].lstrip("0123456789")
