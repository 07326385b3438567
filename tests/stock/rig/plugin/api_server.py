"""Starts SkyPilot's API server, with request workers that are forked from one process that has imported SkyPilot."""

import multiprocessing
import os
import runpy
from multiprocessing import forkserver

_PRELOADED = ["sky", "sky.core", "sky.jobs.server.core", "sky.server.requests.executor", "sky_rig.forked"]

if __name__ == "__main__":
    # A server on loopback sets this too late for the fork server. Only a controller's needs it: ours stays as strict as
    # a deployed one.
    if "RIG_SKYLET_PORT" in os.environ:
        os.environ["SKYPILOT_SERVER_ENFORCE_MOUNT_CONTAINMENT"] = "0"
    forkserver.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()

    import sky.server.requests.executor  # noqa: F401  It sets the start method, so it comes first.

    multiprocessing.set_start_method("forkserver", force=True)
    runpy.run_module("sky.server.server", run_name="__main__")
