"""Hooks for SkyPilot."""

from airflow_sky.hooks.api_server import SkyHook
from airflow_sky.hooks.skylet import SkyletHook

__all__ = ["SkyHook", "SkyletHook"]
