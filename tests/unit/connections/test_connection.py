import pytest
from airflow.models.connection import Connection

from airflow_sky.client.server import Identity
from airflow_sky.connections.api_server import server_of
from airflow_sky.errors import SkyConfigError


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"host": "https://sky.example.com/"}, "https://sky.example.com"),
        ({"host": " sky.example.com "}, "https://sky.example.com"),
        ({"host": "sky.example.com", "port": 8443}, "https://sky.example.com:8443"),
        ({"host": "sky.example.com:46580"}, "http://sky.example.com:46580"),
        ({"host": "sky.example.com", "schema": "http"}, "http://sky.example.com"),
        ({"host": "localhost"}, "http://localhost:46580"),
        ({"host": "[::1]:9000"}, "http://[::1]:9000"),
        ({"host": "https://example.com/sky/dashboard"}, "https://example.com/sky"),
        ({"uri": "skypilot://sky.example.com:8443/team"}, "https://sky.example.com:8443/team"),
        ({"uri": "skypilot://https://sky.example.com/team"}, "https://sky.example.com/team"),
    ],
)
def test_a_host_is_read_as_people_type_it(fields, url):
    assert server_of(Connection("c", **fields)).url == url


@pytest.mark.parametrize("host", [None, "ftp://example.com", "example.com:port", "two words"])
def test_what_is_no_url_is_refused(host):
    with pytest.raises(SkyConfigError, match="must be the API server's URL"):
        server_of(Connection("c", host=host))


def test_credentials_leave_the_url_and_choose_the_scheme():
    basic = server_of(Connection("c", host="https://me:p%40ss-word@example.com"))
    token = server_of(Connection("c", host="example.com", password="sky_abcdef\n"))
    assert (basic.url, basic.authorization) == ("https://example.com", "Basic bWU6cEBzcy13b3Jk")
    assert token.authorization == "Bearer sky_abcdef"
    assert "sky_abcdef" not in repr(token)


@pytest.mark.parametrize("user_id", ["ml@example.com", "team_a", "-a", "a\n"])
def test_a_user_id_that_skypilot_would_drop_is_refused(user_id):
    with pytest.raises(SkyConfigError, match="would be dropped by SkyPilot"):
        Identity(user_id)


def test_an_id_and_a_name_are_overridden_as_a_pair():
    default = Identity("team-a", "Team A", "research")
    assert Identity().over(default) == default
    assert Identity("team-b").over(default) == Identity("team-b", None, "research")
    assert Identity(None, "b@example.com", "prod").over(default) == Identity(None, "b@example.com", "prod")
