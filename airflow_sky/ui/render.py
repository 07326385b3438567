"""Turns views into HTML. Every value is escaped, and a URL from outside has to pass `web_url`."""

from __future__ import annotations

import functools
import hashlib
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import jinja2

from airflow_sky.compat import TaskKey, api_root_path
from airflow_sky.jobs.model import CANCELLED, ENDED, RUNNING, SUCCEEDED
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.watch.outcome import ADVICE
from airflow_sky.serving.services import is_loopback
from airflow_sky.ui.database import label
from airflow_sky.ui.lines import job_query
from airflow_sky.ui.plugin import root
from airflow_sky.ui.versions import UPDATING, standing

_HERE = Path(__file__).parent
_TONES = {SUCCEEDED: "good", RUNNING: "running", "WINDING_DOWN": "running", "READY": "good", "RECOVERING": "recovering"}
_TONES |= {"GOOD": "good", "REJECTED": "bad", "ROLLED_BACK": "recovering"}
_TONES |= dict.fromkeys(
    ("STARTING", "SUBMITTED", "SETTING_UP", "REPLICA_INIT", "CONTROLLER_INIT", UPDATING), "starting"
)
_MEANINGS = {
    "PENDING": "Waiting for its turn in SkyPilot.",
    "STARTING": "SkyPilot is finding machines, and setting them up.",
    "RECOVERING": "It was interrupted, and SkyPilot is finding machines again.",
    "CANCELLING": "SkyPilot is stopping it.",
    ENDED: "It no longer runs. Its cluster stopped or went away before anyone saw how or when it ended.",
    **{status: advice.replace("`", "") for status, advice in ADVICE.items() if status != CANCELLED},
}

ASSETS = {path.name: path.read_bytes() for path in (_HERE / "static").iterdir()}


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(now=time.time(), **values)


def web_url(url: object) -> str | None:
    """Return the URL, if a browser would take it for a web page's, and it carries no password."""
    try:
        parts = urlsplit(url) if isinstance(url, str) and url.isprintable() else None
    except ValueError:
        return None
    return (
        str(url) if parts and parts.scheme in ("http", "https") and parts.netloc and "@" not in parts.netloc else None
    )


def span(seconds: float) -> str:
    """Format a duration in at most two units, such as "2 h 5 min"."""
    whole = max(0, round(seconds))
    for size, name, part, part_name in ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s")):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size} {name}" + (f" {rest} {part_name}" if rest else "")
    return f"{whole} s" if whole else "<1 s"


def dollars(amount: float, is_estimate: bool = False) -> str:
    """Format money to the cent, and without calling a little of it nothing."""
    return "<$0.01" if 0 < amount < 0.005 else "~" * is_estimate + f"${amount:,.2f}"


def figure(number: float | None, digits: int = 4) -> str:
    """Format a metric's value or a step. None stands for NaN."""
    if number is None:
        return "NaN"
    return (
        f"{number:,.0f}" if abs(number) < 1e9 and (number % 1 == 0 or abs(number) >= 1000) else f"{number:.{digits}g}"
    )


def _task_url(owner: Owner | TaskKey) -> str:
    dag, run, task = (quote(part, safe="") for part in (owner.dag_id, owner.run_id, owner.task_id))
    mapped = f"/mapped/{owner.map_index}" if owner.map_index >= 0 else ""
    return f"{api_root_path()}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/skypilot-job"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "web_url": web_url,
        "span": span,
        "task_url": _task_url,
        "task_key": TaskKey.of,
        "standing": standing,
        "sortable": lambda numbers: "".join(f"{it:06d}" for it in numbers),
        "job_query": job_query,
        "dollars": dollars,
        "figure": figure,
        "day": lambda moment, step: time.strftime("%b %-d" if step > 3600 else "%H:%M", time.gmtime(moment)),
        "percent": lambda share: f"{share:.0%}" if share >= 0.01 or not share else "<1%",
        "label": label,
        "tone": lambda status: "bad" if "FAIL" in status else _TONES.get(status, "pending"),
        "only_on_server": is_loopback,
        "meaning": _MEANINGS.get,
        "iso": lambda moment: datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="seconds"),
        "hours": lambda hours: f"{hours:,.{2 if hours < 10 else 0}f}" if hours >= 0.005 or not hours else "<0.01",
    }
    version = hashlib.sha256(b"".join(ASSETS[name] for name in sorted(ASSETS))).hexdigest()[:8]
    environment.globals |= {"root": root(), "version": version}
    return environment
