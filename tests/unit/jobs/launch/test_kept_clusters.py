"""A cluster that outlives its task: its autostop, and a retry that has to restart it."""

import asyncio
import contextlib
from dataclasses import replace

import pytest
import yaml

from airflow_sky.client.label import Label
from airflow_sky.errors import SkyConfigError, SkyError, SkyRequestError, SkyTimeoutError
from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.launch.launcher import Launcher, LaunchState, StillLaunching
from airflow_sky.jobs.owner import Owner
from airflow_sky.jobs.plan import LaunchPlan
from airflow_sky.spec.load import load_spec
from tests.support.scripted import Failed, Scripted
from tests.support.virtual_time import now, run

FIRST = Owner("prod", "dag", "run", "task", -1, 0.0, 2, 1)
RETRY, OTHER = replace(FIRST, try_number=2), replace(FIRST, task_id="other")
LOST = "Cluster is abnormal because one or more nodes terminated."
NO_RAY = Failed("RuntimeError", "Failed to start ray on the worker node.")


class Cluster(Scripted):
    """A server with at most one cluster. As in SkyPilot, a launch on one that has stopped cancels its autostop."""

    def __init__(self, **record):
        routes = {"/launch": self._launch, "/autostop": self._autostop, "/start": self._start, "/queue": self._queue}
        super().__init__(routes | {"/cancel": self._cancel, "/status": lambda body: [self.record] * bool(self.record)})
        self.record, self.jobs = self._new() | record if record else {}, []
        self.start_takes, self.start_error, self.after_start = 0, None, "UP"

    def launcher(self, owner=FIRST, state=None, may_defer=False):
        return Launcher(ClusterBackend(self.client(), "gpus"), owner, 600, state, may_defer)

    async def run_try(self, owner=FIRST, text="run: a", may_defer=False, time_limit=None):
        launcher = self.launcher(owner, may_defer=may_defer)
        try:
            return await launcher.launch(LaunchPlan(load_spec(text)), time_limit)
        except StillLaunching as pending:
            await ClusterBackend(self.client(), "gpus").launches.await_launches(owner.key)
            return await self.launcher(owner, LaunchState.decode(pending.state.encode())).resume()

    @property
    def autostop(self):
        return self.record["autostop"], self.record["to_down"]

    def _new(self):
        return {"name": "gpus", "status": "UP", "cluster_ever_up": True, "autostop": -1, "to_down": False}

    def _launch(self, body):
        task = yaml.safe_load(body["task"])
        if self.record.get("status") != "UP":
            self.record = self._new()
        self.record["last_use"] = body["entrypoint_command"]
        if (asked := task.get("resources", {}).get("autostop")) is not None:
            self._autostop(asked or {"idle_minutes": -1})
        job = {"job_id": len(self.jobs) + 1, "job_name": task["name"], "metadata": task["_metadata"]}
        self.jobs.append(job | {"status": "RUNNING", "submitted_at": 1.0})
        return {"job_id": len(self.jobs)}

    def _autostop(self, body):
        self.record |= {"autostop": body["idle_minutes"], "to_down": body.get("down", False)}

    async def _start(self, body):
        await asyncio.sleep(self.start_takes)
        self.record |= {"status": self.after_start, "last_use": body["entrypoint_command"], "last_event": ""}
        return self.start_error

    def _queue(self, body):
        status = self.record["status"]
        return self.jobs if status == "UP" else Failed("ClusterNotUpError", f"Skipped (status: {status}).")

    def _cancel(self, body):
        for job_id in body["job_ids"]:
            self.jobs[job_id - 1]["status"] = "CANCELLED"


@pytest.mark.parametrize(
    ("record", "resources", "autostop"),
    [
        ({}, "{}", (60, False)),
        ({}, "{autostop: false}", (-1, False)),
        ({}, "{autostop: {idle_minutes: 5, down: true}}", (5, True)),
        ({"last_use": "sky launch -c gpus"}, "{}", (-1, False)),
        ({"last_use": str(Label("an-older-releases-job"))}, "{}", (-1, False)),
        ({"status": "STOPPED"}, "{}", (-1, False)),
        ({"status": "STOPPED", "autostop": 200}, "{}", (200, False)),
        ({"status": "AUTOSTOPPING", "autostop": 200}, "{}", (200, False)),
        ({"status": "AUTOSTOPPING", "autostop": 200, "to_down": True}, "{}", (60, False)),
    ],
)
def test_only_a_new_cluster_with_no_autostop_gets_the_default(record, resources, autostop):
    server = Cluster(**record)
    for owner, text in ((FIRST, f"run: a\nresources: {resources}"), (OTHER, "run: b")):
        run(server.run_try(owner, text))
        assert server.autostop == autostop


def test_the_default_leaves_a_candidates_autostop_and_an_admin_policys_alone():
    server = Cluster()
    run(server.run_try(text="run: a\nresources: {any_of: [{cpus: 1, autostop: 5}, {cpus: 2, autostop: 5}]}"))
    assert server.sent("/autostop") == []
    server = Cluster()
    server.routes["/launch"] = lambda body: (server._launch(body), server._autostop({"idle_minutes": 5}))[0]
    run(server.run_try())
    assert server.autostop == (5, False)


def test_a_cluster_that_cannot_stop_runs_its_job_and_keeps_its_files():
    server = Cluster()
    server.routes["/autostop"] = Failed("NotSupportedError", "Autostop is not supported on Kubernetes")
    handle = run(server.run_try())
    assert (handle.job_ids, handle.in_doubt, "autostop" in server.sent("/launch")[0]["task"]) == ([1], False, False)
    assert ([it["down"] for it in server.sent("/autostop")], "bills until" in server.log.text) == ([False], True)


