"""The PyTorch model of with_torch.py, unchanged, on Shardwise's "mesh" device."""

import torch

import shardwise as sw
import shardwise.torch as swt
from job import LEARNING_RATE, MESHES, WEIGHT_DECAY
from with_shardwise import counted
from with_torch import Model

ROWS, COLUMNS = ("model", None), (None, "model")
LAYOUT = {
    "words.weight": ROWS,
    **{f"*.{name}.weight": ROWS for name in ("q", "k", "v", "up")},
    **{f"*.{name}.bias": ("model",) for name in ("q", "k", "v", "up")},
    **{f"*.{name}.weight": COLUMNS for name in ("out", "down")},
}


def prepare(workload, variant, size, rank, scratch):
    torch.manual_seed(0)
    mesh, model = sw.Mesh(MESHES[variant]), Model(size).to("mesh")
    swt.shard_module(model, mesh, LAYOUT)
    tokens, targets = (
        swt.mark_sharding(part.to("mesh"), mesh, ("data", None))
        for part in torch.randint(size.vocabulary, (2, size.batch, size.length))
    )
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)

    @torch.no_grad()
    def predict():
        sw.sync(swt.unwrap(model(tokens)))

    def train():
        model(tokens, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        swt.sync(wait=True)

    return counted(predict if workload == "forward" else train)
