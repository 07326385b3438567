"""Hooks for SkyPilot."""

from airflow_sky.hooks._rest import SkyHook
from airflow_sky.hooks._skylet import SkyletHook

__all__ = ["SkyHook", "SkyletHook"]
