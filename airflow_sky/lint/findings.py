"""What a check has found, and where."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

ERROR, WARNING, NOTE = "error", "warning", "note"  # a note says what could not be checked
_PLACE = re.compile(r"(/[^\n]*?), line (\d+): (.*)", re.DOTALL)


@dataclass(frozen=True, order=True)
class Finding:
    """One finding. Its fields are the keys of ``lint --json``."""

    file: str
    line: int
    severity: str = ERROR
    message: str = ""
    dag_id: str = ""
    task_id: str = ""

    def saying(self, severity: str, message: str) -> Finding:
        """Return a finding about the same task. A message that starts with a file and a line gives its place."""
        if found := _PLACE.fullmatch(message):
            return replace(self, file=found[1], line=int(found[2]), severity=severity, message=found[3])
        return replace(self, severity=severity, message=message)
