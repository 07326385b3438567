"""Reads the records of pools or services. The triggers of an event loop do that with one request for all."""

from __future__ import annotations

import contextlib
from functools import partial

from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.serve import Kind
from airflow_sky.jobs.polling.poller import Notes, Poller
from airflow_sky.jobs.polling.schedule import FixedSchedule, PollSchedule
from airflow_sky.jobs.polling.shared import Sharing, for_a_poller
from airflow_sky.jobs.polling.subscription import Subscription


class Records:
    """The pools, or the services, of an API server."""

    def __init__(self, client: RestClient, kind: Kind, poller: Poller[str, Row] | None = None) -> None:
        self.client, self.kind = client, kind
        self._polls = poller and Subscription(poller, client.log)

    async def read(self, name: str) -> Row | None:
        found = await (self._polls.read([name]) if self._polls else self.client.serve_status(self.kind, [name]))
        return found.get(name)

    def schedule(self, name: str, interval: float) -> PollSchedule:
        """Return the cheapest way to wait between two calls of `read`."""
        return self._polls.schedule([name], interval) if self._polls else FixedSchedule(interval)

    def shared(self) -> contextlib.AbstractAsyncContextManager[Records]:
        """Give the same records through the connections that this event loop already has open."""
        return Sharing(
            self.client, self.kind, self._new_poller, lambda client, poller, _: Records(client, self.kind, poller)
        )

    def _new_poller(self, client: RestClient) -> Poller[str, Row]:
        return Poller(partial(for_a_poller(client, notes := Notes()).serve_status, self.kind), notes)
