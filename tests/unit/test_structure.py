"""Rules of the design that import-linter and ruff cannot state."""

import ast
import gc
import graphlib
import importlib
import inspect
import re
from pathlib import Path
from types import ModuleType

import grimp
import pytest
from airflow.sdk import DAG, BaseOperator, task

from airflow_sky.jobs.backends.cluster import ClusterBackend
from airflow_sky.jobs.backends.controller import ControllerBackend
from airflow_sky.jobs.backends.managed import ManagedBackend
from airflow_sky.jobs.backends.skylet import SkyletBackend
from airflow_sky.operators import SkyClusterJobOperator, SkyJobOperator, SkyletJobOperator
from tests.support import tasks
from tests.support.scripted import Scripted

PROJECT = Path(__file__).parents[2]


def test_no_module_imports_itself_by_way_of_others():
    """import-linter compares only siblings, and so misses a cycle through a package's own `__init__`."""
    graph = grimp.build_graph("airflow_sky", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules) > 100


def test_no_caller_asks_which_backend_or_client_it_holds():
    calls = [
        ast.unparse(node)
        for path in PROJECT.glob("airflow_sky/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
    ]
    assert calls
    assert [call for call in calls if re.search(r"(Backend|Client)\b", call)] == []


@pytest.mark.parametrize("kind", [ManagedBackend, ClusterBackend, SkyletBackend, ControllerBackend])
def test_no_caller_can_reach_through_a_backend_for_its_client(kind):
    """ruff keeps callers from private attributes."""
    client = Scripted({}).client()
    backend = kind(client, *["gpus"] * (kind is ClusterBackend))
    for part in (backend, backend.launches, backend.machines, backend.diagnosis):
        assert [name for name in dir(part) if getattr(part, name) is client and name != "_client"] == []


@pytest.mark.parametrize(
    "build",
    [
        lambda: SkyJobOperator(task_id="task", spec="run: a", fallbacks=[{"on": 1, "num_nodes": 2}], max_cost=1),
        lambda: SkyClusterJobOperator(task_id="task", spec="run: a", outputs={"model": "~/m"}),
        lambda: SkyletJobOperator(task_id="task", command="a"),
        lambda: task.sky(task_id="task")(lambda: None)().operator,
    ],
)
def test_a_request_holds_no_operator(build):
    with DAG("dag"):
        request = tasks.request_of(build(), tasks.context())
    held, seen = [request.launch.get(), request], set()
    while held:
        if id(it := held.pop()) not in seen and not isinstance(it, type | ModuleType):
            seen.add(id(it))
            assert not isinstance(it, BaseOperator)
            held += it.__closure__ or () if inspect.isfunction(it) else gc.get_referents(it)
    assert len(seen) > 20


def test_only_compat_imports_the_task_sdk():
    """Airflow 2 has none."""
    sources = [it for it in PROJECT.glob("airflow_sky/**/*.py") if not {"compat", "_examples"}.intersection(it.parts)]
    always = [(path.name, node) for path in sources for node in ast.parse(path.read_text()).body]
    imports = [(name, node.module or "") for name, node in always if isinstance(node, ast.ImportFrom)]
    assert len(imports) > 1000
    assert [it for it in imports if it[1].startswith("airflow.sdk")] == []


def test_the_fake_patches_nothing():
    sources = {path.name: path.read_text() for path in PROJECT.glob("airflow_sky/testing/*.py")}
    assert sources
    assert [name for name, text in sources.items() if re.search(r"setattr|delattr|mock", text)] == []


def test_the_unit_tests_folders_are_those_of_the_package():
    folders = {path.parent.relative_to(PROJECT / "tests/unit") for path in PROJECT.glob("tests/unit/*/**/test_*.py")}
    assert len(folders) > 15
    assert [it for it in folders if not (PROJECT / "airflow_sky" / it / "__init__.py").exists()] == []


@pytest.mark.parametrize("path", sorted(PROJECT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_of_the_project_exists(path):
    """The benchmarks take too long for CI, and import inside their functions."""
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in (it for it in imports if it.module.startswith(("airflow_sky", "tests"))):
        module = importlib.import_module(node.module)
        for name in (alias.name for alias in node.names):
            assert hasattr(module, name) or importlib.import_module(f"{node.module}.{name}")
