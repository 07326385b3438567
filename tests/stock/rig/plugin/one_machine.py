"""What both rigs replace in SkyPilot, so that it runs on one small machine with no network. Importing it does so."""

import os

import filelock
from sky.backends import backend_utils, wheel_utils
from sky.provision import instance_setup
from sky.server import common as server_common
from sky.utils import controller_utils, lock_events, subprocess_utils
from sky_sandbox.after_import import after

from . import layout


def replace(owner, **values):
    for name, value in values.items():
        getattr(owner, name)  # Fails if SkyPilot has renamed it.
        setattr(owner, name, value)


def wrap(owner, name):
    """Replace a function or method with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def returns(value):
    return lambda *args, **kwargs: value


# There is no internet, and SkyPilot is on the nodes already.


async def _connected():
    """Pass the check for a network."""


replace(backend_utils, check_network_connection=returns(None), async_check_network_connection=_connected)
replace(wheel_utils, build_sky_wheel=returns((layout.LIB, "rig")))
after("sky.server.version_check")(lambda module: replace(module, get_latest_versions=returns(None)))


# Sized for one small machine, with request workers that are forked.

replace(server_common, API_SERVER_CMD=f"-m {layout.PACKAGE}.api_server", WAIT_APISERVER_START_TIMEOUT_SEC=300)
replace(controller_utils, get_number_of_jobs_controllers=returns(1), _get_number_of_services=returns(4))
if "IS_SKYPILOT_SERVER" in os.environ:  # It would start an interpreter beside each `ssh`, in case the server dies.
    replace(subprocess_utils, kill_process_daemon=returns(None))


@wrap(instance_setup, "ray_head_start_command")
def _without_a_dashboard(original, custom_resource, custom_ray_options):
    """SkyPilot does not use Ray's dashboard, whose ten processes take a third of a node's start."""
    return original(custom_resource, {**(custom_ray_options or {}), "include-dashboard": "false"})


@after("sky.server.config")
def _size_workers(config):
    replace(config, _max_long_worker_parallism=returns(8), _max_short_worker_parallism=returns(12))
    replace(config, _min_avail_mem_gb=returns(float("-inf")))


@wrap(lock_events.FileLockEvent, "acquire")
def _acquire_after_a_fork(original, event):
    """Make the lock anew in each process. One is made at import, and filelock refuses an inherited one."""
    if getattr(event, "made_in", None) != os.getpid():
        event.made_in, event._lock = os.getpid(), filelock.FileLock(event._lockfile, event._lock.timeout)
    return original(event)
