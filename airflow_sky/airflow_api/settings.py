"""The ``[skypilot]`` section of Airflow's configuration."""

from __future__ import annotations

from airflow_sky.compat import conf
from airflow_sky.errors import SkyConfigError
from airflow_sky.provider_info import SETTINGS


def deployment() -> str:
    return _get("deployment")


def retry_timeout() -> float:
    return _seconds("retry_timeout")


def outage_timeout() -> float:
    return _seconds("outage_timeout")


def live_logs() -> int:
    return _count("live_logs", 0)


def launches_in_flight() -> int:
    return _count("launches_in_flight", 1)


def log_limit() -> int:
    """Return ``max_log_mb`` in characters."""
    return _count("max_log_mb", 1) * 1_000_000


def cancel_leftovers() -> bool:
    return bool(conf.getboolean("skypilot", "cancel_leftovers", fallback=True))


def _count(name: str, least: int) -> int:
    if not _get(name).isdecimal() or int(_get(name)) < least:
        raise SkyConfigError(f"[skypilot] {name} must be a whole number from {least} up, not {_get(name)!r}.")
    return int(_get(name))


def _get(name: str) -> str:
    default = str(SETTINGS[name]["default"])
    return str(conf.get("skypilot", name, fallback=default) or default).strip()


def _seconds(name: str) -> float:
    try:
        if (seconds := float(_get(name))) > 0:
            return seconds
    except ValueError:
        pass
    raise SkyConfigError(f"[skypilot] {name} must be a number of seconds above 0, not {_get(name)!r}.")
