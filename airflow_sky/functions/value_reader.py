"""Builds, in Airflow, a value that a job has written."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import importlib
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

from airflow_sky.airflow_api import settings
from airflow_sky.errors import SkyError, SkyUnavailableError
from airflow_sky.functions.folders import is_users_own
from airflow_sky.remote.decoding import Absent, Decoder
from airflow_sky.remote.encoding import TAG, is_bulky, tags_in
from airflow_sky.remote.forms import Lacking
from airflow_sky.remote.rebuild import MODULE
from airflow_sky.remote.transfer import TransferError

_COLLECTIONS = ("defaultdict", "deque", "dict", "frozenset", "mapping", "namedtuple", "set", "tuple")
log = logging.getLogger(__name__)


class ValueReader(Decoder):
    """Reads one value. A class is looked up only among the user's own modules, and those that are already imported.

    :param leave: Makes what stands for a part that is bulky, or that this process lacks the means to build.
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
        if not self._leave or not isinstance(node, dict) or _is_collection(node) or node[TAG][0] == "class":
            return super().decode(node)
        classes = [self._class(*tag[1:]) for tag in tags_in(node) if tag[0] == "class"]
        if not (is_bulky(node) or any(isinstance(it, Absent) for it in classes)):
            with contextlib.suppress(Lacking):
                return type(self)(self._credentials, None, self._namespace).decode(node)
        node = copy.deepcopy(node)
        for tag in (it for it in tags_in(node) if it[0] == "class"):
            if tag[1] == MODULE:  # the task that reads it does not have the namespace
                tag[1] = self._namespace.get("__name__", MODULE)
        return self._leave(node)

    def _namespace_of(self, module: str) -> Mapping[str, Any]:
        if module == MODULE:
            return self._namespace
        try:
            return vars(sys.modules[module] if not is_users_own(module) else importlib.import_module(module))
        except Exception:  # such as for a package that only the job has
            return {}

    def _stored(self, digest: str, url: str) -> bytes:
        from airflow_sky.store.access import StoreAccess
        from airflow_sky.store.outputs import place_of

        place = place_of(url)
        try:
            access = StoreAccess(None, self._credentials, log.warning, settings.retry_timeout())
            content = access.transfer(place).read(place)
        except TransferError as error:
            raise (SkyUnavailableError if error.may_pass else SkyError)(f"A value cannot be read: {error}.") from None
        if content is None or hashlib.sha256(content).hexdigest() != digest:
            raise SkyError(f"The value at {url} {'has expired' if content is None else 'is damaged'}. Clear its task.")
        return content


class FirstVersionReader(ValueReader):
    """Reads an XCom of version 0.2.0, which does not say where the classes of a DAG file are."""

    def _without_class(self, cls: Any, plain: Any) -> Any:
        _warn_once(cls.qualname if isinstance(cls, Absent) else cls.__qualname__)
        return plain


@functools.cache
def _warn_once(name: str) -> None:
    log.warning("Airflow does not have the class %s, so it gets plain data.", name)


def _is_collection(node: Any) -> bool:
    """Return whether a value only holds its parts, so that it can be built with some of them left as they are."""
    if not (isinstance(node, dict) and TAG in node):
        return isinstance(node, dict | list)
    kind, *fields = node[TAG]
    return kind in _COLLECTIONS or (kind == "subclass" and fields[-1] and _is_collection(fields[1]))
