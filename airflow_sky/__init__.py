"""Run SkyPilot jobs from Apache Airflow.

The public modules are ``errors``, ``hooks``, ``operators``, ``sandbox``, ``sensors``, ``testing`` and ``triggers``.
What they list in ``__all__`` is stable. Everything else is private, with or without an underscore.

Airflow imports this package whenever it looks for providers, so it imports nothing.
"""

__version__ = "0.1.0"
