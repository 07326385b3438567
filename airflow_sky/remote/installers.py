"""Runs uv, or pip where uv is not to be had or fails, against the task's indexes or else the machine's."""

from __future__ import annotations

import ast
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Callable, ContextManager, Sequence
from urllib.parse import quote, urlsplit

from .machine import find_uv

_PIP_TO_UV = {
    "cert": "SSL_CERT_FILE",
    "constraint": "UV_CONSTRAINT",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "index-url": "UV_INDEX_URL",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}


class InstallError(Exception):
    """Packages, or a Python, could not be installed."""


def install(
    python: str,
    wanted: list[str],
    urls: Sequence[str] = (),
    around_uv: Callable[[], ContextManager[None]] = contextlib.nullcontext,
    is_fresh: bool = False,
) -> None:
    """Install packages for a Python. ``wanted`` are arguments that both installers take.

    :param urls: The indexes to use in place of the machine's.
    :param is_fresh: Whether the installer's cache may hold an outdated copy of one of them.
    """
    uv, settings = find_uv(), _pip_settings()
    # In variables, since anyone on the machine can read a command's arguments.
    indexes = {"INDEX_URL": urls[0], "EXTRA_INDEX_URL": " ".join(urls[1:])} if urls else {}
    if uv and "no-index" not in settings:
        env = {_PIP_TO_UV[name]: value for name, value in settings.items() if name in _PIP_TO_UV}
        env = {**env, "UV_INDEX_STRATEGY": "unsafe-best-match", **os.environ}  # which is pip's way to choose
        env.update({f"UV_{name}": url for name, url in indexes.items()})
        if urls:
            env.pop("UV_DEFAULT_INDEX", None)
        command = [uv, "pip", "install", "--python", python, "--compile-bytecode", *["--refresh"] * is_fresh, *wanted]
        with around_uv():
            if _run(command, env):
                return
        if subprocess.run([python, "-c", "import pip"], capture_output=True).returncode:
            raise InstallError("uv has failed. See above.")
        print("uv has failed, so pip is tried.", flush=True)
    pip = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--progress-bar=off"]
    env = {**os.environ, **{f"PIP_{name}": url for name, url in indexes.items()}}
    if not _run([*pip, *["--no-cache-dir"] * is_fresh, *wanted], env):
        raise InstallError("pip has failed. See above.")


def _run(command: list[str], env: dict[str, str]) -> bool:
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL).returncode == 0


def index_urls() -> list[str]:
    """Return the URLs of the task's indexes. Each part of one is text, or names the secret that holds it."""
    urls = []
    for index in json.loads((Path(__file__).parents[2] / "environment.json").read_text())["indexes"]:
        host, login, password = (os.environ[it["secret"]] if isinstance(it, dict) else it for it in index)
        user = quote(login, safe="") + (f":{quote(password, safe='')}" if password else "")
        parts = urlsplit(host)
        urls.append(parts._replace(netloc=f"{user}@{parts.netloc.rpartition('@')[2]}").geturl() if user else host)
    return urls


def _pip_settings() -> dict[str, str]:
    """Return the machine's settings for pip, such as its mirror, which uv would not read."""
    said = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    found = dict(line.split("=", 1) for line in said.splitlines() if "=" in line)
    settings = {}
    for section in ("global.", "install.", ":env:."):
        for key in (it for it in found if it.startswith(section)):
            name, value = key[len(section) :], ast.literal_eval(found[key])
            settings[name] = value if name == "cert" else ("," if name == "find-links" else " ").join(value.split())
    return settings
