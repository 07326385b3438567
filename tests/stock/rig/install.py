"""Installs the one environment that the API server and every node share, in this rig and on Kubernetes."""

import hashlib
import os
import shutil
import subprocess
import sys

import uv

from airflow_sky.sandbox.environment import SKYPILOT_VERSIONS, cache_directory, index_settings
from tests.stock.rig.plugin.layout import LIB, PACKAGE, RIG_VAR, WHEELS

_RAY = "2.56.1"
_REQUIREMENTS = (
    f"skypilot[kubernetes,remote]=={SKYPILOT_VERSIONS[0]}",
    # What SkyPilot installs on a node.
    *(f"ray[default]=={_RAY}", "click<8.3.0", "setuptools<70"),
    # The bucket and its clients.
    *("moto[s3]", "flask", "flask-cors", "boto3", "awscli"),
)
_WHEELS = ("boto3", "pip", "setuptools", "wheel")  # The package index of the nodes, which have no network.
# Nodes run as another user, so the interpreter must not be in anyone's home.
_PYTHONS = ("python3.11", "python3.12", "python3.10")
_LOADER = f"import os, sys; os.environ.get({RIG_VAR!r}) and (sys.path.append('{LIB}'), __import__('{PACKAGE}.load'))\n"


def install():
    """Return the environment's folder, making it first if need be."""
    base = next(filter(None, (shutil.which(name, path="/usr/bin:/usr/local/bin") for name in _PYTHONS)), None)
    if not base:
        sys.exit(f"This tier needs {' or '.join(_PYTHONS)} in /usr/bin or /usr/local/bin, for SkyPilot's nodes.")
    cache = cache_directory()
    home = cache / f"stock-{hashlib.sha256(repr((_REQUIREMENTS, _WHEELS, _LOADER, base)).encode()).hexdigest()[:8]}"
    if (home / "complete").exists():
        return home
    print(f"Installing SkyPilot and Ray into {home}", flush=True)
    shutil.rmtree(home, ignore_errors=True)
    env = {name: value for name, value in os.environ.items() if name not in ("UV_CONSTRAINT", "UV_OVERRIDE")}
    env |= index_settings(env) | {"UV_CACHE_DIR": str(cache / "uv")}

    def run(*command):
        subprocess.run(command, env=env, cwd="/", check=True, umask=0o022, stdout=subprocess.DEVNULL)

    python = home / "bin/python"
    run(uv.find_uv_bin(), "venv", "--quiet", "--no-project", "--relocatable", "--python", base, home)
    # Copies, since Ray is then patched. Compiled, since nodes cannot write bytecode.
    options = ("--quiet", "--link-mode=copy", "--compile-bytecode", "--python", python)
    run(uv.find_uv_bin(), "pip", "install", *options, *_REQUIREMENTS)
    [packages] = home.glob("lib/python*/site-packages")
    run(python, packages / "sky/skylet/ray_patches/apply_patches.py", "--ray-version", _RAY)
    run(python, "-m", "compileall", "-qq", packages / "ray/_private", packages / "ray/autoscaler")
    pip = (uv.find_uv_bin(), "run", "--quiet", "--no-project", "--python", base, "--with", "pip", "python", "-m", "pip")
    run(*pip, "download", "--quiet", "--dest", home / WHEELS.name, *_WHEELS)
    shutil.copy(uv.find_uv_bin(), home / WHEELS.name)
    (packages / "stock_rig.pth").write_text(_LOADER)
    (home / "complete").touch()
    return home
