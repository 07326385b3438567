"""What the stock rig also replaces in SkyPilot: the cloud. Importing this module makes the changes."""

import fcntl
import os

from sky import authentication, check, provision, skypilot_config
from sky.adaptors import vastdata
from sky.backends import backend_utils
from sky.provision import instance_setup
from sky.setup_files import dependencies
from sky.skylet import constants
from sky.utils import yaml_utils

from . import cloud, layout, provisioner
from .one_machine import replace, returns, wrap


def _add_public_key(cloud, path):
    """Do as SkyPilot does for most clouds. It refuses one that it does not know."""
    yaml_utils.dump_yaml(path, authentication.configure_ssh_info(yaml_utils.read_yaml(path)))


@wrap(skypilot_config, "get_nested")
def _allow_our_clouds(original, keys, *args, **kwargs):
    if tuple(keys) == ("allowed_clouds",):  # The config file is read before our cloud exists.
        return [repr(cloud.Rig()), vastdata.NAME]
    return original(keys, *args, **kwargs)


provision.register_provisioner(cloud.NAME, provisioner, template_override=provisioner.template)
dependencies.extras_require[cloud.NAME] = []
replace(constants, ALL_CLOUDS=(*constants.ALL_CLOUDS, cloud.NAME))
replace(backend_utils, _add_auth_to_cluster_config=_add_public_key)
replace(check, get_cloud_credential_file_mounts=returns(vastdata.get_credential_file_mounts()))


# Nodes share a network, so each has its own ports.


@wrap(instance_setup, "start_ray_on_worker_nodes")
def _join_the_heads_port(original, *args, cluster_info, **kwargs):
    number = int(cluster_info.get_head_instance().internal_ip.rpartition(".")[2])
    kwargs["ray_port"] = layout.ports(number)["SKYPILOT_RAY_PORT"]
    return original(*args, cluster_info=cluster_info, **kwargs)


if "RIG_SKYLET_PORT" in os.environ:
    replace(constants, SKYLET_GRPC_PORT=int(os.environ["RIG_SKYLET_PORT"]))


# Nodes share the CPUs too. A raylet aborts if its agent takes 15 s to load, as it does when many start at once.


def _one_at_a_time(original, *args, **kwargs):
    lock = os.open(layout.SHARED, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return original(*args, **kwargs)
    finally:
        os.close(lock)


wrap(instance_setup, "start_ray_on_head_node")(_one_at_a_time)
wrap(instance_setup, "start_ray_on_worker_nodes")(_one_at_a_time)
