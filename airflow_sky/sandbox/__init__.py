"""A real SkyPilot on this machine, whose "cloud" is made of local processes. Needs the ``sandbox`` extra."""

from __future__ import annotations

from importlib.util import find_spec

from airflow_sky.errors import SkySandboxError

if _missing := [name for name in ("psutil", "uv") if find_spec(name) is None]:
    raise SkySandboxError(
        f"The sandbox needs {' and '.join(_missing)}. Install its extra: pip install 'airflow-sky[sandbox]'"
    )

from airflow_sky.sandbox.control import Sandbox, SandboxStatus

__all__ = ["Sandbox", "SandboxStatus"]
