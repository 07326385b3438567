"""CPU time to send a function and to start it, by the number of helpers or local modules that it uses.

Each helper, or module, calls the next one. The baseline is Python's own import of the DAG file and the modules.
"""

import argparse
import importlib
import resource
import sys
import time

from _common import connect, scratch, sized


def measure(root, kind, count):
    from tests.support import functions, long_chains

    dags = root / f"{kind}{count}"
    functions.write(dags, long_chains.files(kind, count))
    sys.path.append(str(dags))
    node, started = functions.Node(root / "node", sys.executable), time.process_time()
    task = functions.load(dags / "dag.py").dag.get_task("job")
    modules = [importlib.import_module(it.stem).__name__ for it in dags.glob("step_*.py")]
    parsed = time.process_time()
    run = node.start(task)
    sent, before = time.process_time(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    assert functions.conclude(task, run()) == count
    job = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    sys.path.remove(str(dags))
    for name in modules:
        del sys.modules[name]
    return f"{count:,} {kind}: worker {sent - parsed:.2f} s, job {job:.2f} s; Python alone {parsed - started:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=sized([300, 1000, 3000], [5]))
    counts = parser.parse_args().counts
    with scratch() as root:
        connect("skypilot_default", "skypilot", "unused")
        measure(root, "helpers", 1)  # the first one imports Airflow
        for kind in ("helpers", "classes", "modules"):
            for count in counts:
                print(measure(root, kind, count), flush=True)


if __name__ == "__main__":
    main()
