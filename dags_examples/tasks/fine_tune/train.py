"""Trains a tiny model, and goes on from its checkpoint if it has one. It knows nothing of Airflow or of SkyPilot."""

import json
import os
import time
from pathlib import Path

import torch

CHECKPOINT = Path.home() / "ckpt" / "last.pt"

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer, done = torch.optim.Adam(model.parameters()), 0
if CHECKPOINT.exists():
    state = torch.load(CHECKPOINT)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

for step in range(done + 1, int(os.environ["STEPS"]) + 1):
    batch = torch.randn(64, 8, generator=torch.Generator().manual_seed(step))
    loss = torch.nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.1)  # a real step takes longer
    if step % 20 == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, CHECKPOINT)
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

torch.save(model.state_dict(), Path.home() / "model.pt")
print(f"::sky-result::{json.dumps({'first_step': done + 1})}")
