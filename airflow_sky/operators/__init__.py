"""Operators for SkyPilot. Every DAG parse imports this, so what a task needs to run is imported when it runs."""

from airflow_sky.operators.cancel import SkyCancelOperator
from airflow_sky.operators.cluster import SkyClusterDownOperator, SkyClusterJobOperator
from airflow_sky.operators.job import SkyJobOperator
from airflow_sky.operators.pool import SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.operators.reap import SkyReapOperator
from airflow_sky.operators.service import SkyServiceApplyOperator, SkyServiceDownOperator, SkyServiceRollbackOperator
from airflow_sky.operators.skylet import SkyletJobOperator

__all__ = [
    "SkyCancelOperator",
    "SkyClusterDownOperator",
    "SkyClusterJobOperator",
    "SkyJobOperator",
    "SkyPoolApplyOperator",
    "SkyPoolDownOperator",
    "SkyReapOperator",
    "SkyServiceApplyOperator",
    "SkyServiceDownOperator",
    "SkyServiceRollbackOperator",
    "SkyletJobOperator",
]
