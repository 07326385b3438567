"""The fake's services. A version is ready at once, or has failed at once if its task's script says so."""

from __future__ import annotations

from dataclasses import dataclass, field

import yaml

from airflow_sky.client.rest import Row
from airflow_sky.testing._fake import Ending, FakeLaunch, SkyFake

_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)  # a task with inputs has a long script


@dataclass
class _Service:
    task: Row = field(default_factory=dict)  # the latest version's
    version: int = 1
    serving: int = 1  # the version that the ready replicas have
    failure: Ending | None = None
    tries: int = 0


class FakeServices:
    """Keeps what `SkyFake.services` does not show. ``launch`` is that of the task which is applying one.

    Without that, an earlier version is being brought back, which always works.
    """

    launch: FakeLaunch | None = None

    def __init__(self, fake: SkyFake) -> None:
        self._fake = fake
        self._known: dict[str, _Service] = {}

    def apply(self, name: str, task: Row) -> None:
        """Add a version."""
        if name in self._fake.services:
            service = self._known.setdefault(name, _Service())
            service.task, service.version = task, service.version + 1
        else:
            self._known[name], self._fake.services[name] = _Service(task), 0
        self.try_again(name)

    def try_again(self, name: str) -> None:
        """Start the latest version's replicas."""
        service, launch, self.launch = self._known[name], self.launch, None
        ending = self._fake.next_ending(launch.task_id, launch.map_index) if launch else Ending()
        self._fake.launches += [launch] if launch else []
        service.failure = ending if ending.exit_code or ending.status not in (None, "RUNNING") else None
        service.tries += 1
        if not service.failure:
            service.serving, self._fake.services[name] = service.version, _wanted(service.task)

    def log(self, name: str) -> str:
        """Return the log of the replica that has failed."""
        failure = self._known[name].failure
        return failure.log if failure else ""

    def records(self) -> list[Row]:
        """Return each service as SkyPilot's status call gives it."""
        return [self._record(name, ready) for name, ready in self._fake.services.items()]

    def _endpoint(self, name: str) -> str:
        """Return a service's URL. A candidate has the one that a test has given for the service that it is for."""
        stem, is_candidate, _ = name.partition("-check-")
        given = (
            url for its, url in self._fake.endpoints.items() if its == name or (is_candidate and its.startswith(stem))
        )
        return next(given, f"http://{name}.sky-fake.invalid")

    def _record(self, name: str, ready: int) -> Row:
        service = self._known.get(name, _Service())
        replicas = [{"replica_id": at + 1, "status": "READY", "version": service.serving} for at in range(ready)]
        if service.failure:
            replicas.append({"replica_id": ready + service.tries, "status": "FAILED", "version": service.version})
        wanted = _wanted(service.task) if service.task else ready
        stored = {
            "service": {"replica_policy": {"min_replicas": wanted}},
            "_user_specified_yaml": yaml.dump(service.task, Dumper=_DUMPER),
        }
        return {
            **{"name": name, "status": "READY" if ready else "NO_REPLICA", "version": service.version},
            **{"active_versions": [service.serving], "target_num_replicas": wanted, "replica_info": replicas},
            "endpoint": self._endpoint(name),
            "yaml_content": yaml.dump(service.task | stored, Dumper=_DUMPER),
        }


def _wanted(task: Row) -> int:
    section = task["service"]
    return int(section.get("replicas", (section.get("replica_policy") or {}).get("min_replicas", 1)))
