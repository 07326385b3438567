"""DAG files whose function reaches its answer, which is the length of a chain, through every link of that."""

_DAG = """\
import functools
from airflow.sdk import DAG, task
def logged(function):
    @functools.wraps(function)
    def wrapper():
        return function()
    return wrapper
{links}
with DAG("dag") as dag:
    @task.sky
    def job():
        link, length = {first}, 0
        while link:
            link, length = link(){after}, length + 1
        return length
    job()
"""
_DECORATORS = ("", "@logged\n", "@functools.cache\n")


def files(kind, length):
    """The files of a bundle with a chain of helpers, of classes or of modules."""
    nexts = [*(f"step_{at}" for at in range(1, length)), "None"]
    if kind == "modules":
        bodies = [f"from {it} import step\n    return step" for it in nexts[:-1]] + ["return None"]
        modules = {f"step_{at}.py": f"N = int('{at}')\ndef step():\n    {it}\n" for at, it in enumerate(bodies)}
        return modules | {"dag.py": _DAG.format(links="from step_0 import step", first="step", after="")}
    if kind == "classes":
        links = [f"class step_{at}:\n    def next(self) -> object: return {it}" for at, it in enumerate(nexts)]
    else:
        links = [f"{_DECORATORS[at % 3]}def step_{at}(): return {it}" for at, it in enumerate(nexts)]
    return {"dag.py": _DAG.format(links="\n".join(links), first="step_0", after=".next()" * (kind == "classes"))}
