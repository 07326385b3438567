"""The plugin's entry point, which every interpreter of the sandbox runs at its start."""

from __future__ import annotations

import functools
import importlib

from .after_import import after


@functools.cache
def watch_imports() -> None:
    """Make our changes to SkyPilot as soon as this interpreter imports it."""
    after("sky")(lambda sky: importlib.import_module(".internals", __package__))
