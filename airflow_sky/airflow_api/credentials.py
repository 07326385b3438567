"""Hands a job cloud credentials from Airflow's connections. They go as secrets: a pool's job has no mounts."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_sky.client.masking import LooseShape, Shape
from airflow_sky.compat import AirflowNotFoundException, BaseHook
from airflow_sky.compat.triggerer import check_lookup
from airflow_sky.errors import SkyConfigError, SkyError, _MissingConnectionError
from airflow_sky.remote.values import GCP_KEY

# A role's keys differ each time that it is assumed, so a trigger or a later try can know them only by their shape.
_AWS_SHAPES = [
    Shape(r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"),
    Shape(r"\b(?:IQoJb3JpZ2lu|F[Qw]o[DG]ZXIvYXdz|AQoDYXdz)[A-Za-z0-9/+]{100,}={0,2}"),  # how STS's tokens begin
    LooseShape(r"(?<![A-Za-z0-9/+])(?=[a-z0-9/+]*[A-Z])[A-Za-z0-9/+]{40}(?![A-Za-z0-9/+])"),
    LooseShape(r"(?<![A-Za-z0-9/+])[A-Za-z0-9/+]{200,}={0,2}"),
]
# Google's libraries read a key from a file only. It has no line end, so that a script's lines keep their numbers.
_GCP_PRELUDE = (
    '_sky_key=$(mktemp); trap \'rm -f "$_sky_key"\' EXIT; printenv AIRFLOW_SKY_GCP_KEY > "$_sky_key"; '
    'export GOOGLE_APPLICATION_CREDENTIALS="$_sky_key" CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE="$_sky_key"; '
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")
_CA_PRELUDE = 'export AWS_CA_BUNDLE=$(mktemp); echo {} | base64 -d > "$AWS_CA_BUNDLE"; '


@dataclass
class Credentials:
    """The variables, secrets and shell lines that give a job its cloud credentials."""

    envs: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    prelude: str = ""


def credentials_for(conn_ids: Mapping[str, Any]) -> Credentials:
    """Read the credentials of these connections, which are given by cloud."""
    found = Credentials()
    for cloud, conn_id in conn_ids.items():
        if cloud not in ("aws", "gcp"):
            raise SkyConfigError(f"`credentials` takes the keys aws and gcp, not {cloud!r}.")
        (_add_aws if cloud == "aws" else _add_gcp)(found, connection_of(conn_id))
    return found


def credential_masks(conn_ids: Mapping[str, Any]) -> list[str]:
    """Return what to hide in the job's log. Finding this out asks no cloud for anything."""
    masks: list[str] = []
    for cloud, conn_id in conn_ids.items():
        connection = connection_of(conn_id)
        if cloud == "aws":
            extra = _extra(connection)
            stored = connection.login, connection.password, *(extra.get(f"aws_{name}") for name in _AWS_EXTRAS)
            fixed = (connection.password or extra.get("aws_secret_access_key")) and not extra.get("role_arn")
            masks += [*(() if fixed else _AWS_SHAPES), *(str(value) for value in stored if value)]
        else:
            key = _gcp_key(connection)
            parts = key, key.get("source_credentials") or {}
            masks += [json.dumps(key), *(str(it[name]) for it in parts for name in _GCP_SECRETS if it.get(name))]
    return masks


def whose_credentials(cloud: str, conn_id: str) -> list[Any]:
    """Say whose a connection's credentials are, and for which service, in a way that outlasts a rotation."""
    connection = connection_of(conn_id)
    if cloud == "aws":
        return [conn_id, _extra(connection).get("role_arn"), aws_endpoint(conn_id)[0]]
    return [conn_id, _gcp_key(connection).get("client_email")]


_AWS_EXTRAS = ("access_key_id", "secret_access_key", "session_token")
_GCP_SECRETS = ("private_key", "private_key_id", "client_secret", "refresh_token", "access_token", "token")
_GCP_KEYS = ("keyfile_dict", "key_path", "credential_config_file")
# Each of these says whom Google's hook signs in as, in a way that only that hook can follow.
_GCP_OF_THE_HOOK = ("impersonation_chain", "key_secret_name", "idp_issuer_url", "is_anonymous")
_GCP_NO_IDENTITY = (
    *("project", "quota_project_id", "scope", "num_retries"),
    *("api_resource_configs", "labels", "location", "priority", "use_legacy_sql"),  # BigQuery's
)


def connection_of(conn_id: Any) -> Any:
    """Look up a connection, and raise if there is none.

    Given no connection, the providers' hooks would fall back on the worker's own identity.
    """
    check_lookup(str(conn_id))
    try:
        return BaseHook.get_connection(str(conn_id))
    except AirflowNotFoundException:
        raise _MissingConnectionError(
            f"`credentials` or a URL names {conn_id!r}, which Airflow does not have."
        ) from None


def _extra(connection: Any) -> dict[str, Any]:
    return {name.rpartition("__")[2]: value for name, value in connection.extra_dejson.items()}


def aws_hook(conn_id: str, service: str) -> Any:
    """Return Amazon's hook for a connection that exists."""
    return _aws_hook(connection_of(conn_id), service)


def aws_endpoint(conn_id: str) -> tuple[str, str]:
    """Return an AWS connection's endpoint for S3 and its region. Each is empty if the connection does not set it."""
    extra = _extra(connection_of(conn_id))
    of_s3 = ((extra.get("service_config") or {}).get("s3") or {}).get("endpoint_url")
    endpoint, region = _of_profile(conn_id, extra["profile_name"]) if extra.get("profile_name") else ("", "")
    return str(of_s3 or extra.get("endpoint_url") or endpoint), str(extra.get("region_name") or region)


