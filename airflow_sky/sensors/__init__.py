"""Sensors for SkyPilot. Every DAG parse imports this, so what a task needs to run is imported when it runs."""

from airflow_sky.sensors._job import SkyJobExitCodeSensor, SkyJobStatusSensor

__all__ = ["SkyJobExitCodeSensor", "SkyJobStatusSensor"]
