"""Sensors for SkyPilot. Every DAG parse imports this, so what a task needs to run is imported when it runs."""

from airflow_sky.sensors.job import SkyJobExitCodeSensor, SkyJobStatusSensor
from airflow_sky.sensors.pool import SkyPoolSensor
from airflow_sky.sensors.service import SkyServiceSensor

__all__ = ["SkyJobExitCodeSensor", "SkyJobStatusSensor", "SkyPoolSensor", "SkyServiceSensor"]
