"""A git workdir. SkyPilot's server does not read its url or ref: it clones what the task's variables name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from airflow_sky.errors import SkyConfigError

_URL = re.compile(r"(https?|ssh)://(?:([^@/]+)@)?(\w[^:/@\s]*)(:\d+)?/(\S+)")
_SCP = re.compile(r"(?:([^@/:\s]+)@)?(\w[^:/@\s]*):(?!//)(\S+)")
REF_VARIABLES = ("GIT_BRANCH", "GIT_TAG", "GIT_COMMIT_HASH")


@dataclass(frozen=True)
class GitWorkdir:
    url: str
    ref: str | None
    token: str | None = field(repr=False)
    ssh_key: str | None = field(repr=False)
    commit: str | None = None  # what `ref` stands for, if the repository has said

    @classmethod
    def of(cls, url: str, ref: str | None, secrets: Mapping[str, str]) -> GitWorkdir | None:
        """Build a workdir, or return None if git would not know the URL.

        Without a key, an SSH address is cloned over HTTPS.
        """
        bare, key = url.strip().rstrip("/").removesuffix(".git"), secrets.get("GIT_SSH_KEY")
        ref = ref or next(filter(None, map(secrets.get, REF_VARIABLES)), None)
        commit = ref if re.fullmatch(r"[0-9a-fA-F]{40}|[0-9a-fA-F]{64}", ref or "") else None
        if full := _URL.fullmatch(bare):
            scheme, user, host, port, path = full.groups(default="")
        elif short := _SCP.fullmatch(bare):
            (user, host, path), scheme, port = short.groups(default=""), "ssh", ""
        else:
            return None
        if scheme == "ssh" and key:
            return cls(f"ssh://{user or 'git'}@{host}{port}/{path}.git", ref, None, key, commit)
        port = "" if scheme == "ssh" else port
        return cls(f"https://{host}{port}/{path}.git", ref, secrets.get("GIT_TOKEN"), None, commit)

    @property
    def address(self) -> str:
        return f"{self.url} {self.ref or 'HEAD'}"

    @property
    def may_be_commit(self) -> bool:
        return re.fullmatch(r"[0-9a-fA-F]{7,64}", self.ref or "") is not None

    def at(self, refs: Mapping[str, str]) -> GitWorkdir:
        """Return the workdir at the commit that its ref now stands for. ``refs`` are the repository's."""
        # An annotated tag is an object of its own, and is listed a second time with its commit.
        named = f"refs/heads/{self.ref}", f"refs/tags/{self.ref}^{{}}", f"refs/tags/{self.ref}"
        names = named if self.ref else ["HEAD"]
        if not (commit := next((refs[it] for it in names if it in refs), self.ref if self.may_be_commit else None)):
            raise SkyConfigError(f"{self.url} has no branch or tag {self.ref or 'HEAD'}.")
        return replace(self, commit=commit)

    def envs(self) -> dict[str, str]:
        """Return the variables that tell SkyPilot what to clone. A tag that is taken for a branch still clones."""
        if commit := self.commit or (self.may_be_commit and self.ref):
            return {"GIT_URL": self.url, "GIT_COMMIT_HASH": commit}
        return {"GIT_URL": self.url} | ({"GIT_BRANCH": self.ref} if self.ref else {})
