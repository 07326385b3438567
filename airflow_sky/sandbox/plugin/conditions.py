"""How hard the cloud is: what ``Sandbox.set`` writes, and the provisioner reads each time a machine is asked for."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable

from .layout import Layout, write_private


@dataclasses.dataclass(frozen=True)
class Conditions:
    """How long new machines take, and which accelerators are out of stock."""

    provision_delay: float = 0
    out_of_stock: tuple[str, ...] = ()

    def lacking(self, accelerators: Iterable[str]) -> list[str]:
        """Pick out the accelerators that are out of stock."""
        gone = {name.lower() for name in self.out_of_stock}
        return [name for name in accelerators if name.lower() in gone]


def load(layout: Layout) -> Conditions:
    try:
        stored = json.loads(layout.conditions.read_text())
    except FileNotFoundError:
        return Conditions()
    return Conditions(stored["provision_delay"], tuple(stored["out_of_stock"]))


def save(layout: Layout, conditions: Conditions) -> None:
    write_private(layout.conditions, json.dumps(dataclasses.asdict(conditions)))
