"""A node: a folder that serves as a machine's home, a skylet, and whatever that skylet runs."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
import uuid
import venv
from pathlib import Path

from . import processes
from .layout import HOST, NODE_VAR, PACKAGE, PIP_FOLDER, Layout, base_environment

_BOOT_SECONDS = 300


def skylet_address(layout: Layout, home: Path) -> str | None:
    """Where the skylet of this home listens, if it is running."""
    try:
        pid, port = (int((home / ".sky" / name).read_text()) for name in ("skylet_pid", "skylet_port"))
    except (OSError, ValueError):
        return None
    return f"{HOST}:{port}" if processes.is_ours(layout, pid) else None


def every(layout: Layout) -> list[Node]:
    return [Node(layout, path.parent.name) for path in sorted(layout.nodes.glob("*/cluster"))]


class Node:
    """``name`` is the cluster's name on the cloud, which SkyPilot makes from its name and its user."""

    def __init__(self, layout: Layout, name: str) -> None:
        self.layout = layout
        self.name = name
        self.folder = layout.nodes / name
        self.home = self.folder / "home"
        self.tmp = self.folder / "tmp"
        self._stopped = self.folder / "stopped"

    @property
    def cluster(self) -> str:
        try:
            return (self.folder / "cluster").read_text()
        except OSError:
            return self.name

    @property
    def address(self) -> str | None:
        return skylet_address(self.layout, self.home)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.exists()

    def environment(self) -> dict[str, str]:
        return base_environment(self.layout, self.home, self.tmp, os.environ["PATH"]) | {NODE_VAR: self.name}

    def boot(self, cluster: str, files: dict[str, str]) -> None:
        """Start the node, on the disk that it had if it was stopped. ``files`` are written into its home."""
        if not self.is_stopped:
            self.destroy()
            for folder in (self.tmp, *(self.home / name for name in (".sky/sky_app", "sky_workdir", "sky_logs"))):
                folder.mkdir(parents=True)
            (self.folder / "cluster").write_text(cluster)
            self._create_python()
        for name, text in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_text(text)
        log = self.home / ".sky/skylet.log"
        pid = processes.detach([sys.executable, "-m", f"{PACKAGE}.skylet"], self.environment(), self.home, log)
        deadline = time.monotonic() + _BOOT_SECONDS
        while not self.address:
            if not processes.is_running(pid) or time.monotonic() > deadline:
                raise RuntimeError(f"The skylet of {cluster} did not start: {log.read_text()[-2000:]}")
            time.sleep(0.05)
        self._stopped.unlink(missing_ok=True)

    def stop(self) -> None:
        if self.folder.exists():
            self._stopped.touch()
        self._end_processes()

    def destroy(self) -> None:
        self._end_processes()
        # Moved first, so that the name is free at once even if something in the folder cannot be removed.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.folder.rename(self.layout.tmp / f"gone-{uuid.uuid4().hex}"), ignore_errors=True)

    def _end_processes(self) -> None:
        if self.folder.exists():
            processes.end(lambda: processes.find(self.layout, self.name))

    def _create_python(self) -> None:
        """Give jobs an empty Python of the node's own, where SkyPilot keeps one on a real machine."""
        root = self.home / "sky-user-env"
        venv.create(root, symlinks=True)
        # Borrowing one shared pip takes no time; installing one would take seconds for each node.
        (next(root.glob("lib/python*/site-packages")) / "pip.pth").write_text(f"{sys.prefix}/{PIP_FOLDER}\n")
        for name in ("pip", "pip3"):
            (root / "bin" / name).write_text(f'#!/bin/sh\nexec {root}/bin/python -m pip "$@"\n')
            (root / "bin" / name).chmod(0o755)
        (self.home / ".bashrc").write_text(f"source {root}/bin/activate\n")
