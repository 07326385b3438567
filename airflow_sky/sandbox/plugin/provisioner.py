"""SkyPilot's provisioner interface, over nodes. SkyPilot calls these functions by name."""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from sky import exceptions, provision, sky_logging
from sky.provision import common
from sky.skylet import constants
from sky.utils import resources_utils, status_lib

from . import conditions
from .cloud import NAME
from .layout import NODE_VAR, Layout
from .nodes import Node
from .runner import NodeRunner

_log = sky_logging.init_logger(f"sky.provision.{NAME}")


def template(*args: Any, **kwargs: Any) -> Any:
    """Return the template of a cluster's configuration."""
    return provision.TemplateSpec(str(Path(__file__).with_name("cluster.yaml.j2")))


def bootstrap_instances(region: str, cluster_name_on_cloud: str, config: Any) -> Any:
    return config


def run_instances(region: str, cluster_name: str, cluster_name_on_cloud: str, config: Any) -> Any:
    """Create or restart a cluster's nodes, unless they are running."""
    node = Node(Layout.current(), cluster_name_on_cloud)
    ids = _instance_ids(node.name, config.count)
    resumed = ids if node.is_stopped else []
    created = [] if resumed or node.address else ids
    if resumed or created:
        _wait_for_machines(node.layout, cluster_name, config.node_config["accelerators"])
        # The skylet reads this description to stop its own cluster when it is idle.
        description = {"cluster_name": node.name, "max_workers": 0, "provider": config.provider_config}
        files = {
            ".sky/python_path": sys.executable,
            ".sky/skylet_version": constants.SKYLET_VERSION,
            ".sky/sky_ray.yml": json.dumps(description),
            "skypilot-runtime/bin/activate": "",
        }
        node.boot(cluster_name, files, config.count, resources_utils.port_ranges_to_set(config.node_config["ports"]))
    runtime = common.ProvisionRuntimeMetadata(has_ray=False, ssh_available=False, runtime_setup_done=True)
    return common.ProvisionRecord(NAME, region, None, node.name, node.name, resumed, created, runtime)


def _wait_for_machines(layout: Layout, cluster: str, accelerators: list[str]) -> None:
    """Fail or wait as ``set`` has asked. Nothing is made before the wait, so a cancel leaves nothing behind."""
    now = conditions.load(layout)
    if lacking := now.lacking(accelerators):
        reason = f"The sandbox is out of stock of {', '.join(lacking)}, which {cluster} needs."
        _log.warning(reason)  # SkyPilot's own error does not repeat it.
        raise exceptions.ResourcesUnavailableError(reason)
    if now.provision_delay:
        _log.info(f"The sandbox will provide {cluster} in {now.provision_delay:g} s.")
    time.sleep(now.provision_delay)


def _instance_ids(name: str, count: int) -> list[str]:
    return [name, *(f"{name}-worker{index}" for index in range(1, count))]


def wait_instances(*args: Any, **kwargs: Any) -> None:
    """Do nothing, since a node is ready when ``run_instances`` returns."""


def open_ports(*args: Any, **kwargs: Any) -> None:
    """Do nothing, since there is no firewall."""


def cleanup_ports(*args: Any, **kwargs: Any) -> None:
    """Do nothing, since there is no firewall."""


def cleanup_custom_multi_network(*args: Any, **kwargs: Any) -> None:
    """Do nothing, since there is no network."""


def query_instances(cluster_name: str, cluster_name_on_cloud: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
    node = Node(Layout.current(), cluster_name_on_cloud)
    ids = _instance_ids(node.name, len(node.ips))
    if node.is_stopped:
        return dict.fromkeys(ids, (status_lib.ClusterStatus.STOPPED, None))
    return dict.fromkeys(ids, (status_lib.ClusterStatus.UP, None)) if node.address else {}


def get_cluster_info(region: str, cluster_name_on_cloud: str, provider_config: Any = None) -> Any:
    ips = Node(Layout.current(), cluster_name_on_cloud).ips
    ids = _instance_ids(cluster_name_on_cloud, len(ips))
    instances = {name: [common.InstanceInfo(name, ip, ip, {})] for name, ip in zip(ids, ips, strict=True)}
    return common.ClusterInfo(instances, ids[0], NAME, provider_config)


def get_command_runners(cluster_info: Any, **credentials: Any) -> list[NodeRunner]:
    return [NodeRunner(cluster_info.head_instance_id, index) for index in range(len(cluster_info.instances))]


def stop_instances(cluster_name_on_cloud: str, provider_config: Any = None, worker_only: bool = False) -> None:
    if not worker_only:
        Node(Layout.current(), cluster_name_on_cloud).stop()
        _exit_if_on(cluster_name_on_cloud)


def terminate_instances(cluster_name_on_cloud: str, provider_config: Any = None, worker_only: bool = False) -> None:
    if not worker_only:
        Node(Layout.current(), cluster_name_on_cloud).destroy()
        _exit_if_on(cluster_name_on_cloud)


def _exit_if_on(name: str) -> None:
    """Exit if this process runs on the node.

    With autostop, the caller is the node's own skylet, and the last process left on it.
    """
    if os.environ.get(NODE_VAR) == name:
        os._exit(0)
