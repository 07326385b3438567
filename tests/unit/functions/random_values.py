"""Draws values of pandas's, numpy's and Python's types from a seed, and compares them without the code under test."""

import collections
import datetime as dt
import decimal
import difflib
import fractions
import random
import uuid
import warnings
import zoneinfo

import dateutil.tz
import numpy as np
import pandas as pd
import pendulum
import pyarrow as pa
import pytz

ZONES = ("Europe/Paris", "America/New_York", "Australia/Lord_Howe", "UTC")
UNITS = ("s", "ms", "us", "ns")
# Two of them are in an hour that Paris has twice, or not at all.
WALLS = ((2026, 10, 25, 2, 30), (2026, 3, 29, 2, 30), (2026, 7, 1), (1969, 12, 31, 23, 59, 59, 999_999))
TEXTS = ("", "a", "b", "é✓", "1", "True", "nan", "a\0b", "$sky", "__var", "index")
FLOATS = (0.0, -0.0, 0.1, 1.0, -2.5, 1e23, 5e-324, float("inf"), float("nan"))
NUMBERS = [np.dtype(it) for it in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]]
OFFSETS = sorted(set(pd.offsets.__all__) - {"BaseOffset", "Tick"})


class Draw(random.Random):
    def one(self, *makers):
        """Call one of the functions. Choose again if the library refuses that combination."""
        while True:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    return self.choice(makers)()
            except Exception:
                continue

    def of(self, *choices):
        return self.choice(choices)

    def many(self, make, count=None):
        return [make() for _ in range(self.randrange(4) if count is None else count)]

    def value(self):
        return self.one(
            *(self.time, self.zone, self.scalar, self.array, self.array, self.pandas_scalar, self.collection),
            *(self.frame, self.frame, self.reshaped, self.series, lambda: self.index(self.randrange(4))),
            *(lambda: self.column(self.randrange(4)), lambda: self.column(2).dtype),
        )

    # Python's

    def plain(self):
        return self.of(
            *(None, True, False, 0, 1, -(2**70), self.choice(FLOATS), self.choice(TEXTS), b"\xff", b"a", 1j, (1, "a")),
            *(decimal.Decimal("1.50"), uuid.UUID(int=7), fractions.Fraction(1, 3), range(1, 9, 2)),
        )

    def cell(self):
        return self.one(self.plain, self.plain, self.time, self.scalar, self.pandas_scalar, self.collection)

    def label(self):
        return self.one(lambda: self.choice(TEXTS), lambda: self.of(None, None, 0, 1, True, 1.5, ("a", 1)), self.time)

    def collection(self):
        items = self.many(lambda: self.one(self.plain, self.time, self.cell, self.array))
        entries = {self.label(): it for it in items}
        return self.of(
            *(items, tuple(items), entries, set(entries), frozenset(entries), collections.OrderedDict(entries)),
            *(collections.defaultdict(self.of(list, int, None), entries), collections.Counter(list(entries))),
            *(collections.deque(items, self.of(None, 5)), difflib.Match(items, self.plain(), 1)),
        )

    def zone(self):
        name, minutes = self.choice(ZONES), self.of(0, 120, -570)
        offset = dt.timedelta(minutes=minutes)
        return self.of(
            *(zoneinfo.ZoneInfo(name), pytz.timezone(name), dateutil.tz.gettz(name), pendulum.timezone(name)),
            *(dt.timezone(offset), dt.timezone(offset, "Mine"), pytz.FixedOffset(minutes), dateutil.tz.tzutc()),
            *(dateutil.tz.tzoffset(self.of(None, "Mine"), offset), pendulum.tz.fixed_timezone(minutes * 60)),
        )

    def time(self):
        wall, zone, fold = self.choice(WALLS), self.of(None, self.zone(), self.zone()), self.randrange(2)
        length = {"days": self.of(0, -3, 10**5), "seconds": self.randrange(9), "microseconds": self.of(0, 1)}
        return self.one(
            lambda: dt.datetime(*wall, tzinfo=zone, fold=fold),
            lambda: dt.datetime(*wall, tzinfo=dt.timezone.utc).astimezone(zone) + dt.timedelta(self.of(0, 180)),
            lambda: pendulum.datetime(*wall, tz=self.of(None, 2, *ZONES), fold=fold),
            lambda: self.of(dt.date, pendulum.Date)(*wall[:3]),
            lambda: self.of(dt.time, pendulum.Time)(*wall[3:], tzinfo=zone, fold=fold),
            lambda: self.of(dt.timedelta, pendulum.Duration)(**length),
            lambda: pendulum.duration(months=self.randrange(14), **length),
            lambda: pendulum.datetime(*wall, tz=self.choice(ZONES)) - pendulum.datetime(2026, 1, 31),
            lambda: self.of(dt.datetime.min, dt.datetime.max, dt.timedelta.max),
        )

    # numpy's

    def dtype(self):
        unit = self.of("Y", "D", "h", "10s", "ps", *UNITS)
        return self.one(
            lambda: self.choice(NUMBERS),
            lambda: self.choice(NUMBERS).newbyteorder(self.of("<", ">")),
            lambda: np.dtype(self.of(f"M8[{unit}]", f"m8[{unit}]")),
            lambda: np.dtype(self.of("U3", "S3", "V3", "O", "T")),
            lambda: np.dtype([(it, self.dtype(), self.of((), (), (2,))) for it in "ab"], align=self.of(True, False)),
        )

    def filled(self, dtype, shape):
        array = np.zeros(shape, dtype)
        for name in dtype.names or ():
            array[name] = self.filled(dtype[name].base, array[name].shape)
        for at in np.ndindex(*shape) if not dtype.names else ():
            if dtype.kind in "fc":
                array[at] = self.choice(FLOATS)
                array[at] /= self.of(1, 3, 3j) if dtype.kind == "c" else self.of(1, 3)
            elif dtype.kind in "iu":
                array[at] = self.of(0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max)
            elif dtype.kind in "mM":
                array[at] = self.of("NaT", 0, -7, 20_001)
            elif dtype.kind in "SV":
                array[at] = self.of(b"abc", b"\xff\0a")
            else:
                array[at] = self.cell() if dtype.kind == "O" else self.choice(TEXTS[:7])
        return array

    def scalar(self):
        return self.one(lambda: self.filled(self.dtype(), (1,))[0])

    def array(self):
        array = self.one(lambda: self.filled(self.dtype(), self.of((), (0,), (3,), (2, 3), (0, 2))))
        mask = self.one(lambda: np.ma.nomask, lambda: self.filled(np.dtype(bool), array.shape))
        return self.one(
            *(lambda: array, lambda: array, lambda: np.asfortranarray(array), lambda: array[::-2]),
            *(lambda: array.view(np.recarray), lambda: np.matrix(array), lambda: array[["b", "a"]]),
            lambda: np.ma.MaskedArray(array, mask, hard_mask=self.of(True, False)),
        )

    # pandas's

    def offset(self):
        options = self.of({}, {}, {"normalize": True}, {"weekday": 2}, {"months": 2}, {"holidays": ["2026-01-02"]})
        return getattr(pd.offsets, self.choice(OFFSETS))(self.of(1, 2, -1), **options)

    def pandas_scalar(self):
        unit, count = self.choice(UNITS), self.of(0, -1, 1_792_888_200, 1_792_891_800, 10**11 + 1)
        return self.one(
            lambda: pd.Timestamp(np.datetime64(count, unit)),
            lambda: pd.Timestamp(np.datetime64(count, unit), tz="UTC").tz_convert(self.zone()),
            lambda: pd.Timedelta(np.timedelta64(count, unit)),
            lambda: pd.Period("2026-02-03", self.of("D", "M", "2W", "Q-NOV", "Y", "min", "ns")),
            lambda: self.intervals(1)[0],
            lambda: self.of(pd.NA, pd.NaT),
            self.offset,
        )

    def times(self, count):
        start, unit = dt.datetime(*self.choice(WALLS)[:5]), self.choice(UNITS)
        return self.one(
            lambda: pd.date_range(start, periods=count, freq=self.offset(), tz=self.of(None, self.zone()), unit=unit),
            lambda: pd.DatetimeIndex(self.filled(np.dtype(f"M8[{unit}]"), (count,)), tz="UTC").tz_convert(self.zone()),
            lambda: pd.timedelta_range("1s", periods=count, freq=self.of("2s", "D"), unit=unit),
            lambda: pd.PeriodIndex(self.many(lambda: self.of(start, None), count), freq=self.of("D", "M", "Q-NOV")),
        )

    def intervals(self, count):
        breaks = self.one(lambda: range(count + 1), lambda: np.arange(count + 1) / 3, lambda: self.times(count + 1))
        return pd.arrays.IntervalArray.from_breaks(breaks, self.of("left", "right", "both", "neither"))

    def with_gaps(self, count, *choices):
        gaps = self.of((), (None,), (float("nan"),), (None, float("nan"), pd.NA))
        cells = np.empty(count, object)
        for at in range(count):
            cells[at] = self.of(*choices, *gaps)
        return cells

    def column(self, count):
        nullable = self.of("Int8", "UInt64", "Int64", "Float32", "Float64", "boolean")
        objects = self.of(
            TEXTS, (b"a", b"\xff"), (True, False), (1, 2), (1, 2.5), (dt.date(2026, 1, 2),), ([1], []), ({"a": 1}, {})
        )
        arrow = self.of(
            *((pa.int16(), 1), (pa.float64(), float("nan")), (pa.string(), "a"), (pa.list_(pa.int8()), [1])),
            *((pa.timestamp("s", "Europe/Paris"), 5), (pa.struct({"a": pa.bool_()}), {"a": True}), (pa.null(), None)),
            *((pa.decimal128(5, 2), decimal.Decimal("1.50")), (pa.dictionary(pa.int8(), pa.string()), "a")),
        )
        return self.one(
            lambda: self.filled(self.choice(NUMBERS), (count,)),
            lambda: self.filled(np.dtype(self.of("O", f"{self.of('M', 'm')}8[{self.choice(UNITS)}]")), (count,)),
            lambda: self.with_gaps(count, *objects),
            lambda: self.with_gaps(count, np.arange(2.0), np.ones(3, self.of("f4", "f8"))),
            lambda: pd.array(self.with_gaps(count, 0, 1), nullable),
            lambda: pd.array(self.with_gaps(count, *TEXTS), self.of("str", "string[python]", "string[pyarrow]")),
            lambda: pd.arrays.ArrowExtensionArray(
                pa.array(self.many(lambda: self.of(arrow[1], None), count), arrow[0])
            ),
            lambda: pd.arrays.SparseArray(self.many(lambda: self.of(0, 1, self.choice(FLOATS)), count), fill_value=0),
            lambda: pd.arrays.SparseArray(self.filled(self.choice(NUMBERS), (count,))),
            lambda: self.times(count).array,
            lambda: self.intervals(count),
            lambda: pd.cut(self.many(self.random, count), [0, 0.3, 0.6], labels=self.of(None, ["low", "high"])),
            lambda: self.categorical(count),
        )

    def categorical(self, count):
        categories = pd.Index(self.column(3)).dropna().unique()
        codes = self.many(lambda: self.randrange(-1, len(categories)), count)
        return pd.Categorical.from_codes(codes, categories, self.of(True, False))

    def flat_index(self, count):
        index = self.one(
            lambda: pd.RangeIndex(count),
            lambda: pd.RangeIndex(9, 9 - 2 * count, -2),
            lambda: pd.Index(self.sample(TEXTS, count)),
            lambda: pd.Index(self.many(self.label, count), dtype=object, tupleize_cols=False),
            lambda: pd.Index(self.many(lambda: self.of(True, False), count)),
            lambda: pd.Index(self.column(count)),
            lambda: self.times(count),
        )
        index.name = self.label()
        return index

    def index(self, count):
        return self.one(
            *[lambda: self.flat_index(count)] * 3,
            lambda: pd.MultiIndex.from_arrays(self.many(lambda: self.flat_index(count), self.randrange(1, 4))),
            lambda: pd.MultiIndex.from_arrays(self.many(lambda: self.flat_index(count + 1), 2))[1:],
        )

    def series(self, count=None):
        values = self.column(count := self.randrange(4) if count is None else count)
        series = pd.Series(values, dtype=values.dtype, name=self.label())
        series.index, series.attrs = self.index(count), self.of({}, {}, {"source": self.plain()})
        return series

    def frame(self):
        rows, width = self.randrange(4), self.randrange(4)
        columns = [pd.Series(it, dtype=it.dtype) for it in self.many(lambda: self.column(rows), width)]
        frame = pd.DataFrame(dict(enumerate(columns)), pd.RangeIndex(rows))
        frame.index, frame.columns = self.index(rows), self.index(width)
        frame.attrs = self.of({}, {}, {self.label(): self.plain()})
        return frame

    def reshaped(self):
        """What pandas's own summaries make of a frame."""
        one, other = (pd.Series(self.column(4), name=it) for it in "ab")
        frame = pd.DataFrame({"a": one, "b": other, "n": range(4)})
        return self.of(
            lambda: pd.crosstab(one, other, margins=self.of(True, False)),
            lambda: frame.groupby(["a", "b"], dropna=False, observed=False).agg(["sum", "mean"]),
            lambda: frame.pivot_table("n", "a", "b", observed=False),
            lambda: frame.describe(include="all"),
            *(lambda: frame.T, lambda: frame.dtypes, one.value_counts, lambda: pd.get_dummies(one, sparse=True)),
        )()


