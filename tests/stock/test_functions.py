"""A function with its module, data and requirements, on a node that shares no disk with the worker."""

import datetime
import os
import sys

from airflow_sky.operators import SkyJobOperator
from tests.stock.case import Case
from tests.stock.rig.plugin import layout
from tests.support import functions
from tests.support.pythons import wheel
from tests.support.stores import NO_METADATA, S3Store

DAG = """
    import getpass, logging, pathlib
    from airflow.sdk import task
    from stock_tools import Report
    WORDS = pathlib.Path(__file__).parent / "words.txt"

    def describe(text, noise, day):
        import needed
        logging.info("describing")
        return Report(getpass.getuser(), text + WORDS.read_text(), needed.VERSION, {day}), noise[::-1]
"""
TOOLS = "import collections\nReport = collections.namedtuple('Report', 'user text version days')"


def test_a_function_brings_its_code_and_its_large_values_go_through_s3(rig, tmp_path, monkeypatch):
    for name, value in NO_METADATA.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    rig.start_controller()
    with Case("a function", rig) as case:
        bucket = S3Store(layout.S3_URL, case.name)
        aws = case.connect("aws", **bucket.connection)
        store = bucket.url.replace("://", f"://{aws}@")
        case.connect("api", conn_type="skypilot", host=case.proxy.url, extra={"store": store})
        functions.write(tmp_path, {"dag.py": DAG, "stock_tools.py": TOOLS, "words.txt": "included"})
        module, options = functions.load(tmp_path / "dag.py"), case.defaults(SkyJobOperator)
        options["dag"].fileloc = module.__file__
        options |= {"include": ["words.txt"], "credentials": {"aws": aws}, "deferrable": True}
        options["requirements"] = ["--no-index", str(wheel(case.folder, "needed"))]
        noise, day = os.urandom(3_000_000), datetime.date(2026, 1, 2)
        task = module.task.sky(**options)(module.describe)("é'$(x)\n", noise, day).operator
        returned = functions.pulled(case.start(task).result())
        assert returned == (("node", "é'$(x)\nincluded", "1.0", {day}), noise[::-1])
        assert "INFO:root:describing" in case.output()
        assert "Successfully installed needed-1.0" in case.log.text  # by pip, since the node's is set to no-index
