"""Opens a task's store from the loop that watches its job, which may not call Airflow itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from airflow_sky.jobs.background import BlockingCaller
from airflow_sky.remote.transfer import Transfer
from airflow_sky.store.access import StoreAccess
from airflow_sky.store.outputs import place_of


class WatchedStore(NamedTuple):
    """A store's URL, with the task's credentials and its way to call Airflow."""

    url: str | None
    credentials: Mapping[str, str]
    ask: BlockingCaller

    async def open(self) -> Transfer:
        """Return the store's calls. They block, and a failed one is not repeated."""
        store = place_of(self.url)
        return await self.ask(lambda: StoreAccess(store, self.credentials).transfer(store))
