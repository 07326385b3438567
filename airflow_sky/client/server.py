"""Where an API server is, and who we are to it."""

from __future__ import annotations

import base64
import hashlib
import re
from dataclasses import dataclass, field

from airflow_sky.client.masking import Shape
from airflow_sky.errors import SkyConfigError

_USER_ID = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9-]*")
_DEFAULT_USER = "airflow"
# The server gives each job a token of its own, as SKYPILOT_SERVICE_ACCOUNT_TOKEN, which has all our user's rights.
_ANY_TOKEN = Shape(r"sky_eyJ[\w-]+\.[\w-]+\.[\w-]+")


@dataclass(frozen=True)
class Server:
    """The address of an API server, and the credentials for it."""

    url: str  # no credentials, no trailing slash
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    verify: bool | str = True
    dashboard_url: str | None = None

    @property
    def authorization(self) -> str | None:
        """The value of the ``Authorization`` header, if there are credentials."""
        if self.login:
            return "Basic " + base64.b64encode(f"{self.login}:{self.password or ''}".encode()).decode()
        return f"Bearer {self.password}" if self.password else None

    @property
    def secrets(self) -> list[str]:
        """What to mask: the credentials, and any service account token."""
        own = [self.password, self.authorization.split(" ", 1)[1]] if self.password and self.authorization else []
        return [*own, _ANY_TOKEN]

    def dashboard(self, page: str) -> str:
        """Return the URL of a page in SkyPilot's dashboard."""
        return f"{self.dashboard_url or self.url + '/dashboard'}/{page}"


@dataclass(frozen=True)
class Identity:
    """The user and workspace that were asked for. An authenticated user takes the user's place, or impersonates."""

    user_id: str | None = None
    user_name: str | None = None
    workspace: str | None = None
    impersonate: bool = False

    def __post_init__(self) -> None:
        if self.user_id is not None and not _USER_ID.fullmatch(self.user_id):
            raise SkyConfigError(
                f"user_id {self.user_id!r} would be dropped by SkyPilot, which would file the job under its own user. "
                "An id has only letters, digits and '-', and does not start with '-'. "
                "For an e-mail address or any other name, pass user_name and leave user_id out."
            )

    def over(self, default: Identity) -> Identity:
        """Fill the gaps from ``default``.

        Id and name stay a pair: SkyPilot renames a user whose id arrives with another name.
        """
        same_user = self.user_id in (None, default.user_id) and self.user_name in (None, default.user_name)
        user = default if same_user else self
        return Identity(user.user_id, user.user_name, self.workspace or default.workspace, default.impersonate)

    @property
    def user(self) -> str | None:
        """The id that was asked for, or else the name."""
        return self.user_id or self.user_name

    def matches(self, user_id: str | None, user_name: str | None) -> bool:
        """Return whether one of the server's users is the one that was asked for."""
        return self.user is not None and (self.id == user_id or (not self.user_id and self.user_name == user_name))

    @property
    def id(self) -> str:
        """The id to send: for a name alone, the one that the server derives at single sign-on."""
        return self.user_id or hashlib.md5(self.name.encode(), usedforsecurity=False).hexdigest()[:8]

    @property
    def name(self) -> str:
        return self.user_name or self.user_id or _DEFAULT_USER


@dataclass(frozen=True)
class ServerInfo:
    """The server's version, and who we are to it."""

    version: str
    api_version: int
    user_id: str
    user_name: str
    authenticated: bool  # the server chose the user, from the credentials
    caller_id: str | None = None  # the service account, if it impersonates that user

    @property
    def acts_as(self) -> str | None:
        """The id of the user whom we impersonate, if any."""
        return self.user_id if self.caller_id else None

    def ignores(self, asked: Identity) -> bool:
        """Return whether the server files our requests under another user than the one that was asked for."""
        is_asked = self.acts_as or asked.user is None or asked.matches(self.user_id, self.user_name)
        return self.authenticated and not is_asked
