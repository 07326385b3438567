"""Shell lines that put files on a node. A pool's job has no uploads, so its ``run`` must carry what it needs."""

from __future__ import annotations

import base64
import functools
import io
import zipfile
from collections.abc import Mapping
from importlib import resources

from airflow_sky.remote.values import OWN_FOLDER

REMOTE_PACKAGE = "_airflow_sky"
# Makes a folder for a job's own use, in the one of the steps around it if there are any.
NEW_FOLDER = f'$(_sky=${{_sky_job:-~/{OWN_FOLDER}/jobs}}; mkdir -p "$_sky" && mktemp -d "$_sky/XXXXXXXXXX")'


def here_document(text: str, then: str = "") -> str:
    """Return the redirection that gives a command this text and a line end. ``then`` is the rest of its line."""
    end = "END_OF_FILE"
    while end in text:
        end += "_"
    return f"<<'{end}'{then}\n{text}\n{end}"


def write_text(path: str, text: str) -> str:
    """Return a command that writes text, with a line end after it, to a path. The shell expands only the path."""
    return f'cat > "{path}" {here_document(text)}'


def zipped(files: Mapping[str, bytes]) -> bytes:
    """Return a zip of the files, which depends on nothing but their names and content."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def write_bytes(path: str, content: bytes) -> str:
    return f"base64 -d > \"{path}\" <<'END_OF_BYTES'\n{base64.b64encode(content).decode()}\nEND_OF_BYTES"


@functools.cache
def write_remote_package(path: str, *modules: str) -> str:
    """Return a command that writes these modules of `airflow_sky.remote` as a zip that Python can import from."""
    folder = resources.files("airflow_sky.remote")
    names = [f"{module}.py" for module in ("__init__", *modules)]
    files = {f"{REMOTE_PACKAGE}/{name}": folder.joinpath(name).read_bytes() for name in names}
    return write_bytes(path, zipped(files))
