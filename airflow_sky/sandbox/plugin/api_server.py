"""Starts SkyPilot's API server."""

from __future__ import annotations

import multiprocessing
import os
import runpy
import sys

from .layout import HOST, Layout

_LONGEST_SOCKET_FOLDER = 70  # A Unix socket's path has at most 107 bytes, and multiprocessing adds 32.
_PRELOADED = ["sky", "sky.server.requests.executor", "sky.jobs.server.core", "sky.core", "networkx"]


def main() -> None:
    layout = Layout.current()
    # Request workers are forked from one process that has imported SkyPilot, instead of each importing it anew.
    forking = len(os.fsencode(layout.tmp)) <= _LONGEST_SOCKET_FOLDER
    if forking:
        from multiprocessing import forkserver

        forkserver.set_forkserver_preload(_PRELOADED)
        forkserver.ensure_running()

    from sky.server import common
    from sky.server.requests import executor  # noqa: F401  Importing it sets the start method, so it comes first.

    if forking:
        multiprocessing.set_start_method("forkserver", force=True)
    if layout.admin_password.exists():
        os.environ["SKYPILOT_INITIAL_BASIC_AUTH"] = f"admin:{common.crypt_ctx.hash(layout.admin_password.read_text())}"
    # Metrics are off, but the server refuses to start if their port equals its own.
    sys.argv[1:] = ["--host", HOST, "--port", os.environ["SKYPILOT_API_SERVER_LOCAL_PORT"], "--metrics-port", "0"]
    runpy.run_module("sky.server.server", run_name="__main__")


if __name__ == "__main__":
    main()
