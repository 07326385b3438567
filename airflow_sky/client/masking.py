"""Hides secret values in text that came from a server or a job."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

_SHORTEST_PART = 5  # a line of a longer secret that is shorter than this, such as "{", gives nothing away


class Shape(str):
    """A regular expression, for a secret whose value is not known."""


class Masker:
    """Replaces each secret with ``***``: whole, line by line (logs arrive as lines), and as JSON or Python quote it."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.secrets = frozenset(secret for secret in secrets if secret.strip())
        forms = set()
        shapes = sorted(secret for secret in self.secrets if isinstance(secret, Shape))
        self.values = self.secrets.difference(shapes)
        for secret in self.values:
            forms |= {secret.strip(), json.dumps(secret)[1:-1], repr(secret)[1:-1]}
            forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_PART}
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), *shapes])) if self.secrets else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub("***", text) if self._pattern else text

    def including(self, secrets: Iterable[str]) -> Masker:
        return Masker([*self.secrets, *secrets])


class Withholder(Masker):
    """For where a job's secrets are not known: none of its text gets through."""

    def __call__(self, text: str) -> str:
        return ""

    def including(self, secrets: Iterable[str]) -> Masker:
        return self
