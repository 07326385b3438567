"""The rig as a SkyPilot cloud: the sandbox's, but with Ray."""

from sky.utils import registry, resources_utils
from sky_sandbox.cloud import Sandbox

NAME = "rig"


@registry.CLOUD_REGISTRY.register
class Rig(Sandbox):
    _REPR = "Rig"

    @classmethod
    def uses_ray(cls):
        return True

    def get_feasible_launchable_resources(self, resources, num_nodes=1):
        """It has any hardware but the accelerator NOWHERE."""
        if "NOWHERE" in (resources.accelerators or ()):
            return resources_utils.FeasibleResources([], [], None)
        return super().get_feasible_launchable_resources(resources, num_nodes)