def drawn(seed):
    return Draw(seed).value()


def portrait(value):
    """Plain data that is equal only for values that are alike in every part."""
    name = type(value).__name__
    if isinstance(value, dt.tzinfo):
        seasons = [dt.datetime(2026, month, 1, tzinfo=dt.timezone.utc).astimezone(value) for month in (1, 7)]
        maker = type(value).__module__.partition(".")[0]
        return [maker if maker in ("pytz", "dateutil") else "", *(f"{it.isoformat()} {it.tzname()}" for it in seasons)]
    if isinstance(value, (dt.datetime, dt.time)) and value is not pd.NaT:
        fold = value.fold if name != "DateTime" or not value.tzinfo else None
        return [name, value.isoformat(), fold, getattr(value, "unit", None), portrait(value.tzinfo)]
    if isinstance(value, dict):
        return [name, getattr(value, "default_factory", None), *map(portrait, value.items())]
    if isinstance(value, (list, tuple, collections.deque)):
        return [name, getattr(value, "maxlen", None), *map(portrait, value)]
    if isinstance(value, (set, frozenset)):
        return [name, *sorted(map(portrait, value), key=repr)]
    if isinstance(value, (np.ndarray, np.generic)):
        return _of_numpy(value)
    if isinstance(value, np.dtype):
        return [value.str, [(it, value.fields[it][1], portrait(value[it])) for it in value.names or ()], value.shape]
    if type(value).__module__.startswith("pandas"):
        return [name, *map(portrait, _of_pandas(value))]
    return [name, repr(value)]


