"""Every part of SkyPilot that the sandbox replaces. Check each when a SkyPilot release is added.

Importing this module makes the changes. ``hooks`` imports it as soon as any interpreter has imported ``sky``.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import hmac
import importlib
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import sky
from sky import backends, check, exceptions, provision, skypilot_config
from sky.backends import backend_utils, wheel_utils
from sky.client import service_account_auth
from sky.jobs import constants as job_constants
from sky.server import common as server_common
from sky.setup_files import dependencies
from sky.skylet import constants
from sky.utils import accelerator_registry, command_runner, common_utils, controller_utils

from . import buckets, cloud, codegen, ports, provisioner, runner, shortcuts, tasks
from .after_import import after
from .layout import HOST, IGNORED_VAR, NODE_VAR, QUEUE_PORT_VAR, Layout
from .nodes import Node

_LAYOUT = Layout.current()
_RELEASE = tuple(map(int, sky.__version__.split(".")[:2]))
_KEY_HEADER = "X-Sandbox-Key"
_HELD_PORTS = contextlib.ExitStack()


def _set(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        getattr(owner, name)  # Fails if SkyPilot has renamed it.
        setattr(owner, name, value)


def _set_in(module: str, **values: Any) -> None:
    after(module)(lambda loaded: _set(loaded, **values))


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function or method with the decorated one, which gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _returns(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


# The cloud, with no Ray, SSH or rsync.


def _node(handle: Any) -> Node:
    return Node(_LAYOUT, handle.cluster_name_on_cloud)


def _channel(handle: Any) -> Any:
    grpc = importlib.import_module("grpc")

    if address := _node(handle).address:
        return grpc.insecure_channel(address, options=[("grpc.max_receive_message_length", -1)])
    raise exceptions.SkyletUnavailableError(f"The sandbox node of {handle.cluster_name} is gone.")


def start_skylet_on_loopback() -> tuple[Any, int]:
    """SkyPilot's skylet listens on all interfaces. Return one that listens on a free port of loopback, and the port."""
    from sky.skylet import skylet

    server_class: Any = importlib.import_module("grpc._server")._Server
    ports, bind = [], server_class.add_insecure_port
    server_class.add_insecure_port = lambda server, address: ports.append(bind(server, f"{HOST}:0"))
    try:
        return skylet.start_grpc_server(), ports[0]
    finally:
        server_class.add_insecure_port = bind


provision.register_provisioner(cloud.NAME, provisioner, template_override=provisioner.template)
dependencies.extras_require[cloud.NAME] = []
sys.modules[f"sky.catalog.{cloud.NAME}_catalog"] = cloud
_set(constants, ALL_CLOUDS=(*constants.ALL_CLOUDS, cloud.NAME))
_set(backend_utils, _add_auth_to_cluster_config=_returns(None), check_rsync_installed=_returns(None))
_set(wheel_utils, build_sky_wheel=_returns((_LAYOUT.tmp, "sandbox")))
_set(
    command_runner.LocalProcessCommandRunner, rsync=lambda _, source, target, **kw: runner.copy_or_fail(source, target)
)
_set(backends.CloudVmRayBackend, _get_task_codegen_class=lambda _, handle: codegen.DriverCodeGen(_node(handle)))
_set(backends.CloudVmRayResourceHandle, get_grpc_channel=_channel)


# Any placement and hardware is accepted. What cannot be honoured is refused.


def _refuse(config: dict[str, Any]) -> None:
    if refused := tasks.refusals(config):
        raise exceptions.NotSupportedError(f"The sandbox cannot provide {'; '.join(refused)}.")


