"""Puts Kubernetes, containerd and the images into the cache. Nothing is installed on the machine."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from airflow_sky.sandbox.environment import cache_directory
from tests.kubernetes.rig import images

_CONDA = ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd")
_DEBIAN = (
    *("containerd", "runc", "containernetworking-plugins", "iproute2", "mmdebstrap", "openssl"),
    *("socat", "netcat-openbsd", "rsync", "openssh-client"),  # for SkyPilot's API server
    "postgresql",  # for Airflow
)


def install(environment):
    """Return the folder that has `conda`, `debian` and `images`, making it first if need be."""
    recipe = repr((_CONDA, _DEBIAN, environment.name, Path(images.__file__).read_text()))
    home = cache_directory() / f"kubernetes-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    if (home / "complete").exists():
        return home
    if missing := [name for name in ("apt-get", "micromamba") if not shutil.which(name)]:
        sys.exit(f"`make test-kubernetes` gets its programs from Debian and conda-forge, and needs {missing[0]}.")
    print(f"Installing Kubernetes and building its images in {home}", flush=True)
    shutil.rmtree(home, ignore_errors=True)
    (scratch := home / "scratch").mkdir(parents=True)
    env = os.environ | {"HOME": str(scratch), "MAMBA_ROOT_PREFIX": str(scratch), "TMPDIR": str(scratch)}
    env["PATH"] = f"{home}/debian/usr/bin:{env['PATH']}:/usr/sbin:/sbin"

    def run(*command, **options):
        return subprocess.run(command, env=env, check=True, umask=0o022, **{"stdout": subprocess.DEVNULL} | options)

    run("micromamba", "create", "-qy", "-p", home / "conda", "--override-channels", "-c", "conda-forge", *_CONDA)
    _unpack_packages(run, scratch, home / "debian")
    images.build(run, scratch, environment, home / "images")
    shutil.rmtree(scratch)
    (home / "complete").touch()
    return home


def _unpack_packages(run, scratch, target):
    """Unpack what the machine lacks of the packages and their dependencies. The rig lays that over its /usr."""
    for folder in ("lists/partial", "archives/partial"):
        (scratch / folder).mkdir(parents=True)
    for name in ("bin", "sbin", "lib"):
        (target / "usr" / name).mkdir(parents=True)
        (target / name).symlink_to(f"usr/{name}")
    settings = {"Dir::State::Lists": scratch / "lists", "Dir::Cache": scratch, "APT::Sandbox::User": "root"}
    apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    lacking = [
        it for it in _DEBIAN if it not in ("containerd", "runc") or not shutil.which(it, path="/usr/bin:/usr/sbin")
    ]
    run(*apt, "install", "--download-only", "--no-install-recommends", "--no-upgrade", *lacking)
    for package in (scratch / "archives").glob("*.deb"):
        files = run("dpkg-deb", "--fsys-tarfile", package, stdout=subprocess.PIPE).stdout
        run("tar", "-x", "--keep-directory-symlink", "-C", target, input=files)
    (target / "usr/bin/nc").symlink_to("nc.openbsd")
