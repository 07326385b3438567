"""What the parse of a DAG has set up either reaches the job, or the function is refused."""

import decimal
import os
import tracemalloc

import pytest

from airflow_sky.compat import mask_secret
from airflow_sky.errors import SkyConfigError, SkyJobFailedError
from tests.support import functions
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
    "report.py": "import numpy, pandas\npandas.set_option('display.width', 80)\nnumpy.set_printoptions(precision=8)",
    "seeded.py": "import random\nrandom.seed(4)",
    "drawn.py": "import random\nrandom.seed(4)\nFIRST = random.random()\ndef draw(): return [FIRST, random.random()]",
    "moded.py": "import os\nos.environ['MODE'] = 'b'\ndef load_dotenv(): os.environ['FROM_FILE'] = 'c'",
    "hooks.py": "MODEL = None\nRATE = 1\nMIXED = {'kind': int, 'rate': 1}\ndef scale(): return 1\n"
    "def prepare():\n global MODEL\n MODEL = object()",
    "large.py": "import os\nSQUARES = [it * it for it in range(50_000)]\n"
    "def stages(): return [os.getenv('STAGE')] * 50_000\nSTAGES = stages()",
    "tokens.py": "import os\nTOKEN = os.getenv('PASS', 'default')\nMAX_TOKEN = len(os.getenv('PASS', ''))\n"
    "IS_SET = bool(TOKEN)\ndef size(token=TOKEN): return len(token)",
}
PANDAS = "import pandas as pd\n"
SAMPLE = "return pd.Series(range(100)).sample(5).tolist()"
SET_SEED = "import random\nimport numpy as np\ndef set_seed(seed):\n random.seed(seed)\n np.random.seed(seed)\n"


@pytest.fixture
def function(parse, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "STAGE": "prod", "PASS": "planted-in-a-url"})
    mask_secret("planted-in-a-url")
    with decimal.localcontext():
        yield lambda top, body, options="": parse(f"\n{top}\n@task.sky({options})\ndef job():\n {body}", files=FILES)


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
        ("import random\nrandom.seed(1)", "return random.random()"),
        (f"{PANDAS}import numpy as np\nSEED = 3\nnp.random.seed(SEED)", SAMPLE),
        (f"{SET_SEED}set_seed(5)", "return [random.random(), np.random.rand()]"),
        (f"{SET_SEED}set_seed(5)\nFIRST = random.random()", "set_seed(6); return random.random()"),
        ("import decimal\ndecimal.getcontext().prec = 5", "return str(decimal.Decimal(1) / 3)"),
        ("import os\nos.environ['MODE'] = 'a'\nos.environ.update(N='1')", "return os.path.expandvars('$MODE $N')"),
        (f"{PANDAS}GAPS = [pd.NA, pd.NaT]", "return repr(GAPS)"),
        (f"{PANDAS}import report", "return int(pd.Series([1]).sum())"),
        ("import drawn", "return drawn.draw()"),
        ("import moded, os", "return os.getenv('MODE')"),
        ("import hooks as h\nh.RATE = 2\nh.NEW = 3", "return [getattr(h, it.upper()) for it in ('rate', 'new')]"),
        ("from hooks import MIXED\nMIXED['rate'] = 2", "return MIXED['rate']"),
        ("from config import MODEL\nMODEL.rate = 0.9", "return list(vars(MODEL).values())"),
        (f"{PANDAS}import numpy as np\nT = pd.Series(range(99))\nnp.random.seed(1)", "return T.sample(3).tolist()"),
        (f"{PANDAS}import numpy as np\nnp.random.seed(1)\nT = np.random.rand(3)", "return float(pd.Series(T).max())"),
        ("import large, tokens", "return [large.SQUARES[-1], tokens.MAX_TOKEN]"),
    ],
)
def test_it_reaches_the_job(node, function, top, body):
    task = function(top, body)
    assert described(pulled(node.run(task))) == described(task.python_callable())


