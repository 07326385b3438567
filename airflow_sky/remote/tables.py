"""The forms of DataFrames and Series: a Parquet file, and beside it whatever Parquet would change.

Labels and dtypes are always beside it. What a file says of them is read differently by each version of pandas.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import sys
from typing import Any, Callable, Iterator

from .arrays import Arrays
from .columns import Columns, frequency_of, in_arrows_memory, values_of
from .forms import Forms, Part
from .sameness import is_same

_KEPT_BY_PARQUET = "?bBhHiIlLqQfd"  # numpy's dtypes


def table_forms(value: Any, need: Callable[[str], object]) -> Forms:
    """Offer a file that has it all, then one that has what it keeps the same, and then no file."""
    pandas = sys.modules.get("pandas")
    if not pandas or type(value) not in (pandas.DataFrame, pandas.Series):
        return
    columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
    with contextlib.suppress(Exception):  # pyarrow has errors of many classes
        need("pyarrow")
        yield _form(value, columns, [True] * len(columns), True)
    with contextlib.suppress(Exception):
        in_file = [_is_kept(it) for it in columns]
        yield _form(value, columns, in_file, _comes_back(pandas.DataFrame(index=value.index), []))
    yield _form(value, columns, [False] * len(columns), False)


def _form(value: Any, columns: list[Any], in_file: list[bool], has_index: bool) -> tuple[Any, ...]:
    """Return a table's form. A column that is in the file is only described, by a list, and such an index by a dict."""
    index, labels = value.index, [value.name] if value.ndim == 1 else value.columns
    has_index = has_index and type(index).__name__ != "RangeIndex"
    kept = [(label, column) for label, column, is_in in zip(labels, columns, in_file) if is_in]
    content = _parquet(kept, index, has_index) if kept or has_index else None
    if has_index:
        levels = [_described(index.get_level_values(at)) for at in range(index.nlevels)]
        index = {"levels": levels, "names": list(index.names), "freq": frequency_of(index)}
    return (
        *("table", content, Part(".name" if value.ndim == 1 else ".columns", labels), Part(".index", index)),
        *(Part(".attrs", value.attrs), value.flags.allows_duplicate_labels),
        *(
            Part("" if value.ndim == 1 else "[{!r}]", _described(column) if is_in else values_of(column), label)
            for label, column, is_in in zip(labels, columns, in_file)
        ),
    )


def _described(vector: Any) -> list[Any]:
    """Return a column's dtype, and for objects and text what stands in its gaps, since Parquet has one null."""
    dtype = vector.dtype
    if isinstance(dtype, sys.modules["pandas"].StringDtype):
        return [dtype, dtype.na_value]
    return [dtype, *(vector.to_numpy()[sys.modules["numpy"].asarray(vector.isna())][:1] if dtype == "O" else ())]


def unpacked(content: bytes) -> Iterator[bytes]:
    """Yield the bytes, and if they are Parquet, its cells without the compression, so that a secret in them is seen."""
    yield content
    if content.startswith(b"PAR1"):
        with contextlib.suppress(ImportError, OSError, ValueError):  # they may be any bytes of the user's
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(in_arrows_memory(pyarrow, content)).iter_batches():
                with pyarrow.ipc.new_stream(cells := io.BytesIO(), batch.schema) as stream:
                    stream.write_batch(batch)
                yield cells.getvalue()


def _parquet(columns: list[tuple[Any, Any]], index: Any, has_index: bool) -> bytes:
    """Write a file that any reader of Parquet can use. Labels become text, or else positions."""
    import pyarrow.parquet

    names = [str(label) for label, _ in columns]
    frame = _joined(sys.modules["pandas"], [values_of(column) for _, column in columns], len(index))
    frame.columns = names if len(set(names)) == len(names) else list(map(str, range(len(names))))
    if has_index:
        frame.index = index.set_names([None if it is None else str(it) for it in index.names])
    pyarrow.parquet.write_table(pyarrow.Table.from_pandas(frame), file := io.BytesIO())
    return file.getvalue()


