"""Tells whether a value has arrived as it was. Unlike ``==``, it minds types, dtypes, labels, units and zones."""

from __future__ import annotations

import collections
import contextlib
import datetime
import decimal
import enum
import sys
from typing import Any

from .columns import frequency_of, values_of
from .forms import attributes_of, library_of
from .times import zone_rules

_SCALARS = (float, complex, decimal.Decimal)  # their text tells -0.0 from 0.0, and has NaN equal to itself
_PANDAS_PARTS = {
    "Categorical": ("dtype", "codes"),
    "CategoricalDtype": ("categories", "ordered"),
    "DatetimeTZDtype": ("unit", "tz"),
    "Interval": ("left", "right", "closed"),
    "IntervalArray": ("left", "right", "closed"),
    "Period": ("ordinal", "freq"),
}


def is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, datetime.tzinfo) and isinstance(other, datetime.tzinfo):
        return bool(zone_rules(one) == zone_rules(other))
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(one, numpy.generic) and isinstance(other, numpy.generic):
        return _same_arrays(numpy.asarray(one), numpy.asarray(other))
    if numpy and isinstance(one, numpy.dtype) and isinstance(other, numpy.dtype):
        return bool(one == other)
    if numpy and {type(one), type(other)} <= {numpy.ndarray, numpy.memmap}:
        return _same_arrays(one, other)
    if type(one) is not type(other):
        return False
    if (parts := _parts(one)) is not None:
        return _all_same(parts, _parts(other))
    return _same_extensions(one, other) if hasattr(one, "isna") else bool(one == other)


def _all_same(ones: Any, others: Any) -> bool:
    return len(ones) == len(others) and all(map(is_same, ones, others))


def _parts(value: Any) -> Any:
    """Return the sequence of what makes up a value, or None if it is compared as a whole."""
    if type(value) in (str, int, bytes) or isinstance(value, (enum.Enum, type)):
        return None
    if isinstance(value, _SCALARS):
        return [next(it for it in _SCALARS if isinstance(value, it)).__repr__(value)]
    if isinstance(value, dict):
        return [*value, *value.values(), getattr(value, "default_factory", None)]
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, collections.deque):
        return [*value, value.maxlen]
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    for take_apart in (_time_parts, _numpy_parts, _pandas_parts):
        if (parts := take_apart(value)) is not None:
            return parts
    is_record = any(hasattr(value, it) for it in ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields_set__"))
    is_opaque = type(value).__eq__ is object.__eq__ and not attributes_of(value)  # type: ignore[comparison-overlap]
    has_parts = is_record or (hasattr(value, "deserialize") and not is_opaque)
    return sorted(attributes_of(value).items()) if has_parts else None


def _time_parts(value: Any) -> Any:
    library = library_of(value)
    if library == "pandas" and hasattr(value, "asm8"):
        return [value.asm8, *(getattr(value, it, None) for it in ("tzinfo", "fold"))]
    if isinstance(value, (datetime.datetime, datetime.time)):
        # pendulum sets the fold of every time. With a zone, the offset shows whether it matters.
        fold = 0 if library == "pendulum" and value.tzinfo else value.fold
        return [value.isoformat(), value.tzinfo, fold]
    if isinstance(value, datetime.timedelta) and library == "pendulum":
        length = [getattr(datetime.timedelta, it).__get__(value) for it in ("days", "seconds", "microseconds")]
        return [*length, *(getattr(value, it, None) for it in ("years", "months", "start", "end"))]
    return None


def _numpy_parts(value: Any) -> Any:
    if not (numpy := sys.modules.get("numpy")):
        return None
    if isinstance(value, numpy.busdaycalendar):
        return [value.weekmask, value.holidays]
    if not isinstance(value, numpy.ndarray):
        return None
    if isinstance(value, numpy.ma.MaskedArray):
        return [value.data, value.mask, value.fill_value, value.hardmask]
    return [numpy.asarray(value)]


def _pandas_parts(value: Any) -> Any:
    if not (pandas := sys.modules.get("pandas")):
        return None
    if isinstance(value, (pandas.DataFrame, pandas.Series)):
        labels = value.name if value.ndim == 1 else value.columns
        arrays = [values_of(value)] if value.ndim == 1 else [values_of(it) for _, it in value.items()]
        return [labels, value.index, value.attrs, value.flags.allows_duplicate_labels, *arrays]
    if isinstance(value, pandas.MultiIndex):
        return [*value.names, *value.levels, *value.codes]
    if isinstance(value, pandas.Index):
        is_range = isinstance(value, pandas.RangeIndex)
        labels = range(value.start, value.stop, value.step) if is_range else values_of(value)
        return [value.name, frequency_of(value), labels]
    if isinstance(value, pandas.offsets.BaseOffset):
        return [value.n, value.normalize, sorted(value.kwds.items())]
    names = _PANDAS_PARTS.get(type(value).__name__) if library_of(value) == "pandas" else None
    return names and [getattr(value, it) for it in names]


def _same_arrays(one: Any, other: Any) -> bool:
    numpy, dtype = sys.modules["numpy"], one.dtype
    if one.shape != other.shape or dtype != other.dtype:
        return False
    if dtype.names is not None:
        return all(_same_arrays(one[it], other[it]) for it in dtype.names)
    if dtype.hasobject:
        ones, others = one.ravel().tolist(), other.ravel().tolist()
        return all((type(a) is type(b) is str and a == b) or is_same(a, b) for a, b in zip(ones, others))
    if dtype.kind == "c":
        return _same_arrays(one.real, other.real) and _same_arrays(one.imag, other.imag)
    equal = one == other
    if dtype.kind == "f":
        equal &= numpy.signbit(one) == numpy.signbit(other)
    return bool(numpy.all(equal) or numpy.all(equal | ((one != one) & (other != other))))


def _same_extensions(one: Any, other: Any) -> bool:
    """Compare arrays of pandas's own. Some take a NaN that is no gap to differ from itself."""
    if not is_same(one.dtype, other.dtype):
        return False
    with contextlib.suppress(NotImplementedError, TypeError):  # Arrow does not compare nested values
        if one.equals(other):
            return True
    return _all_same(list(one), list(other))
