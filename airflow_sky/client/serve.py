"""Reads the records of services and pools. To SkyPilot, a pool is a service whose replicas are called workers.

A raw record holds the YAML, with secrets in clear, and pickled handles. Only the fields named here are passed on.
"""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any, NamedTuple

import yaml

Row = dict[str, Any]

JOBS_CONTROLLER, SERVE_CONTROLLER = "sky-jobs-controller-", "sky-serve-controller-"
HOPEFUL = ("PENDING", "PROVISIONING", "STARTING", "READY", "NOT_READY")  # a replica's statuses


class Kind(NamedTuple):
    """What differs on the wire between services and pools."""

    noun: str
    replica: str  # its word for one
    controller: str  # how its controller's name starts
    route: str  # how its routes start
    applies: tuple[str, ...]  # what the server calls the requests that make a version

    @property
    def mark(self) -> str:
        """The key in a task's ``_metadata`` under which a version has its hash. It is a stored format."""
        return f"airflow_sky_{self.noun}"


POOL = Kind("pool", "worker", JOBS_CONTROLLER, "/jobs/pool_", ("sky.jobs.pool_apply",))
SERVICE = Kind("service", "replica", SERVE_CONTROLLER, "/serve/", ("sky.serve.up", "sky.serve.update"))

# More keys in a version's ``_metadata``, each of which holds JSON. They are stored formats too.
KEPT = "airflow_sky_kept"  # the hashes of the settings that no update can change, by name
MADE_OF = "airflow_sky_made_of"  # a pool's description: a key and references for its jobs, and hashes for its applies
MADE_BY = "airflow_sky_made_by"  # the id of the Airflow that has applied a pool's version, as plain text

_KEYS = ("name", "status", "version", "target_num_replicas", "requested_resources_str", "user_hash")
_REPLICA_KEYS = ("replica_id", "name", "status", "version", "launched_at", "status_detail")


def read_record(kind: Kind, raw: Row) -> Row:
    """Return the parts of a record that hold no secret."""
    task, replicas = _document(raw.get("yaml_content")), raw.get("replica_info") or []
    metadata, service = _section(task, "_metadata"), _section(task, "service")
    mark, kept = re.fullmatch(r"1-(\w+)", str(metadata.get(kind.mark))), _document(metadata.get(KEPT))
    shared = pick(raw, *_KEYS) | {"is_withheld": _is_withheld(raw)}
    if kind is POOL:
        made_of = _document(metadata.get(MADE_OF))
        return shared | {
            "replica_info": [pick(worker, *_REPLICA_KEYS, "used_by") for worker in replicas],
            "spec_hash": mark and mark[1],
            "kept": kept,
            "made_of": made_of.get("key"),
            "references": made_of.get("references", []),
            "seen": made_of.get("seen"),
            "airflow_id": str(metadata.get(MADE_BY) or "") or None,
            "workers": (_section(service, "pool") or _section(task, "pool")).get("workers"),
        }
    sent = _section(as_sent(task), "service")
    return shared | {
        **pick(raw, "active_versions", "uptime"),
        "endpoint": None if str(raw.get("endpoint")).endswith("://None") else raw.get("endpoint"),  # no address yet
        "replica_info": [pick(replica, *_REPLICA_KEYS, "resources_str", "infra") for replica in replicas],
        "spec_hash": mark and service_hash(mark[1], sent),
        "kept": balancer_settings(sent) | ({} if raw.get("tls_encrypted") else {"tls": ""}) | kept,
        "min_replicas": _section(service, "replica_policy").get("min_replicas"),
        "metadata": {name: it for name, it in metadata.items() if name == "airflow_sky"},  # a candidate's owner
    }


def is_unlisted(record: Row) -> bool:
    """Return whether a record may lack its replicas. SkyPilot sends such a one if it has failed to read them."""
    return record["target_num_replicas"] is None and not record["replica_info"]


def outdated_replicas(record: Row) -> list[Row]:
    """List the replicas of older versions that are up, or on their way."""
    return [it for it in record["replica_info"] if it["version"] != record["version"] and it["status"] in HOPEFUL]


def service_hash(mark: str, section: Row) -> str:
    """Return the hash of a whole version, from that of what its replicas run and from its ``service`` section.

    The section is not in the mark, since SkyPilot keeps the replicas of a version that differs in nothing else.
    """
    lasting = {key: value for key, value in section.items() if key != "tls"}  # the server rewrites its paths
    return f"{mark}.{hashlib.sha256(json.dumps(lasting, sort_keys=True, default=str).encode()).hexdigest()[:8]}"


def balancer_settings(section: Row) -> dict[str, str]:
    """Return those settings of a ``service`` section with which its load balancer is started, once."""
    policy = str(section.get("load_balancing_policy") or "least_load").lower()
    return {
        "load_balancing_policy": policy,
        "load_balancer": json.dumps(section.get("load_balancer") or {}, sort_keys=True),
    }


def definition_in(raw: Row) -> Row:
    """Return the latest version's task, with its secrets. It is empty if its YAML cannot be read."""
    return {} if _is_withheld(raw) else _document(raw.get("yaml_content"))


def as_sent(definition: Row) -> Row:
    """Return a task as its user has sent it, without SkyPilot's defaults."""
    return _document(definition.get("_user_specified_yaml"))


def secrets_in(raw: Row) -> list[str] | None:
    """Return the values of the latest version's secrets. None if its YAML cannot be read."""
    task = definition_in(raw)
    return [str(value) for value in _section(task, "secrets").values() if value] if task else None


def pick(record: Row, *keys: str) -> Row:
    return {key: record.get(key) for key in keys}


def _is_withheld(raw: Row) -> bool:
    """Return whether it is another user's, so that SkyPilot shows only its resources, and refuses any change."""
    return str(raw.get("yaml_content")).startswith("# Created by another user")


def _document(text: object) -> Row:
    try:
        task = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if isinstance(text, str) else None
    except yaml.YAMLError:
        return {}
    return task if isinstance(task, dict) else {}


def _section(document: Row, key: str) -> Row:
    return value if isinstance(value := document.get(key), dict) else {}
