"""A function's call, ready to be sent."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Script:
    """The shell script that calls a function in its job, and what that script needs."""

    text: str = field(repr=False)
    # What it runs, without where that is written and without our own code. These stand for it in the digest.
    parts: Mapping[str, Any] = field(repr=False)
    # What it is told that can differ between tries. That counts in a cache key, but is no reason for another job.
    parts_of_try: Mapping[str, Any] = field(repr=False)
    upload: bytes | None = field(repr=False)  # the call, if it is too large to be in the script
    archive: bytes = field(repr=False)  # the call, wherever it goes
    stored: Mapping[str, str]  # the URLs of arguments that are in a store, by SHA-256
    secrets: Mapping[str, str]  # templates, by variable
    airflow_import: str | None  # where its code imports more of Airflow than a job has
    variables: Mapping[str, str] = field(repr=False)  # that the DAG file sets, and so does it
    unsent_variables: Mapping[str, str]  # that it reads, with where the parse sets each
    given: Mapping[str, str]  # a hash of each argument, whatever the code around it
    values: Mapping[str, Any] = field(repr=False)  # as they are sent, by what an error calls each
    arguments: Mapping[str, Any] = field(repr=False)  # as they were given, by the names of their parameters

    @functools.cached_property
    def upload_name(self) -> str:
        return hashlib.sha256(self.upload or b"").hexdigest()

    @property
    def call(self) -> str:
        return json.dumps(self.parts)
