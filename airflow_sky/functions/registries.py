"""Finds the entries of a module's registry that the parse of a DAG has added, and a job would lack with no error."""

from __future__ import annotations

import inspect

from airflow_sky.errors import SkyConfigError
from airflow_sky.functions.folders import is_users_own
from airflow_sky.functions.kept import live_namespace
from airflow_sky.functions.objects import Objects


def check_registries(objects: Objects) -> None:
    """Refuse a function whose local module holds a function or a class that only code left in Airflow has put there."""
    shipped = objects.modules.shipped
    for module, (_, source) in shipped.items():
        namespace = live_namespace(module, source) if source else {}
        classes = [it for it in namespace.values() if isinstance(it, type) and it.__module__ == module]
        for name, registry in (pair for holder in (namespace, *map(vars, classes)) for pair in holder.items()):
            if name not in objects.modules.mentions or type(registry) not in (dict, list, set):
                continue
            for entry in registry.values() if isinstance(registry, dict) else registry:
                is_class = isinstance(entry, type)
                is_sent = is_class and objects.steps.has(entry)  # its decorators run again
                module_of = entry.__module__ if (is_class or inspect.isfunction(entry)) and not is_sent else module
                if module_of not in shipped and is_users_own(module_of):
                    raise SkyConfigError(
                        f"{module}.{name} holds {entry.__name__}, which code that the job does not run has put there. "
                        "Define it in a module, and import that module in the function."
                    )
