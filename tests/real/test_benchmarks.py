"""Each benchmark still runs. Its figures at this size mean nothing, and none is checked."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = sorted(Path(__file__).parents[2].glob("benchmarks/[a-z]*.py"))


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda it: it.stem)
def test_it_runs_at_a_tiny_size(script):
    done = subprocess.run([sys.executable, script, "--tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert re.search(r"\d m?s\b", done.stdout)
