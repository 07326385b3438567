"""The rig's addresses and paths, beside those that it shares with the stock rig. They exist only in its namespaces."""

from tests.stock.rig.plugin.layout import ROOT, S3_PORT, SERVER_HOME, SHARED

NAME = "rig"  # of the context, and of its one node
GPU, GPUS = "H100", 16  # Kubernetes only counts them.

BRIDGE, GATEWAY, PODS = "pods", "10.244.0.1", "10.244.0.0/24"
# The apiserver itself listens on the address of its service, so there is no kube-proxy.
APISERVER, SERVICES = "10.96.0.1", "10.96.0.0/24"
S3_URL = f"http://{GATEWAY}:{S3_PORT}"
REGISTRY_PORT = 5000
REGISTRY = f"localhost:{REGISTRY_PORT}"
REGISTRY_DOWN = SHARED / "registry-down"  # A file in it makes the repository of that name answer with 503.

BIN = ROOT / "kubernetes/bin"
CONFIG = ROOT / "config"
KUBECONFIG = SERVER_HOME / ".kube/config"
POD_USER, POD_USER_ID = "sky", 1000
