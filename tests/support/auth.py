"""Airflow's simple auth manager, with the rights by DAG that FAB and Keycloak have."""

import os

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

SHOWN = os.environ["AIRFLOW_SKY_TEST_DAG"]  # other tests' DAGs have servers that are gone, or other ways to this one


class ByDag(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if details and details.id and (user.username == "outsider" or details.id != SHOWN):
            return False
        if user.username == "restricted" and access_entity in (DagAccessEntity.TASK_LOGS, DagAccessEntity.XCOM):
            return False
        if user.username == "pauser" and method != "GET" and access_entity is not None:
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
