"""Run SkyPilot jobs from Apache Airflow.

The public modules are this one, ``decorators``, ``errors``, ``hooks``, ``operators``, ``sandbox``, ``sensors``,
``testing`` and ``triggers``. What they and their submodules list in ``__all__`` is stable, except for the methods that
are marked ``:meta private:``. Everything else is private, with or without an underscore.

Airflow imports this package whenever it looks for providers, so it imports only one small module.
"""

from airflow_sky.remote.metric_lines import log_metrics

__all__ = ["log_metrics"]
__version__ = "0.3.0"
