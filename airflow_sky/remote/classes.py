"""The forms of Python's other collections, and of instances of a subclass of a type that can be carried."""

from __future__ import annotations

import collections
import datetime
import fractions
import sys
from typing import Any

from .forms import Builder, Forms

_FACTORIES = {it.__name__: it for it in (bool, collections.Counter, dict, float, int, list, set, str, tuple)}
_MAPPINGS = {it.__name__: it for it in (collections.Counter, collections.OrderedDict)}
_FIXED = (str, bytes, int, float, tuple, frozenset)
BUILT_IN = (collections.OrderedDict, collections.Counter, dict, list, set, *_FIXED)


def collection_forms(value: Any) -> Forms:
    cls = type(value)
    if cls in _MAPPINGS.values():
        yield "mapping", dict(value), cls.__name__
    elif cls is collections.defaultdict:
        yield "defaultdict", dict(value), getattr(value.default_factory, "__name__", None)
    elif cls is collections.deque:
        yield "deque", list(value), value.maxlen
    elif cls is range:
        yield "range", value.start, value.stop, value.step
    elif cls is fractions.Fraction:
        yield "fraction", value.numerator, value.denominator


def built_in_part(value: Any) -> Any:
    """Return what an instance of a subclass of one of `BUILT_IN` holds, as that type."""
    base: Any = next(it for it in BUILT_IN if isinstance(value, it))
    if issubclass(base, dict):
        return base(dict(value.items()))
    return base(base.__getnewargs__(value)[0]) if base in _FIXED[:4] else base(value)


def library_part(value: Any) -> Any:
    """Return an instance of a subclass of an array, a table or a time as that type, or else None."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and isinstance(value, numpy.ndarray):
        plain = numpy.asarray(value)
    elif pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        plain = (pandas.Series if value.ndim == 1 else pandas.DataFrame)(value).__finalize__(value)
    elif isinstance(value, (datetime.date, datetime.time, datetime.timedelta)):
        base: Any = next(it for it in type(value).__mro__ if it.__module__ == "datetime")
        plain = base(*_arguments(base, value))
    else:
        return None
    return None if type(plain) is type(value) else plain


def _arguments(base: Any, value: Any) -> Any:
    """Return the arguments from which one of `datetime`'s classes makes a value, as it does for `copy.copy`."""
    return (base.__reduce_ex__(value, 4) if hasattr(base, "fold") else base.__reduce__(value))[1]


class Classes(Builder):
    def _mapping(self, items: dict[Any, Any], name: str) -> Any:
        return _MAPPINGS[name](items)

    def _defaultdict(self, items: dict[Any, Any], factory: str | None) -> Any:
        return collections.defaultdict(_FACTORIES[factory] if factory else None, items)

    def _deque(self, items: list[Any], longest: int | None) -> Any:
        return collections.deque(items, longest)

    def _range(self, start: int, stop: int, step: int) -> Any:
        return range(start, stop, step)

    def _fraction(self, numerator: int, denominator: int) -> Any:
        return fractions.Fraction(numerator, denominator)


def as_subclass(cls: Any, plain: Any, attributes: Any) -> Any:
    """Return a value as an instance of a subclass of its type, without calling the subclass."""
    base: Any = type(plain)
    if not issubclass(cls, base):
        raise ValueError(f"{cls.__qualname__} is no {base.__name__}")
    if base.__name__ == "ndarray":
        made = plain.view(cls)
    elif base.__module__ == "datetime":
        made = base.__new__(cls, *_arguments(base, plain))
    elif base in _FIXED:
        made = base.__new__(cls, plain)
    else:
        base.__init__(made := base.__new__(cls), plain)
        made = made.__finalize__(plain) if hasattr(plain, "__finalize__") else made
    for name, value in attributes:
        object.__setattr__(made, name, value)
    return made
