"""The virtual environment that holds SkyPilot, which cannot be installed beside Airflow. All sandboxes share it."""

from __future__ import annotations

import configparser
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import uv

from airflow_sky.errors import SkySandboxError
from airflow_sky.sandbox.folder import locked, shell_safe
from airflow_sky.sandbox.plugin.layout import PACKAGE, PIP_FOLDER, ROOT_VAR

# The plugin replaces parts of SkyPilot, and only a release that it was checked against is known to stay on loopback.
SKYPILOT_VERSIONS = ("0.14.3", "0.14.1", "0.13.0", "0.12.3")
NIGHTLY = "nightly"
# A kernel that has tunnel drivers puts these in every namespace. They carry nothing without a real interface.
_INERT = frozenset({"tunl0", "sit0", "gre0", "gretap0", "erspan0", "ip_vti0", "ip6_vti0", "ip6tnl0", "ip6gre0"})

# SkyPilot starts many interpreters that load no server plugin, and clears PYTHONPATH for them. A .pth file reaches all.
_LOADER = (
    f"import os, sys; root = os.environ.get({ROOT_VAR!r}); "
    f"root and (sys.path.append(root + '/run/lib'), __import__('{PACKAGE}.hooks').hooks.watch_imports())\n"
)


def cache_directory() -> Path:
    if chosen := os.environ.get("AIRFLOW_SKY_CACHE_DIR"):
        return Path(chosen).expanduser().resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "airflow-sky").resolve()


def ensure_environment(progress: Callable[[str], None], version: str = SKYPILOT_VERSIONS[0]) -> Path:
    """Return the environment's interpreter, installing SkyPilot first if nobody has."""
    home = _home(version)
    if not (home / "complete").exists():
        if version == NIGHTLY:  # It is started only where no package index can be reached.
            raise SkySandboxError(
                "SkyPilot's nightly build is not installed. "
                "`tests/run-nightly` installs it, outside the network namespace."
            )
        install(progress, version)
    return home / "bin" / "python"


def require_isolation() -> None:
    """Raise unless this process's network namespace has only loopback."""
    if others := sorted({name for _, name in socket.if_nameindex()} - _INERT - {"lo"}):
        raise SkySandboxError(
            "The sandbox has not been checked against SkyPilot's nightly build, which might contact outside "
            "addresses. So it runs it only in a network namespace that has only loopback, "
            f"and this one also has {', '.join(others)}."
        )


def _requirements(version: str) -> tuple[str, ...]:
    package = "skypilot-nightly" if version == NIGHTLY else f"skypilot=={version}"
    requirements: tuple[str, ...] = (package, "grpcio>=1.63", "protobuf>=5.29.6,<7", "uv")
    if version in ("0.13.0", "0.12.3"):  # they set no upper bounds, and do not start on these packages' later releases
        requirements += ("fastapi<0.137", "starlette<1.3", "sqlalchemy<2.1")
    return requirements


def _home(version: str) -> Path:
    cache = shell_safe(cache_directory(), "Set AIRFLOW_SKY_CACHE_DIR to another folder.")
    recipe = repr((_requirements(version), _LOADER, os.path.realpath(sys.executable), sys.version))
    return cache / f"skypilot-{version}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"


def install(progress: Callable[[str], None], version: str) -> None:
    """Install a release unless it is there, or the newest nightly build in place of the last one."""
    home, nightly = _home(version), version == NIGHTLY
    cache, done = home.parent, home / "complete"
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache / "install.lock", lambda: progress("Waiting for another process to install SkyPilot")):
        if done.exists() and not nightly:
            return
        progress(f"Installing SkyPilot {version} into {home} ({'' if nightly else 'first use only, '}about 350 MB)")
        started = time.monotonic()
        done.unlink(missing_ok=True)
        shutil.rmtree(home, ignore_errors=True)
        _uv(cache, progress, "venv", "--quiet", "--no-project", "--python", os.path.realpath(sys.executable), str(home))
        pip_install = ("pip", "install", "--python", str(home / "bin" / "python"))
        newest = ("--refresh-package", "skypilot-nightly") if nightly else ()
        _uv(cache, progress, *pip_install, *newest, *_requirements(version))
        _uv(cache, progress, *pip_install, "--quiet", "--target", str(home / PIP_FOLDER), "pip")
        (next(home.glob("lib/python*/site-packages")) / "airflow_sky_sandbox.pth").write_text(_LOADER)
        done.touch()
        progress(f"Installed SkyPilot in {time.monotonic() - started:.0f} s")


def index_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the package index and the certificates that pip would use, as uv's variables. uv's own settings win."""
    config = configparser.RawConfigParser(strict=False)
    user = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = ["/etc/pip.conf", Path.home() / ".pip/pip.conf", user / "pip/pip.conf", Path(sys.prefix) / "pip.conf"]
    try:
        config.read([*map(str, files), environ.get("PIP_CONFIG_FILE", os.devnull)])
    except configparser.Error as error:
        raise SkySandboxError(f"pip's configuration cannot be read ({type(error).__name__}).") from None
    settings = {}
    for option, names in (("index-url", ("UV_DEFAULT_INDEX", "UV_INDEX_URL")), ("cert", ("SSL_CERT_FILE",))):
        value = environ.get("PIP_" + option.upper().replace("-", "_"))
        value = value or config.get("install", option, fallback=None) or config.get("global", option, fallback=None)
        if value and not any(name in environ for name in names):
            settings[names[0]] = value
    return settings


def _uv(cache: Path, progress: Callable[[str], None], *arguments: str) -> None:
    scratch = cache / "tmp"
    scratch.mkdir(exist_ok=True)
    # The caller's constraints are Airflow's, and SkyPilot conflicts with them.
    env = {name: value for name, value in os.environ.items() if name not in ("UV_CONSTRAINT", "UV_OVERRIDE")}
    env |= index_settings(env) | {"UV_CACHE_DIR": str(cache / "uv"), "TMPDIR": str(scratch), "NO_COLOR": "1"}
    said = []
    command = [uv.find_uv_bin(), *arguments]
    with subprocess.Popen(command, env=env, cwd=cache, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        for raw in process.stderr or ():
            line = raw.decode(errors="replace").strip()
            said.append(line)
            if line.startswith(("Resolved", "Downloading skypilot", "Prepared", "Installed")):
                progress(f"  {line}")
    if process.returncode:
        raise SkySandboxError("SkyPilot could not be installed. uv said:\n" + "\n".join(said[-15:]))
