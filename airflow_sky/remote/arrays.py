"""The forms of numpy's arrays, scalars and dtypes."""

from __future__ import annotations

import contextlib
import io
import sys
from typing import Any

from .forms import Builder, Forms, Part

_VIEWS = ("matrix", "recarray")
_AS_PYTHONS = "biufcSU"  # the kinds of scalar that equal one of Python's own


def array_forms(value: Any) -> Forms:
    if not (numpy := sys.modules.get("numpy")):
        return
    if isinstance(value, numpy.generic):
        convert = {"f": float, "c": complex}.get(value.dtype.kind, numpy.generic.item)
        if value.dtype.char not in "VgG":
            yield "numpy", value.dtype.str, convert(value)
        yield "scalar", numpy.asarray(value).view(numpy.recarray if type(value) is numpy.record else numpy.ndarray)
    elif isinstance(value, numpy.dtype):
        yield from _dtype_forms(value)
    elif isinstance(value, numpy.busdaycalendar):
        yield "workdays", value.weekmask.tolist(), value.holidays.astype(str).tolist()
    elif type(value) in (numpy.ndarray, numpy.memmap):
        yield from _plain_forms(numpy, value)
    elif any(type(value) is getattr(numpy, it) for it in _VIEWS):
        yield "view", type(value).__name__, numpy.asarray(value)
    elif isinstance(value, numpy.ndarray) and value is numpy.ma.masked:
        yield ("masked",)
    elif isinstance(value, numpy.ndarray) and type(value) is numpy.ma.MaskedArray:
        for fill_value in (None, value.fill_value):  # the default is not always one that may be given
            yield "masked", Part(".data", value.data), value.mask, Part(".fill_value", fill_value), value.hardmask


def _plain_forms(numpy: Any, array: Any) -> Forms:
    dtype, shape = array.dtype, list(array.shape)
    if _goes_as_bytes(dtype):
        with contextlib.suppress(ValueError):  # the format has no room for fields that are out of order
            numpy.save(file := io.BytesIO(), array, allow_pickle=False)
            yield "array", file.getvalue()
    if dtype.names:
        yield ("fields", dtype, shape, *(Part("[{!r}]", array[it], it) for it in dtype.names))
    elif dtype.kind == "c":
        yield "fields", dtype, shape, array.real, array.imag
    elif dtype.kind == "f":
        yield "items", dtype.str, shape, [numpy.format_float_scientific(it) for it in array.flat]
    else:
        yield "items", dtype.str if dtype.kind in "OU" else dtype, shape, Part(".flat", array.ravel().tolist())


def _goes_as_bytes(dtype: Any) -> bool:
    """Return False for a long double, whose bytes differ by processor, and for text, in which a secret must be seen."""
    if dtype.names:
        return all(_goes_as_bytes(dtype[it].base) for it in dtype.names)
    return not dtype.hasobject and dtype.char not in "gGU"


def _dtype_forms(dtype: Any) -> Forms:
    if dtype.subdtype:
        yield "dtype", dtype.subdtype
    elif dtype.names is not None:
        fields = [(*dtype.fields[it], None)[:3] for it in dtype.names]
        layout = {key: [it[at] for it in fields] for at, key in enumerate(("formats", "offsets", "titles"))}
        yield "dtype", {"names": dtype.names, **layout, "itemsize": dtype.itemsize, "aligned": dtype.isalignedstruct}
    elif dtype.kind == "T":
        yield "strings", {it: getattr(dtype, it) for it in ("na_object", "coerce") if hasattr(dtype, it)}
    else:
        yield "dtype", dtype.str


class Arrays(Builder):
    def _numpy(self, dtype: str, value: Any) -> Any:
        numpy = self.library("numpy", dtype[1] not in _AS_PYTHONS)
        return numpy.array(value, dtype)[()] if numpy else value

    def _scalar(self, array: Any) -> Any:
        return array[()]

    def _dtype(self, description: Any) -> Any:
        return self.library("numpy").dtype(description)

    def _strings(self, options: dict[str, Any]) -> Any:
        return self.library("numpy").dtypes.StringDType(**options)

    def _workdays(self, weekmask: list[bool], holidays: list[str]) -> Any:
        return self.library("numpy").busdaycalendar(weekmask, holidays)

    def _array(self, content: bytes) -> Any:
        return self.library("numpy").load(io.BytesIO(content), allow_pickle=False)

    def _items(self, dtype: Any, shape: list[int], items: list[Any]) -> Any:
        array = self.library("numpy").empty(len(items), dtype)
        for at, item in enumerate(items):
            array[at] = item
        return array.reshape(shape)

    def _fields(self, dtype: Any, shape: list[int], *parts: Any) -> Any:
        array = self.library("numpy").zeros(shape, dtype)
        for field, part in zip([array[it] for it in dtype.names] if dtype.names else [array.real, array.imag], parts):
            field[...] = part
        return array

    def _view(self, name: str, array: Any) -> Any:
        return array.view(getattr(self.library("numpy"), _VIEWS[_VIEWS.index(name)]))

    def _masked(self, data: Any = None, mask: Any = None, fill_value: Any = None, is_hard: bool = False) -> Any:
        ma = self.library("numpy").ma
        return ma.masked if data is None else ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=is_hard)
