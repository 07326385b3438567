"""Finds what is probably wrong in a task. Each finding is a warning that names the fix."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from airflow_sky.spec.parse import Parsed
from airflow_sky.spec.resources import levels

# The keys of SkyPilot 0.14.3. A later one may know more, so another key is no error here.
TASK_KEYS = (
    *("api_server_access", "config", "envs", "event_callback", "file_mounts", "file_mounts_mapping", "inputs"),
    *("job", "managed_secrets", "name", "num_nodes", "outputs", "pool", "resources", "run", "secrets", "service"),
    *("setup", "volume_mounts", "volumes", "workdir"),
)
RESOURCE_KEYS = (
    *("accelerator_args", "accelerators", "any_of", "autostop", "cloud", "cpus", "disk_size", "disk_tier"),
    *("ephemeral_storage", "gpus", "image_id", "infra", "instance_type", "job_recovery", "labels", "local_disk"),
    *("max_hourly_cost", "memory", "network_tier", "ordered", "ports", "priority", "priority_class", "region"),
    *("use_spot", "volumes", "zone"),
)
STORAGE_KEYS = ("config", "mode", "name", "persistent", "source", "store", "type")
_WORKER_KEYS = ("min_workers", "max_workers", "queue_length_threshold", "workers")
_DELAY_KEYS = ("downscale_delay_seconds", "upscale_delay_seconds")
SECTION_KEYS = {
    ("job",): ("wait_for_scheduling_timeout",),
    ("pool",): (*_WORKER_KEYS, *_DELAY_KEYS),
    ("service",): (
        *("load_balancer", "load_balancing_policy", "pool", "ports", "readiness_probe", "replica_policy", "replicas"),
        *("tls", "workers"),
    ),
    ("service", "load_balancer"): ("stream_timeout_seconds",),
    ("service", "readiness_probe"): (
        *("consecutive_failure_threshold_timeout", "endpoint_probe_interval_seconds", "headers"),
        *("initial_delay_seconds", "path", "post_data", "timeout_seconds"),
    ),
    ("service", "replica_policy"): (
        *("base_ondemand_fallback_replicas", "dynamic_ondemand_fallback", "max_replicas", "min_replicas"),
        *("num_overprovision", "spot_placer", "target_qps_per_replica", *_DELAY_KEYS),
    ),
    ("service", "tls"): ("certfile", "keyfile"),
}

_RELATIVE_PATH = re.compile(r"(?<![^\s='\"])(?:\./)?(\w[\w.-]*(?:/[\w.-]+)+|\w[\w-]*\.\w+)(?![^\s'\";&|)])")
_MODULE = re.compile(r"\s-m\s+(\w+)")
_INSTALLS_ITSELF = re.compile(r"pip3? install\s+(?:-\S+\s+)*['\"]?\.(?![\w./])|uv sync")
_MOST_PATHS, _LEVELS_UP = 200, 4


def unknown_keys(task: Parsed) -> Iterator[str]:
    """Yield a warning for each key that SkyPilot lacks or refuses, in a task, its resources, buckets and sections."""
    for key, advice in _unknown(task.values, TASK_KEYS, RESOURCE_KEYS):
        yield f"{task.where(key)}: {advice}"
    if task.values.get("event_callback"):
        yield (
            f"{task.where('event_callback')}: SkyPilot 0.14.3 refuses `event_callback`, unless the server sets "
            "jobs.allow_event_callback. Use the Airflow task's callbacks."
        )
    for path, known in SECTION_KEYS.items():
        section: Any = task.values
        for name in path:
            section = section[name] if isinstance(section.get(name), dict) else {}
        yield from (f"{task.where(*path, key)}: {advice}" for key, advice in _unknown(section, known))
    resources, mounts = task.values.get("resources"), task.values.get("file_mounts")
    for level in levels(resources) if isinstance(resources, dict) else ():
        yield from (f"{task.where('resources', key)}: {advice}" for key, advice in _unknown(level, RESOURCE_KEYS))
    for target, mount in mounts.items() if isinstance(mounts, dict) else ():
        for _, advice in _unknown(mount if isinstance(mount, dict) else {}, STORAGE_KEYS):
            yield f"{task.where('file_mounts', str(target))}: {advice}"


def unknown_overrides(resources: Iterable[Any]) -> Iterator[str]:
    """Yield a warning for each key of ``sky_resources`` that SkyPilot does not have."""
    return (f"sky_resources: {advice}" for _, advice in _unknown(resources, RESOURCE_KEYS))


def wrong_workdir(task: Parsed, workdir: Path) -> Iterator[str]:
    """Yield a warning if the task's commands name a file that is not in its workdir, but is in a folder above it.

    The CLI starts a relative path where it is run, which is often the repository's root.
    """
    script = "\n".join(str(task.values.get(key, "")) for key in ("setup", "run"))
    if not os.path.isdir(workdir) or re.search(r"(?m)(^|[;&|(])\s*(cd|pushd)\s", script):
        return
    named = [(name,) for name in list(dict.fromkeys(_RELATIVE_PATH.findall(script)))[:_MOST_PATHS]]
    modules = [(name, f"{name}.py") for name in _MODULE.findall(script)[:_MOST_PATHS]]
    itself = [("pyproject.toml", "setup.py")] if _INSTALLS_ITSELF.search(script) else []
    wanted: list[tuple[str, ...]] = [*named, *modules, *itself]
    absent = [name for names in wanted if not any(os.path.exists(workdir / it) for it in names) for name in names]
    for above in workdir.parents[:_LEVELS_UP] if not os.path.exists(workdir / ".git") else ():
        if above != above.parent and (name := next((it for it in absent if os.path.exists(above / it)), None)):
            yield (
                f"{task.where('workdir')}: the job uses {name}, which is not in its workdir {workdir}, but in {above}. "
                "If the task was written for a launch from there, give that folder as base_dir."
            )
            return
        if os.path.exists(above / ".git"):
            return


def _unknown(
    keys: Iterable[Any], known: Collection[str], of_resources: Collection[str] = ()
) -> Iterator[tuple[str, str]]:
    for key in (str(it) for it in keys if it not in known and not str(it).startswith("_")):
        close = difflib.get_close_matches(key[:80].lower(), known, 1, 0.7)
        advice = f"Did you mean `{close[0]}`?" if close else "Only a later SkyPilot may accept it."
        yield key, f"the key `{key[:80]}` is unknown. {'It belongs in `resources`.' if key in of_resources else advice}"
