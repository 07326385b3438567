"""The forms of dates, times, durations and time zones. Each is built in the library that it came from."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import os
import re
from typing import Any

from .forms import Builder, Forms, Part, library_of

_SEASONS = [datetime.datetime(year, month, 15) for year in (1990, 2025) for month in (1, 7)]


def time_forms(value: Any) -> Forms:
    library = library_of(value)
    if isinstance(value, datetime.tzinfo):
        yield from _zone_forms(value)
    elif library == "pandas":
        yield from _pandas_forms(value)
    elif isinstance(value, datetime.datetime):
        yield "datetime", value.isoformat(), _zone_name(value.tzinfo), library
        wall = datetime.datetime.combine(value.date(), value.time()).isoformat()
        yield "moment", wall, value.fold, Part(".tzinfo", value.tzinfo), _offset(value), value.tzname(), library
    elif isinstance(value, datetime.date):
        yield "date", value.isoformat(), library
    elif isinstance(value, datetime.time):
        yield "time", value.isoformat()
        wall = datetime.time(value.hour, value.minute, value.second, value.microsecond).isoformat()
        yield "time", wall, value.fold, Part(".tzinfo", value.tzinfo), library
    elif isinstance(value, datetime.timedelta):
        parts = [getattr(datetime.timedelta, it).__get__(value) for it in ("days", "seconds", "microseconds")]
        months = [getattr(value, it, 0) for it in ("years", "months")]
        yield "timedelta", parts + (months if any(months) else []), library
        if hasattr(value, "start") and hasattr(value, "end"):
            yield "between", Part(".start", value.start), Part(".end", value.end)


def _pandas_forms(value: Any) -> Forms:
    """Offer Python's own type first, which serves where there is no pandas."""
    unit = getattr(value, "unit", None)
    if type(value).__name__ == "Timestamp":
        if 1 <= value.year <= 9999:
            yield "timestamp", value.to_pydatetime(warn=False), unit
        yield "timestamp", value.asm8, unit, Part(".tzinfo", value.tzinfo), value.fold
    elif type(value).__name__ == "Timedelta":
        with contextlib.suppress(OverflowError):
            yield "timespan", value.to_pytimedelta(), unit
        yield "timespan", value.asm8, unit


def _zone_forms(zone: Any) -> Forms:
    name, offset, library = _zone_name(zone), _fixed_offset(zone), library_of(zone)
    if name or offset is not None:
        yield "timezone", name, offset, library
    if offset is not None:
        yield "fixed", offset, zone.tzname(None), type(zone).__name__


def zone_rules(zone: Any) -> Any:
    """Return what is equal for zones that behave alike. Those of pendulum behave as Python's own."""
    if zone is None:
        return None
    library, name, offset = library_of(zone), _zone_name(zone), _fixed_offset(zone)
    cls = type(zone).__name__
    maker = library if library == "pytz" else cls if cls in ("tzfile", "tzoffset", "tzutc") else ""
    if offset is not None:
        return maker, offset, zone.tzname(None) or str(datetime.timezone(offset))
    return maker, name or id(zone)


def _zone_name(zone: Any) -> str | None:
    """Return the IANA name that zoneinfo, pendulum, pytz or dateutil has for a time zone."""
    if file := getattr(zone, "_filename", None):
        name = file if "zoneinfo/" in file or not os.path.isabs(file) else os.path.realpath(file)
        return None if os.path.isabs(name := name.rpartition("zoneinfo/")[2]) else str(name)
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _fixed_offset(zone: Any) -> Any:
    """Return a zone's offset if it never changes. A class of the user's may give one although it has summers."""
    try:
        offset = zone.utcoffset(None)
        is_known = offset is None or library_of(zone) in ("datetime", "pendulum", "pytz", "zoneinfo")
        return offset if is_known or all(it.replace(tzinfo=zone).utcoffset() == offset for it in _SEASONS) else None
    except (AttributeError, TypeError):
        return None


def _offset(moment: datetime.datetime) -> float | None:
    return None if (offset := moment.utcoffset()) is None else offset.total_seconds()


