"""Where the cost of jobs is read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_sky.client.rest import RestClient
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.cost.hardware import Prices


@dataclass(frozen=True)
class Meter:
    """An API server's cost report and catalogue, with the connection's own prices. A skylet has none of those."""

    client: RestClient
    jobs: JobBackend  # whose cost is meant
    given_prices: Any = None  # the connection's extra `prices`. Only what needs a price fails for a mistake in it.

    @property
    def prices(self) -> Prices:
        return Prices(self.given_prices)
