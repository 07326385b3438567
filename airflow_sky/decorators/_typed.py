"""Airflow's own ``task`` object. Editors read `_typed.pyi` instead of this file."""

from airflow_sky.compat import module_since

task = module_since((3, 0), "airflow.sdk", "airflow.decorators").task
