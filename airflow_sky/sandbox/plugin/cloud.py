"""The sandbox as a SkyPilot cloud: one region, a small price list, and any accelerator that is asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import psutil
from sky import clouds
from sky.catalog import common
from sky.utils import registry, resources_utils

NAME = "sandbox"
_REGION = "local"
_INSTANCE_TYPE, _WITH_ACCELERATORS = "process", "gpu-process"
# Made-up dollars for each hour. A node with accelerators is priced by those alone, as on Kubernetes.
_NODE_PRICE = 0.36
_ACCELERATOR_PRICES = {"T4": 0.72, "L4": 0.9, "A10G": 1.8, "A100": 3.6, "H100": 7.2}
_SPOT_SHARE = 0.5


class Sandbox(clouds.Cloud):  # type: ignore[misc]
    """The SkyPilot cloud whose machines are local processes."""

    _REPR = "Sandbox"
    PROVISIONER_VERSION = clouds.ProvisionerVersion.SKYPILOT
    STATUS_VERSION = clouds.StatusVersion.SKYPILOT

    @classmethod
    def uses_ray(cls) -> bool:
        return False

    @classmethod
    def max_cluster_name_length(cls) -> int:
        return 63

    @classmethod
    def _check_compute_credentials(cls) -> tuple[bool, None]:
        return True, None

    def get_credential_file_mounts(self) -> dict[str, str]:
        return {}

    @classmethod
    def _unsupported_features_for_resources(cls, resources: Any, region: str | None = None) -> dict[Any, str]:
        return {}  # `tasks` refuses them earlier, and by name.

    @classmethod
    def regions_with_offering(cls, *args: Any, **kwargs: Any) -> list[Any]:
        return [clouds.Region(_REGION)]

    @classmethod
    def zones_provision_loop(cls, **kwargs: Any) -> Iterator[None]:
        yield None

    def validate_region_zone(self, region: str | None, zone: str | None) -> tuple[str | None, None]:
        return region, None

    @classmethod
    def get_zone_shell_cmd(cls) -> None:
        return None

    def instance_type_exists(self, instance_type: str) -> bool:
        return instance_type in (_INSTANCE_TYPE, _WITH_ACCELERATORS)

    @classmethod
    def get_default_instance_type(cls, *args: Any, **kwargs: Any) -> str:
        return _INSTANCE_TYPE

    @classmethod
    def get_vcpus_mem_from_instance_type(cls, instance_type: str) -> tuple[float, float]:
        return float(os.cpu_count() or 1), float(round(psutil.virtual_memory().total / 2**30))

    @classmethod
    def get_accelerators_from_instance_type(cls, instance_type: str) -> None:
        return None

    @classmethod
    def get_arch_from_instance_type(cls, instance_type: str) -> None:
        return None

    def get_feasible_launchable_resources(self, resources: Any, num_nodes: int = 1) -> Any:
        instance_type = _WITH_ACCELERATORS if resources.accelerators else _INSTANCE_TYPE
        offer = resources.copy(cloud=self, instance_type=instance_type, cpus=None, memory=None)
        return resources_utils.FeasibleResources([offer], [], None)

    def instance_type_to_hourly_cost(self, instance_type: str, use_spot: bool, *args: Any, **kwargs: Any) -> float:
        return _NODE_PRICE * (_SPOT_SHARE if use_spot else 1) if instance_type == _INSTANCE_TYPE else 0.0

    def accelerators_to_hourly_cost(
        self, accelerators: dict[str, float], use_spot: bool, *args: Any, **kwargs: Any
    ) -> float:
        price = sum(_ACCELERATOR_PRICES.get(name.upper(), 0.0) * count for name, count in accelerators.items())
        return price * (_SPOT_SHARE if use_spot else 1)

    def get_egress_cost(self, *args: Any, **kwargs: Any) -> float:
        return 0.0

    def make_deploy_resources_variables(self, resources: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        wanted = {"accelerator_names": list(resources.accelerators or ()), "port_ranges": resources.ports or []}
        return {"region": _REGION, "custom_resources": None, **wanted}


def list_accelerators(gpus_only: bool, name_filter: str | None, *args: Any) -> dict[str, list[Any]]:
    """List the priced accelerators, as a cloud's catalog does."""

    def offer(name: str, price: float) -> Any:
        machine = repr(Sandbox()), _WITH_ACCELERATORS, name, 1, None, None, None
        return common.InstanceTypeInfo(*machine, price, price * _SPOT_SHARE, _REGION)

    prices = _ACCELERATOR_PRICES.items()
    return {name: [offer(name, price)] for name, price in prices if re.search(name_filter or "", name, re.IGNORECASE)}


registry.CLOUD_REGISTRY.register(Sandbox)
