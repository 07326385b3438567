"""The forms of what pandas makes tables of: its arrays, indexes, dtypes and scalars.

A frequency is written as an offset's class and arguments, since the names of frequencies differ by version.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from .forms import Builder, Forms, Part

_DTYPES = {
    "CategoricalDtype": ("categories", "ordered"),
    "DatetimeTZDtype": ("unit", "tz"),
    "IntervalDtype": ("subtype", "closed"),
    "PeriodDtype": ("freq",),
    "SparseDtype": ("subtype", "fill_value"),
}
_NULLABLE = {"b": "BooleanArray", "f": "FloatingArray", "i": "IntegerArray", "u": "IntegerArray"}


def column_forms(value: Any) -> Forms:
    if not (pandas := sys.modules.get("pandas")):
        return
    if value is pandas.NA or value is pandas.NaT:
        yield "missing", str(value).strip("<>")
    elif isinstance(value, pandas.Period):
        yield "period", value.ordinal, value.freq
    elif isinstance(value, pandas.Interval):
        yield "interval", Part(".left", value.left), Part(".right", value.right), value.closed
    elif isinstance(value, pandas.offsets.BaseOffset):
        yield "offset", type(value).__name__, value.n, value.normalize, Part(".kwds", value.kwds)
    elif isinstance(value, pandas.Index):
        yield _index_form(pandas, value)
    elif isinstance(value, pandas.api.extensions.ExtensionDtype):
        yield _dtype_form(pandas, value)
    elif isinstance(value, pandas.api.extensions.ExtensionArray):
        yield _array_form(pandas, value)


def values_of(vector: Any) -> Any:
    """Return the array that a Series or an Index has: numpy's where it has one of numpy's dtypes."""
    return vector.to_numpy() if isinstance(vector.dtype, sys.modules["numpy"].dtype) else vector.array


def frequency_of(index: Any) -> Any:
    """Return the frequency of an index whose dtype does not hold it."""
    return index.freq if type(index).__name__ in ("DatetimeIndex", "TimedeltaIndex") else None


def _index_form(pandas: Any, index: Any) -> tuple[Any, ...]:
    if isinstance(index, pandas.MultiIndex):
        return "levels", Part(".levels", list(index.levels)), list(index.codes), Part(".names", list(index.names))
    if isinstance(index, pandas.RangeIndex):
        return "counted", index.start, index.stop, index.step, Part(".name", index.name)
    return "index", values_of(index), Part(".name", index.name), Part(".freq", frequency_of(index))


def _dtype_form(pandas: Any, dtype: Any) -> tuple[Any, ...]:
    name = type(dtype).__name__
    if name in _DTYPES:
        return ("pandastype", name, *(Part(f".{it}", getattr(dtype, it)) for it in _DTYPES[name]))
    if isinstance(dtype, pandas.StringDtype):
        return "texttype", dtype.storage.partition("_")[0], dtype.na_value is pandas.NA
    if name == "ArrowDtype":
        return "arrowtype", _arrow_bytes(sys.modules["pyarrow"].chunked_array([], dtype.pyarrow_dtype))
    return "pandastype", dtype.name


def _array_form(pandas: Any, array: Any) -> tuple[Any, ...]:
    name, dtype = type(array).__name__, Part(".dtype", array.dtype)
    if name == "Categorical":
        return "categorical", array.codes, dtype
    if name in _NULLABLE.values():
        return "nullable", array.to_numpy(array.dtype.numpy_dtype, na_value=False), array.isna()
    if name == "PeriodArray":
        return "periods", array.asi8, dtype
    if name == "IntervalArray":
        return "intervals", array.left, array.right, array.closed
    if name == "SparseArray":
        return "sparse", Part(".sp_values", array.sp_values), array.sp_index.to_int_index().indices, len(array), dtype
    if name == "ArrowExtensionArray":
        return "arrow", _arrow_bytes(array.__arrow_array__())
    if isinstance(array.dtype, pandas.DatetimeTZDtype):
        return "zoned", array.tz_convert(None).to_numpy(), Part(".tz", array.tz)
    if name in ("DatetimeArray", "TimedeltaArray", "NumpyExtensionArray", "PandasArray"):
        return "extension", (plain := array.to_numpy()), plain.dtype
    return "extension", array.to_numpy(object), dtype


def in_arrows_memory(pyarrow: Any, content: bytes) -> Any:
    """Return a file for Arrow to read. If one of its threads frees Python's bytes at exit, the process aborts."""
    copy = pyarrow.BufferOutputStream()
    copy.write(content)
    return pyarrow.BufferReader(copy.getvalue())


