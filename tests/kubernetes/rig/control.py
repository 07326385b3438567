"""What a test can see of the rig and do to it, with kubectl and without our client."""

import contextlib
import json

from tests.kubernetes.rig import layout
from tests.kubernetes.rig.kubectl import kubectl
from tests.stock.rig.control import PATIENCE, answers
from tests.stock.rig.plugin.layout import API_URL
from tests.support.raw import Raw
from tests.support.waiting import wait_for


class Rig:
    def __init__(self):
        self.raw = Raw(API_URL)
        self.raw.http.timeout = PATIENCE
        wait_for(lambda: answers(f"{API_URL}/api/health") and answers(layout.S3_URL), "the rig's servers")
        assert "Kubernetes" in str(self.raw.call("/check", clouds=["kubernetes"], verbose=True))

    def pods(self, part=""):
        """The pods that have `part` in their name, by name."""
        found = json.loads(kubectl("get", "pods", "-o", "json"))["items"]
        return {pod["metadata"]["name"]: pod for pod in found if part in pod["metadata"]["name"]}

    def delete(self, pod):
        kubectl("delete", "pod", pod, "--grace-period=1")

    @contextlib.contextmanager
    def gpus_held(self, count):
        """Run a pod that is not SkyPilot's, and that holds GPUs."""
        container = {"name": "holder", "image": f"{layout.REGISTRY}/pause:1"}
        spec = {"containers": [container | {"resources": {"limits": {"nvidia.com/gpu": count}}}]}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "holder"}, "spec": spec}
        kubectl("create", "-f", "-", input=json.dumps(pod))
        try:
            kubectl("wait", "--for=condition=Ready", "--timeout=240s", "pod/holder")
            yield
        finally:
            self.delete("holder")

    @contextlib.contextmanager
    def registry_down(self, repository):
        (layout.REGISTRY_DOWN / repository).touch()
        try:
            yield
        finally:
            (layout.REGISTRY_DOWN / repository).unlink()