@_wrap(sky.Task, "from_yaml_config")
def _read_task(original: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    _refuse(config)
    ignored = tasks.ignored(config)
    if "resources" in config and not tasks.is_service(config):
        config = config | {"resources": tasks.without_ports(config["resources"])}
    task = original(buckets.with_local_buckets(config), *args, **kwargs)
    _refuse({"file_mounts": task.file_mounts})  # Again, now that variables are expanded.
    if ignored and IGNORED_VAR not in task.envs and not task.managed_job_dag:
        task.update_envs({IGNORED_VAR: ", ".join(ignored)})
    return task


@_wrap(sky.Resources, "_from_yaml_config_single")
def _read_resources(original: Any, config: dict[str, Any]) -> Any:
    return original({key: value for key, value in config.items() if key not in tasks.DROPPED})


@_wrap(sky.Resources, "_set_accelerators")
def _set_accelerators(original: Any, resources: Any, *args: Any) -> None:
    # SkyPilot moves a TPU to Google's cloud, unless it is on Kubernetes.
    chosen, resources._cloud = resources._cloud, sky.clouds.Kubernetes()
    original(resources, *args)
    resources._cloud = chosen


@_wrap(backends.CloudVmRayBackend, "check_resources_fit_cluster")
def _choose_candidate(original: Any, backend: Any, handle: Any, task: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a task as the candidate that its cluster was launched for. All fit, and SkyPilot would take the first."""
    launched = [each for each in task.resources if each.accelerators == handle.launched_resources.accelerators]
    if launched:
        task = copy.copy(task)
        task.resources = launched
    return original(backend, handle, task, *args, **kwargs)


_set(sky.Resources, less_demanding_than=_returns(True), __sub__=lambda total, used: total)
_set(
    accelerator_registry,
    canonicalize_accelerator_name=lambda name, cloud: name,
    get_devices_by_memory=lambda memory, *args, **kwargs: [f"GPU-{memory}GB"],
)
# A job that names no hardware has its worker to itself, as on a real pool. The others all fit.
after("sky.serve.serve_utils")(lambda utils: _set(utils, _task_fits=lambda _, free: not utils._is_empty_resource(free)))


@_wrap(controller_utils, "maybe_translate_local_file_mounts_and_sync_up")
def _keep_a_services_files(original: Any, task: Any, task_type: str) -> None:
    """Stand a folder in for the object store through which SkyPilot sends the files of a service's update."""
    if not task.service or task.service.pool:
        original(task, task_type)
        return
    # The server lets a replica's launch read only what is in its user's folder.
    own = server_common.API_SERVER_CLIENT_DIR.expanduser() / common_utils.get_user_hash() / "file_mounts/services"
    uploads = controller_utils.translate_local_file_mounts_to_two_hop(task)
    kept = {staged: str(own / staged.removeprefix("~/")) for staged in uploads}
    for staged, uploaded in uploads.items():
        runner.copy_or_fail(uploaded, kept[staged])
    task.set_file_mounts({target: kept[staged] for target, staged in task.file_mounts.items()})


# Nothing outside is contacted, and nothing outside the folder is written.


async def _connected() -> None:
    """Do nothing, since there is no network to lose."""


def _free_port(start_port: int) -> int:
    """Choose a port for a controller or a load balancer, and keep it from others for as long as this process lives."""
    return _HELD_PORTS.enter_context(ports.reserved())


def _resolve_loopback_only(original: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    if host != "localhost" and not re.fullmatch(r"127(\.\d+){3}", str(host)):
        raise socket.gaierror(socket.EAI_NONAME, f"The sandbox contacts nothing outside, so not {host}")
    return original(HOST if host == "localhost" else host, *args, **kwargs)


@_wrap(skypilot_config, "get_nested")
def _allow_only_our_cloud(original: Any, keys: tuple[str, ...], *args: Any, **kwargs: Any) -> Any:
    """Allow only our cloud, so that no other cloud's credentials are checked.

    The config file cannot say so: it is read before our cloud exists.
    """
    return [repr(cloud.Sandbox())] if tuple(keys) == ("allowed_clouds",) else original(keys, *args, **kwargs)


if NODE_VAR not in os.environ:  # Covers the endpoints that no job needs, such as those that download catalogs.
    _wrap(socket, "getaddrinfo")(_resolve_loopback_only)
# For each new cluster, SkyPilot asks every cloud for credentials to copy, and `aws` then tries a metadata address.
_set(check, get_cloud_credential_file_mounts=_returns({}))
_set(backend_utils, check_network_connection=_returns(None), async_check_network_connection=_connected)
_set(common_utils, find_free_port=_free_port)
_set(constants, HA_PERSISTENT_RECOVERY_LOG_PATH=f"{_LAYOUT.tmp}/{{}}ha_recovery.log")
_set(job_constants, SIGNAL_FILE_PREFIX=f"{_LAYOUT.tmp}/controller_signal_{{}}")
after("sky.serve.load_balancer")(
    lambda balancer: _wrap(balancer.uvicorn, "run")(lambda run, app, **options: run(app, **options | {"host": HOST}))
)
_set_in("sky.server.version_check", get_latest_versions=_returns(None))
_set_in("sky.server.uvicorn", _GRACEFUL_SHUTDOWN_LOCK_PATH=f"{_LAYOUT.tmp}/shutdown.lock")


# Only `up` starts the server, and with auth only the controllers get in without credentials.


def _port() -> int:
    return int(json.loads(_LAYOUT.state.read_text())["port"])


def _await_server(*args: Any, **kwargs: Any) -> None:
    """Wait until the API server listens. A controller that finds no API server would start one of its own."""
    while True:
        try:
            socket.create_connection((HOST, _port())).close()
            return
        except OSError:
            time.sleep(0.5)


_set(server_common, _start_api_server=_await_server)
if _RELEASE < (0, 14):  # These know only port 46580, where the user's own server may be.
    _URL = f"http://{HOST}:{_port()}"
    _set(server_common, DEFAULT_SERVER_URL=_URL, AVAILABLE_LOCAL_API_SERVER_URLS=[_URL])
    _set(server_common, get_server_url=functools.cache(_returns(_URL)))  # Callers clear its cache.
if _QUEUE_PORT := int(os.environ.get(QUEUE_PORT_VAR, 0)):  # SkyPilot's own choice may be taken, and it tries no other.
    _QUEUES = "sky.server.requests.queues.mp_queue"
    _set_in(_QUEUES, DEFAULT_QUEUE_MANAGER_PORT=_QUEUE_PORT)
    if _RELEASE >= (0, 14):
        _set_in(_QUEUES, get_queue_manager_port=_returns(_QUEUE_PORT))
if _LAYOUT.internal_key.exists() and NODE_VAR not in os.environ:
    _KEY = _LAYOUT.internal_key.read_text()
    _wrap(service_account_auth, "get_service_account_headers")(lambda original: original() | {_KEY_HEADER: _KEY})
    _set_in(
        "sky.server.auth.loopback",
        is_loopback_request=lambda call: hmac.compare_digest(call.headers.get(_KEY_HEADER, "").encode(), _KEY.encode()),
    )


# Sized for one small machine, whatever its memory.

_set(controller_utils, get_number_of_jobs_controllers=_returns(1), _get_number_of_services=_returns(16))
_set(controller_utils, LAUNCHES_PER_WORKER=64)


@after("sky.server.config")
def _size_workers(config: Any) -> None:
    _set(config, _max_long_worker_parallism=_returns(4), _max_short_worker_parallism=_returns(8))
    if _RELEASE >= (0, 14):
        _set(config, _min_avail_mem_gb=_returns(float("-inf")))
    else:
        _set(config.server_constants, MIN_AVAIL_MEM_GB_CONSOLIDATION_MODE=float("-inf"))


@after("sky.server.daemons")
def _skip_daemons(daemons: Any) -> None:
    needed = ("skypilot-status-refresh-daemon", "pool-status-refresh-daemon", "managed-job-status-refresh-daemon")
    daemons.INTERNAL_REQUEST_DAEMONS[:] = [each for each in daemons.INTERNAL_REQUEST_DAEMONS if each.id in needed]


@after("sky.server.requests.executor")
def _cancel_between_imports(executor: Any) -> None:
    """Put off a request's cancel until its worker has finished importing.

    SkyPilot imports networkx and grpc on first use. If that is interrupted, the worker's later launches all fail.
    """

    def handle(original: Callable[..., Any], number: int, frame: FrameType | None) -> None:
        if any(it.f_code.co_name == "_find_and_load" for it, _ in traceback.walk_stack(frame)):
            threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
        else:
            original(number, frame)

    _wrap(executor, "_gated_sigterm_handler" if _RELEASE >= (0, 13) else "_sigterm_handler")(handle)


# Pauses that suit a cloud are shortened.


class _Hurried:
    """Stands in for ``time`` or ``asyncio`` in one module, and caps the sleeps of the functions named."""

    def __init__(self, real: Any, caps: dict[str, float]) -> None:
        self._real, self._caps = real, caps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def sleep(self, seconds: float) -> Any:
        return self._real.sleep(min(seconds, self._caps.get(sys._getframe(1).f_code.co_name, seconds)))


class _KeepsCancels:
    """Stands in for ``asyncio`` where the controller checks a job's status.

    Before Python 3.12, ``wait_for`` drops a cancel that comes just as its work ends, and the job then runs on.
    Checking 30 times as often as SkyPilot does would make that rare fault a common one.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(asyncio, name)

    async def wait_for(self, work: Any, timeout: float) -> Any:
        task = asyncio.ensure_future(work)
        try:
            if not (await asyncio.wait([task], timeout=timeout))[0]:
                raise asyncio.TimeoutError
            return task.result()
        finally:
            task.cancel()


def _hurry(module: str, clock: str, **caps: float) -> None:
    after(module)(lambda loaded: _set(loaded, **{clock: _Hurried(getattr(loaded, clock), caps)}))


_GRPC = os.environ.get("SKYPILOT_ENABLE_GRPC") == "1"  # Without it, each status check of a node starts an interpreter.
if _GRPC:
    _wrap(command_runner.LocalProcessCommandRunner, "run")(shortcuts.run)
    _set_in("sky.jobs.utils", get_job_timestamp=shortcuts.job_timestamp)
if _RELEASE < (0, 13):
    _wrap(command_runner.LocalProcessCommandRunner, "run")(shortcuts.run_with_our_python)
_set_in(
    "sky.jobs.utils",
    asyncio=_KeepsCancels(),
    JOB_STATUS_CHECK_GAP_SECONDS=0.5 if _GRPC else 2,
    JOB_STARTED_STATUS_CHECK_GAP_SECONDS=0.2 if _GRPC else 1,
    _LOG_STREAM_CHECK_CONTROLLER_GAP_SECONDS=0.5,
)
if _RELEASE >= (0, 13):
    _set_in("sky.jobs.utils", _PROVISION_LOG_POLL_GAP_SECONDS=0.25)
_set_in("sky.jobs.managed_job_refresh_thread", _RECOVERY_WAIT_AFTER_ACQUIRE_SECONDS=0)
_set_in("sky.server.stream_utils", LONG_REQUEST_POLL_INTERVAL=0.2)
_MONITOR = "_monitor_one_task_impl" if _RELEASE >= (0, 14) else "_monitor_one_task"
_hurry("sky.jobs.controller", "asyncio", cancel_job=0.25, monitor_loop=0.5, **{_MONITOR: 0.5 if _GRPC else 2})
_hurry("sky.jobs.recovery_strategy", "asyncio", _launch=1, recover=1)
_hurry("sky.provision.provisioner", "time", _bulk_provision=0)
_hurry("sky.serve.controller", "time", _run_autoscaler=1)
_hurry(
    "sky.serve.replica_managers",
    "time",
    _thread_pool_refresher=1,
    _replica_prober=1 if _GRPC else 5,
    _job_status_fetcher=3 if _GRPC else 30,
    terminate_cluster=5,  # for the load balancer to stop sending requests to a replica
)
_hurry("sky.serve.load_balancer", "asyncio", _sync_with_controller=1)
_hurry("sky.serve.service", "time", _cleanup=0.5)
