"""What Airflow learns about this provider. It is read at discovery, so it imports nothing heavy."""

from __future__ import annotations

from typing import Any

from airflow_sky import __version__


def _field(label: str, description: str) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": ["string", "null"]}}


def _option(
    kind: str, default: str, description: str, example: str | None = None, since: str = "0.1.0"
) -> dict[str, Any]:
    return {"type": kind, "default": default, "description": description, "example": example, "version_added": since}


def _modules(package: str, *names: str) -> list[dict[str, Any]]:
    return [{"integration-name": "SkyPilot", "python-modules": [f"airflow_sky.{package}.{name}" for name in names]}]


SKYPILOT_CONNECTION: dict[str, Any] = {
    "connection-type": "skypilot",
    "hook-class-name": "airflow_sky.hooks.SkyHook",
    "hook-name": "SkyPilot API server",
    "conn-fields": {
        "workspace": _field("Workspace", "The SkyPilot workspace for jobs, such as research. Empty: the default one."),
        "user_id": _field("User id", "The user who owns the jobs, such as team-a. A login or token overrides it."),
        "user_name": _field("User name", "That user's name, such as ml@example.com. Alone, it also decides the id."),
        "impersonate": _field(
            "Impersonate", "true, to have a service account's token act as that user. It needs SkyPilot 0.14.3."
        ),
        "verify": _field("Verify TLS", "true, false, or the path of a CA certificate such as /etc/ssl/our-ca.pem."),
        "dashboard_url": _field(
            "Dashboard URL",
            "Set it if browsers reach the dashboard at another URL, such as https://sky.example.com/ui.",
        ),
        "store": _field(
            "Store", "Where jobs keep outputs and results, such as s3://bucket/sky, gs://bucket/sky or file:///mnt/sky."
        ),
        "sky_config": _field(
            "SkyPilot config",
            'Default settings for each launch, as JSON, such as {"kubernetes.provision_timeout": 600}.',
        ),
        "prices": _field(
            "Prices", 'Dollars for an hour of each accelerator, where SkyPilot has no price, as in {"H100": 2.5}.'
        ),
        "controller_conn_id": _field(
            "Controller connection", "A skylet connection to the jobs controller, such as sky_controller, for speed."
        ),
    },
    "ui-field-behaviour": {
        "hidden-fields": ["schema", "port"],
        "relabeling": {"host": "Server URL", "login": "Login (basic auth only)", "password": "Password or token"},
        "placeholders": {"host": "https://skypilot.example.com", "password": "sky_... for a service account"},
    },
}

SKYLET_CONNECTION: dict[str, Any] = {
    "connection-type": "skylet",
    "hook-class-name": "airflow_sky.hooks.SkyletHook",
    "hook-name": "SkyPilot skylet (gRPC)",
    "conn-fields": {
        "ssh_conn_id": _field(
            "SSH connection", "Tunnel through this connection, such as ssh_gpu_box. A skylet has no authentication."
        )
    },
    "ui-field-behaviour": {
        "hidden-fields": ["schema", "login", "password"],
        "relabeling": {"host": "Head node"},
        "placeholders": {"host": "10.0.0.7, or empty with a tunnel to that node", "port": "46590"},
    },
}

SETTINGS = {
    "deployment": _option(
        "string",
        "",
        "A name for this Airflow deployment in its jobs and in reports. Its database already tells it from any other. "
        "Do not change it while jobs run.",
        "production",
    ),
    "retry_timeout": _option("float", "600", "Seconds for which one call to SkyPilot is retried."),
    "outage_timeout": _option("float", "3600", "Seconds for which a task waits while it cannot see its job."),
    "live_logs": _option("integer", "8", "How many logs a triggerer follows. Each holds 140 MB on the server."),
    "launches_in_flight": _option("integer", "4", "A launch waits while this many of this provider's are running."),
    "max_log_mb": _option(
        "integer", "100", "A try copies this many MB of a job's log, and its last lines.", since="0.2.0"
    ),
    "cancel_leftovers": _option(
        "boolean",
        "True",
        "On Airflow 3, the scheduler stops the jobs, clusters and pools that tasks and runs have left.",
        since="0.2.0",
    ),
}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-sky",
        "name": "SkyPilot",
        "description": "Run SkyPilot jobs from Apache Airflow.",
        "versions": [__version__],
        "integrations": [{"integration-name": "SkyPilot", "external-doc-url": "https://docs.skypilot.co/"}],
        "operators": _modules("operators", "cancel", "cluster", "job", "pool", "reap", "service", "skylet"),
        "sensors": _modules("sensors", "job", "pool", "service"),
        "hooks": _modules("hooks", "api_server", "skylet"),
        "triggers": _modules("triggers", "event"),
        "connection-types": [SKYPILOT_CONNECTION, SKYLET_CONNECTION],
        "extra-links": ["airflow_sky.operators._link.SkyJobLink"],
        "task-decorators": [{"name": "sky", "class-name": "airflow_sky.decorators._operator.sky_task"}],
        "config": {"skypilot": {"description": "Settings of the airflow-sky provider.", "options": SETTINGS}},
    }
