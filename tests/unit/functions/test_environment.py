"""A function's Python and packages."""

import base64
import functools
import http.server
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uv

from tests.support import functions
from tests.support.pythons import bare_python, find_python, wheel

VERSIONS = """
    @task.sky({})
    def job():
        import importlib.util, sys
        import above
        return [above.VERSION, bool(importlib.util.find_spec("below")), list(sys.version_info[:2])]
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    return bare_python("3.8", folder / "image", wheel(folder / "its own", "below"))


@pytest.fixture(params=["uv", "pip"])
def installer(request, node, old_python):
    node.python = old_python
    if request.param == "uv":
        (node.home / ".local/bin").mkdir(parents=True)
        (node.home / ".local/bin/uv").symlink_to(uv.find_uv_bin())
    return request.param


@pytest.fixture
def index(tmp_path):
    """A package index on loopback that asks for a password."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(b'reader:pl@nted/word').decode()}":
                return super().do_GET()
            return self.send_error(401)

    (tmp_path / "simple").mkdir()
    wheel(tmp_path / "simple/above", "above")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/simple"
        server.shutdown()


def test_requirements_install_once_on_top_of_an_old_pythons_own(node, installer, parse, tmp_path):
    wheel(tmp_path / "wheels", "above", needs="below")  # there is no `below` to be had there
    files = {"all.txt": "-r more/base.txt", "more/base.txt": f"--no-index\n-f {tmp_path}/wheels\n-r b.txt"}
    task = parse(VERSIONS.format("requirements=['all.txt']"), files=files | {"more/b.txt": "above"})
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda run: run(), [node.start(task) for _ in range(3)]))
    assert [functions.conclude(task, it) for it in runs] == [["1.0", True, [3, 8]]] * 3
    said = {"uv": "+ above==1.0", "pip": "Successfully installed above"}[installer]
    assert sorted(said in it.stdout for it in runs) == [False, False, True]


def test_a_constraint_that_cannot_be_met_fails_the_job(node, installer, parse, tmp_path):
    wheel(tmp_path / "wheels", "above")
    options = f"requirements=['--no-index', '-f {tmp_path}/wheels', 'above', '-c pins.txt']"
    with pytest.raises(Exception, match="requirements could not be installed"):
        node.run(parse(VERSIONS.format(options), files={"pins.txt": "above==9"}))


def test_a_private_index_gets_its_password_as_a_secret(node, installer, parse, connect, index):
    connect("wheels", conn_type="package_index", host=index, login="reader", password="pl@nted/word")
    task = parse(VERSIONS.format("requirements=['above'], index_urls_from_connection_ids=['wheels']"))
    assert node.run(task) == ["1.0", True, [3, 8]]
    spec = node.plan(task).spec
    assert list(spec.tasks[0]["secrets"].values()) == ["pl@nted/word"]
    assert "nted" not in f"{node.done.stdout} {node.log.text} {spec.function.call}"


@pytest.mark.full
def test_another_python(node, installer, parse, tmp_path):
    wheel(tmp_path / "wheels", "above")
    version = f"3.{sys.version_info.minor}"
    options = f"python_version='{version}', requirements=['--no-index', '-f {tmp_path}/wheels', 'above']"
    node.path = f"{find_python(version).parent}:{node.path}"
    assert node.run(parse(VERSIONS.format(options))) == ["1.0", False, list(sys.version_info[:2])]


def test_a_python_that_is_not_to_be_had_is_named(node, parse):
    with pytest.raises(Exception, match=r"neither python3\.99 nor uv"):
        node.run(parse(VERSIONS.format("python_version='3.99'")))
