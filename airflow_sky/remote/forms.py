"""What is common to the modules that take a library's values apart, and build them again.

A form is a kind and its fields, which are themselves values. Each module offers the forms that may suit a value, the
best first, and `encoding.py` writes the first from which the same value is built.
"""

from __future__ import annotations

import importlib
from typing import Any, Iterator, Tuple

Forms = Iterator[Tuple[Any, ...]]


class Part:
    """A field that may turn out to be uncarriable, with the path by which an error names it, formatted with ``key``."""

    def __init__(self, path: str, value: Any, key: Any = None) -> None:
        self.path, self.value, self.key = path, value, key


class Lacking(Exception):
    """This process does not have the library or the class that a value needs."""

    def __init__(self, what: str) -> None:
        super().__init__(f"a value needs {what}, which is not here")
        self.what = what


class Builder:
    """Builds values. The method ``_<kind>`` gets a kind's fields."""

    def build(self, kind: str, fields: Any) -> Any:
        method = kind.isalpha() and getattr(self, f"_{kind}", None)
        if not method:
            raise ValueError(f"it has a value of the kind {kind!r}, which needs a later release of airflow-sky")
        return method(*(it.value if isinstance(it, Part) else it for it in fields))

    def library(self, name: str, is_needed: bool = True) -> Any:
        """Import a library. Return None if there is none, and an equal value can be built without it."""
        try:
            return importlib.import_module(name)
        except ImportError:
            if is_needed:
                raise Lacking(name) from None
            return None


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return what an object holds in its ``__dict__`` and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for cls in (it for it in type(value).__mro__ if "__slots__" in vars(it)):
        slots = [name for name, it in vars(cls).items() if type(it).__name__ == "member_descriptor"]
        found.update({name: getattr(value, name) for name in slots if hasattr(value, name)})
    return found
