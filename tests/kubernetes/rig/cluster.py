"""Starts Kubernetes. One certificate is the CA and the server's own, and one token is every component's."""

import json
import os
import resource
import secrets
import subprocess
import threading
from pathlib import Path

from tests.kubernetes.rig import layout
from tests.kubernetes.rig.kubectl import kubectl
from tests.stock.rig.plugin.layout import LOGS, SERVER_HOME
from tests.stock.rig.servers import spawn
from tests.support.waiting import wait_for

_ENV = {"PATH": f"{layout.BIN}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(SERVER_HOME)}
_CERTIFICATE, _KEY = layout.CONFIG / "rig.crt", layout.CONFIG / "rig.key"
_SOCKET = "/run/containerd/containerd.sock"
# Root may lack CAP_SYS_RESOURCE, so nothing here lowers an OOM score or raises a limit.
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{layout.REGISTRY}/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{layout.CONFIG}/cni"}}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{_SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [layout.GATEWAY],
    "clusterDomain": "cluster.local",
    "cgroupDriver": "cgroupfs",
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    "hairpinMode": "none",
    "failSwapOn": False,
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
    "serializeImagePulls": False,
    "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
    "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
}
_ADDRESSES = {
    "type": "host-local",
    "subnet": layout.PODS,
    "routes": [{"dst": f"{layout.APISERVER}/32", "gw": layout.GATEWAY}],
}
_CNI = {
    "cniVersion": "1.0.0",
    "name": "rig",
    "plugins": [{"type": "bridge", "bridge": layout.BRIDGE, "ipam": _ADDRESSES}],
}


def start():
    _configure()
    client = [f"--kubeconfig={layout.KUBECONFIG}"]
    manager = [*client, "--leader-elect=false", "--secure-port=0"]
    spawn("containerd", ["containerd", f"--config={layout.CONFIG}/containerd.toml"], _ENV)
    spawn("etcd", ["etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync", "--log-level=warn"], _ENV)
    apiserver = {
        "etcd-servers": "http://127.0.0.1:2379",
        "bind-address": layout.APISERVER,
        "advertise-address": layout.APISERVER,
        "secure-port": 443,
        "service-cluster-ip-range": layout.SERVICES,
        "tls-cert-file": _CERTIFICATE,
        "tls-private-key-file": _KEY,
        "service-account-key-file": _CERTIFICATE,
        "service-account-signing-key-file": _KEY,
        "service-account-issuer": "rig",
        "token-auth-file": layout.CONFIG / "tokens.csv",
        "authorization-mode": "RBAC",
        "kubelet-preferred-address-types": "InternalIP",
    }
    spawn("kube-apiserver", ["kube-apiserver", *(f"--{name}={value}" for name, value in apiserver.items())], _ENV)
    wait_for(lambda: kubectl("get", "--raw=/readyz", check=False) == "ok", f"the apiserver (see {LOGS})")
    keys = [f"--root-ca-file={_CERTIFICATE}", f"--service-account-private-key-file={_KEY}"]
    # On a busy machine a slow kubelet would count as a lost node.
    options = ["--node-monitor-grace-period=30m", "--flex-volume-plugin-dir=/run/flex"]
    spawn("kube-controller-manager", ["kube-controller-manager", *manager, *keys, *options], _ENV)
    spawn("kube-scheduler", ["kube-scheduler", *manager], _ENV)
    node = [f"--node-ip={layout.GATEWAY}", f"--node-labels=skypilot.co/accelerator={layout.GPU.lower()}"]
    files = [f"--config={layout.CONFIG}/kubelet.json", "--volume-plugin-dir=/run/flex"]
    spawn("kubelet", ["kubelet", *client, *node, *files], _ENV)
    wait_for(lambda: " Ready " in kubectl("get", "nodes"), f"the node (see {LOGS})")
    gpus = {"nvidia.com/gpu": str(layout.GPUS)}
    status = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
    kubectl("patch", "node", layout.NAME, "--subresource=status", "--patch", status)
    threading.Thread(target=_kill_whole_containers, daemon=True).start()


def _configure():
    token = secrets.token_hex()
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": layout.NAME,
        "contexts": [{"name": layout.NAME, "context": {"cluster": "rig", "user": "rig"}}],
        "clusters": [
            {
                "name": "rig",
                "cluster": {"server": f"https://{layout.APISERVER}", "certificate-authority": str(_CERTIFICATE)},
            }
        ],
        "users": [{"name": "rig", "user": {"token": token}}],
    }
    for path, text in {
        layout.KUBECONFIG: json.dumps(kubeconfig),
        "tokens.csv": f"{token},rig,rig,system:masters\n",
        "containerd.toml": _CONTAINERD,
        "kubelet.json": json.dumps(_KUBELET),
        "cni/rig.conflist": json.dumps(_CNI),
    }.items():
        os.makedirs((layout.CONFIG / path).parent, exist_ok=True)
        (layout.CONFIG / path).write_text(text)
    subject = ["-subj", "/CN=rig", "-addext", f"subjectAltName=IP:{layout.APISERVER}"]
    files = ["-keyout", _KEY, "-out", _CERTIFICATE]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files], check=True, capture_output=True
    )


def _kill_whole_containers():
    """Do as Kubernetes does on cgroup v2, which most clusters have. On v1, an OOM kill takes one process."""
    ctr = ["ctr", f"--address={_SOCKET}", "--namespace=k8s.io"]
    with subprocess.Popen(
        [*ctr, "events", 'topic=="/tasks/oom"'], env=_ENV, stdout=subprocess.PIPE, text=True
    ) as events:
        for line in events.stdout:
            container = json.loads(line[line.index("{") :])["container_id"]
            subprocess.run([*ctr, "tasks", "kill", "--all", "--signal=KILL", container], env=_ENV, capture_output=True)