@pytest.mark.parametrize(
    "later",
    [
        lambda server, handle: server.launcher().cancel_surplus(handle),
        lambda server, handle: server.launcher().abandon(),
        lambda server, handle: server.run_try(RETRY),
        lambda server, handle: server.run_try(OTHER),
    ],
)
def test_an_autostop_that_could_not_be_set_is_set_at_the_tasks_end_or_by_the_next(later):
    server = Cluster()
    server.routes["/autostop"] = Failed("CommandError", "ssh: timed out")
    handle = run(server.run_try())
    assert (handle.job_ids, server.autostop) == ([1], (-1, False))
    server.routes["/autostop"] = server._autostop
    run(later(server, handle))
    assert server.autostop == (60, False)


def test_a_launch_that_fails_on_a_new_cluster_leaves_it_with_an_autostop():
    server = Cluster()
    server.routes["/launch"] = lambda body: (server._launch(body), Failed("CommandError", "rsync has failed"))[1]
    with pytest.raises(SkyRequestError, match="rsync"):
        run(server.run_try())
    assert server.autostop == (60, False)


def after_the_first_try(cluster, job="RUNNING", **start):
    server = Cluster()
    run(server.run_try())
    server.record |= {"status": cluster, "last_event": LOST}
    server.jobs[0]["status"] = job
    vars(server).update(start_takes=1800, **start)
    return server


@pytest.mark.parametrize("may_defer", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "job", "said"),
    [
        ("INIT", "UP", "CANCELLED", r"(?s)Failed to start ray.*is not launched"),
        ("INIT", "INIT", "RUNNING", "status: INIT"),
        ("STOPPED", "STOPPED", "RUNNING", r"(?s)Failed to start ray.*is not launched"),
    ],
)
def test_a_failed_restart_fails_the_try_and_launches_nothing(may_defer, before, after, job, said):
    server = after_the_first_try(before, start_error=NO_RAY, after_start=after)
    with pytest.raises(SkyError, match=said):
        run(server.run_try(RETRY, may_defer=may_defer))
    assert ([it["status"] for it in server.jobs], "Failed to start ray" in server.log.text) == ([job], True)


@pytest.mark.parametrize("may_defer", [False, True])
@pytest.mark.parametrize(
    ("cluster", "job", "error"),
    [("INIT", "RUNNING", None), ("STOPPED", "SUCCEEDED", None), ("INIT", "SUCCEEDED", NO_RAY)],
)
def test_a_slow_restart_finds_the_job_and_a_failed_one_still_its_success(may_defer, cluster, job, error):
    server = after_the_first_try(cluster, job, start_error=error)
    handle = run(server.run_try(RETRY, may_defer=may_defer))
    assert (handle.job_ids, [it["status"] for it in server.jobs], len(server.sent("/start"))) == ([1], [job], 1)


def test_a_failed_restart_cancels_no_job_unless_a_node_is_known_to_be_lost():
    server = after_the_first_try("INIT", start_error=NO_RAY, after_start="UP")
    server.record["last_event"] = "Cluster is abnormal because ray cluster is unhealthy"
    with pytest.raises(SkyError, match="is not launched"):
        run(server.run_try(RETRY))
    assert [it["status"] for it in server.jobs] == ["RUNNING"]


def test_a_restart_that_the_server_has_forgotten_decides_nothing():
    server = after_the_first_try("INIT")

    async def retry():
        asyncio.get_running_loop().call_later(600, server.restart)
        return await server.run_try(RETRY)

    assert (run(retry()).job_ids, server.sent("/cancel"), len(server.sent("/start"))) == ([1], [], 2)


def test_a_retry_waits_for_an_autostop_that_is_under_way_but_only_until_start_timeout():
    server = after_the_first_try("AUTOSTOPPING", "SUCCEEDED")

    async def retry(time_limit):
        asyncio.get_running_loop().call_later(900, server.record.update, {"status": "STOPPED"})
        return (await server.run_try(RETRY, time_limit=time_limit)).job_ids, now() > 900

    with pytest.raises(SkyTimeoutError):
        run(retry(300))
    assert (run(retry(None)), len(server.jobs)) == (([1], True), 1)


@pytest.mark.parametrize(
    ("clouds", "resources", "has_a_down_task", "is_refused"),
    [
        (["aws", "kubernetes"], "{}", False, True),
        (["aws"], "{any_of: [{infra: aws}, {infra: k8s/ours}]}", False, True),
        (["aws", "kubernetes"], "{infra: aws}", False, False),
        (["kubernetes"], "{}", True, False),
        (["kubernetes"], "{autostop: false}", False, False),
        (["kubernetes"], "{autostop: {idle_minutes: 5, down: true}}", False, False),
    ],
)
def test_a_new_cluster_that_nothing_would_end_is_refused(clouds, resources, has_a_down_task, is_refused):
    (server := Cluster()).routes["/enabled_clouds"] = clouds
    plan = LaunchPlan(load_spec(f"run: a\nresources: {resources}"), has_a_down_task=has_a_down_task)
    with pytest.raises(SkyConfigError, match="on kubernetes it could not") if is_refused else contextlib.nullcontext():
        run(server.launcher().launch(plan))
    assert len(server.jobs) == (not is_refused)
    assert len(server.sent("/enabled_clouds")) <= 1
