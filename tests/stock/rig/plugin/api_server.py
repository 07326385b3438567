"""Starts SkyPilot's API server, with request workers that are forked from one process that has imported SkyPilot."""

import multiprocessing
import runpy
from multiprocessing import forkserver

_PRELOADED = ["sky", "sky.core", "sky.jobs.server.core", "sky.server.requests.executor", "sky_rig.forked"]

if __name__ == "__main__":
    forkserver.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()

    import sky.server.requests.executor  # noqa: F401  It sets the start method, so it comes first.

    multiprocessing.set_start_method("forkserver", force=True)
    runpy.run_module("sky.server.server", run_name="__main__")
