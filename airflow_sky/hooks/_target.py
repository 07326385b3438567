"""Where a task's job runs, in a form that a trigger can store."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_sky.client.masking import Masker
from airflow_sky.client.retry import Log
from airflow_sky.hooks._rest import SkyHook
from airflow_sky.jobs.managed import ManagedSite
from airflow_sky.jobs.site import Site


@dataclass(frozen=True)
class Target:
    """It names a connection and holds no credentials. It is a stored format, so fields are only ever added."""

    conn_id: str
    user_id: str | None = None
    user_name: str | None = None
    workspace: str | None = None

    def open(self, log: Log, mask: Masker) -> Site:
        """This asks Airflow for the connection, so on an event loop it belongs in a thread."""
        hook = SkyHook(self.conn_id, user_id=self.user_id, user_name=self.user_name, workspace=self.workspace)
        return ManagedSite(hook._client(log, mask))