def _of_profile(conn_id: str, name: str) -> tuple[str, str]:
    """Return the endpoint and the region that a profile has on the worker, since no node has that profile."""
    from botocore.session import Session

    config = Session().full_config
    if (profile := config["profiles"].get(name)) is None:
        raise SkyConfigError(f"Connection {conn_id!r} names the AWS profile {name!r}, which the worker does not have.")
    of_s3 = config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    return of_s3.get("endpoint_url") or profile.get("endpoint_url", ""), profile.get("region", "")


def aws_client_settings(conn_id: str) -> dict[str, Any]:
    """Return an AWS connection's ``verify`` and ``config_kwargs`` for a node. A CA's file is given by its content."""
    extra = _extra(connection_of(conn_id))
    config = dict(extra.get("config_kwargs") or {})
    if config.get("client_cert") or config.get("proxies_config") or "@" in str(config.get("proxies")):
        raise SkyConfigError(
            f"Connection {conn_id!r} has a certificate or a proxy's login in its config_kwargs, which cannot go to a "
            "node. Name a connection without that, and give the job its proxy as HTTPS_PROXY in `secrets`."
        )
    return {"verify": _verify(conn_id, extra.get("verify")), "config": config}


def _verify(conn_id: str, given: Any) -> bool | str | None:
    if given is None or isinstance(given, bool):
        return given
    try:
        found = _CERTIFICATE.findall(Path(given).read_text("latin-1"))  # the file may have a key too
    except (OSError, TypeError, ValueError):
        found = []
    if not found:
        raise SkyConfigError(
            f"The extra `verify` of connection {conn_id!r} must be true, false, or a CA's file on the worker."
        )
    return "\n".join([*found, ""])


def optional_gcp_key(conn_id: str) -> dict[str, Any] | None:
    """Return a Google connection's key, or None if it stands for the machine's own identity."""
    connection = connection_of(conn_id)
    is_plain = all(name in _GCP_NO_IDENTITY or not _is_set(value) for name, value in _extra(connection).items())
    return None if is_plain else _gcp_key(connection)


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() != "false"  # a connection's URI gives text


def _aws_hook(connection: Any, service: str) -> Any:
    try:
        from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
    except ImportError:
        raise SkyConfigError("AWS credentials need the extra `aws`: airflow-sky[aws].") from None
    return AwsBaseHook(aws_conn_id=connection.conn_id, client_type=service)


def _add_aws(found: Credentials, connection: Any) -> None:
    hook = _aws_hook(connection, "sts")
    try:
        keys = hook.get_credentials()
    except Exception as error:
        raise SkyError(f"Connection {connection.conn_id!r} gave no AWS credentials: {type(error).__name__}.") from error
    values = {"ACCESS_KEY_ID": keys.access_key, "SECRET_ACCESS_KEY": keys.secret_key, "SESSION_TOKEN": keys.token}
    found.secrets |= {f"AWS_{name}": value for name, value in values.items() if value}
    extra, (of_s3, region) = _extra(connection), aws_endpoint(connection.conn_id)
    endpoints = {name: it.get("endpoint_url") for name, it in (extra.get("service_config") or {}).items() if it}
    endpoints["s3"] = of_s3
    named = {f"AWS_ENDPOINT_URL_{name.upper().replace('-', '_')}": it for name, it in endpoints.items()}
    envs = {"AWS_DEFAULT_REGION": region, "AWS_ENDPOINT_URL": extra.get("endpoint_url"), **named}
    found.envs |= {name: value for name, value in envs.items() if value}
    if isinstance(certificates := _verify(connection.conn_id, extra.get("verify")), str):
        found.prelude += _CA_PRELUDE.format(base64.b64encode(certificates.encode()).decode())


def _add_gcp(found: Credentials, connection: Any) -> None:
    key = _gcp_key(connection)
    found.secrets[GCP_KEY] = json.dumps(key)
    found.prelude += _GCP_PRELUDE
    if project := _extra(connection).get("project") or key.get("project_id"):
        found.envs |= {"GOOGLE_CLOUD_PROJECT": project, "CLOUDSDK_CORE_PROJECT": project}
    if billed := _extra(connection).get("quota_project_id"):
        found.envs |= {"GOOGLE_CLOUD_QUOTA_PROJECT": billed, "CLOUDSDK_BILLING_QUOTA_PROJECT": billed}


def _gcp_key(connection: Any) -> dict[str, Any]:
    extra, name = _extra(connection), f"Connection {connection.conn_id!r}"
    if other := next((it for it in _GCP_OF_THE_HOOK if _is_set(extra.get(it))), None):
        raise SkyConfigError(
            f"{name} has {other}, which is not followed here, and without it the rights would be another account's. "
            "Name a connection that has the account's own key, or none, for each machine's own identity."
        )
    try:
        key = next(filter(None, map(extra.get, _GCP_KEYS)), None)
        is_path = key and isinstance(key, str) and not extra.get("keyfile_dict") and not key.lstrip().startswith("{")
        key = Path(str(key)).read_text() if is_path else key
        key = json.loads(key) if key and isinstance(key, str) else key
    except (OSError, ValueError) as error:
        raise SkyConfigError(f"{name} has a key that cannot be read as JSON ({type(error).__name__}).") from None
    if not key or not isinstance(key, dict):
        raise SkyConfigError(f"{name} has no key that can be used here. Fill in its Keyfile JSON or its Keyfile Path.")
    return key
