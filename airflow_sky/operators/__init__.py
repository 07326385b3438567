"""Operators for SkyPilot. Every DAG parse imports this, so what a task needs to run is imported when it runs."""

from airflow_sky.operators._cancel import SkyCancelOperator
from airflow_sky.operators._cluster import SkyClusterDownOperator, SkyClusterJobOperator
from airflow_sky.operators._job import SkyJobOperator
from airflow_sky.operators._pool import SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.operators._reap import SkyReapOperator
from airflow_sky.operators._skylet import SkyletJobOperator

__all__ = [
    "SkyCancelOperator",
    "SkyClusterDownOperator",
    "SkyClusterJobOperator",
    "SkyJobOperator",
    "SkyPoolApplyOperator",
    "SkyPoolDownOperator",
    "SkyReapOperator",
    "SkyletJobOperator",
]
