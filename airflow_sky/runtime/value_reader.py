"""Builds, in Airflow, a value that a job has written."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.remote.decoding import Decoder
from airflow_sky.remote.encoding import TAG
from airflow_sky.remote.places import Place
from airflow_sky.remote.rebuild import MODULE
from airflow_sky.remote.transfer import TransferError
from airflow_sky.runtime import settings
from airflow_sky.spec.function.folders import is_users_own

_LIBRARIES = {"array": "numpy", "items": "numpy", "frame": "pandas pyarrow", "series": "pandas pyarrow"}
log = logging.getLogger(__name__)


class ValueReader(Decoder):
    """Reads one value. A class is looked up only among the user's own modules, and those that are already imported.

    :param leave: Makes what stands for an array, a table or a stored part. Without it, they are loaded.
    :param namespace: The globals of the DAG file that the job's function is in.
    """

    def __init__(
        self,
        credentials: Mapping[str, str],
        leave: Callable[[Any], Any] | None = None,
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        self._credentials, self._leave, self._namespace = credentials, leave, namespace or {}

    def decode(self, node: Any) -> Any:
        kind = node[TAG][0] if isinstance(node, dict) and TAG in node else None
        if self._leave and (kind in _LIBRARIES or kind in ("stored", "json")):
            return self._leave(node)
        if missing := [it for it in _LIBRARIES.get(kind or "", "").split() if not importlib.util.find_spec(it)]:
            raise SkyError(
                f"To read this value of a @task.sky function, Airflow's worker needs {' and '.join(missing)}."
            )
        return super().decode(node)

    def _class(self, module: str, qualname: str) -> type | None:
        first, *rest = qualname.split(".")
        namespace = self._namespace if module == MODULE else self._module_namespace(module)
        found = functools.reduce(lambda it, name: getattr(it, name, None), rest, namespace.get(first))
        if isinstance(found, type):
            return found
        self._warn_once(qualname)
        return None

    @functools.cached_property
    def _warn_once(self) -> Callable[[str], None]:
        return functools.cache(
            lambda name: log.warning("Airflow does not have the class %s, so it gets plain data.", name)
        )

    def _module_namespace(self, module: str) -> Mapping[str, Any]:
        try:
            return vars(sys.modules[module] if not is_users_own(module) else importlib.import_module(module))
        except Exception:  # such as for a package that only the job has
            return {}

    def _stored(self, digest: str, url: str) -> bytes:
        from airflow_sky.runtime.store import StoreAccess

        if not (place := Place.parse(url)):
            raise SkyError("A stored URL is damaged.")
        try:
            access = StoreAccess(None, self._credentials, log.warning, settings.retry_timeout())
            content = access.transfer(place).read(place)
        except TransferError as error:
            raise (SkyUnavailableError if error.may_pass else SkyError)(f"A value cannot be read: {error}.") from None
        if content is None or hashlib.sha256(content).hexdigest() != digest:
            raise SkyError(f"The value at {url} {'has expired' if content is None else 'is damaged'}. Clear its task.")
        return content
