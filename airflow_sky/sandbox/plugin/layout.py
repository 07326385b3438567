"""Where things are in a sandbox's folder, and the environment that its processes start from."""

from __future__ import annotations

import getpass
import os
from pathlib import Path

HOST = "127.0.0.1"
PACKAGE = "sky_sandbox"
PIP_FOLDER = "pip-for-nodes"

# Every process carries these, so that exactly ours can be found and ended, whoever started them.
ROOT_VAR = "AIRFLOW_SKY_SANDBOX"
NODE_VAR = "AIRFLOW_SKY_SANDBOX_NODE"
# In a job: the keys of its `resources` that had no effect.
IGNORED_VAR = "AIRFLOW_SKY_SANDBOX_IGNORED"
# In the API server: the port of its request queue.
QUEUE_PORT_VAR = "AIRFLOW_SKY_SANDBOX_QUEUE_PORT"


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.lock = root / "airflow-sky.lock"
        self.state = root / "sandbox.json"
        self.run = root / "run"
        self.home = self.run / "home"
        self.nodes = self.run / "nodes"
        self.tmp = self.run / "tmp"
        self.store = self.run / "store"
        self.buckets = self.run / "buckets"
        self.lib = self.run / "lib"
        self.log = self.run / "server.log"
        self.skylet_log = self.run / "controller-skylet.log"
        self.conditions = self.run / "conditions.json"
        self.token = self.run / "token"
        self.admin_password = self.run / "admin-password"
        self.internal_key = self.run / "internal-key"

    @classmethod
    def current(cls) -> Layout:
        """Return the layout of the sandbox that this process belongs to."""
        return cls(Path(os.environ[ROOT_VAR]))


def base_environment(layout: Layout, home: Path, tmp: Path, path: str) -> dict[str, str]:
    """Return the environment variables that every process of the sandbox starts with."""
    return {
        ROOT_VAR: str(layout.root),
        "HOME": str(home),
        "TMPDIR": str(tmp),
        "PATH": path,
        "USER": _user(),
        "LANG": "C.UTF-8",
        "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
        # SkyPilot renames its workers, which would otherwise overwrite the environment that marks them as ours.
        "SPT_NOENV": "1",
    }


def write_private(path: Path, text: str) -> None:
    """Write a file that only its owner can read, and that a reader sees whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
    draft.replace(path)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        return "sandbox"
