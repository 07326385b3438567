"""Has a service account act as one of the server's users, and makes sure that it does."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace

import httpx

from airflow_sky.client import replies
from airflow_sky.client.masking import Masker
from airflow_sky.client.server import Identity, ServerInfo
from airflow_sky.errors import SkyAuthError, SkyConfigError

HEADER = "X-SkyPilot-Impersonate-User"
_SINCE, _RELEASE = 68, "0.14.3"


async def impersonated(
    caller: ServerInfo, asked: Identity, whoami: Callable[[str], Awaitable[httpx.Response]]
) -> ServerInfo:
    """Return who we are with the header. The health route ignores it, as do older servers, and a proxy can drop it."""
    if not (asked.user and caller.ignores(asked)):
        return caller
    cannot = f"The connection has `impersonate`, but cannot act as user {asked.user!r}"
    if caller.api_version < _SINCE:
        raise SkyConfigError(
            f"{cannot}: SkyPilot {caller.version} would file everything under {caller.user_name}. Upgrade the server "
            f"to {_RELEASE}, or remove `impersonate`."
        )
    if not (asked.user.isascii() and asked.user.isprintable()):
        raise SkyConfigError(f"{cannot}: that name does not fit in a header. Give the user's id as user_id.")
    response = await whoami(asked.user)
    if response.status_code == 403:
        raise SkyAuthError(
            f"{cannot}. SkyPilot says: {replies.refusal(response, Masker())} It needs the token of a service account "
            "with the admin role, `rbac.allow_impersonation: true` in the server's config, and a user who exists."
        )
    if response.status_code != 200:
        raise replies.http_error(response, Masker())
    user = replies.json_of(response)
    if not isinstance(user, dict) or asked.user not in (user.get("id"), user.get("name")):
        raise SkyConfigError(f"{cannot}: the server has ignored {HEADER}. Check that its proxy passes that on.")
    return replace(caller, user_id=str(user["id"]), user_name=str(user["name"]), caller_id=caller.user_id)
