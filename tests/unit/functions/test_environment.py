"""A function's Python and packages."""

import base64
import functools
import http.server
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uv

from airflow_sky.errors import SkyConfigError
from tests.support import functions
from tests.support.pythons import bare_python, find_python, wheel

VERSIONS = """
    @task.sky({})
    def job():
        import importlib.util, sys
        import above
        return [above.VERSION, bool(importlib.util.find_spec("below")), list(sys.version_info[:2])]
"""

# A project that is built with no other package.
PROJECT = {
    "pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']",
    "backend.py": """
        import zipfile
        def build_wheel(folder, config_settings=None, metadata_directory=None):
            with zipfile.ZipFile(f"{folder}/above-1.0-py3-none-any.whl", "w") as wheel:
                wheel.writestr("above.py", open("source.txt").read())
                wheel.writestr("above-1.0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: above\\nVersion: 1.0")
                wheel.writestr("above-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
                wheel.writestr("above-1.0.dist-info/RECORD", "")
            return "above-1.0-py3-none-any.whl"
        build_editable = build_wheel
    """,
}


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


@pytest.mark.parametrize("is_old", [True, False])
def test_a_function_that_is_defined_in_another_has_the_builtins(node, old_python, parse, is_old):
    node.python = old_python if is_old else node.python
    source = """
        def make():
            @task.sky
            def job():
                import time
                return len(time.strptime("2027", "%Y"))  # its C code imports through the caller's builtins
            return job
    """
    assert node.run(parse(source, call="make()()")) == 9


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


@pytest.mark.parametrize(
    ("line", "options"),
    [
        *((it, "") for it in ("-e .", ".[gpu]  # ours", "--editable=../lib", "a-1-py3-none-any.whl", "-f wheels")),
        *((it, "") for it in ("a @ file:lib", "./lib ; python_version > '3'", "{dags}/lib", "a @ file://{dags}")),
        *((it, "workdir='.'") for it in ("./absent", "-e .")),
        ("-e .", "spec={'setup': 'pip install six'}"),
    ],
)
def test_a_local_path_that_the_job_will_not_have_is_refused(node, parse, dags, line, options):
    files = {"needs.txt": f"six==1.17.0\n{line.format(dags=dags)}\n", "lib/setup.py": ""}
    with pytest.raises(SkyConfigError, match="Give the project's folder as `workdir`"):
        node.plan(parse(VERSIONS.format(f"requirements='needs.txt', {options}"), files=files))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("a[b]>=1,<2 ; platform_release != '1/2' --hash=sha256:00", ""),
        ("--extra-index-url https://example.invalid/simple", ""),
        ("-e git+https://example.invalid/a.git@main#egg=a", ""),
        ("/opt/in-the-image", ""),
        ("-e ./lib", "spec={'setup': 'git clone $URL lib'}"),
        ("-e ./lib", "workdir='.'"),
    ],
)
def test_other_requirements_are_not(node, parse, line, options):
    task = parse(VERSIONS.format(f"requirements=[{line!r}], {options}"), files={"lib/setup.py": ""})
    assert node.plan(task).spec.function.parts["requirements"] == line


@pytest.mark.parametrize("kind", ["workdir", pytest.param("branch", marks=pytest.mark.full)])
@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.full)], indirect=True)
def test_a_machine_does_not_keep_a_requirement_that_has_changed(node, installer, parse, tmp_path, kind):
    project = node.home / "workdir" if kind == "workdir" else tmp_path / "repository"
    line = "-e ." if kind == "workdir" else f"git+file://{project}@main#egg=above"
    task = parse(VERSIONS.format(f"requirements=[{line!r}], workdir='.'"), files=PROJECT)
    for version in (1, 2):
        functions.write(project, PROJECT | {"source.txt": f"VERSION = {version}"})
        commit = "git init -qb main; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
        subprocess.run(commit, shell=True, cwd=project, check=True, capture_output=True)
        assert node.run(task)[0] == version
    if kind == "branch":
        assert (node.run(task)[0], "already installed" in node.output) == (2, True)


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
