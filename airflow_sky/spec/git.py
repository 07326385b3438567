"""A git workdir. SkyPilot's server does not read its url or ref: it clones what the task's variables name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

_URL = re.compile(r"(https?|ssh)://(?:([^@/]+)@)?(\w[^:/@\s]*)(:\d+)?/(\S+)")
_SCP = re.compile(r"(?:([^@/:\s]+)@)?(\w[^:/@\s]*):(?!//)(\S+)")
REF_VARIABLES = ("GIT_BRANCH", "GIT_TAG", "GIT_COMMIT_HASH")


@dataclass(frozen=True)
class GitWorkdir:
    """A git repository to clone as the workdir, and the credentials for it."""

    url: str
    ref: str | None
    token: str | None = field(repr=False)
    ssh_key: str | None = field(repr=False)

    @classmethod
    def of(cls, url: str, ref: str | None, secrets: Mapping[str, str]) -> GitWorkdir | None:
        """Build a workdir, or return None if git would not know the URL.

        Without a key, an SSH address is cloned over HTTPS.
        """
        bare, key = url.strip().rstrip("/").removesuffix(".git"), secrets.get("GIT_SSH_KEY")
        if full := _URL.fullmatch(bare):
            scheme, user, host, port, path = full.groups(default="")
        elif short := _SCP.fullmatch(bare):
            (user, host, path), scheme, port = short.groups(default=""), "ssh", ""
        else:
            return None
        if scheme == "ssh" and key:
            return cls(f"ssh://{user or 'git'}@{host}{port}/{path}.git", ref, None, key)
        return cls(f"https://{host}{'' if scheme == 'ssh' else port}/{path}.git", ref, secrets.get("GIT_TOKEN"), None)

    def envs(self, refs: frozenset[str] | None) -> dict[str, str]:
        """Return the variables that tell SkyPilot what to clone.

        ``refs`` are the repository's, if known. A tag that is taken for a branch still clones into a new folder.
        """
        if not self.ref:
            return {"GIT_URL": self.url}
        if f"refs/heads/{self.ref}" in (refs or ()):
            kind = "GIT_BRANCH"
        elif f"refs/tags/{self.ref}" in (refs or ()):
            kind = "GIT_TAG"
        else:
            kind = "GIT_COMMIT_HASH" if self.may_be_commit else "GIT_BRANCH"
        return {"GIT_URL": self.url, kind: self.ref}

    @property
    def may_be_commit(self) -> bool:
        return re.fullmatch(r"[0-9a-fA-F]{7,64}", self.ref or "") is not None
