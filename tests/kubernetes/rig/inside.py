"""Fills the rig's new namespaces with Kubernetes and SkyPilot, and runs a command beside them."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.kubernetes.rig import cgroups, cluster, dns, layout, registry, skypilot
from tests.stock.rig import inside
from tests.stock.rig.plugin.layout import VENV

# kubelet would write these, which are the whole machine's. It is shown plain files in their place.
_KERNEL_DEFAULTS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_FILES = {"/etc/hosts": f"127.0.0.1 localhost {layout.NAME}\n", "/etc/resolv.conf": ""}


def _run(*command):
    subprocess.run(command, check=True)


def hide_the_machine(programs):
    socket.sethostname(layout.NAME)
    layout.CONFIG.mkdir()
    layout.BIN.parent.mkdir()
    _run("mount", "--bind", "-o", "ro", programs / "conda", layout.BIN.parent)
    for folder in ("/var/lib", "/var/log", "/dev/shm", "/opt"):
        if not any(
            Path(path).resolve().is_relative_to(folder) for path in (".", sys.prefix, sys.base_prefix, programs)
        ):
            _run("mount", "-t", "tmpfs", "rig", folder)
    _run("mount", "--bind", "/proc/sys/net", "/proc/sys/net")
    _run("mount", "--rbind", "/proc/sys", "/proc/sys")
    _run("mount", "-o", "remount,bind,ro", "/proc/sys")
    for path, text in (
        _FILES | {f"/proc/sys/{name}": f"{value}\n" for name, value in _KERNEL_DEFAULTS.items()}
    ).items():
        (copy := layout.CONFIG / Path(path).name).write_text(text)
        if Path(path).exists():
            _run("mount", "--bind", copy, path)
    _run("mount", "--bind", "/dev/null", "/dev/kmsg")
    cgroups.mount()
    _run("mount", "--make-rshared", "/")  # among the rig's own mount namespaces: `unshare` has cut it off from the rest


def make_the_network():
    """Make the one bridge. There is no default route, here or in a pod."""
    _run("ip", "link", "add", layout.BRIDGE, "address", "02:00:00:00:00:01", "type", "bridge")
    for address in (f"{layout.GATEWAY}/24", f"{layout.APISERVER}/32"):
        _run("ip", "address", "add", address, "dev", layout.BRIDGE)
    _run("ip", "link", "set", layout.BRIDGE, "up")


def main(environment, programs, *command):
    programs = Path(programs)
    inside.require_namespaces()
    _run("mount", "-t", "overlay", "-o", f"lowerdir={programs}/debian/usr:/usr", "rig", "/usr")
    inside.isolate(environment)
    hide_the_machine(programs)
    make_the_network()
    [helper] = VENV.glob("lib/*/site-packages/sky/utils/kubernetes/rsync_helper.sh")
    _run("mount", "--bind", shutil.copy(helper, layout.CONFIG), helper)  # SkyPilot changes its mode at each upload.
    inside.copy_plugins()
    registry.serve(programs / "images")
    dns.serve()
    cluster.start()
    skypilot.start()
    return inside.run(command, "build/kubernetes/logs")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
