"""What a test can see of the rig and do to it, without our client."""

import contextlib
import fcntl
import os
import subprocess
from pathlib import Path
from xmlrpc.client import ServerProxy

import httpx

from tests.stock.rig import servers
from tests.stock.rig.plugin import layout
from tests.support.raw import Raw
from tests.support.waiting import wait_for

CONTROLLER, SERVE_CONTROLLER = "sky-jobs-controller-", "sky-serve-controller-"
PATIENCE = 600  # Bounds every wait. Nothing takes nearly so long unless it is stuck.


class Rig:
    def __init__(self):
        self.raw = Raw(layout.API_URL)
        self.raw.http.timeout = PATIENCE
        wait_for(lambda: answers(f"{layout.API_URL}/api/health") and answers(layout.S3_URL), "the rig's servers")

    @property
    def cloud(self):
        """A new client of `cloud.Cloud`, since threads cannot share one."""
        return ServerProxy(layout.CLOUD_URL)

    # Clusters

    def status(self, part):
        """SkyPilot's status of the cluster with `part` in its name, or None if there is none."""
        return self._record(part).get("status")

    def on_cloud(self, part):
        """The cloud's name for the cluster with `part` in its name, or None if it has no nodes."""
        return next((name for name in self.cloud.clusters() if part in name), None)

    def cluster_of(self, host):
        return next(name for name in self.cloud.clusters() if host in [it["name"] for it in self.cloud.nodes(name)])

    @contextlib.contextmanager
    def provisioning_held(self, part):
        self.cloud.delay(part, PATIENCE)
        try:
            yield
        finally:
            self.cloud.delay(part, 0)

    def admit(self, part, key):
        """Make an SSH key that a cluster's head node accepts. Return the head's address, and its skylet's port."""
        head = self.cloud.nodes(self.on_cloud(part))[0]
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        with open(Path(head["home"], ".ssh/authorized_keys"), "a") as keys:
            keys.write("\n" + Path(f"{key}.pub").read_text())
        return head["address"], int(Path(head["home"], ".sky/skylet_port").read_text())

    def _record(self, part):
        return next((it for it in self.raw.call("/status", all_users=True) if part in it["name"]), {})

    # Controllers

    def remove_controller(self, which=CONTROLLER):
        if name := self._record(which).get("name"):
            self.raw.call("/down", cluster_name=name)

    def start_controller(self):
        if self.status(CONTROLLER) != "UP":
            self.raw.launch({"name": "first", "run": "true"})

    def stop_controller(self, which=CONTROLLER):
        self.cloud.stop(self.on_cloud(which))
        self._refresh_controller_until("STOPPED", which)

    def launch_is_waiting(self):
        """Whether the API server has put off a launch, as it does with one that meets a lock."""
        requests = self.raw.http.get("/api/status").raise_for_status().json()
        return any(it["name"] == "sky.jobs.launch" and it["status"] == "WAITING" for it in requests)

    @contextlib.contextmanager
    def controller_stops_when_idle(self):
        """Have launches in this block set the shortest autostop."""
        servers.configure(controller_idle_minutes=1)
        try:
            yield
        finally:
            servers.configure()

    def wait_for_controller_to_stop(self):
        name = self.on_cloud(CONTROLLER)
        wait_for(lambda: not self.cloud.nodes(name)[0]["running"], "the controller's autostop", PATIENCE, 1)

    @contextlib.contextmanager
    def controller_unreachable(self):
        self.cloud.set_reachable(self.on_cloud(CONTROLLER), False)
        try:
            self._refresh_controller_until("INIT")
            yield
        finally:
            self.cloud.set_reachable(self.on_cloud(CONTROLLER), True)
            self._refresh_controller_until("UP")

    @contextlib.contextmanager
    def controller_locked(self):
        """Hold the lock that SkyPilot takes to launch on the controller's cluster."""
        with open(layout.SERVER_HOME / f".sky/locks/.{self._record(CONTROLLER)['name']}_status.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def command_held(self, part):
        """Make SkyPilot's commands on nodes wait if they have `part` in them. Yield a test of whether one has come."""
        reached = layout.HOLD.with_suffix(".reached")
        reached.unlink(missing_ok=True)
        layout.HOLD.write_text(part)
        try:
            yield reached.exists
        finally:
            layout.HOLD.unlink()

    def _refresh_controller_until(self, status, which=CONTROLLER):
        body = {"cluster_names": [self._record(which)["name"]], "all_users": True, "refresh": "FORCE"}
        wait_for(lambda: self.raw.call("/status", **body)[0]["status"] == status, f"the controller {status}", 240, 2)

    # Buckets

    def bucket(self, name, files):
        """Make a bucket that holds these files, and return its URL as a task gives it."""
        with httpx.Client(base_url=layout.S3_URL, trust_env=False) as s3:
            s3.put(f"/{name}").raise_for_status()
            for path, text in files.items():
                s3.put(f"/{name}/{path}", content=text, headers={"Content-Type": "text/plain"}).raise_for_status()
        return f"vastdata://{name}"


def is_here():
    return os.path.ismount(layout.VENV)


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, timeout=30, trust_env=False).is_success
