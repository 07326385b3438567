"""A model server for tests, and a client that keeps asking it."""

import contextlib
import threading
from collections import Counter

import httpx

MOST_REQUESTS = 6000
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
    """Write a model, always to the same URL, and return the argument `inputs` for it."""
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


def record(raw, name):
    return next(iter(raw.call("/serve/status", service_names=[name])), None)


def replicas(raw, name):
    """Each replica's version and status, oldest first."""
    found = sorted(record(raw, name)["replica_info"], key=lambda it: it["replica_id"])
    return [(it["version"], it["status"]) for it in found]
