"""Finds the files of an upload that should probably not leave the worker."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping

_OF_THE_WORKER = (".aws", ".azure", ".config/gcloud", ".docker", ".kube", ".netrc", ".oci", ".sky/config.yaml", ".ssh")
_NAMED_BY = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
)
_KEY_STORES, _MAY_HOLD_A_KEY = (".jks", ".p12", ".pfx"), ("", ".env", ".json", ".key", ".p8", ".pem", ".ppk", ".txt")
_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(\s|\\n)+[\w+/-]{9}|PuTTY-User-Key-File")
_SIZES = range(60, 30_000)
_SHOWN = 3


def sensitive_files(sizes: Mapping[str, int]) -> Iterator[str]:
    """Yield a warning for the worker's own credentials among these files, and one for other private keys."""
    places = [*(os.path.expanduser(f"~/{it}") for it in _OF_THE_WORKER), *filter(None, map(os.getenv, _NAMED_BY))]
    starts = tuple(f"{os.path.realpath(it)}/" for it in places)
    if own := [path for path in sizes if f"{path}/".startswith(starts)]:
        yield (
            f"the upload has the Airflow worker's own credentials ({_some(own)}). "
            "Remove the mount, and give the job what it needs in `secrets` or `credentials`."
        )
    if keys := [path for path, size in sizes.items() if not f"{path}/".startswith(starts) and _is_key(path, size)]:
        yield f"this upload looks like a private key: {_some(keys)}. List it in a .skyignore, or use `secrets`."


def _is_key(path: str, size: int) -> bool:
    if (suffix := os.path.splitext(path)[1].lower()) in _MAY_HOLD_A_KEY and size in _SIZES:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            return _KEY.search(file.read(size)) is not None
    return suffix in _KEY_STORES


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:_SHOWN]) + (f" and {len(paths) - _SHOWN:,} more" if len(paths) > _SHOWN else "")
