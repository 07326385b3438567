"""Every part of SkyPilot that the rig replaces. Importing this module makes the changes."""

import os

import filelock
from sky import authentication, check, provision, skypilot_config
from sky.adaptors import vastdata
from sky.backends import backend_utils, wheel_utils
from sky.provision import instance_setup
from sky.server import common as server_common
from sky.setup_files import dependencies
from sky.skylet import constants
from sky.utils import controller_utils, lock_events, subprocess_utils, yaml_utils
from sky_sandbox.after_import import after

from . import cloud, layout, provisioner


def _set(owner, **values):
    for name, value in values.items():
        getattr(owner, name)  # Fails if SkyPilot has renamed it.
        setattr(owner, name, value)


def _wrap(owner, name):
    """Replace a function or method with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _returns(value):
    return lambda *args, **kwargs: value


# The cloud.


def _add_public_key(cloud, path):
    """Do as SkyPilot does for most clouds. It refuses one that it does not know."""
    yaml_utils.dump_yaml(path, authentication.configure_ssh_info(yaml_utils.read_yaml(path)))


provision.register_provisioner(cloud.NAME, provisioner, template_override=provisioner.template)
dependencies.extras_require[cloud.NAME] = []
_set(constants, ALL_CLOUDS=(*constants.ALL_CLOUDS, cloud.NAME))
_set(backend_utils, _add_auth_to_cluster_config=_add_public_key)


# Nodes share a network, so each has its own ports.


@_wrap(instance_setup, "start_ray_on_worker_nodes")
def _join_the_heads_port(original, *args, cluster_info, **kwargs):
    number = int(cluster_info.get_head_instance().internal_ip.rpartition(".")[2])
    kwargs["ray_port"] = layout.ports(number)["SKYPILOT_RAY_PORT"]
    return original(*args, cluster_info=cluster_info, **kwargs)


if "RIG_SKYLET_PORT" in os.environ:
    _set(constants, SKYLET_GRPC_PORT=int(os.environ["RIG_SKYLET_PORT"]))


# There is no internet, and SkyPilot is on the nodes already.


async def _connected():
    """Pass the check for a network."""


@_wrap(skypilot_config, "get_nested")
def _allow_our_clouds(original, keys, *args, **kwargs):
    if tuple(keys) == ("allowed_clouds",):  # The config file is read before our cloud exists.
        return [repr(cloud.Rig()), vastdata.NAME]
    return original(keys, *args, **kwargs)


_set(backend_utils, check_network_connection=_returns(None), async_check_network_connection=_connected)
_set(check, get_cloud_credential_file_mounts=_returns(vastdata.get_credential_file_mounts()))
_set(wheel_utils, build_sky_wheel=_returns((layout.LIB, "rig")))
after("sky.server.version_check")(lambda module: _set(module, get_latest_versions=_returns(None)))


# Sized for one small machine, with request workers that are forked.

_set(server_common, API_SERVER_CMD=f"-m {layout.PACKAGE}.api_server", WAIT_APISERVER_START_TIMEOUT_SEC=300)
_set(controller_utils, get_number_of_jobs_controllers=_returns(1), _get_number_of_services=_returns(4))
if "IS_SKYPILOT_SERVER" in os.environ:  # It would start an interpreter beside each `ssh`, in case the server dies.
    _set(subprocess_utils, kill_process_daemon=_returns(None))


@after("sky.server.config")
def _size_workers(config):
    _set(config, _max_long_worker_parallism=_returns(8), _max_short_worker_parallism=_returns(12))
    _set(config, _min_avail_mem_gb=_returns(float("-inf")))


@_wrap(lock_events.FileLockEvent, "acquire")
def _acquire_after_a_fork(original, event):
    """Make the lock anew in each process. One is made at import, and filelock refuses an inherited one."""
    if getattr(event, "made_in", None) != os.getpid():
        event.made_in, event._lock = os.getpid(), filelock.FileLock(event._lockfile, event._lock.timeout)
    return original(event)
