"""Reads SkyPilot's descriptions of machines."""

from __future__ import annotations

import re
from dataclasses import dataclass

CPU = "CPU"  # in a description and in `prices`, a node that has no accelerators
# As asked for, "2x[H100:8, H200:8][Spot]", or as launched, "2x[spot](gpus=H100:8, p5.48xlarge, ...)".
_ASKED = re.compile(r"(\d+)x\[((?:[\w.-]+:[\d.]+\+?(?:, )?)+)\](?!\()")
_LAUNCHED = re.compile(r"(\d+)x(?:\[\w+\])?\((?:gpus=([\w.-]+):([\d.]+)|cpus=([\d.]+))?")
_ANY_CPUS = ("1+", "1.0+", "0.5")  # what SkyPilot shows for a job that names none


@dataclass(frozen=True)
class Hardware:
    """A number of nodes, and the accelerators on all of them together, or else the CPUs if those are known."""

    nodes: int
    accelerator: str | None = None
    accelerators: float = 0.0
    cpus: float = 0.0

    @classmethod
    def candidates(cls, text: str | None) -> list[Hardware]:
        """Read each kind of machine in SkyPilot's description."""
        if found := _LAUNCHED.match(text or ""):
            nodes = int(found[1])
            return [cls(nodes, found[2], nodes * float(found[3] or 0), nodes * float(found[4] or 0))]
        if not (found := _ASKED.match(text or "")):
            return []
        nodes = int(found[1])
        return [
            cls(nodes, cpus=0.0 if count in _ANY_CPUS else nodes * float(count.rstrip("+")))
            if name == CPU
            else cls(nodes, name, nodes * float(count.rstrip("+")))
            for name, count in re.findall(r"([\w.-]+):([\d.]+\+?)", found[2])
        ]

    @classmethod
    def parse(cls, text: str | None) -> Hardware | None:
        """Read SkyPilot's description. None if there is none, or if it lists several candidates."""
        return found[0] if len(found := cls.candidates(text)) == 1 else None

    def share_of(self, machine: Hardware) -> float:
        """Return how much of a machine is held by a job that asks for this. One that names nothing has whole nodes."""
        pairs = (self.accelerators, machine.accelerators), (self.cpus, machine.cpus), (self.nodes, machine.nodes)
        return next((min(1.0, asked / whole) for asked, whole in pairs if asked and whole), 1.0)
