"""Shell lines that put files on a node. A pool's job has no uploads, so its ``run`` must carry what it needs."""

from __future__ import annotations

import base64
import functools
import io
import zipfile
from collections.abc import Mapping
from importlib import resources

REMOTE_PACKAGE = "_airflow_sky"


def write_text(path: str, text: str) -> str:
    """Return a command that writes text, with a line end after it, to a path. The shell expands only the path."""
    end = "END_OF_FILE"
    while end in text:
        end += "_"
    return f"cat > \"{path}\" <<'{end}'\n{text}\n{end}"


def write_zip(path: str, files: Mapping[str, bytes]) -> str:
    """Return a command that writes a zip of the files to a path."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return f"base64 -d > \"{path}\" <<'END_OF_ZIP'\n{base64.b64encode(packed.getvalue()).decode()}\nEND_OF_ZIP"


@functools.cache
def write_remote_package(path: str, *modules: str) -> str:
    """Return a command that writes these modules of `airflow_sky.remote` as a zip that Python can import from."""
    folder = resources.files("airflow_sky.remote")
    names = [f"{module}.py" for module in ("__init__", *modules)]
    return write_zip(path, {f"{REMOTE_PACKAGE}/{name}": folder.joinpath(name).read_bytes() for name in names})