def _arrow_bytes(column: Any) -> bytes:
    pyarrow = sys.modules["pyarrow"]
    table, sink = pyarrow.table({"values": column}), pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return bytes(sink.getvalue())


class Columns(Builder):
    @property
    def pandas(self) -> Any:
        return self.library("pandas")

    def _missing(self, name: str) -> Any:
        return self.pandas.NaT if name == "NaT" else self.pandas.NA

    def _period(self, ordinal: int, frequency: Any) -> Any:
        return self.pandas.Period(ordinal=ordinal, freq=frequency)

    def _interval(self, left: Any, right: Any, closed: str) -> Any:
        return self.pandas.Interval(left, right, closed)

    def _offset(self, name: str, count: int, normalize: bool, options: dict[str, Any]) -> Any:
        cls = getattr(self.pandas.offsets, name, None)
        if not (isinstance(cls, type) and issubclass(cls, self.pandas.offsets.BaseOffset)):
            raise ValueError(f"this version of pandas has no offset {name}")
        return cls(count, normalize, **options)

    # Indexes

    def _index(self, values: Any, name: Any, frequency: Any) -> Any:
        index = self.pandas.Index(values, dtype=values.dtype, name=name, tupleize_cols=False)
        return type(index)(index, freq=frequency) if index.dtype.kind in "mM" and hasattr(index, "freq") else index

    def _counted(self, start: int, stop: int, step: int, name: Any) -> Any:
        return self.pandas.RangeIndex(start, stop, step, name=name)

    def _levels(self, levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
        return self.pandas.MultiIndex(levels, codes, names=names, verify_integrity=False)

    # Dtypes

    def _pandastype(self, name: str, *arguments: Any) -> Any:
        return getattr(self.pandas, name)(*arguments) if name in _DTYPES else self.pandas.api.types.pandas_dtype(name)

    def _texttype(self, storage: str, has_na: bool) -> Any:
        """Return a dtype of text. Before pandas 2.3, text whose gaps are NaN is held as objects."""
        options = {} if has_na else {"na_value": float("nan")}
        for each in (storage, "python"):
            with contextlib.suppress(ImportError, TypeError):
                return self.pandas.StringDtype(each, **options)
        return self.library("numpy").dtype(object)

    def _arrowtype(self, content: bytes) -> Any:
        return self._arrow(content).dtype

    # Arrays

    def _categorical(self, codes: Any, dtype: Any) -> Any:
        return self.pandas.Categorical.from_codes(codes, dtype=dtype)

    def _nullable(self, values: Any, mask: Any) -> Any:
        return getattr(self.pandas.arrays, _NULLABLE[values.dtype.kind])(values, mask)

    def _periods(self, ordinals: Any, dtype: Any) -> Any:
        return self.pandas.arrays.PeriodArray(ordinals, dtype=dtype)

    def _intervals(self, left: Any, right: Any, closed: str) -> Any:
        return self.pandas.arrays.IntervalArray.from_arrays(left, right, closed)

    def _sparse(self, values: Any, places: Any, length: int, dtype: Any) -> Any:
        cls = self.pandas.arrays.SparseArray
        if hasattr(cls, "from_indices"):
            return cls.from_indices(values, places, length, dtype.fill_value, dtype=dtype.subtype)
        return cls(values, sparse_index=type(cls([0]).sp_index)(length, places), dtype=dtype)

    def _arrow(self, content: bytes) -> Any:
        pyarrow = self.library("pyarrow")
        column = pyarrow.ipc.open_stream(in_arrows_memory(pyarrow, content)).read_all().column(0)
        return self.pandas.arrays.ArrowExtensionArray(column)

    def _zoned(self, in_utc: Any, zone: Any) -> Any:
        return self.pandas.array(in_utc).tz_localize("UTC").tz_convert(zone)

    def _extension(self, values: Any, dtype: Any) -> Any:
        return self.pandas.array(values, dtype)
