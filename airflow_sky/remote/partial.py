"""Saves what there is of a failed job's outputs, apart from where outputs go, and within limits."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Callable, Mapping

from .made import Made
from .store_urls import StoreUrl, of_node
from .transfer import File, Manifest, Transfer, TransferError

MOST_BYTES, MOST_SECONDS = 10**9, 60  # on each node


def save_partial(
    transfer: Transfer, folder: StoreUrl, paths: Mapping[str, Path], node: int, since: float, say: Callable[[str], None]
) -> None:
    """Upload the outputs' files, the smallest first. ``since`` is when the program started."""
    give_up_at = time.monotonic() + MOST_SECONDS

    def hold() -> None:
        if time.monotonic() > give_up_at:
            raise TransferError("the time is up", may_pass=True)

    made = {name: Made(path, since) for name, path in paths.items() if path.is_file() or path.is_dir()}
    files = sorted((size, name, file) for name, it in made.items() for file, size in it.sizes().items())
    chosen: dict[str, list[tuple[int, str]]] = {}
    room = MOST_BYTES
    for size, name, file in files:
        if (room := room - size) >= 0:
            chosen.setdefault(name, []).append((size, file))
    saved: dict[str, File] = {}
    for name in sorted(chosen, key=lambda it: sum(size for size, _ in chosen[it])):
        place = folder / (of_node(name, node) if node else name)
        if time.monotonic() < give_up_at:
            transfer.remove(place)  # what an earlier start has left
            sent = made[name].send(transfer, place, [file for _, file in reversed(chosen[name])], hold)
            saved.update({f"{name}/{file}": it for file, it in sent["files"].items()})
    limits = f"within {MOST_BYTES // 10**9} GB and {MOST_SECONDS} s"
    more = f" {len(files) - len(saved):,} more could not be saved {limits}." if len(files) > len(saved) else ""
    if files:
        say(f"what there is of the outputs ({Manifest(saved, []).amount}) is at {folder}.{more}")
