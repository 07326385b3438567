"""Rules of the design that import-linter and ruff cannot state."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import grimp
import pytest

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


@pytest.mark.parametrize("path", sorted(PROJECT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_a_benchmark_imports_of_the_project_exists(path):
    """The benchmarks take too long for CI, and import inside their functions."""
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
    for node in (it for it in imports if it.module.startswith(("airflow_sky", "tests"))):
        module = importlib.import_module(node.module)
        for name in (alias.name for alias in node.names):
            assert hasattr(module, name) or importlib.import_module(f"{node.module}.{name}")
