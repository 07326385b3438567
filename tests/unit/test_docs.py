"""The manual stays true to the code."""

import ast
import re
import textwrap
from pathlib import Path

import pytest

from airflow_sky import operators, sensors
from tests.support import reference

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def calls(source):
    nodes = ast.walk(ast.parse(source))
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Call) and ast.unparse(node).startswith("Sky")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)(?:#([^)]+))?\)", prose):
        assert (page.parent / path).exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", [*operators.__all__, *sensors.__all__])
def test_each_operator_and_sensor_is_shown_as_an_example_dag_has_it(name):
    blocks = [block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    shown = {call for block in blocks for call in calls(textwrap.dedent(block)) if call.startswith(name)}
    assert shown & {call for path in PROJECT.glob("dags_examples/*.py") for call in calls(path.read_text())}


def test_the_reference_is_as_the_code_has_it():
    assert reference.PAGE.read_text() == reference.page(), "Run `make reference`."
    assert ":param" not in reference.PAGE.read_text()


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|\.html|/))`", (PROJECT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [it for it in named if not any((PROJECT / top / it).exists() for top in ("", "airflow_sky"))] == []


def test_the_messages_under_troubleshooting_exist():
    trees = [ast.parse(path.read_text()) for path in PROJECT.glob("airflow_sky/**/*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    table = (PROJECT / "docs/operate/troubleshooting.md").read_text().partition("| You see")[0]
    quoted = [it for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for it in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 20
    assert [message for message in quoted if message not in texts] == []
