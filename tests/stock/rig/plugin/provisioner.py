"""SkyPilot's provisioner interface, over the rig's cloud. With no `get_command_runners` here, SkyPilot uses SSH."""

from pathlib import Path
from xmlrpc.client import ServerProxy

from sky import provision
from sky.provision import common
from sky.utils.status_lib import ClusterStatus

from .cloud import NAME
from .layout import CLOUD_URL, USER

# These are pasted into a shell on the node, which has the variables.
_RAY_OPTIONS = {
    "min-worker-port": "$RIG_FIRST_WORKER_PORT",
    "max-worker-port": "$RIG_LAST_WORKER_PORT",
    "dashboard-agent-grpc-port": "$RIG_AGENT_GRPC_PORT",
    "object-store-memory": 100_000_000,
    "num-cpus": 8,
}


def _cloud():
    return ServerProxy(CLOUD_URL)


def template(*args, **kwargs):
    return provision.TemplateSpec(str(Path(__file__).with_name("cluster.yaml.j2")))


def bootstrap_instances(region, cluster_name_on_cloud, config):
    return config


def run_instances(region, cluster_name, cluster_name_on_cloud, config):
    resumed, created = _cloud().run(cluster_name_on_cloud, config.count, config.node_config["public_key"])
    head = _cloud().nodes(cluster_name_on_cloud)[0]["name"]
    return common.ProvisionRecord(NAME, region, None, cluster_name_on_cloud, head, resumed, created)


def wait_instances(*args, **kwargs):
    """Do nothing: SkyPilot goes on to wait for SSH."""


def cleanup_ports(*args, **kwargs):
    """Do nothing: there is no firewall."""


cleanup_custom_multi_network = open_ports = cleanup_ports


def query_instances(cluster_name, cluster_name_on_cloud, *args, **kwargs):
    nodes = _cloud().nodes(cluster_name_on_cloud)
    return {node["name"]: (ClusterStatus.UP if node["running"] else ClusterStatus.STOPPED, None) for node in nodes}


def get_cluster_info(region, cluster_name_on_cloud, provider_config=None):
    nodes = [node for node in _cloud().nodes(cluster_name_on_cloud) if node["running"]]
    instances = {
        node["name"]: [common.InstanceInfo(node["name"], node["address"], node["address"], {})] for node in nodes
    }
    head = next((node["name"] for node in nodes if node["head"]), None)
    return common.ClusterInfo(
        instances, head, NAME, provider_config, ssh_user=USER, custom_ray_options={**_RAY_OPTIONS}
    )


def stop_instances(cluster_name_on_cloud, provider_config=None, worker_only=False):
    _cloud().stop(cluster_name_on_cloud, worker_only)


def terminate_instances(cluster_name_on_cloud, provider_config=None, worker_only=False):
    _cloud().terminate(cluster_name_on_cloud, worker_only)
