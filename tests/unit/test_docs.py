"""The manual stays true to the code."""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from airflow_sky import operators, sensors
from tests.support import reference
from tests.support.functions import write

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/**/*.md"))]
# Each of these leads with a whole DAG. test_fake.py runs the test that testing.md leads with.
TASK_PAGES = [
    *(PROJECT / it for it in ("README.md", "docs/start/getting-started.md", "docs/operate/limits.md")),
    *(page for page in PAGES if page.parent.name in ("write", "recipes", "compute") and page.name != "testing.md"),
]
RUN_EXAMPLES = """
    import runpy
    from pathlib import Path

    import httpx
    import pytest

    pytest_plugins = ["airflow_sky.testing"]

    @pytest.mark.parametrize("file", sorted(Path.cwd().glob("dags/*/example_*.py")), ids=lambda it: it.parent.name)
    def test_example(sky_fake, monkeypatch, file):
        dag = runpy.run_path(str(file))["dag"]
        if "evaluate" in dag.task_ids:
            sky_fake.script("evaluate", result={"accuracy": 0.93})
        for task in (it for it in dag.tasks if getattr(it, "check", None)):
            sky_fake.endpoints[task.service] = "http://model.invalid"
            answer = httpx.Response(200, json=[0, 1], request=httpx.Request("POST", "http://model.invalid"))
            monkeypatch.setattr(httpx, "post", lambda *_, **__: answer)
        states = {(it.task_id, it.state) for it in dag.test().get_task_instances()}
        assert states == {(it, "skipped" if it == "give_up" else "success") for it in dag.task_ids} != set()
        file.with_name("passed").touch()
"""


def name_of(page):
    return str(page.relative_to(PROJECT))


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def calls(source):
    nodes = ast.walk(ast.parse(source))
    return {ast.unparse(node) for node in nodes if isinstance(node, ast.Call) and ast.unparse(node).startswith("Sky")}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    """This reads the pages as plain files. `make docs` checks the site's links."""
    prose = re.sub(r"`[^`]*`", "code", without_code_blocks(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", without_code_blocks(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("contents", ["README.md", "docs/index.md"])
def test_the_contents_list_every_page(contents):
    page = PROJECT / contents
    linked = {(page.parent / path).resolve() for path in re.findall(r"\]\(([^)#]+)\)", page.read_text())}
    assert [name_of(it) for it in PAGES if it.resolve() not in linked and it not in (page, PAGES[0])] == []


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Runs the task pages' first DAGs under `sky_fake`, in an Airflow of their own. Gives their folders and the log."""
    home = tmp_path_factory.mktemp("examples")
    folders = {page: home / "dags" / page.stem for page in TASK_PAGES}
    for page, folder in folders.items():
        # Two pages may use one DAG id.
        dag = re.sub(r'with DAG\("\w+"(.*)\):', rf'with DAG("{page.stem}"\1) as dag:', code_blocks(page, "python")[0])
        named = {it.split()[1]: it for it in code_blocks(page, "yaml") if it.startswith("# ")}
        write(folder, {f"example_{page.stem}.py": dag, "training/train.py": "", **named})
    write(home, {"test_examples.py": RUN_EXAMPLES})
    env = os.environ | {"AIRFLOW_HOME": str(home), "AIRFLOW__CORE__LOAD_EXAMPLES": "0", "PYTHONPATH": str(PROJECT)}
    env |= {"AIRFLOW_VAR_HF_TOKEN": "not-a-real-token"}
    for program, *arguments in (["airflow", "db", "migrate"], ["pytest", "-q", "test_examples.py"]):
        command = [Path(sys.executable).with_name(program), *arguments]
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
        assert done.returncode == 0 or program == "pytest", done.stderr
    return folders, done.stdout


@pytest.mark.parametrize("page", TASK_PAGES, ids=name_of)
def test_the_example_that_a_page_leads_with_runs(page, examples):
    folders, log = examples
    assert (folders[page] / "passed").exists(), log[-9000:]


@pytest.mark.parametrize("name", [*operators.__all__, *sensors.__all__])
def test_each_operator_and_sensor_is_shown_as_an_example_dag_has_it(name):
    blocks = [block for page in PAGES for block in code_blocks(page, "python")]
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
