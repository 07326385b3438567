"""Builds the images, as blobs by their digest and a manifest for each: `node` for SkyPilot's pods, and `pause`."""

import hashlib
import json
import platform
import shutil

from tests.kubernetes.rig.layout import POD_USER, POD_USER_ID
from tests.stock.rig.plugin.layout import LIB, PACKAGE, WHEELS

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_HOME = f"/home/{POD_USER}"
RUNTIME = f"{_HOME}/skypilot-runtime"
# With the first eight, a pod's own script installs no package.
_PACKAGES = "rsync,curl,wget,netcat-openbsd,gcc,patch,pciutils,openssh-server,python3,sudo,procps"
_WHEELS = f"{RUNTIME}/{WHEELS.name}"
_WARM = (
    f"import sys; sys.path.append('{LIB}'); from {PACKAGE} import warm_client as w; w.hand_over(sys.orig_argv[1:])\n"
)
_FILES = {
    "etc/sudoers.d/sky": f"{POD_USER} ALL=(ALL) NOPASSWD:ALL\nDefaults !fqdn\n",
    "etc/uv/uv.toml": f'no-index = true\nfind-links = ["{_WHEELS}"]\n',
    "etc/pip.conf": f"[global]\nno-index = true\nfind-links = {_WHEELS}\n",
    f"{_HOME[1:]}/.sky/wheels/current_sky_wheel_hash": "rig",
}


def build(run, scratch, environment, target):
    target.mkdir()
    root, suite = scratch / "root", platform.freedesktop_os_release()["VERSION_CODENAME"]
    # The machine's own release, since SkyPilot's environment was made for its Python.
    options = ["--quiet", "--variant=apt", f"--include={_PACKAGES}", "--dpkgopt=path-exclude=/usr/share/doc/*"]
    run("unshare", "--mount", "mmdebstrap", *options, suite, root)
    run("chroot", root, "useradd", "--create-home", "--shell=/bin/bash", f"--uid={POD_USER_ID}", POD_USER)
    run("cp", "-a", environment, f"{root}{RUNTIME}")
    [packages] = (root / RUNTIME[1:]).glob("lib/python*/site-packages")
    for path, text in {**_FILES, packages / "warm.pth": _WARM}.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    run("install", "-D", f"{root}{_WHEELS}/uv", f"{root}{_HOME}/.local/bin/uv")
    run("chown", "-hR", f"{POD_USER_ID}:{POD_USER_ID}", f"{root}{_HOME}")
    run("tar", "-cf", scratch / "layer", "--numeric-owner", "-C", root, ".")

    digest, size = _keep(scratch / "layer", target)
    layer = {"mediaType": "application/vnd.oci.image.layer.v1.tar", "digest": digest, "size": size}
    path = f"PATH={_HOME}/.local/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    for name, settings in {
        "node": {"User": POD_USER, "WorkingDir": _HOME, "Env": [path, "LANG=C.UTF-8"]},
        "pause": {"Entrypoint": ["/bin/sleep", "infinity"]},
    }.items():
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        rootfs = {"type": "layers", "diff_ids": [layer["digest"]]}
        config = {"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}
        (scratch / "config").write_text(json.dumps(config))
        digest, size = _keep(scratch / "config", target)
        config = {"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": size}
        manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer]}
        (scratch / "manifest").write_text(json.dumps(manifest))
        (target / name).symlink_to(_keep(scratch / "manifest", target)[0])


def _keep(file, target):
    """Move a file to its place as a blob, and return its digest and size."""
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    blob = shutil.move(file, target / f"sha256:{digest.hexdigest()}")
    return blob.name, blob.stat().st_size
