"""Opens a store on a node, with the node's own identity or the job's credentials, and installs its library."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from .machine import built_once, find_uv
from .places import Place
from .stores import GCS, S3, Disk, Store
from .transfer import TransferError
from .values import GCP_KEY

_LIBRARIES = {"s3": ("boto3", "boto3>=1.28,<2"), "gs": ("google.cloud.storage", "google-cloud-storage>=2.14,<4")}


def open_store(place: Place) -> Store:
    """Return the store that holds a place."""
    return Disk() if place.scheme == "file" else _bucket(place._replace(key=""))


@functools.lru_cache(maxsize=None)
def _bucket(place: Place) -> Store:
    _provide(*_LIBRARIES[place.scheme])
    if place.scheme == "gs":
        return GCS(json.loads(os.environ.get(GCP_KEY, "null")), place.bucket)
    import boto3

    if place.endpoint:  # many other services refuse the checksums that AWS's library adds by default
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    client = boto3.client("s3", place.region or None, endpoint_url=place.endpoint or None, config=S3.settings())
    return S3(client, place.bucket)


def _provide(module: str, requirement: str) -> None:
    """Make a library importable. Unless the image has it, it is installed apart from the job's own packages."""
    try:
        if importlib.util.find_spec(module):
            return
    except ImportError:  # its parent is missing too
        pass
    folder, _ = built_once("libraries", requirement, lambda folder: _install(requirement, folder))
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _install(requirement: str, folder: Path) -> None:
    print(f"airflow-sky: installing {requirement}, once for this machine.", flush=True)
    uv = None if importlib.util.find_spec("pip") else find_uv()
    installer = (
        [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-I", "-m", "pip", "install"]
    )
    command = [*installer, "--quiet", "--target", str(folder), requirement]
    ended = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if ended.returncode:
        print(ended.stdout.decode(errors="replace"), flush=True)
        raise TransferError(f"{requirement} could not be installed. Add it to the image, or install it in `setup`")
