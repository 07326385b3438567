"""Where the cost of jobs is read, and the prices that a connection gives for machines."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyConfigError
from airflow_sky.jobs.backends.base import JobBackend
from airflow_sky.jobs.backends.hardware import CPU, Hardware


@dataclass(frozen=True)
class Meter:
    """An API server's cost report and catalogue, with the connection's own prices. A skylet has none of those."""

    client: RestClient
    jobs: JobBackend  # whose cost is meant
    given_prices: Any = None  # the connection's extra `prices`. Only what needs a price fails for a mistake in it.

    @property
    def prices(self) -> Prices:
        return Prices(self.given_prices)


def dearest(resources: str | None, hourly: Callable[[Hardware], float | None]) -> float | None:
    """Return the price of the costliest candidate in a description, if each has one."""
    prices = list(map(hourly, Hardware.candidates(resources)))
    return None if None in prices else max((it or 0.0 for it in prices), default=None)


class Prices:
    """The connection's extra ``prices``: dollars for an hour of one accelerator, by its name."""

    def __init__(self, given: Any = None) -> None:
        try:
            table = json.loads(given) if isinstance(given, str) else {} if given is None else given
        except ValueError:
            table = None
        if not isinstance(table, Mapping) or not all(map(_is_price, table.values())):
            raise SkyConfigError(
                "The connection's `prices` must give dollars for an hour of each accelerator, as in "
                '{"H100": 2.5, "CPU": 0.1}.'
            )
        self._table = {str(name).strip().upper(): float(price) for name, price in table.items()}

    def hourly(self, hardware: Hardware) -> float | None:
        """Return the dollars for an hour of all that hardware, if they are known."""
        if (price := self._table.get((hardware.accelerator or CPU).upper())) is None:
            return None
        return price * (hardware.accelerators or hardware.nodes)


def _is_price(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
