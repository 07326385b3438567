"""Asks a git repository which commits its branches and tags stand for."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile

_PATIENCE = 20


def list_refs(url: str, token: str | None, ssh_key: str | None) -> dict[str, str] | None:
    """Return the commits of a repository's HEAD, branches and tags, or None if it cannot be read from here.

    None says nothing of whether the job's node can clone it.
    """
    env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", "GIT_ASKPASS": "true"}
    if token:  # in the environment, where other users cannot read it
        signed = url.replace("https://", f"https://{token}@", 1)
        env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": f"url.{signed}.insteadOf", "GIT_CONFIG_VALUE_0": url}
    with tempfile.NamedTemporaryFile("w") as key:
        key.write(f"{ssh_key}\n")
        key.flush()
        # SkyPilot's own clone checks no host key either, and all that is learned here is a commit's name.
        options = ("BatchMode=yes", "IdentitiesOnly=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null")
        env["GIT_SSH_COMMAND"] = shlex.join(["ssh", "-F", "none", "-i", key.name, *(f"-o{it}" for it in options)])
        try:
            listing = subprocess.check_output(
                ["git", "-c", "credential.helper=", "ls-remote", "--", url, "HEAD", "refs/heads/*", "refs/tags/*"],
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_PATIENCE,
            )
        except (OSError, ValueError, subprocess.SubprocessError):
            return None
    lines = (line.partition("\t") for line in listing.decode(errors="replace").splitlines())
    return {name: commit for commit, _, name in lines}