def _of_numpy(value):
    if isinstance(value, np.ma.MaskedArray):
        return ["masked", *map(portrait, (value.data, value.mask, value.fill_value, value.hardmask))]
    array = np.asarray(value)
    if array.dtype.names:
        cells = [portrait(array[it]) for it in array.dtype.names]
    else:
        cells = [portrait(it) if array.dtype.hasobject else str(it) for it in array.flat]
    return [
        "scalar" if isinstance(value, np.generic) else type(value).__name__,
        portrait(array.dtype),
        array.shape,
        cells,
    ]


def _of_pandas(value):
    if isinstance(value, pd.DataFrame):
        return [value.index, value.columns, value.attrs, *(it.array for _, it in value.items())]
    if isinstance(value, pd.Series):
        return [value.index, value.name, value.attrs, value.array]
    if isinstance(value, pd.MultiIndex):
        return [list(value.names), list(value.levels), [it.tolist() for it in value.codes]]
    if isinstance(value, pd.Index):
        return [value.name, getattr(value, "freq", None), value.array]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return [value.dtype, list(value)]
    if isinstance(value, pd.CategoricalDtype):
        return [value.categories, value.ordered]
    if isinstance(value, pd.DatetimeTZDtype):
        return [value.unit, value.tz]
    if isinstance(value, pd.IntervalDtype):
        return [value.subtype, value.closed]
    if isinstance(value, pd.Interval):
        return [value.left, value.right, value.closed]
    return [repr(value), *(getattr(value, it, None) for it in ("unit", "storage", "holidays", "normalize"))]
