"""Holds up a launch that a jobs controller is sending, so that a cancel is sure to meet it on its way."""

import httpx

# No policy is applied to a controller's requests. This one only loads the module into the API server, which on SkyPilot
# 0.12.3 it does not.
_MODULE = """
import pathlib
import time

import sky

class Policy(sky.AdminPolicy):
    @classmethod
    def validate_and_mutate(cls, request):
        return sky.MutatedUserRequest(request.task, request.skypilot_config)

def validate(task, *more, original=sky.Task.validate, **options):
    if "HOLD" in task.envs and "SKYPILOT_TASK_ID" in task.envs:
        folder, give_up = pathlib.Path(task.envs["HOLD"]), time.time() + 120
        (folder / "held").touch()
        while not (folder / "go").exists() and time.time() < give_up:
            time.sleep(0.1)
    return original(task, *more, **options)

sky.Task.validate = validate
"""


def hold_launches(url, home, lib):
    """From now on, a job whose env HOLD names a folder makes the file `held` there, and waits for the file `go`."""
    config = home / ".sky/config.yaml"
    before = config.read_text()
    (lib / "held_launch.py").write_text(_MODULE)
    config.write_text(f"{before}admin_policy: held_launch.Policy\n")
    try:
        httpx.post(f"{url}/validate", json={"dag": "run: ls", "request_options": None}, timeout=60).raise_for_status()
    finally:
        config.write_text(before)
