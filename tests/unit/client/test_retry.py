import itertools

import pytest

from airflow_sky.client.retry import DEFAULT_RETRY_TIMEOUT, OutcomeUnknown, Refused, retrying
from airflow_sky.errors import SkyAuthError, SkyUnavailableError
from tests.support.virtual_time import Recorder, now, run


def attempts(*outcomes, idempotent=True):
    """When each attempt was made, what came of them, and the log. The last outcome repeats."""
    times, log, queue = [], Recorder(), list(outcomes)

    async def call():
        times.append(now())
        outcome = queue.pop(0) if len(queue) > 1 else queue[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    try:
        result = run(retrying(call, what="ask", timeout=DEFAULT_RETRY_TIMEOUT, log=log, idempotent=idempotent))
    except Exception as error:
        result = error
    return times, result, log


def test_a_503_is_retried_for_ten_minutes_with_growing_jittered_pauses():
    times, error, log = attempts(Refused("HTTP 503: busy"))
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[-1] == pytest.approx(600)
    assert pauses[0] <= 1 < 10 < max(pauses) <= 30
    assert attempts(Refused("HTTP 503: busy"))[0] != times
    assert type(error) is SkyUnavailableError
    assert "HTTP 503: busy" in str(error)
    assert "HTTP 503: busy" in log.lines[0]


@pytest.mark.parametrize(
    ("error", "idempotent", "calls"),
    [
        (Refused("x"), False, 2),
        (OutcomeUnknown("x"), True, 2),
        (OutcomeUnknown("x"), False, 1),
        (SkyAuthError("x"), True, 1),
    ],
)
def test_only_what_is_safe_and_passing_is_repeated(error, idempotent, calls):
    times, result, _ = attempts(error, "answer", idempotent=idempotent)
    assert (len(times), result) == (calls, "answer" if calls == 2 else error)