@pytest.mark.parametrize(
    ("top", "body", "cause"),
    [
        ("import random\nrandom.seed(1)\nA = random.random()", "return random.random()", "line 3: a job cannot run"),
        (f"{PANDAS}import numpy as np\nif 1:\n np.random.seed(1)", SAMPLE, "cannot run np.random.seed"),
        ("import random, seeded", "return random.random()", "seeded.py, line 2: a job cannot run random.seed"),
        ("import os\nos.environ['MY_TOKEN'] = 'a'", "return os.getenv('MY_TOKEN')", "MY_TOKEN, which is not sent"),
        (
            "import os\nfor name in ['A_URL']:\n os.environ[name] = 'a'",
            "return [os.getenv(f'{it}_URL') for it in 'A']",
            "line 4 may set the variable A_URL",
        ),
        ("import drawn, random\nA = {}\nA[0] = random.random()", "return drawn.draw()", "drawn.py, line 2: a job"),
        ("import hooks\nhooks.prepare()", "return hooks.MODEL is None", "MODEL has since been given another value"),
        ("import hooks\nhooks.scale = lambda: 2", "return hooks.scale()", "scale has since been given another value"),
        ("import more_models, registry", "return list(registry.MODELS)", "registry.MODELS holds big, which code"),
        ("from registry import *\n@register\ndef own(): pass", "return list(MODELS)", "registry.MODELS holds own"),
        ("import pathlib\nHERE = pathlib.Path(__file__).parent", "return [*HERE.glob('data/*')]", "Add 'data' to"),
        ("import os\nURL = f\"//user:{os.environ['PASS']}@db\"", "return len(URL)", "constant URL .* holds a secret"),
    ],
)
def test_or_the_function_is_refused(node, function, top, body, cause):
    with pytest.raises(SkyConfigError, match=cause):
        node.plan(function(top, body))


@pytest.mark.parametrize(
    ("top", "body", "cause"),
    [
        ("import large", "return large.STAGES[0]", "large.STAGES is over 100 kB, so the job has computed it again"),
        ("import large\nlarge.SQUARES[0] = 7", "return large.SQUARES[0]", "large.SQUARES is over 100 kB"),
        ("import tokens", "return len(tokens.TOKEN)", "tokens.TOKEN may be a secret, .* Pass PASS in `secrets`"),
        ("import tokens", "return tokens.size()", "tokens.TOKEN may be a secret"),
    ],
)
def test_or_the_job_fails(node, function, top, body, cause):
    with pytest.raises(SkyJobFailedError, match=cause):
        node.run(function(top, body))


@pytest.mark.parametrize(
    "top",
    [
        "import random\nrandom.seed(1)\nA = random.random()",
        "import os\nos.environ['NO_PROXY'] = '*'\nos.environ['HF_TOKEN'] = 'planted'\nos.environ['CACHE'] = '/tmp'",
        "import os\nos.environ.update(PGPASSWORD='planted', GITHUB_PAT='planted', DB_CONNECTION_STRING='planted')",
        "import os\nos.environ.update(DB='host=a password=planted', CHAT='https://hooks.slack.com/services/planted')",
        "import moded\nmoded.load_dotenv()",
        "import warnings, logging\nwarnings.simplefilter('default')\nlogging.getLogger('a').setLevel(10)",
    ],
)
def test_a_setting_that_cannot_matter_is_no_obstacle(node, function, top):
    plan = node.plan(function(top, "return 1"))
    assert [it for it in ("NO_PROXY", "planted", "CACHE", "seed") if it in plan.spec.function.call] == []


