"""Machines as SkyPilot describes them, and the prices that a connection gives for them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_sky.errors import SkyConfigError

_CPU = "CPU"  # in `prices`, a node that has no accelerators
# As asked for, "2x[H100:8][Spot]", or as launched, "2x[spot](gpus=H100:8, p5.48xlarge, ...)".
_ASKED = re.compile(r"(\d+)x\[([\w.-]+):([\d.]+)\+?\](?!\()")
_LAUNCHED = re.compile(r"(\d+)x(?:\[\w+\])?\((?:gpus=([\w.-]+):([\d.]+))?")


@dataclass(frozen=True)
class Hardware:
    """A number of nodes, and the accelerators on all of them together."""

    nodes: int
    accelerator: str | None = None
    accelerators: float = 0.0

    @classmethod
    def parse(cls, text: str | None) -> Hardware | None:
        """Read SkyPilot's description. None if there is none, or if it lists several candidates."""
        if not (found := _ASKED.match(text or "") or _LAUNCHED.match(text or "")):
            return None
        nodes = int(found[1])
        return cls(nodes) if found[2] in (None, _CPU) else cls(nodes, found[2], nodes * float(found[3]))

    def share_of(self, machine: Hardware) -> float:
        """Return how much of a machine is held by a job that asks for this. Without accelerators, it is whole nodes."""
        by_accelerators = self.accelerators and machine.accelerators
        return min(1.0, self.accelerators / machine.accelerators if by_accelerators else self.nodes / machine.nodes)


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

    def hourly(self, hardware: Hardware | None) -> float | None:
        """Return the dollars for an hour of all that hardware, if they are known."""
        if hardware is None or (price := self._table.get((hardware.accelerator or _CPU).upper())) is None:
            return None
        return price * (hardware.accelerators or hardware.nodes)


def _is_price(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf
