"""Servers as teams run them, and `airflow-sky check`."""

import os
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from airflow_sky.cli import main
from airflow_sky.errors import SkyConfigError
from airflow_sky.hooks import SkyHook
from tests.support.proxy import Proxy
from tests.support.tls import make_certificates, nginx


@pytest.fixture(scope="module")
def front(sky_sandbox, tmp_path_factory):
    """The address of nginx, and its CA."""
    folder = make_certificates(tmp_path_factory.mktemp("nginx"))
    with nginx(folder, folder, sky_sandbox.status().url) as port:
        yield f"127.0.0.1:{port}", str(folder / "ca.pem")


def test_a_job_runs_behind_nginx_with_a_private_ca_and_a_prefix(front, connect, raw, tmp_path):
    address, ca = front
    connect("tls", conn_type="skypilot", host=f"https://{address}/team/sky/", extra={"verify": ca})
    (tmp_path / "note").write_text("through nginx\n")
    job = SkyHook("tls").launch(spec="workdir: .\nrun: cat note", base_dir=tmp_path)
    raw.wait(job)
    assert any(line.endswith(") through nginx") for line in SkyHook("tls").logs(job))
    (tmp_path / "large").write_bytes(os.urandom(2_000_000))
    with pytest.raises(SkyConfigError, match="HTTP 413"):
        SkyHook("tls").launch(spec="workdir: .", base_dir=tmp_path)


def test_an_address_works_as_people_type_it(front, connect, monkeypatch):
    (address, ca), host = front, "127.0.0.1"
    port, extra = int(address.partition(":")[2]), {"verify": ca}
    connect("a", conn_type="skypilot", host=f" https://{host}/team/sky/dashboard/ ", port=port, extra=extra)
    connect("b", conn_type="skypilot", host=f"{address}/team/sky", schema="https", extra=extra)
    monkeypatch.setenv("AIRFLOW_CONN_C", f"skypilot://https://{address}/team/sky?verify={quote(ca)}")
    assert [SkyHook(conn_id).test_connection()[0] for conn_id in "abc"] == [True] * 3
    connect("untrusted", conn_type="skypilot", host=f"https://{address}/team/sky")
    connect("no_prefix", conn_type="skypilot", host=f"https://{address}", extra=extra)
    assert "is not trusted" in SkyHook("untrusted").test_connection()[1]
    assert "any path prefix" in SkyHook("no_prefix").test_connection()[1]


def test_a_proxy_comes_from_the_environment(sky_sandbox, proxy, connect, monkeypatch):
    url = sky_sandbox.status().url

    def pass_on(exchange):
        exchange.path = exchange.path.removeprefix(url)
        exchange.forward()

    proxy.on(None, pass_on)
    connect("direct", conn_type="skypilot", host=sky_sandbox.status().url)
    monkeypatch.setenv("http_proxy", proxy.url)
    assert (SkyHook("direct").test_connection()[0], proxy.seen) == (True, [])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    assert (SkyHook("direct").test_connection()[0], proxy.count("/api/health")) == (True, 1)


def test_credentials_follow_no_redirect_and_no_download(proxy, connect):
    elsewhere = Proxy()
    elsewhere.on(None, lambda exchange: exchange.reply(200, "run: a"))
    connect("token", conn_type="skypilot", host=proxy.url, password="sky_planted")
    proxy.on("/t.yaml", lambda exchange: exchange.reply(200, "run: a"))
    proxy.on(None, lambda exchange: exchange.reply(307, headers={"Location": f"{elsewhere.url}/api/health"}))
    with pytest.raises(SkyConfigError, match="Credentials never follow a redirect"):
        SkyHook("token").launch(yaml_file=f"{proxy.url}/t.yaml")
    elsewhere.close()
    assert [(it.route, it.headers.get("Authorization")) for it in proxy.seen + elsewhere.seen] == [
        *(("/t.yaml", None), ("/api/health", "Bearer sky_planted"))
    ]


def test_two_connections_in_one_process_keep_their_own_user_and_workspace(sky_sandbox, raw, connect):
    for team in ("red", "blue"):
        raw.workspace(team)
        connect(team, conn_type="skypilot", host=sky_sandbox.status().url, extra={"user_id": team, "workspace": team})
    with ThreadPoolExecutor(2) as pool:
        red, blue = pool.map(lambda team: SkyHook(team).launch(spec="run: sleep 600"), ("red", "blue"))
    SkyHook("red").cancel(red)
    rows = {row["job_id"]: row for row in raw.rows(red, blue)}
    assert [(rows[job]["user_hash"], rows[job]["workspace_name"]) for job in (red, blue)] == [
        ("red", "red"),
        ("blue", "blue"),
    ]
    assert (rows[red]["status"], rows[blue]["end_at"]) == ("CANCELLED", None)
    SkyHook("blue").cancel(blue)


def test_check_reports_and_says_what_to_fix(sky_sandbox, controller, connect, capsys, monkeypatch):
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "client")
    url = sky_sandbox.status().url
    connect("good", conn_type="skypilot", host=url, extra={"user_id": "team-c", "controller_conn_id": "controller"})
    connect("lost", conn_type="skypilot", host=url, extra={"workspace": "nowhere"})
    assert main(["check", "--conn-id", "good"]) == 0
    said = capsys.readouterr().out
    for part in ("SkyPilot 0.14.3", "team-c (team-c)", "Workspace:", "(version 43)"):
        assert part in said
    for conn_id, cause in (("lost", "nowhere"), ("absent", "Airflow has no connection 'absent'")):
        assert main(["check", "--conn-id", conn_id]) == 1
        assert cause in capsys.readouterr().out.partition("Fix:")[2]
