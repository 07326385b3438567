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
        """It has any hardware but 4096 CPUs. An accelerator's name would need SkyPilot's online catalog."""
        if resources.cpus == "4096":
            return resources_utils.FeasibleResources([], [], None)
        return super().get_feasible_launchable_resources(resources, num_nodes)
