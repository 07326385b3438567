"""A service account that acts as a user, on a server with authentication."""

import contextlib
import re

import pytest
from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowFailException

from airflow_sky.cli import main
from airflow_sky.errors import SkyAuthError
from airflow_sky.hooks import SkyHook
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator, SkyPoolApplyOperator, SkyPoolDownOperator
from airflow_sky.sandbox import Sandbox
from tests.support.proxy import Proxy
from tests.support.raw import Raw
from tests.support.tasks import execute

pytestmark = pytest.mark.full
HEADER = "X-SkyPilot-Impersonate-User"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has the users ada and bob, who are no admins, and refuses to impersonate until `allow` is called."""
    box = Sandbox(tmp_path_factory.mktemp("auth"))
    try:
        box.url, box.token = (status := box.up(auth=True)).url, status.token
        box.admin = Raw(box.url, auth=("admin", box.admin_password))
        for name in ("ada", "bob"):
            box.admin.http.post("/users/create", json={"username": name, "password": name, "role": "user"})
        box.ids = {it["name"]: it["id"] for it in box.admin.http.get("/users").json()}
        config = (path := box.directory / "run/home/.sky/config.yaml").read_text()
        box.allow = lambda allowed=True: path.write_text(config + "rbac: {allow_impersonation: true}\n" * allowed)
        yield box
    finally:
        box.down()


@pytest.fixture
def front(server, connect):
    """A proxy before the server. Its `connect` defines the default connection with these extras."""
    with contextlib.closing(Proxy(server.url)) as proxy:
        fields = {"conn_type": "skypilot", "host": proxy.url, "password": server.token}
        proxy.connect = lambda **extra: connect("skypilot_default", extra=extra, **fields)
        yield proxy


def task(kind=SkyJobOperator, **options):
    return kind(task_id="task", dag=DAG("dag"), **options)


def test_a_user_that_the_server_would_ignore_or_refuse_is_an_error_and_nothing_is_launched(server, front):
    def launch(user="ada"):
        execute(task(spec="run: 'true'", user_name=user), max_tries=3)

    def as_an_older_server(exchange):
        health = server.admin.http.get("/api/health").json()
        exchange.reply(200, health | {"api_version": "62", "version": "0.14.1"})

    def without_the_header(exchange):
        del exchange.headers[HEADER]
        exchange.forward()

    front.connect(impersonate=True)
    with pytest.raises(SkyAuthError, match=r"cannot act as user 'ada'. SkyPilot says: Impersonation is not enabled"):
        launch()
    server.allow()
    with pytest.raises(SkyAuthError, match="User 'nobody' not found"):
        launch("nobody")
    with pytest.raises(AirflowFailException, match="Give the user's id"):
        launch("zoë")
    for route, fault, said in (
        ("/api/health", as_an_older_server, "0.14.1 would file everything under admin"),
        ("/users/role", without_the_header, "the server has ignored X-SkyPilot-Impersonate-User"),
    ):
        front.on(route, fault)
        with pytest.raises(AirflowFailException, match=said):
            launch()
        front.heal()
    assert front.count("/jobs/launch") == 0


def test_each_task_runs_as_its_own_user_with_its_upload_and_its_log(server, front, tmp_path, logged, capsys):
    server.allow()
    front.connect(impersonate="true", user_name="ada")
    (tmp_path / "word").write_text("uploaded\n")
    options = {"spec": {"workdir": ".", "run": "cat word"}, "base_dir": tmp_path, "poll_interval": 1}
    ada = execute(logged(task(deferrable=True, **options)))
    bob = execute(logged(task(user_id=server.ids["bob"], **options)))
    execute(logged(task(SkyClusterJobOperator, **options)))
    assert [row["user_name"] for row in server.admin.rows(ada["job_id"], bob["job_id"])] == ["ada", "bob"]
    assert (logged.text.count(") uploaded"), "files this job under" in logged.text) == (3, False)
    assert {row["user_name"] for row in server.admin.call("/cost_report", days=1)} == {"ada", "bob"}
    server.admin.workspace("research")
    front.connect(impersonate=True, user_name="ada", workspace="research")
    assert main(["check"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert re.search(rf"ada \({server.ids['ada']}\), whom service account sa-.* Workspace: research Store", said)
    front.connect(impersonate=True)
    assert "as airflow (sa-" in SkyHook().test_connection()[1]


@pytest.mark.parametrize("was_on", [False, True], ids=["switched on", "switched off"])
@pytest.mark.parametrize("where", [{}, {"cluster": "kept"}], ids=["managed", "cluster"])
def test_a_retry_finds_its_job_after_impersonate_is_switched(server, front, tmp_path, logged, where, was_on):
    server.allow()
    kind, run_id = SkyClusterJobOperator if where else SkyJobOperator, tmp_path.name
    options = {"spec": {"run": f"echo ran >> {tmp_path}/runs; sleep 10; echo done"}, "user_id": "ada", **where}
    front.connect(impersonate=was_on)
    first = execute(task(kind, wait_for_completion=False, **options), run_id=run_id, max_tries=1)
    front.connect(impersonate=not was_on)
    second = execute(logged(task(kind, poll_interval=1, **options)), run_id=run_id, try_number=2, max_tries=1)
    assert (second["job_id"], second["status"], ") done" in logged.text) == (first["job_id"], "SUCCEEDED", True)
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_a_retry_does_not_take_a_third_users_copy_of_its_job(server, front):
    server.allow()
    front.connect(impersonate=True)
    where = {"run_id": "forged", "max_tries": 1}
    forged = execute(task(spec="run: 'true'", user_name="bob", poll_interval=1), **where)
    own = execute(task(spec="run: 'true'", user_name="ada", poll_interval=1), try_number=2, **where)
    assert (own["name"], own["job_id"] > forged["job_id"]) == (forged["name"], True)


def test_another_users_pool_takes_jobs_and_refuses_an_apply_before_it_is_sent(server, front):
    server.allow()
    front.connect(impersonate=True)
    pool = {"sky_pool": "adas", "spec": "setup: 'true'", "workers": 1}
    execute(task(SkyPoolApplyOperator, user_name="ada", **pool))
    with pytest.raises(AirflowFailException, match=f"Pool adas belongs to SkyPilot's user {server.ids['ada']}"):
        execute(task(SkyPoolApplyOperator, user_name="bob", **pool))
    assert execute(task(spec="run: 'true'", sky_pool="adas", user_name="bob", poll_interval=1))["status"] == "SUCCEEDED"
    execute(task(SkyPoolDownOperator, sky_pool="adas", user_name="ada"))
    assert (front.count("/jobs/pool_apply"), SkyHook().pool_status("adas")) == (1, [])
