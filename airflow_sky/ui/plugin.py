"""The Airflow plugin. Every Airflow process loads it, tasks included, so the pages are imported at their first use."""

from __future__ import annotations

import importlib
from typing import Any

from airflow_sky.compat import AIRFLOW_3, HAS_UI_PLUGINS, AirflowPlugin, api_root_path

PREFIX = "/skypilot"


def root() -> str:
    """Return the path at which a browser finds the pages."""
    return api_root_path() + PREFIX


class _Pages:
    def __init__(self) -> None:
        self._app: Any = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if self._app is None:
            import asyncio

            self._app = (await asyncio.to_thread(importlib.import_module, "airflow_sky.ui.app")).app
        await self._app(scope, receive, send)


def _views() -> list[dict[str, str]]:
    # The run id comes last and in the path, because Airflow 3.1 puts it in as it is: in a query, its "+" is a space.
    task = f"{root()}/task/{{DAG_ID}}/{{TASK_ID}}/{{MAP_INDEX}}/{{RUN_ID}}"
    run = f"{root()}/run/{{DAG_ID}}/{{RUN_ID}}"
    icons = {"icon": f"{root()}/static/icon.svg", "icon_dark_mode": f"{root()}/static/icon.svg"}
    return [
        {"name": "SkyPilot", "destination": "nav", "url_route": "skypilot", "href": f"{root()}/", **icons},
        {"name": "SkyPilot", "destination": "task_instance", "url_route": "skypilot-job", "href": task},
        {"name": "SkyPilot", "destination": "dag_run", "url_route": "skypilot-run", "href": run},
    ]


class SkyPlugin(AirflowPlugin):
    """Adds the SkyPilot pages and the listener, on the Airflow versions that support them."""

    name = "skypilot"
    fastapi_apps = [{"name": "SkyPilot", "app": _Pages(), "url_prefix": PREFIX}] if HAS_UI_PLUGINS else []
    external_views = _views() if HAS_UI_PLUGINS else []
    listeners = [importlib.import_module("airflow_sky.reaper.listener")] if AIRFLOW_3 else []
