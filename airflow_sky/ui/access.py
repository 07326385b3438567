"""Who may see and do what. Airflow mounts a plugin's routes with no authentication at all."""

from __future__ import annotations

from functools import cached_property
from typing import Literal
from urllib.parse import urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from fastapi import HTTPException, Request

from airflow_sky.compat import conf

HEADER = "X-Airflow-Sky"


class Viewer:
    """A logged-in user, and what Airflow lets them see and do."""

    def __init__(self, user: BaseUser) -> None:
        self._user = user
        self._answers: dict[tuple[str, str, DagAccessEntity], bool] = {}

    @property
    def name(self) -> str:
        return str(self._user.get_name())

    def sees_tasks(self, dag_id: str) -> bool:
        return dag_id in self._dags and self._may(dag_id, "GET", DagAccessEntity.TASK_INSTANCE)

    def sees_logs(self, dag_id: str) -> bool:
        return self._may(dag_id, "GET", DagAccessEntity.TASK_LOGS)

    def sees_xcoms(self, dag_id: str) -> bool:
        return self._may(dag_id, "GET", DagAccessEntity.XCOM)

    def edits(self, dag_id: str) -> bool:
        """Return whether the user may change the DAG's task instances. The right to pause it is not enough."""
        return self.sees_tasks(dag_id) and self._may(dag_id, "PUT", DagAccessEntity.TASK_INSTANCE)

    @cached_property
    def _dags(self) -> set[str]:
        return get_auth_manager().get_authorized_dag_ids(user=self._user)

    def _may(self, dag_id: str, method: Literal["GET", "PUT"], entity: DagAccessEntity) -> bool:
        """Return whether the user has a permission on a DAG.

        Airflow's own check is asked, since what it needs besides a DAG's id differs between versions.
        """
        question = dag_id, method, entity
        if question not in self._answers:
            request = Request({"type": "http", "path_params": {"dag_id": dag_id}, "query_string": b""})
            try:
                requires_access_dag(method, entity)(request, self._user)
                self._answers[question] = True
            except HTTPException:
                self._answers[question] = False
        return self._answers[question]


async def logged_in(user: GetUserDep) -> Viewer:
    """Return the viewer.

    As a dependency of a route, it refuses anyone who is not logged in. Airflow 3.1's FastAPI needs it to be a function.
    """
    return Viewer(user)


def from_our_page(request: Request) -> None:
    """Refuse a request that another site has made a browser send.

    Such a site cannot add a header, unless Airflow's CORS settings let it. So where it came from is checked too.
    """
    origin = request.headers.get("Origin")
    ours = {request.headers.get("Host"), urlsplit(conf.get("api", "base_url", fallback="") or "").netloc} - {""}
    fetch_site = request.headers.get("Sec-Fetch-Site")  # a browser sends it only over HTTPS and to localhost
    same = fetch_site == "same-origin" if fetch_site else origin is None or urlsplit(origin).netloc in ours
    if not same or HEADER not in request.headers:
        raise HTTPException(403, "A cancel has to come from Airflow's own page.")
