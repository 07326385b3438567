"""The rig's paths and ports. They are fixed, since they exist only in its namespaces."""

from pathlib import Path

PACKAGE = "sky_rig"
RIG_VAR = "AIRFLOW_SKY_STOCK_RIG"

ROOT = Path("/run/stock")
VENV = ROOT / "venv"
PYTHON = VENV / "bin/python"
RAY = VENV / "bin/ray"
WHEELS = VENV / "wheels"  # Also holds uv.
LIB = ROOT / "lib"
LOGS = ROOT / "logs"
NODES = ROOT / "nodes"
SERVER_HOME = ROOT / "server"
SHARED = ROOT / "shared"  # Tests and jobs can both write here.
HOLD = SHARED / "hold"  # See `warm_client.wait_if_held`.

USER = "node"
NODE_HOME = f"/home/{USER}"

API_PORT = 46500  # The jobs controller starts an API server of its own, on the default port.
CLOUD_PORT = 46501
S3_PORT = 46502
API_URL, CLOUD_URL, S3_URL = (f"http://127.0.0.1:{port}" for port in (API_PORT, CLOUD_PORT, S3_PORT))

ENVIRONMENT = {
    RIG_VAR: "internals",
    "RIG_HOLD": str(HOLD),
    "LANG": "C.UTF-8",
    "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "OPENBLAS_NUM_THREADS": "1",
}

MOST_NODES = 100
_FIRST_PORT = 11000  # Ray refuses a range with one of its default ports in it, such as 8265 or 10001.
_PORTS_PER_NODE = 150
_PORT_VARS = (
    "SKYPILOT_RAY_PORT",
    "SKYPILOT_RAY_DASHBOARD_PORT",
    "SKYPILOT_RAY_OBJECT_MANAGER_PORT",
    "SKYPILOT_RAY_CLIENT_SERVER_PORT",
    "SKYPILOT_RAY_DASHBOARD_AGENT_LISTEN_PORT",
    "SKYPILOT_RAY_RUNTIME_ENV_AGENT_PORT",
    "SKYPILOT_RAY_METRICS_EXPORT_PORT",
    "RIG_AGENT_GRPC_PORT",
    "RIG_SKYLET_PORT",
    "RIG_FIRST_WORKER_PORT",
)


def ports(number):
    """A node's ports, by the variable that holds each. Nodes share one network, and listen on all of its addresses."""
    first = _FIRST_PORT + number * _PORTS_PER_NODE
    fixed = {name: first + offset for offset, name in enumerate(_PORT_VARS)}
    return fixed | {"RIG_LAST_WORKER_PORT": first + _PORTS_PER_NODE - 1}
