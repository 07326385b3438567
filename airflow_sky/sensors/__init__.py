"""Sensors for SkyPilot. Every DAG parse imports this, so what a task needs to run is imported when it runs."""

from airflow_sky.sensors._job import SkyJobExitCodeSensor, SkyJobStatusSensor
from airflow_sky.sensors._pool import SkyPoolSensor

__all__ = ["SkyJobExitCodeSensor", "SkyJobStatusSensor", "SkyPoolSensor"]
