"""What the parse of a DAG has set up either reaches the job, or the function is refused."""

import os

import pytest

from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError
from tests.support.functions import described, pulled

CONFIG = """
    import dataclasses, json, os
    COLUMNS = "a,b,label".split(",")
    COLUMNS.remove("label")
    COLUMNS.append("c")
    SHARED = json.loads('{"a": 1}')
    def shared(found=SHARED):
        return found["a"]
    class Model:
        STAGE = os.getenv("STAGE", "dev")
        def __init__(self, columns):
            self.columns, self.rate = list(columns), 0.1
            self.stage = os.environ.get("STAGE", "dev")
    MODEL = Model(COLUMNS)
    @dataclasses.dataclass
    class Paths:
        stage: str = os.getenv("STAGE", "dev")
    URL = f"postgresql://user:{os.getenv('PASS')}@db"
"""
FILES = {
    "config.py": CONFIG,
    "registry.py": "MODELS = {}\ndef register(it):\n MODELS[it.__name__] = it\n return it",
    "more_models.py": "from registry import register\n@register\ndef big(): pass",
    "data/a.csv": "1",
}
PANDAS = "import pandas as pd\n"


@pytest.fixture
def function(parse, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "STAGE": "prod", "PASS": "planted-in-a-url"})
    mask_secret("planted-in-a-url")
    return lambda top, body: parse(f"\n{top}\n@task.sky\ndef job():\n {body}", files=FILES)


@pytest.mark.parametrize(
    ("top", "body"),
    [
        ("import config", "config.SHARED['a'] = 5; return [config.COLUMNS, config.MODEL.columns, config.shared()]"),
        ("from config import *\nMODEL.rate = 0.9", "return [MODEL.rate, MODEL.stage, Model.STAGE, Paths().stage]"),
        ("import os, pydantic\nclass P(pydantic.BaseModel):\n s: str = os.getenv('STAGE', 'dev')", "return P().s"),
        ("class A:\n all = {}\n def __init_subclass__(c): A.all[c.__name__] = c\nclass B(A): pass", "return [*A.all]"),
        ("import numpy\nR = numpy.random.default_rng(0)\nFIRST = (lambda: R.random())()", "return R.random()"),
        (
            f"{PANDAS}T = pd.DataFrame({{'l': [[1], []], 2: [{{'a': 1}}, {{}}], 'n': pd.array([2**53+1,None],'O')}})",
            "return repr([T.l[0] * 2, T[2][1], T.n[0], list(T.dtypes)])",
        ),
        (
            f"{PANDAS}LIMIT = 1\nT = pd.DataFrame({{'a': [1, 2]}}, pd.date_range('2026', periods=2, freq='MS'))",
            "return [len(T.query('a > @LIMIT')), T.index.freqstr, T.a.index.freqstr]",
        ),
        (
            "import pendulum\nAGO, ZONE = pendulum.duration(months=1, days=2), pendulum.timezone('Europe/Paris')",
            "return [str(pendulum.date(2026, 3, 3) - AGO), ZONE.name]",
        ),
    ],
)
def test_it_reaches_the_job(node, function, top, body):
    task = function(top, body)
    assert described(pulled(node.run(task))) == described(task.python_callable())


@pytest.mark.parametrize(
    ("top", "body", "cause"),
    [
        ("import random\nrandom.seed(1)", "return random.random()", "line 3: a job does not run random.seed. Move it"),
        ("import numpy as np\nnp.random.seed(1)", "return np.random.rand()", "does not run np.random.seed"),
        ("import os\nos.environ['MODE'] = 'a'", "return os.getenv('MODE')", "Pass the variable in `envs`"),
        ("import more_models, registry", "return list(registry.MODELS)", "registry.MODELS holds big, which code"),
        ("from registry import *\n@register\ndef own(): pass", "return list(MODELS)", "registry.MODELS holds own"),
        ("import pathlib\nHERE = pathlib.Path(__file__).parent", "return [*HERE.glob('data/*')]", "Add 'data' to"),
        ("import os\nURL = f\"//user:{os.environ['PASS']}@db\"", "return len(URL)", "constant URL .* holds a secret"),
    ],
)
def test_or_the_function_is_refused(node, function, top, body, cause):
    with pytest.raises(SkyConfigError, match=cause):
        node.plan(function(top, body))


def test_a_setting_that_may_not_matter_gets_a_warning(node, function):
    node.plan(function("import random\nrandom.seed(1)", "return 1"))
    assert "a job does not run random.seed. If the function depends on it" in node.log.text


def test_a_modules_secret_stays_behind(node, function):
    assert "planted" not in node.plan(function("import config", "return len(config.URL)")).spec.function.call
