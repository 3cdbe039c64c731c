"""GPT-2's training step in the layout that the search chooses, or in one of the experts'."""

import numpy as np

import shardwise as sw
from auto_sharding import BY_HAND, gpt2, marked, training_step
from job import DEVICES
from with_shardwise import OPTIMIZER, counted

LAYOUTS = dict(zip(("auto", "dp", "fsdp", "tp"), ("auto", *BY_HAND), strict=True))


def prepare(workload, variant, size, rank, scratch):
    mesh, rng, model = sw.Mesh({"model": DEVICES}), np.random.default_rng(0), gpt2(size)
    params = {
        name: sw.asarray(0.02 * rng.standard_normal(shape, np.float32) + name.endswith("gain"))
        for name, (shape, _) in model.parameters.items()
    }
    batch = [sw.asarray(rng.integers(size.vocabulary, size=shape)) for shape, _ in model.batch]
    params, batch = marked(model, mesh, LAYOUTS[variant], params, batch)
    step, state = training_step(model, mesh, LAYOUTS[variant]), OPTIMIZER.init(params)

    def train():
        nonlocal params, state
        params, state, loss = step(params, state, *batch)
        sw.sync(params, state, loss)

    return counted(train)
