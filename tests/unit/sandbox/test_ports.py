"""How sandboxes come by their ports. A small program stands in for SkyPilot, and listens only when it is told to."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from airflow_sky.sandbox import Sandbox, environment
from airflow_sky.sandbox.plugin import ports
from tests.support.waiting import free_port, wait_for

STAND_IN = """
import http.server, os, pathlib, socket, sys, time

signals, home = pathlib.Path(__file__).parent, pathlib.Path.home()
if sys.argv[-1].endswith("skylet"):
    (home / ".sky/skylet_pid").write_text(str(os.getpid()))
    (home / ".sky/skylet_port").write_text("1")
    time.sleep(60)
    sys.exit()
port, queue_port = (int(os.environ[it]) for it in ("SKYPILOT_API_SERVER_LOCAL_PORT", "AIRFLOW_SKY_SANDBOX_QUEUE_PORT"))
(signals / f"starting-{os.getpid()}-{port}-{queue_port}").touch()
for _ in range(1200):
    if (signals / "go").exists():
        break
    time.sleep(0.05)


class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


try:
    queue = socket.create_server(("127.0.0.1", queue_port))
    http.server.HTTPServer(("127.0.0.1", port), Healthy).serve_forever()
except OSError:
    time.sleep(60)  # Like SkyPilot, it does not exit when it finds its port taken.
"""


@pytest.fixture
def boxes(tmp_path, monkeypatch):
    program = tmp_path / "python"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {tmp_path}/stand_in.py "$@"\n')
    program.chmod(0o755)
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setattr(environment, "ensure_environment", lambda *_: program)
    boxes = [Sandbox(tmp_path / name) for name in "ab"]
    yield boxes
    for box in boxes:
        box.down()


def starting(folder, count):
    """The ports that the servers were given, once that many have started."""
    wait_for(lambda: len(list(folder.glob("starting-*"))) >= count, f"{count} servers to start", 30, 0.05)
    return [int(port) for file in folder.glob("starting-*") for port in file.name.split("-")[2:]]


def test_two_that_start_together_are_given_different_ports(boxes, tmp_path):
    wanted = free_port()
    with ThreadPoolExecutor() as threads:
        ups = [threads.submit(box.up, port=wanted) for box in boxes]
        given = starting(tmp_path, 2)
        (tmp_path / "go").touch()
    assert len(set(given)) == 4
    assert sorted(httpx.URL(up.result().url).port == wanted for up in ups) == [False, True]


def test_a_port_that_another_program_takes_during_the_start_is_given_up(boxes, tmp_path):
    wanted = free_port()
    with ThreadPoolExecutor() as threads:
        up = threads.submit(boxes[0].up, port=wanted)
        assert wanted in starting(tmp_path, 1)
        with socket.create_server(("127.0.0.1", wanted)):
            (tmp_path / "go").touch()
            assert httpx.URL(up.result().url).port != wanted


def test_a_port_is_free_again_once_it_is_let_go():
    with ports.reserved() as first, ports.reserved(first) as second:
        assert second != first
        assert not ports.has_listener(first)
    with ports.reserved(first) as again:
        assert again == first
