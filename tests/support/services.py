"""A model server for tests, and a client that keeps asking it."""

import contextlib
import threading
from collections import Counter

import httpx
import pytest

from airflow_sky.errors import SkyJobFailedError
from airflow_sky.operators import SkyServiceApplyOperator, SkyServiceDownOperator, SkyServiceRollbackOperator

MOST_REQUESTS = 20_000
# It listens on all addresses, as users' servers do, and answers with its model and its workdir's file.
RUN = """\
echo "my key is $KEY"
grep -q broken ~/model && { echo "the model cannot be loaded"; exit 3; }
mkdir -p ~/www; cat ~/model code 2>/dev/null > ~/www/index.html
grep -q mute ~/model && sleep 1000
exec python3 -m http.server 8080 --bind 0.0.0.0 --directory ~/www 2>/dev/null
"""


def spec(replicas=1, initial_delay_seconds=300, **more):
    probe = {"path": "/", "initial_delay_seconds": initial_delay_seconds}
    return {
        "service": {"readiness_probe": probe, "replicas": replicas},
        "resources": {"ports": 8080},
        "run": RUN,
    } | more


def scaling_to_zero(**more):
    policy = {"min_replicas": 0, "max_replicas": 1, "target_qps_per_replica": 1, "downscale_delay_seconds": 20}
    return spec(service={"readiness_probe": "/", "replica_policy": policy}, **more)


def model(folder, text):
    """Write a model into a folder, and return the argument `inputs` for it."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (path := folder / "model").exists() or path.read_text() != text:
        path.write_text(text)
    return {"~/model": f"file://{path}"}


def ask(endpoint):
    try:
        reply = httpx.get(endpoint, timeout=60, trust_env=False, verify=False)
    except httpx.HTTPError as error:
        return repr(error)
    return reply.text if reply.status_code == 200 else f"HTTP {reply.status_code}"


@contextlib.contextmanager
def traffic(endpoint):
    """Count the answers to ten requests a second, for as long as the block runs."""
    answers, done = Counter(), threading.Event()

    def keep_asking():
        while not done.wait(0.1) and answers.total() < MOST_REQUESTS:
            answers[ask(endpoint)] += 1

    (thread := threading.Thread(target=keep_asking)).start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()


def check_deploys(case, run, folder, interval):
    """Send requests all through a failed check, a checked version, a failed version and a rollback."""

    def smoke(endpoint):
        assert (answer := ask(endpoint)) in ("one", "two"), f"it says {answer}"

    def deploy(text, **options):
        options |= {"spec": spec(), "inputs": model(folder / text, text), "secrets": {"KEY": "planted-key"}}
        return run(SkyServiceApplyOperator, service=case.name, poll_interval=interval, **options)

    endpoint = deploy("one")["endpoint"]
    with traffic(endpoint) as answers:
        with pytest.raises(SkyJobFailedError, match=r"(?s)failed its check.*it says wrong.*untouched.*key is \*\*\*"):
            deploy("wrong", check=smoke, deferrable=True)
        assert set(answers) == {"one"}
        assert (deploy("two", check=smoke)["previous_version"], ask(endpoint)) == (1, "two")
        with pytest.raises(SkyJobFailedError, match=r"(?s)version 2 serves again, as version 4.*cannot be loaded"):
            deploy("broken", deferrable=True)
        back = run(SkyServiceRollbackOperator, service=case.name, poll_interval=interval, deferrable=True)
        assert (back["version"], back["previous_version"], ask(endpoint)) == (5, 4, "one")
    assert (set(answers), 500 < answers.total() < MOST_REQUESTS) == ({"one", "two"}, True)
    print(f"The service has answered {dict(answers)}.")
    run(SkyServiceDownOperator, service=case.name)


def record(raw, name):
    return next(iter(raw.call("/serve/status", service_names=[name])), None)


def replicas(raw, name):
    """Each replica's version and status, oldest first."""
    found = sorted(record(raw, name)["replica_info"], key=lambda it: it["replica_id"])
    return [(it["version"], it["status"]) for it in found]