class Times(Builder):
    def _datetime(self, text: str, zone: str | None, library: str) -> Any:
        if library == "pandas" and (pandas := self.library("pandas", bool(re.search(r"\.\d{7}", text)))):
            return pandas.Timestamp(text).tz_convert(zone) if zone else pandas.Timestamp(text)
        moment = datetime.datetime.fromisoformat(text)
        if moment.tzinfo:
            moment = moment.astimezone(self._timezone(zone, moment.utcoffset()))
        if library == "pendulum" and (pendulum := self.library("pendulum", False)):
            return pendulum.instance(moment, tz=None)
        return moment

    def _moment(self, wall: str, fold: int, zone: Any, offset: float | None, name: str | None, library: str) -> Any:
        cls = self.library("pendulum").DateTime if library == "pendulum" else datetime.datetime
        parts = datetime.datetime.fromisoformat(wall)
        for each in (zone, *getattr(zone, "_tzinfos", {}).values()):  # pytz has an object for each of a zone's offsets
            for side in (fold, 1 - fold):
                moment = cls(*parts.timetuple()[:6], parts.microsecond, tzinfo=each, fold=side)
                if (_offset(moment), moment.tzname()) == (offset, name):
                    return moment
        raise ValueError(f"this machine has other rules for the time zone {zone}")

    def _date(self, text: str, library: str) -> Any:
        pendulum = library == "pendulum" and self.library("pendulum", False)
        return (pendulum.Date if pendulum else datetime.date).fromisoformat(text)

    def _time(self, text: str, fold: int = 0, zone: Any = None, library: str = "") -> Any:
        cls = self.library("pendulum").Time if library == "pendulum" else datetime.time
        it = datetime.time.fromisoformat(text)
        return cls(it.hour, it.minute, it.second, it.microsecond, zone or it.tzinfo, fold=fold)

    def _timedelta(self, parts: list[int], library: str) -> Any:
        days, seconds, microseconds, *calendar = parts
        if calendar:  # pendulum counts them in the days, as 365 and 30
            years, months = calendar
            days -= 365 * years + 30 * months
            return self.library("pendulum").Duration(days, seconds, microseconds, years=years, months=months)
        name = {"pandas": "Timedelta", "pendulum": "Duration"}.get(library)
        cls = getattr(self.library(library, False), name, datetime.timedelta) if name else datetime.timedelta
        return cls(days=days, seconds=seconds, microseconds=microseconds)

    def _between(self, start: Any, end: Any) -> Any:
        pendulum = self.library("pendulum")
        return (getattr(pendulum, "Interval", None) or pendulum.Period)(start, end)

    def _timestamp(self, moment: Any, unit: str | None, zone: Any = None, fold: int = 0) -> Any:
        if not (pandas := self.library("pandas", not isinstance(moment, datetime.datetime))):
            return moment
        stamp = _in_unit(pandas.Timestamp(moment), unit)
        stamp = stamp.tz_localize("UTC").tz_convert(zone) if zone else stamp
        if (zone := zone or getattr(moment, "tzinfo", None)) and not stamp.tzinfo:  # it only prints its error
            raise ValueError(f"this version of pandas cannot use the time zone {zone}")
        return stamp.replace(fold=1) if fold and not stamp.fold else stamp

    def _timespan(self, length: Any, unit: str | None) -> Any:
        pandas = self.library("pandas", not isinstance(length, datetime.timedelta))
        return _in_unit(pandas.Timedelta(length), unit) if pandas else length

    def _timezone(self, name: str | None, offset: Any, library: str = "") -> Any:
        if not name:
            return datetime.timezone(offset)
        if library in ("pendulum", "pytz") and (module := self.library(library, False)):
            return module.timezone(name)
        if library == "dateutil" and (module := self._dateutil_zones()) and (zone := module.gettz(name)):
            return zone
        with contextlib.suppress(ImportError, KeyError):  # Python 3.8, or an image without the zones' data
            return importlib.import_module("zoneinfo").ZoneInfo(name)
        return datetime.timezone.utc if name == "UTC" else self.library("pendulum").timezone(name)

    def _fixed(self, offset: datetime.timedelta, name: str | None, cls: str) -> Any:
        if cls in ("tzoffset", "tzutc") and (module := self._dateutil_zones()):
            return module.tzutc() if cls == "tzutc" else module.tzoffset(name, offset)
        if cls == "_FixedOffset" and (pytz := self.library("pytz", False)):
            return pytz.FixedOffset(offset // datetime.timedelta(minutes=1))
        if cls == "FixedTimezone" and (pendulum := self.library("pendulum", False)):
            return pendulum.tz.FixedTimezone(int(offset.total_seconds()), name)
        return datetime.timezone(offset, name) if name else datetime.timezone(offset)

    def _dateutil_zones(self) -> Any:
        return self.library("dateutil", False) and importlib.import_module("dateutil.tz")


def _in_unit(value: Any, unit: str | None) -> Any:
    return value.as_unit(unit) if unit and hasattr(value, "as_unit") else value  # pandas 1 has only nanoseconds
