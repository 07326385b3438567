"""Pools and services. To SkyPilot a pool is a kind of service."""
