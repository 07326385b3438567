"""Opens a backend through a hook: an operator's own hook, or one that is built from a stored address."""

from __future__ import annotations

import pkgutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks._base import SkyBaseHook
from airflow_sky.hooks._connection import find_connection
from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.hooks.skylet import SkyletHook
from airflow_sky.jobs.backends.base import BackendRef, JobBackend
from airflow_sky.jobs.background import background

T = TypeVar("T")

_HOOKS: dict[str, type[SkyHook | SkyletHook]] = {SkyHook.conn_type: SkyHook, SkyletHook.conn_type: SkyletHook}


@dataclass(frozen=True)
class Connector:
    """A backend's address, and the hook that leads there."""

    ref: BackendRef
    hook: SkyBaseHook[Any] | None = None  # None: one is built from the address
    hook_path: str | None = None  # the import path of a user's own hook class

    @classmethod
    def through(cls, hook: SkyBaseHook[Any], **options: Any) -> Connector:
        """Return the connector for an operator's hook. ``options`` are fields of `BackendRef`."""
        kind = type(hook)
        path = None if kind in _HOOKS.values() else f"{kind.__module__}:{kind.__qualname__}"
        return cls(hook.backend_ref(**options), hook, path)

    def trigger_arguments(self) -> dict[str, Any]:
        """Return what a trigger stores of this connector."""
        return {"target": self.ref.encode()} | ({"hook": self.hook_path} if self.hook_path else {})

    def open(self, log: Log, mask: Masker, has_worked: bool = False) -> JobBackend:
        """Read the connection, and return the backend. This calls Airflow, so on an event loop it belongs in a thread.

        If the connection ``has_worked``, a refusal of its credentials counts as an outage.
        """
        backend = (self.hook or self._build_hook()).open_backend(self.ref, log, mask)
        if has_worked:
            backend.client.expect_access()
        return backend

    def run(self, work: Callable[[JobBackend], Awaitable[T]], log: Log, has_worked: bool = False) -> T:
        """Open the backend, wait for ``work``, and close the backend."""
        backend = self.open(log, Masker(), has_worked)
        with background(backend.aclose) as loop:
            return loop.run(lambda: work(backend))

    def _build_hook(self) -> SkyBaseHook[Any]:
        if not self.hook_path:
            return hook_for(self.ref)
        try:
            hook: SkyBaseHook[Any] = pkgutil.resolve_name(self.hook_path).from_ref(self.ref)
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            raise SkyConfigError(
                f"The hook {self.hook_path} cannot be built here ({type(error).__name__}). Put it in a module that the "
                "triggerer can import, and keep the arguments of its base class."
            ) from None
        return hook


def hook_for(ref: BackendRef) -> SkyHook | SkyletHook:
    """Return the hook for an address. If the address has no connection type, this reads the connection."""
    conn_type = ref.conn_type or find_connection(SkyHook, ref.conn_id, SkyHook.conn_type).conn_type
    return _HOOKS.get(conn_type, SkyHook).from_ref(ref)