@pytest.mark.usefixtures("function")
def test_a_dag_that_a_function_makes(node, dags):
    source = """\
        import dataclasses, os, random
        from airflow.sdk import dag, task
        random.seed(1)
        @dataclasses.dataclass
        class Options:
            retries: int = 0
        @dag(default_args=vars(Options()))
        def pipeline():
            os.environ["STAGE"] = "a"
            {}
            @task.sky
            def job(): return [random.random(), os.environ["STAGE"]]
            job()
        made = pipeline()
    """

    def task(line):
        functions.write(dags, {"dag.py": source.format(line)})
        return functions.load(dags / "dag.py").made.get_task("job")

    assert node.run(job := task("")) == job.python_callable()
    for line in ("random.seed(2)", "random.random()"):
        with pytest.raises(SkyConfigError, match=r"cannot run random\.seed"):
            node.plan(task(line))


def test_a_line_that_sets_a_key_is_not_sent(node, function, monkeypatch):
    monkeypatch.setattr(decimal, "api_key", None, raising=False)
    with pytest.raises(SkyConfigError, match=r"cannot run decimal\.api_key as"):
        node.plan(function("import decimal\ndecimal.api_key = 'planted'", "return decimal.api_key"))


def test_a_module_that_reads_a_dotenv_needs_its_variables_or_that_file(node, parse, monkeypatch):
    monkeypatch.setenv("STAGE", "prod")
    module = "import os\ndef load_dotenv(): pass\nload_dotenv()\ndef stage(): return os.getenv('STAGE', 'dev')"

    def plan(options):
        source = f"\nimport stages\n@task.sky({options})\ndef job(): return stages.stage()"
        return node.plan(parse(source, files={"stages.py": module, ".env": ""})).spec

    with pytest.raises(SkyConfigError, match="line 3 may set the variable STAGE"):
        plan("")
    assert plan("spec={'envs': {'STAGE': 'a'}}").tasks[0]["envs"]["STAGE"] == "a"
    assert "file .env" in plan("include=['.env']").function.parts


def test_a_dotenv_is_not_taken_to_have_set_what_kubernetes_has(node, function):
    os.environ.update(NUMPY_SERVICE_HOST="a", NUMPY_PORT="tcp://a:80", NUMPY_PORT_80_TCP_ADDR="a")
    task = function("import moded, numpy\nmoded.load_dotenv()", "return numpy.pi")
    node.plan(task)
    os.environ["NUMPY_MODE"] = "a"
    with pytest.raises(SkyConfigError, match="may set the variable NUMPY_MODE"):
        node.plan(task)


def test_a_library_that_the_job_lacks_needs_no_seed(node, function, tmp_path):
    node.python = functions.image(tmp_path / "bare", ())
    task = function(f"{SET_SEED}set_seed(5)", "return random.random()")
    assert node.run(task) == task.python_callable()


def test_the_tasks_own_variables_come_first(node, function, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_KEY", "the-jobs-own")
    top = "import os, tokens\nos.environ['MODE'] = 'a'\nos.environ['MY_TOKEN'] = 'b'"
    options = "envs={'MODE': 'own', 'MY_TOKEN': 'c'}, secrets={'PASS': '{{ var.value.key }}'}"
    body = "return [os.environ['MODE'], os.environ['MY_TOKEN'], len(tokens.TOKEN)]"
    assert node.run(function(top, body, options)) == ["own", "c", 12]
    with pytest.raises(SkyConfigError, match="give MODE different values"):
        node.plan(function("import os\nos.environ['MODE'] = 'a'", "pass", "spec={'envs': {'MODE': 'b'}}"))


def test_a_modules_huge_value_is_not_copied(node, parse):
    files = {"huge.py": "import numpy\nTEXT = ''\nTEXT += 'x' * 2**26\nclass Of:\n ZEROS = numpy.zeros(2**23)"}
    task = parse("\nimport huge\n@task.sky\ndef job(): return len(huge.TEXT) + len(huge.Of.ZEROS)", files=files)
    node.plan(task)
    tracemalloc.start()
    try:
        node.plan(task)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_modules_secret_stays_behind(node, function):
    assert "planted" not in node.plan(function("import config", "return len(config.URL)")).spec.function.call
