"""Starts the S3 server and SkyPilot's API server. They end with the rig's PID namespace."""

import subprocess

import yaml

from tests.stock.rig.plugin import layout

_BUCKET_FILES = {
    "vastdata.config": f"[profile vastdata]\nendpoint_url = {layout.S3_URL}\n",
    "vastdata.credentials": "[vastdata]\naws_access_key_id = rig\naws_secret_access_key = rig\n",
}


def configure(controller_idle_minutes=60):
    """Write the API server's config. A new idle time reaches the jobs controller with the next launch."""
    controller = {"consolidation_mode": False, "resources": {"autostop": {"idle_minutes": controller_idle_minutes}}}
    # Local files go to the controller by rsync. Through a bucket, a single file would need a FUSE mount.
    config = {"jobs": {"controller": controller, "force_disable_cloud_bucket": True}}
    draft = layout.SERVER_HOME / ".sky/config.new"
    draft.write_text(yaml.safe_dump(config))
    draft.replace(draft.with_suffix(".yaml"))


def start():
    for folder in (".sky", ".vastdata"):
        (layout.SERVER_HOME / folder).mkdir()
    for name, text in _BUCKET_FILES.items():
        (layout.SERVER_HOME / ".vastdata" / name).write_text(text)
    configure()
    spawn_both("127.0.0.1")


def spawn_both(s3_host, **variables):
    env = layout.ENVIRONMENT | {
        "HOME": str(layout.SERVER_HOME),
        "USER": "root",
        "PATH": f"{layout.VENV}/bin:/usr/bin:/bin",
        "IS_SKYPILOT_SERVER": "true",
        "SKYPILOT_API_SERVER_LOCAL_PORT": str(layout.API_PORT),
        **variables,
    }
    spawn("s3", [layout.PYTHON, "-m", "moto.server", f"--host={s3_host}", f"--port={layout.S3_PORT}"], env)
    api_server = [layout.PYTHON, "-m", f"{layout.PACKAGE}.api_server", "--host=127.0.0.1", f"--port={layout.API_PORT}"]
    spawn("api-server", api_server, env)


def spawn(name, command, env):
    with open(layout.LOGS / f"{name}.log", "wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        subprocess.Popen(command, env=env, cwd=layout.SERVER_HOME, start_new_session=True, **streams)
