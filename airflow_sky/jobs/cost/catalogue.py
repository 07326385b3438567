"""Prices from SkyPilot's catalogue, for machines that have none in its cost report or in the connection."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from airflow_sky.client.rest import RestClient
from airflow_sky.errors import SkyError, SkyProtocolError, SkyRequestError, SkyUnavailableError
from airflow_sky.jobs.backends.hardware import Hardware
from airflow_sky.jobs.cost.charges import Charge
from airflow_sky.jobs.cost.meter import Meter, Prices, dearest


class Offer(NamedTuple):
    """One node with accelerators, in one region. Names are in lower case."""

    cloud: str
    instance_type: str
    accelerator: str
    accelerators: float
    price: float
    spot_price: float
    region: str


class Catalogue:
    """The offers of the server's clouds for some accelerators. It lists no machine without any."""

    def __init__(self, prices: Prices, offers: Iterable[Offer] = ()) -> None:
        self._prices, self._offers = prices, [it for it in offers if it.price > 0 and it.accelerators > 0]
        self._found: dict[tuple[str | None, str | None], float | None] = {}

    def hourly(self, hardware: Hardware, resources: str | None = None, infra: str | None = None) -> float | None:
        """Return the connection's price, or else that of the cheapest of the offers that are most like the machine.

        So a GPU in a cloud that has no price for it goes by the server's other clouds.
        """
        if (given := self._prices.hourly(hardware)) is not None:
            return given
        text, (cloud, _, place) = (resources or "").lower(), (infra or "").lower().partition(" (")
        offers = [it for it in self._offers if it.accelerator == (hardware.accelerator or "").lower()]
        likenesses: tuple[Callable[[Offer], bool], ...] = (
            lambda it: it.cloud == cloud,
            lambda it: it.accelerators * hardware.nodes == hardware.accelerators,
            lambda it: f", {it.instance_type}," in text,
            lambda it: place.startswith(it.region),  # it can be a zone
        )
        for is_like in likenesses:
            offers = list(filter(is_like, offers)) or offers
        spot = [it.spot_price / it.accelerators for it in offers if "[spot]" in text and it.spot_price > 0]
        each = min(spot or [it.price / it.accelerators for it in offers], default=None)
        return each and each * hardware.accelerators

    def priced(self, charge: Charge) -> Charge:
        """Give a price to a charge that has none, if there is one."""
        if charge.hourly is not None:
            return charge
        if (key := (charge.resources, charge.infra)) not in self._found:
            self._found[key] = dearest(charge.resources, lambda it: self.hourly(it, *key))
        hourly = self._found[key]
        return charge if hourly is None else replace(charge, hourly=hourly * charge.share, is_estimate=True)


async def read_catalogue(meter: Meter, machines: Iterable[Hardware]) -> Catalogue:
    """Read the offers for those machines that the connection has no price for. A failure is an outage."""
    prices = meter.prices
    if not (names := {it.accelerator for it in machines if it.accelerator and prices.hourly(it) is None}):
        return Catalogue(prices)
    try:
        return Catalogue(prices, await _read_offers(meter.client, names))
    except SkyRequestError as error:  # the server downloads its catalogue
        raise SkyUnavailableError(
            f"SkyPilot's catalogue could not be read for the price of {', '.join(sorted(names))}. The connection's "
            f"extra `prices` can take its place. {error}"
        ) from None


async def catalogue_for(meter: Meter, charges: Iterable[Charge], or_raise: bool = False) -> Catalogue:
    """Read the catalogue for the charges that have no price. Unless ``or_raise``, a failure leaves them without."""
    unpriced = {charge.resources for charge in charges if charge.hourly is None}
    try:
        return await read_catalogue(meter, (it for text in unpriced for it in Hardware.candidates(text)))
    except SkyError as error:
        if or_raise:
            raise
        meter.client.log.warning("Some prices are unknown. %s", error)
        return Catalogue(Prices())


async def _read_offers(client: RestClient, names: Collection[str]) -> list[Offer]:
    clouds = await client.enabled_clouds()
    try:
        return list(map(_offer, await client.offers(names, clouds) if clouds else []))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise SkyProtocolError(f"SkyPilot's catalogue could not be read ({type(error).__name__}).") from None


def _offer(row: list[Any]) -> Offer:
    cloud, instance_type, name, region = (str(row[at]).lower() for at in (0, 1, 2, 9))
    count, price, spot_price = (float(row[at] or 0) for at in (3, 7, 8))  # one that is missing is null or NaN
    return Offer(cloud, instance_type, name, count, price, spot_price, region)
