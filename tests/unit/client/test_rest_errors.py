"""What a real server cannot be made to say. Replies are as recorded from SkyPilot, nginx and oauth2-proxy."""

import json

import pytest

from airflow_sky.errors import SkyAuthError, SkyConfigError, SkyProtocolError, SkyRequestError, SkyVersionError
from airflow_sky.hooks import SkyHook
from tests.support.proxy import FROM_SKYPILOT, SHUTTING_DOWN, Proxy
from tests.support.waiting import free_port

TOKEN = "sky_planted-token"
HEALTH = {"status": "healthy", "api_version": "62", "version": "0.14.1", "user": None}


@pytest.fixture
def server(connect):
    server = Proxy()
    connect("skypilot_default", conn_type="skypilot", host=server.url, password=TOKEN)
    yield server
    server.close()


def answer(server, route, *reply, times=None):
    server.on(route, lambda exchange: exchange.reply(*reply), times)


def record(value=None, error=None):
    status = "FAILED" if error else "SUCCEEDED"
    return {"status": status, "return_value": json.dumps(value), "error": json.dumps(error), "request_body": "PICKLE"}


@pytest.mark.parametrize(
    ("reply", "error", "says"),
    [
        ((401, {"detail": f"Invalid token {TOKEN}"}), SkyAuthError, "refused the connection's credentials"),
        ((307, "", {"Location": "/oauth2/start?rd=%2Fapi%2Fhealth"}), SkyAuthError, "sign-in page"),
        ((200, {**HEALTH, "status": "needs_auth"}), SkyAuthError, "wants a person to sign in"),
        ((301, "", {"Location": "https://sky.invalid/api/health"}), SkyConfigError, "never follow a redirect"),
        ((200, "<html>Welcome to nginx!</html>"), SkyProtocolError, "not what a SkyPilot API server sends"),
        ((404, {"detail": "Not Found"}), SkyProtocolError, "not what a SkyPilot API server sends"),
        ((200, {**HEALTH, "api_version": "31", "version": "0.11.2"}), SkyVersionError, r"0\.11\.2.*needs 0\.12\.3"),
        ((400, {"error": "version_mismatch", "message": "too old"}), SkyVersionError, "Upgrade airflow-sky"),
    ],
)
def test_each_wrong_server_has_its_own_error_at_once(server, reply, error, says):
    answer(server, None, *reply)
    with pytest.raises(error, match=says) as raised:
        SkyHook().queue()
    assert len(server.seen) == 1
    assert TOKEN not in str(raised.value)
    assert SkyHook().test_connection() == (False, str(raised.value))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ((503, SHUTTING_DOWN, FROM_SKYPILOT), "HTTP 503: Server is shutting down, please try again later."),
        ((503, "<html><h1>No healthy upstream</h1></html>"), "HTTP 503: No healthy upstream"),
    ],
)
def test_a_503_is_retried_and_its_reason_logged(server, logged, reply, reason):
    answer(server, "/api/health", 200, HEALTH)
    answer(server, "/jobs/events", *reply, times=1)
    answer(server, "/jobs/events", 200, None, FROM_SKYPILOT)
    answer(server, "/api/get", 200, record([{"new_status": "PENDING"}]))
    assert logged(SkyHook()).events(1) == [{"new_status": "PENDING"}]
    assert reason in logged.text


def test_a_validation_error_does_not_echo_what_was_sent(server):
    answer(server, "/api/health", 200, HEALTH)
    answer(server, "/api/status", 200, [])
    server.on(
        None,
        lambda it: it.reply(422, {"detail": [{"loc": ["body", "x"], "msg": "Field required", "input": it.json()}]}),
    )
    with pytest.raises(SkyRequestError, match="Field required") as raised:
        SkyHook().pool_apply(
            "p", spec={"secrets": {"KEY": "planted-secret"}, "setup": "echo planted-script"}, workers=1
        )
    assert "planted" not in str(raised.value)


def test_a_failed_request_is_an_answer_and_its_pickles_stay_out(server):
    answer(server, "/api/health", 200, HEALTH)
    answer(server, "/jobs/events", 200, None, FROM_SKYPILOT)
    error = {"type": "ValueError", "message": "\x1b[31mno such field\x1b[0m", "object": "PICKLE"}
    answer(server, "/api/get", 500, {"detail": record(error=error)})
    with pytest.raises(SkyRequestError) as raised:
        SkyHook().events(1)
    assert str(raised.value) == "SkyPilot could not read the job's events: no such field (ValueError)"
    assert server.count("/api/get") == 1


def test_testing_a_connection_does_not_wait_for_a_server_that_is_down(connect):
    connect("skypilot_default", conn_type="skypilot", host=f"http://127.0.0.1:{free_port()}")
    ok, message = SkyHook().test_connection()
    assert not ok
    assert "no connection to http://127.0.0.1" in message


def test_a_missing_connection_is_named():
    with pytest.raises(SkyConfigError, match="Airflow has no connection 'nowhere'"):
        SkyHook("nowhere").queue()
