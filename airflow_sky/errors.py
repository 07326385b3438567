"""Everything that this package raises. There is one class for each thing that a caller would handle differently."""

from __future__ import annotations

from typing import Any

__all__ = [
    "SkyAuthError",
    "SkyConfigError",
    "SkyError",
    "SkyJobFailedError",
    "SkyNotFoundError",
    "SkyProtocolError",
    "SkyRequestError",
    "SkySandboxError",
    "SkyTimeoutError",
    "SkyTransferError",
    "SkyUnavailableError",
    "SkyVersionError",
]


class SkyError(Exception):
    """The base class of all the provider's errors.

    When a job operator raises one, its ``job`` is the dict that the task would have returned, or None before a launch.
    """

    job: dict[str, Any] | None = None


class SkyConfigError(SkyError):
    """An argument, a task file or a connection is wrong. Trying again cannot help."""


class _MissingConnectionError(SkyConfigError):
    """Airflow has no such connection. It also says so when its secrets backend is down, so a retry can help."""


class SkyAuthError(SkyError):
    """The server refused the credentials, or wants a person to sign in."""


class SkyProtocolError(SkyError):
    """The server that answered is not SkyPilot, or its answer cannot be read."""


class SkyVersionError(SkyError):
    """The server is too old for this provider or for this call, or the provider is too old for the server."""


class SkyUnavailableError(SkyError):
    """The server stayed unreachable or overloaded, although the provider repeated its call."""


class SkyRequestError(SkyError):
    """SkyPilot accepted a request and reported that it failed. ``kind`` is the name of its exception class."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class SkyNotFoundError(SkyError):
    """There is no such job. A command also says this of a task, a file or a service that it cannot find."""


class SkyJobFailedError(SkyError):
    """A job ended without the outcome that was asked for, or a service's new version cannot become ready."""


class SkyTransferError(SkyJobFailedError):
    """A job failed because an input could not be fetched or an output could not be saved, and not in its program."""


class SkyTimeoutError(SkyError):
    """A job did not start, print or end in the time allowed, or a service was not ready in it."""


class SkySandboxError(SkyError):
    """The sandbox could not do what was asked."""
