"""A node: a folder that serves as a machine's home, and whatever runs in it.

A cluster's head has the skylet. Its workers have their folders inside the head's, and their processes carry the
head's `NODE_VAR`, so whatever stops or destroys one node does so to all.
"""

from __future__ import annotations

import contextlib
import os
import random
import shlex
import shutil
import sys
import time
import uuid
import venv
from collections.abc import Collection
from pathlib import Path

from . import processes
from .layout import HOST, NODE_VAR, PACKAGE, PIP_FOLDER, Layout, base_environment, write_private

_BOOT_SECONDS = 300


def skylet_address(layout: Layout, home: Path) -> str | None:
    """Return where the skylet of this home listens, if it is running."""
    try:
        pid, port = (int((home / ".sky" / name).read_text()) for name in ("skylet_pid", "skylet_port"))
    except (OSError, ValueError):
        return None
    return f"{HOST}:{port}" if processes.is_ours(layout, pid) else None


def every(layout: Layout) -> list[Node]:
    """List the head of each cluster."""
    return [Node(layout, path.parent.name) for path in sorted(layout.nodes.glob("*/cluster"))]


def _new_ips(layout: Layout, count: int) -> list[str]:
    """Choose loopback addresses for a cluster's nodes, in a block that no other cluster has if one is left."""
    blocks = {f"127.0.{number}" for number in range(2, 255)}
    block = random.choice(list(blocks - {head.ips[0].rpartition(".")[0] for head in every(layout)} or blocks))
    return [f"{block}.{10 + index}" for index in range(count)]  # Of one length, since SkyPilot sorts them as text.


class Node:
    """One node of a cluster.

    ``name`` is the cluster's name on the cloud, which SkyPilot makes from its name and its user. The head is 0.
    """

    def __init__(self, layout: Layout, name: str, index: int = 0) -> None:
        self.layout = layout
        self.name = name
        self.index = index
        self.role = f"worker{index}" if index else "head"
        self.folder = layout.nodes / name
        self.disk = self.folder / self.role if index else self.folder
        self.home = self.disk / "home"
        self.tmp = self.disk / "tmp"
        self._stopped = self.folder / "stopped"

    def sibling(self, index: int) -> Node:
        return Node(self.layout, self.name, index)

    @property
    def ips(self) -> list[str]:
        """The address of each of the cluster's nodes."""
        try:
            return (self.folder / "ips").read_text().split()
        except OSError:
            return [HOST]

    @property
    def cluster(self) -> str:
        """The cluster's name as its user knows it."""
        try:
            return (self.folder / "cluster").read_text()
        except OSError:
            return self.name

    @property
    def address(self) -> str | None:
        """Where the cluster's skylet listens, if the cluster is running."""
        return skylet_address(self.layout, self.sibling(0).home)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.exists()

    def environment(self) -> dict[str, str]:
        """Return the environment variables of a process on this node."""
        return base_environment(self.layout, self.home, self.tmp, os.environ["PATH"]) | {NODE_VAR: self.name}

    def boot(self, cluster: str, files: dict[str, str], count: int = 1, ports: Collection[int] = ()) -> None:
        """Start a head and its workers, on their old disks if they were stopped.

        ``files`` go into the head's home. A replica has ``ports``, and then an address of its own to open them on.
        """
        resuming = self.is_stopped
        try:
            if not resuming:
                self._create_disks(cluster, count, ports)
            self._start_skylet(cluster, files)
        except BaseException:  # Also a cancel. SkyPilot would not know that a half-started cluster needs ending.
            (self.stop if resuming else self.destroy)()
            raise

    def _create_disks(self, cluster: str, count: int, ports: Collection[int]) -> None:
        self.destroy()
        for node in map(self.sibling, range(count)):
            for folder in (node.tmp, *(node.home / name for name in (".sky/sky_app", "sky_workdir", "sky_logs"))):
                folder.mkdir(parents=True)
            node._create_python()
        ips = _new_ips(self.layout, count) if count > 1 or ports else [HOST]
        write_private(self.folder / "ips", "\n".join(ips))
        for index, ip in enumerate(ips if ports else ()):
            self.sibling(index)._listen_on(ip, ports)
        (self.folder / "cluster").write_text(cluster)

    def _start_skylet(self, cluster: str, files: dict[str, str]) -> None:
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
        """End the cluster's processes, and keep its disks."""
        if self.folder.exists():
            self._stopped.touch()
        self._end_processes()

    def destroy(self) -> None:
        """End the cluster's processes, and delete its disks."""
        self._end_processes()
        # Moved first, so that the name is free at once even if something in the folder cannot be removed.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.folder.rename(self.layout.tmp / f"gone-{uuid.uuid4().hex}"), ignore_errors=True)

    def _end_processes(self) -> None:
        if self.folder.exists():
            processes.end(lambda: processes.find(self.layout, self.name))

    def _listen_on(self, ip: str, ports: Collection[int]) -> None:
        """Have any Python server that listens on all addresses, at one of these ports, listen on ``ip`` instead."""
        (folder := self.disk / "python").mkdir()
        shutil.copy(Path(__file__).with_name("own_address.py"), folder / "sitecustomize.py")
        (folder / "address").write_text(" ".join([ip, *map(str, ports)]))
        with (self.home / ".bashrc").open("a") as bashrc:
            bashrc.write(f"export PYTHONPATH={shlex.quote(str(folder))}\n")

    def _create_python(self) -> None:
        """Give jobs an empty Python of the node's own, and uv, where SkyPilot keeps them on a real machine."""
        root = self.home / "sky-user-env"
        venv.create(root, symlinks=True)
        # Borrowing one shared pip takes no time; installing one would take seconds for each node.
        (next(root.glob("lib/python*/site-packages")) / "pip.pth").write_text(f"{sys.prefix}/{PIP_FOLDER}\n")
        for name in ("pip", "pip3"):
            (root / "bin" / name).write_text(f'#!/bin/sh\nexec {root}/bin/python -m pip "$@"\n')
            (root / "bin" / name).chmod(0o755)
        (self.home / ".local/bin").mkdir(parents=True)
        (self.home / ".local/bin/uv").symlink_to(f"{sys.prefix}/bin/uv")
        (self.home / ".bashrc").write_text(f"source {root}/bin/activate\n")
