"""Runs our code just after a module of SkyPilot's is imported."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

Action = Callable[[Any], object]
_waiting: dict[str, list[Action]] = {}


def after(name: str) -> Callable[[Action], Action]:
    """Call the decorated function with the module ``name``: now if it is loaded, else once it is."""

    def register(action: Action) -> Action:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
                sys.meta_path.insert(0, _Finder())
            _waiting.setdefault(name, []).append(action)
        return action

    return register


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _waiting else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        # Importing SkyPilot makes many lasting objects and little garbage; collecting meanwhile only costs time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
            for action in _waiting.pop(self.name, ()):
                action(module)
        finally:
            if collecting:
                gc.freeze()
                gc.enable()
