"""What services and pools have in common: applying a version once, reading a replica's log, and going down.

SkyPilot reports success for much that it has not done, so each step is read back.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

import anyio

from airflow_sky.client.lines import lines_of
from airflow_sky.client.progress import LongWait
from airflow_sky.client.rest import RestClient, Row
from airflow_sky.client.retry import Log, OutcomeUnknown
from airflow_sky.client.serve import POOL, Kind
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.backends.history import Setback
from airflow_sky.jobs.logs.framing import OWN_LINE
from airflow_sky.jobs.logs.printer import head, mask_and_cut
from airflow_sky.spec.fingerprint import Description, hash_of
from airflow_sky.spec.git import REF_VARIABLES
from airflow_sky.spec.model import Document, Spec
from airflow_sky.spec.references import INPUT

UPDATE_MODES = ("rolling", "blue_green")
BROKEN_STATUSES = ("CONTROLLER_FAILED", "FAILED_CLEANUP")

RESEND_AFTER = 30.0
_POLL, _LONGEST_POLL = 3.0, 30.0
_STUCK_AFTER = 3600.0
_CHANGING = ("SHUTTING_DOWN", "CONTROLLER_INIT")
_LOG_LINES, _LOG_WIDTH, _LOG_WAIT = 40, 500, 60.0
_ROUND_LINES = 5000  # enough for an attempt in each zone of each cloud


class Waiting(LongWait):
    """A wait for a service or a pool, which logs what it waits for when that changes."""

    def __init__(self, log: Log) -> None:
        super().__init__(_POLL, _LONGEST_POLL)
        self._log = log

    async def saying(self, message: str) -> None:
        """Pause until the next poll."""
        if self.should_log(message):
            self._log.info("%s", message)
        await self.pause()


async def find(client: RestClient, kind: Kind, name: str, wake: bool = False) -> Row | None:
    """Read one record. A caller that acts when there is none must ``wake`` a stopped controller, to be sure."""
    return (await client.serve_status(kind, [name], wake)).get(name)


def digest_of(task: Document, spec: Spec, blob_id: str | None, description: Description) -> str:
    """Hash a version: its task, its upload, and what its references stand for.

    Unlike the description, this has the secrets in it, as the version has.
    """
    lasting = dict(task)
    if spec.repositories:  # the description has the commit, unless that is not to count
        lasting["envs"] = {name: value for name, value in task["envs"].items() if name not in REF_VARIABLES}
    if contents := sorted(it for it in description.contents.items() if it[0].kind != INPUT):
        lasting["references"] = contents
    return hashlib.sha256(json.dumps([lasting, blob_id], default=str).encode()).hexdigest()[:16]


def kept_settings(
    kind: Kind, name: str, record: Row | None, asked: Mapping[str, str], ignored: Collection[str]
) -> dict[str, str]:
    """Return the settings that stay as they were created, for a version's metadata. Raises if one is to change."""
    kept = {**asked, **(record["kept"] if record else {})}
    if changed := [it for it in asked if asked[it] != kept[it] and it not in ignored]:
        advice = " A setting in the task's own `config:` can change." if "sky_config" in changed else ""
        raise SkyConfigError(
            f"SkyPilot keeps the `{'` and `'.join(changed)}` with which {kind.noun} {name} was created, and would "
            f"ignore the change. Take the {kind.noun} down first, or go on without that change by passing "
            f"ignore_changes={json.dumps(changed)}.{advice}"
        )
    return kept


def needs_recording(log: Log, kind: Kind, record: Row | None, kept: Mapping[str, str]) -> bool:
    """Return whether a new version has to record a setting, without which a later change to it would not show."""
    if unknown := [name for name, value in kept.items() if value and record and name not in record["kept"]]:
        log.warning(
            "The %s does not say which `%s` it was created with. A new version records this one. If it is not the "
            "same, take the %s down, since SkyPilot keeps the first.",
            *(kind.noun, "` and `".join(unknown), kind.noun),
        )
    return bool(unknown)


def settings_hash(config: Document) -> str:
    """Hash SkyPilot's settings, in whichever order their keys are."""
    return hash_of(with_sorted_keys(config))[:12] if config else ""


def with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_sorted_keys(value[key]) for key in sorted(value, key=str)}
    return [with_sorted_keys(it) for it in value] if isinstance(value, list) else value


def needs_store(kind: Kind) -> str:
    """Say what a server without an object store cannot do with local files."""
    return (
        f"SkyPilot can update or resize such a {kind.noun} only through an object store. Without one, take the "
        f"{kind.noun} down and apply it again, or fetch the files in its `setup`."
    )


