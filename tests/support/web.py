"""A second API server, with logins and under a path, and a DAG run that gives its pages something of every kind."""

import html
import json
import os
import re
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from airflow_sky.jobs.owner import Owner
from tests.support.waiting import free_port, wait_for

USERS = {"admin": "admin", "viewer": "viewer", "outsider": "user", "restricted": "viewer", "pauser": "user"}
PASSWORD, SECRET, TOKEN = "a-password", "planted-secret-value", "planted-connection-token"
HOSTILE = '<img src=x onerror="window.top.hacked=1">\''
WANDB = "https://wandb.ai/team/project/runs/abc123"


class Web:
    def __init__(self, url):
        self.url, self.seen, self._clients = url, [], {}

    def client(self, user):
        if user not in self._clients:
            token = httpx.post(f"{self.url}/auth/token", json={"username": user, "password": PASSWORD}, timeout=60)
            self._clients[user] = httpx.Client(
                base_url=f"{self.url}/skypilot",
                cookies={"_token": token.json()["access_token"]},
                headers={"Connection": "close"},
                timeout=60,
            )
        return self._clients[user]

    def page(self, path, *wanted, user="admin"):
        """The page's HTML, once its text has all that is wanted."""

        def look():
            self.seen.append(self.client(user).get(path).raise_for_status().text)
            return all(part in text_of(self.seen[-1]) for part in wanted)

        with suppress(AssertionError):
            wait_for(look, "", 90, 0.5)
        assert [part for part in wanted if part not in text_of(self.seen[-1])] == [], text_of(self.seen[-1])
        return self.seen[-1]


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@contextmanager
def web_server(airflow, dag_id, **env):
    env = {"AIRFLOW__CORE__AUTH_MANAGER": "tests.support.auth.ByDag", "AIRFLOW_SKY_TEST_DAG": dag_id, **env}
    port, passwords = free_port(), airflow.home / "passwords.json"
    passwords.write_text(json.dumps(dict.fromkeys(USERS, PASSWORD)))
    url = f"http://127.0.0.1:{port}/team/airflow"
    airflow.start(
        f"web{port}",
        "api",
        PYTHONPATH=os.pathsep.join([str(Path(__file__).parents[2]), airflow.env["PYTHONPATH"]]),
        AIRFLOW__API__PORT=str(port),
        AIRFLOW__API__BASE_URL=url,
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS="false",
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS=",".join(map(":".join, USERS.items())),
        AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE=str(passwords),
        **env,
    )

    def answers():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/api/v2/version").is_success

    try:
        wait_for(answers, "the second API server")
        yield Web(url)
    finally:
        airflow.stop(f"web{port}", signal.SIGKILL)


def set_the_scene(case):
    """When it returns, `train` and `pooled` are running, and so is an orphan of the task `plain`."""
    airflow = case.airflow
    airflow.set_variable(case.name, SECRET)
    airflow.set_variable(f"{case.name}_password", "planted-in-envs")
    connection = {"connection_id": case.name, "conn_type": "skypilot", "host": case.proxy.url, "password": TOKEN}
    airflow.api("PATCH", f"/connections/{case.name}", connection)
    (case.folder / "hostile").write_text(f"{HOSTILE}\n")
    broken = {"run": f"cat {case.folder}/hostile; echo key $KEY $ALSO; exit 3"}
    stages = [{"name": "prepare", "run": f"echo {WANDB}"}, {"name": "fit", "run": case.script(hold=True)}]
    case.start_dag(f"""
        secrets = {{"KEY": "{{{{ var.value.{case.name} }}}}"}}
        SkyJobOperator(task_id="train", spec={stages!r}, deferrable=True, logs="final", user_id="ml-team",
                       sky_resources={{"accelerators": "H100:8"}}, max_cost=500, run_timeout=7200)
        SkyJobOperator(task_id="broken", spec={broken!r}, secrets=secrets, retries=1, logs="final",
                       fallbacks=[{{"on": 3, "sky_resources": {{"accelerators": "L4:1"}}}}],
                       envs={{"ALSO": "{{{{ var.value.{case.name}_password }}}}"}})
        detached = SkyJobOperator(task_id="detached", spec={broken!r}, secrets=secrets, wait_for_completion=False)
        SkyJobExitCodeSensor(task_id="sensor", job_id=detached.output, poke_interval=3)
        mapped = SkyClusterJobOperator.partial(task_id="mapped", cluster="{case.name}", logs="final").expand(
            spec=[{{"run": "echo ::sky-result::" + str(number)}} for number in (7001, 7002)]
        )
        SkyJobStatusSensor(task_id="both", job_id=mapped.output, cluster="{case.name}")
        SkyPoolApplyOperator(task_id="pool", sky_pool="{case.name}", spec={{"setup": "true"}}, workers=1) >> (
            SkyJobOperator(task_id="pooled", spec={{"run": {case.script(hold=True)!r}}}, sky_pool="{case.name}",
                           deferrable=True, logs="off")
        )
        task(lambda: None, task_id="plain")()
    """)
    launch_as(case, "plain", case.script(hold=True))
    for task, index in (("broken", -1), ("sensor", -1), ("plain", -1), ("both", -1)):
        case.wait_for_end(task, index)
    case.wait_for_runs(3)


def launch_as(case, task, script, deployment="tests"):
    """A job that says that it is this task's."""
    owner = Owner(deployment, case.name, case.run_id, task, -1, 0.0, 0, 1, sent_at=1e9)
    return case.raw.launch({"name": owner.job_name(), "run": script, "_metadata": owner.to_metadata()})


def tamper(case, change):
    """Pass each row of the queue through `change` on its way to Airflow."""

    def rewrite(exchange):
        reply = exchange.deliver()
        record = json.loads(reply.body)
        if record.get("name", "").startswith("sky.jobs.queue"):
            value = json.loads(record["return_value"])
            value["jobs"] = [row for row in map(change, value["jobs"]) if row]
            record["return_value"] = json.dumps(value)
        exchange.reply(reply.status, record)

    case.proxy.on("/api/get", rewrite)
