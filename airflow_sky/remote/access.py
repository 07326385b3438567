"""Opens a store on a node, with the node's own identity or the job's credentials, as they were before ``run``."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Mapping

from .libraries import provide
from .store_urls import StoreUrl
from .stores import GCS, S3, Disk, Store
from .transfer import TransferError
from .values import GCP_KEY

# Each library's files in the home, and the variable that moves each.
_IN_THE_HOME = {
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
    "CLOUDSDK_CONFIG": ".config/gcloud/application_default_credentials.json",
}
_NOT_RENEWED = ("config-file", "env", "shared-credentials-file")  # boto3's names for where it has found keys
_clients: dict[str, dict[str, Any]] = {}


def set_up(scratch: Path, clients: Mapping[str, Mapping[str, Any]]) -> None:
    """Take the settings of each bucket's connection, and keep to the credentials that the job's first step has seen."""
    with contextlib.suppress(OSError):  # the home's own then serve
        _keep_identity(scratch / "identity")
    for at, (bucket, settings) in enumerate(clients.items()):
        _clients[bucket] = dict(settings)
        if isinstance(settings["verify"], str):  # a CA's certificates
            _clients[bucket]["verify"] = str(file := scratch / f"{at}.pem")
            if not file.exists():
                with contextlib.suppress(OSError):  # the store's error then names the file
                    file.write_text(settings["verify"])


def _keep_identity(kept: Path) -> None:
    """Copy the home's credentials. A program that runs ``aws configure`` would change whom the save is made as."""
    names = {variable: name for variable, name in _IN_THE_HOME.items() if not os.environ.get(variable)}
    if not kept.exists():
        (draft := kept.with_suffix(".draft")).mkdir(0o700)
        for source in filter(os.path.isfile, (os.path.expanduser(f"~/{it}") for it in names.values())):
            shutil.copy(source, draft)
        draft.rename(kept)
    for variable, name in names.items():
        os.environ[variable] = str(kept / os.path.basename(name) if variable.endswith("FILE") else kept)


def open_store(place: StoreUrl) -> Store:
    return Disk() if place.scheme == "file" else _bucket(place._replace(key=""))


def check_keys_last(store: StoreUrl) -> None:
    """Raise if the node would save to a store with keys that expire, and that nothing renews."""
    if store.scheme != "s3":
        return
    keys = _aws().get_credentials()
    if keys and (keys.method == "sso" or (keys.method in _NOT_RENEWED and keys.token)):
        raise TransferError(
            f"this node's AWS keys ({keys.method}) expire, perhaps before the save. Give the node a role of its own, "
            "or name a connection that has an IAM user's keys in `credentials`"
        )


@functools.lru_cache(maxsize=None)
def _bucket(place: StoreUrl) -> Store:
    if place.scheme == "gs":
        _google()
        return GCS(json.loads(os.environ.get(GCP_KEY, "null")), place.bucket)
    session, given = _aws(), _clients.get(str(place), {})
    from botocore import UNSIGNED
    from botocore.config import Config

    options = {name: UNSIGNED if it == "unsigned" else it for name, it in given.get("config", {}).items()}
    if place.endpoint:  # many other services refuse the checksums that AWS's library adds by default
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    settings = S3.settings().merge(Config(**options))
    client = session.client(
        "s3", place.region or None, verify=given.get("verify"), endpoint_url=place.endpoint or None, config=settings
    )
    return S3(client, place.bucket)


@functools.lru_cache(maxsize=None)
def _aws() -> Any:
    def load() -> None:
        import boto3
        from botocore.config import Config

        # An old botocore lacks some options.
        for settings in _clients.values():
            Config(**settings["config"])
        sessions[:] = [boto3.Session()]
        keys = {"aws_access_key_id": "-", "aws_secret_access_key": "-"}  # so that it looks for none
        S3(sessions[0].client("s3", "us-east-1", config=S3.settings(), **keys), "")

    sessions: list[Any] = []
    provide("boto3>=1.28,<2", load)
    return sessions[0]


@functools.lru_cache(maxsize=None)
def _google() -> None:
    def load() -> None:
        for name in ("google", "google.cloud"):  # a .pth file, or an earlier try, has tied these to another folder
            sys.modules.pop(name, None)
        from google.auth import compute_engine, load_credentials_from_dict  # noqa: F401
        from google.cloud import storage
        from google.oauth2 import service_account  # noqa: F401

        storage.Client.create_anonymous_client()
        importlib.import_module("google_crc32c")  # only what is imported is copied, and this is only for a large file

    provide("google-cloud-storage>=2.14,<4", load)