def _joined(pandas: Any, arrays: list[Any], length: int, copy: bool = False) -> Any:
    """Return a frame of the arrays, with no guess at what their objects are."""
    rows = pandas.RangeIndex(length)
    columns = {at: pandas.Series(it, rows, it.dtype, copy=False) for at, it in enumerate(arrays)}
    return pandas.DataFrame(columns, rows, copy=copy)


def _is_kept(column: Any) -> bool:
    if getattr(column.dtype, "char", "O") in _KEPT_BY_PARQUET and column.dtype.isnative:
        return True
    alone = _joined(sys.modules["pandas"], [values_of(column)], len(column))
    return _comes_back(alone, [alone[0]])


def _comes_back(frame: Any, columns: list[Any]) -> bool:
    try:
        kind, *fields = _form(frame, columns, [True] * len(columns), True)
        return is_same(frame, Tables().build(kind, fields))
    except Exception:
        return False


class Tables(Columns, Arrays):
    def _table(
        self, content: bytes | None, labels: Any, index: Any, attrs: Any, allows_duplicates: bool, *columns: Any
    ) -> Any:
        """Build a DataFrame, or a Series if ``labels`` is a list of its name."""
        in_file = iter(self._read_parquet(content).columns if content else ())
        arrays = [self._read_column(next(in_file), *it) if isinstance(it, list) else it for it in columns]
        if isinstance(index, dict):
            described, names, frequency = index["levels"], index["names"], index["freq"]
            levels = [self._index(self._read_column(next(in_file), *it), None, frequency) for it in described]
            index = (levels[0] if len(levels) == 1 else self.pandas.MultiIndex.from_arrays(levels)).set_names(names)
        table = _joined(self.pandas, arrays, len(index), copy=True)  # Arrow's memory cannot be written to
        if isinstance(labels, list):
            table = table[0].copy()
            [table.name] = labels
        else:
            table.columns = labels
        table.index, table.attrs, table.flags.allows_duplicate_labels = index, attrs, allows_duplicates
        return table

    def _read_parquet(self, content: bytes) -> Any:
        source = in_arrows_memory(self.library("pyarrow"), content)
        return importlib.import_module("pyarrow.parquet").ParquetFile(source).read()

    def _read_column(self, column: Any, dtype: Any, gap: Any = None) -> Any:
        if dtype == "O":
            cells = column.to_numpy().astype(object)
            cells[column.is_null().to_numpy().astype(bool)] = gap
            if hasattr(column.type, "value_type"):  # each cell is a view of Arrow's memory
                for at, cell in enumerate(cells):
                    cells[at] = cell.copy() if hasattr(cell, "copy") else cell
            return cells
        if isinstance(dtype, self.pandas.CategoricalDtype):
            return self.pandas.Categorical(column.to_pandas()).set_categories(dtype.categories, dtype.ordered)
        if isinstance(dtype, self.pandas.DatetimeTZDtype):
            return self._zoned(column.to_numpy().astype(f"M8[{dtype.unit}]"), dtype.tz)
        if not hasattr(dtype, "__from_arrow__"):
            return column.to_numpy().astype(dtype, copy=False)
        with contextlib.suppress(*([ValueError] if isinstance(dtype, self.pandas.StringDtype) else [])):
            return dtype.__from_arrow__(column)
        return self.pandas.array(column.to_numpy(), dtype)  # before 2.2, pandas does not take Arrow's large strings

    # Version 0.2.0 wrote these.

    def _frame(self, content: bytes, rest: dict[str, Any]) -> Any:
        table, pandas = self._read_parquet(content), self.pandas
        frame = table.to_pandas()
        for at, cells in rest["cells"]:
            frame.isetitem(at, pandas.Series(self._items("O", [len(cells)], cells), frame.index, "O"))
        if rest["frequency"]:
            frame.index.freq = rest["frequency"]
        return frame if rest["names"] is None else frame.set_axis(rest["names"], axis=1)

    def _series(self, content: bytes, rest: dict[str, Any], name: Any) -> Any:
        return self._frame(content, rest)["values"].rename(name)