async def apply(client: RestClient, kind: Kind, name: str, change: Callable[[Row | None], Awaitable[None]]) -> None:
    """Give ``change`` the record once no request of ours can still alter it, and again if its request is in doubt.

    Each apply is a new version, which can restart every replica. So ``change`` sends one only if the record's hash
    differs from its own.
    """
    title, deadline = f"{kind.noun.capitalize()} {name}", None
    wake = kind is POOL  # creating a service restarts its controller anyway, and is refused if the name is taken
    while True:
        try:
            await client.await_requests(kind.applies, name.__eq__, f"apply {kind.noun} {name}")
            wait = Waiting(client.log)
            while (record := await find(client, kind, name, wake)) and record["status"] in _CHANGING:
                await wait.saying(f"{title} is not applied yet: it is {record['status']}.")
            if record and record.get("is_withheld"):
                raise SkyConfigError(
                    f"{title} belongs to SkyPilot's user {record['user_hash']}. Only its creator or an admin may see "
                    f"its spec or change it, so this task cannot tell whether it is as asked. Apply it as that user, "
                    "or give this one another name."
                )
            return await change(record)
        except (OutcomeUnknown, SkyRequestError) as error:
            if "no cloud with object store" in (problem := str(error)):
                raise SkyConfigError(
                    f"{title} has local files, and this server has no object store. {needs_store(kind)}"
                ) from None
            if isinstance(error, SkyRequestError) and "still initializing" not in problem:
                raise
        deadline = deadline or anyio.current_time() + client.retry_timeout
        if anyio.current_time() > deadline:
            raise SkyTimeoutError(f"{title} could not be applied in {client.retry_timeout:g} s: {problem}.")
        client.log.info("%s is not applied yet: %s.", title, problem)
        await asyncio.sleep(2 * _POLL)


async def send_down(client: RestClient, kind: Kind, name: str, purge: bool) -> None:
    """Ask SkyPilot for a down, unless that would hit others too.

    It looks the name up with SQL's LIKE, in which ``_`` is any character and case may not count.
    """
    if not name or set(name) & set("*?[%"):
        raise SkyConfigError(
            f"{name!r} is not a {kind.noun}'s name. SkyPilot would take down every {kind.noun} that it matches."
        )
    pattern = re.compile(".".join(map(re.escape, name.split("_"))), re.IGNORECASE)
    if others := [it for it in await client.serve_status(kind, None) if it != name and pattern.fullmatch(it)]:
        raise SkyConfigError(
            f"SkyPilot would take {kind.noun} {others[0]} down together with {name}, as it ignores case and reads _ "
            f"as any character. Take {others[0]} down first, or give it another name."
        )
    await client.serve_down(kind, name, purge)


async def take_down(
    client: RestClient, kind: Kind, name: str, purge: bool, busy: Callable[[], Awaitable[str | None]] | None = None
) -> None:
    """Take a service or a pool down, and wait until it has gone. ``busy`` says why the down has to wait, if it has.

    The shutdown may take any time. Only downs that have no effect are given up on. A purge makes SkyPilot forget
    replicas without ending them, so it is sent only for a failure, or for a shutdown that is stuck.
    """
    title, wait, sent = f"{kind.noun.capitalize()} {name}", Waiting(client.log), list[float]()
    going_since = None
    while record := await find(client, kind, name, wake=True):
        status = record["status"]
        if status in BROKEN_STATUSES and not purge:
            raise SkyError(f"{title} is {status}. Check the cloud for its {kind.replica}s, then use purge=True.")
        state, now = None, anyio.current_time()
        if status == "SHUTTING_DOWN":
            sent.clear()
            going_since = now if going_since is None else going_since
            if purge and now - going_since > _STUCK_AFTER:
                client.log.warning("%s is stuck, and is purged. Check the cloud for its %ss.", title, kind.replica)
                await send_down(client, kind, name, purge=True)
        elif state := busy and await busy():
            sent.clear()
        elif not sent or now - sent[-1] >= RESEND_AFTER:
            if sent and sent[-1] - sent[0] > client.retry_timeout:
                raise SkyTimeoutError(f"{title} is still {status}, after {len(sent)} downs.")
            await send_down(client, kind, name, purge=status in BROKEN_STATUSES)
            sent.append(anyio.current_time())
        await wait.saying(f"Taking {kind.noun} {name} down: {state or f'it is {status}'}.")
    client.log.info("%s is gone.", title)


async def replica_log(client: RestClient, kind: Kind, name: str, replica: Row) -> str:
    """Return the last lines of the log of a replica of the latest version, masked, or say why there are none."""
    title = f"{kind.replica} {replica['replica_id']}"
    with anyio.move_on_after(_LOG_WAIT):
        try:
            if (secrets := await client.serve_secrets(kind, name, replica["version"])) is None:
                return f"The log of {title} is not shown, as the secrets of its version could not be read."
            mask = client.mask.including(secrets)
            own, other = deque[str](maxlen=_LOG_LINES), deque[str](maxlen=_LOG_LINES)
            async for line in lines_of(client.replica_logs(kind, name, replica["replica_id"])):
                (own if OWN_LINE.match(line) or line.startswith("ERROR") else other).append(head(line, _LOG_WIDTH))
            last = (mask_and_cut(line, _LOG_WIDTH, mask) for line in own or other)
            return "\n    ".join([f"The log of {title}:", *last])
        except SkyError as error:
            return f"The log of {title} could not be read: {error}"
    return f"The log of {title} did not come in time."


async def failure_to_provision(client: RestClient, kind: Kind, name: str, replica: Row) -> Setback | None:
    """Read why a replica has no machine, if that can be told soon. SkyPilot would try for ever."""
    with anyio.move_on_after(_LOG_WAIT), contextlib.suppress(SkyError):
        last = deque[str](maxlen=_ROUND_LINES)
        async for line in lines_of(client.replica_logs(kind, name, replica["replica_id"])):
            last.append(line)
        return Setback.of_replica(last)
    return None
