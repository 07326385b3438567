"""Starts SkyPilot's skylet: on a node, or in the server's home, where it serves the managed job table."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from . import driver
from .layout import NODE_VAR, write_private


def main() -> None:
    state = Path.home() / ".sky"
    (state / "skylet_port").unlink(missing_ok=True)

    from sky.skylet import skylet

    from .internals import start_skylet_on_loopback

    on_node = NODE_VAR in os.environ
    server, port = start_skylet_on_loopback()
    if on_node:
        threading.Thread(target=driver.record_server().serve_forever, args=(60,), daemon=True).start()
    write_private(state / "skylet_pid", str(os.getpid()))
    write_private(state / "skylet_port", str(port))
    if on_node:
        skylet.run_event_loop()
    else:  # The API server already does a controller's periodic work.
        server.wait_for_termination()


if __name__ == "__main__":
    main()
