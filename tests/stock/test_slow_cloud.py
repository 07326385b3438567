"""A launch of 25 minutes, with default settings. It starts before the other tests, and runs beside them."""

import json

import pytest

pytestmark = pytest.mark.full


def test_a_launch_of_25_minutes_succeeds(long_launch, rig):
    assert long_launch.process.wait() == 0
    blocking, deferred = json.loads(long_launch.output.read_text().splitlines()[-1])
    assert (blocking["deferrals"], deferred["deferrals"]) == ([], ["LaunchTrigger", "JobTrigger"])
    for task in (blocking, deferred):
        assert (task["returned"]["result"], task["returned"]["job_id"]) == (1, 1)
        assert "SkyPilot is working on the request to launch the job (0:20:" in task["log"]
        assert "\nSkyPilot: " in task["log"]
    assert (long_launch.proxy.count("/launch"), rig.on_cloud(long_launch.name)) == (2, None)
