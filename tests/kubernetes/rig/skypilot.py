"""Starts SkyPilot's API server as its Helm chart sets it up, with the controllers inside it, and an S3 server."""

import yaml

from tests.kubernetes.rig import layout
from tests.kubernetes.rig.images import RUNTIME
from tests.stock.rig import servers
from tests.stock.rig.node import RAY_SETTINGS
from tests.stock.rig.plugin.layout import ENVIRONMENT, LIB, PACKAGE, RIG_VAR, SERVER_HOME, SHARED, VENV

_IMAGES = "".join(
    f"skypilot:custom-{kind}-ubuntu-2204-v2,,ubuntu,22.04,{layout.REGISTRY}/node:1\n" for kind in ("cpu", "gpu")
)
_CATALOGS = {  # SkyPilot would download these.
    "kubernetes/images.csv": "Tag,Region,OS,OSVersion,ImageId\n" + _IMAGES,
    "common/accelerators.csv": "AcceleratorName,Clouds\n" + "".join(f"{it},['Kubernetes']\n" for it in ("H100", "L4")),
    "common/metadata.csv": "GPU,MemoryGB,Manufacturer\nH100,80,NVIDIA\nL4,24,NVIDIA\n",
}
_MOUNTS = {"shared": str(SHARED), "lib": str(LIB)}
_VARIABLES = {name: value for name, value in (ENVIRONMENT | RAY_SETTINGS).items() if name != RIG_VAR}
_POD = {
    "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in _MOUNTS.items()],
    "containers": [
        {
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in _MOUNTS.items()],
            "env": [{"name": name, "value": str(value)} for name, value in _VARIABLES.items()],
        }
    ],
}
_FOR_SPEED = [
    f'[ "$SKYPILOT_POD_NODE_TYPE" != head ] || setsid {RUNTIME}/bin/python -um {PACKAGE}.warm_server &>/dev/null &',
    "log_tail() { :; }; readonly -f log_tail",  # It would look for new logs ten times a second.
]
_CONFIG = {
    "allowed_clouds": ["kubernetes"],
    "jobs": {"controller": {"consolidation_mode": True}},
    "serve": {"controller": {"consolidation_mode": True}},
    "kubernetes": {"ports": "podip", "pod_config": {"spec": _POD}, "post_provision_runcmd": _FOR_SPEED},
}


def start():
    files = {f"catalogs/v8/{name}": text for name, text in _CATALOGS.items()} | {"config.yaml": yaml.safe_dump(_CONFIG)}
    for name, text in files.items():
        (SERVER_HOME / ".sky" / name).parent.mkdir(parents=True, exist_ok=True)
        (SERVER_HOME / ".sky" / name).write_text(text)
    servers.spawn_both(layout.GATEWAY, **{RIG_VAR: "one_machine", "PATH": f"{VENV}/bin:{layout.BIN}:/usr/bin:/bin"})
