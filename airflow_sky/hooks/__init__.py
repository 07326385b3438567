"""Hooks for SkyPilot."""

from airflow_sky.hooks._rest import SkyHook

__all__ = ["SkyHook"]
