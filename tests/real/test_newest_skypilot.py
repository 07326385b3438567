"""What SkyPilot 0.14.3 does differently from the releases before it."""

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.errors import SkyJobFailedError

pytestmark = [pytest.mark.side_by_side, pytest.mark.full]


def test_skypilots_own_deadline_is_named_and_brings_the_fallback_on_no_capacity(case):
    spec = {"run": "true", "job": {"wait_for_scheduling_timeout": 40}, "resources": {"accelerators": "SCARCE:1"}}
    options = {"fallbacks": [{"on": "no_capacity", "sky_resources": {"accelerators": "L4:1"}}], "max_tries": 1}
    with pytest.raises(SkyJobFailedError, match=r"gave it up at the task's job.wait_for_scheduling_timeout") as raised:
        case.run(spec, **options)
    assert ("outside this task" in str(raised.value), "is unknown" in case.log.text) == (False, False)
    assert "Job is in backoff. Sandbox" in case.log.text
    assert "L4:1" in case.run(spec, try_number=2, **options)["resources"]


def test_an_event_callback_and_a_dropped_setting_use_no_retry(case):
    with pytest.raises(AirflowFailException, match="allow_event_callback"):
        case.run({"run": "true", "event_callback": "true"}, max_tries=3)
    assert "refuses `event_callback`" in case.log.text
    with pytest.raises(AirflowFailException, match=r"would ignore kubernetes.allowed_contexts"):
        case.run("true", sky_config={"kubernetes.allowed_contexts": ["ours"]}, max_tries=3)
    assert (case.rows(), case.proxy.count("/jobs/launch")) == ([], 1)
