"""The rig as a SkyPilot cloud: the sandbox's, but with Ray."""

from sky.utils import registry
from sky_sandbox.cloud import Sandbox

NAME = "rig"


@registry.CLOUD_REGISTRY.register
class Rig(Sandbox):
    _REPR = "Rig"

    @classmethod
    def uses_ray(cls):
        return True
