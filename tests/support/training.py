"""A real PyTorch training that is preempted at seeded moments, and must end with the weights of an undisturbed one."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from airflow_sky.sandbox.environment import cache_directory
from tests.support.waiting import wait_for

TORCH = "2.13.0"
# It overwrites two files in place, slowly. Dropout, and Adam's moments, make any wrong state change the result.
PROGRAM = """\
import hashlib, json, os, pathlib, time, torch

torch.manual_seed(0); torch.set_num_threads(1)
folder, notes, pace = pathlib.Path.home() / "ckpt", pathlib.Path(os.environ["NOTES"]), float(os.environ["PACE"])
model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Dropout(0.1), torch.nn.Linear(256, 1))
optimizer, done = torch.optim.Adam(model.parameters()), 0

def note(text):
    with open(notes, "a") as file:
        print(text, file=file)

class Slow:
    def __init__(self, file):
        self.file, self.flush = file, file.flush
    def write(self, data):
        time.sleep(pace / 10 * (len(data) > 1000))
        return self.file.write(data)

if (folder / "model.pt").exists():
    model.load_state_dict(torch.load(folder / "model.pt"))
    state = torch.load(folder / "optimizer.pt")
    optimizer.load_state_dict(state["optimizer"]); torch.set_rng_state(state["random"]); done = state["step"]
note(f"start {done}")
for step in range(done + 1, 401):
    batch = torch.randn(32, 16)
    optimizer.zero_grad(); torch.nn.functional.mse_loss(model(batch), batch[:, :1]).backward(); optimizer.step()
    time.sleep(pace * (4 if not (notes.parent / "hurry").exists() else 0))
    note(f"step {step}")
    if step % 5 == 0:
        rest = {"optimizer": optimizer.state_dict(), "random": torch.get_rng_state(), "step": step}
        for name, state in (("model.pt", model.state_dict()), ("optimizer.pt", rest)):
            with open(folder / name, "wb", 0) as file:
                note(f"saving {name}")
                torch.save(state, Slow(file))
                time.sleep(pace)
weights = hashlib.sha256(repr([it.tolist() for it in model.parameters()]).encode()).hexdigest()
print("::sky-result::" + json.dumps(weights))
"""


def torch_packages():
    """Install PyTorch for this Python, once for the machine, and return the folder of its packages."""
    home = cache_directory() / f"torch-{TORCH}"
    if not (home / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", f"torch=={TORCH}"], check=True)
        (home / "complete").touch()
    return next(home.glob("lib/*/site-packages"))


class Training:
    """`folder` is one that the job's machines share with the test."""

    def __init__(self, folder, packages):
        self._folder, self._notes = folder, folder / "notes"
        (folder / "train.py").write_text(PROGRAM)
        self.envs = {"NOTES": str(self._notes), "PACE": "0.15", "PYTHONPATH": str(packages)}
        self.options = {"spec": {"run": f"python3 {folder}/train.py"}, "envs": self.envs, "checkpoint": "~/ckpt"}

    def undisturbed(self):
        (self._folder / "calm/ckpt").mkdir(parents=True)
        calm = {"HOME": str(self._folder / "calm"), "NOTES": os.devnull, "PACE": "0"}
        said = subprocess.check_output([sys.executable, "-S", self._folder / "train.py"], env=self.envs | calm)
        return json.loads(said.partition(b"::sky-result::")[2])

    def starts(self):
        """The step from which each start has gone on."""
        return [int(it.split()[1]) for it in self._lines() if it.startswith("start")]

    def disturb(self, seed, preempt, newest_save):
        """Preempt it three times, each after a save: within each of its two files, and between two saves."""
        chance = random.Random(seed)
        for count, moment in enumerate(chance.sample(["saving model.pt", "saving optimizer.pt", "step"], 3), 1):
            wait_for(lambda count=count: len(self.starts()) == count, "the program's start", 900, 1)
            before = newest_save()
            wait_for(lambda before=before: newest_save() != before, "a save", 300, 0.5)
            time.sleep(chance.uniform(0, 6))
            take_away = preempt()
            wait_for(lambda moment=moment: self._lines()[-1].startswith(moment), moment, 60, 0.005)
            take_away()
        wait_for(lambda: len(self.starts()) == 4, "the last start", 900, 1)
        (self._folder / "hurry").touch()

    def _lines(self):
        return Path(self._notes).read_text().splitlines() if self._notes.exists() else []
