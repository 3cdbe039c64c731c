"""Draws every feature at once: a model, a mesh over all six axes, a limit, microbatches, a schedule
and a backend. Usage, also under mpirun: composed_programs.py FIRST END"""

import math
import sys
from dataclasses import dataclass

import numpy as np

import shardwise as sw
from harness import Draw
from pipelined_programs import SCHEDULES
from plugins import plugin

AXES = "stage", "replica", "data", "expert", "context", "model"
ROW_AXES = "replica", "data", "expert"
HEAD = 4


@dataclass(frozen=True)
class Model:
    layers: int
    heads: int
    key_heads: int
    hidden: int
    words: int
    experts: int
    window: int | None
    is_tied: bool
    dropout: float
    has_remat: bool

    @staticmethod
    def drawn(draw):
        key_heads = draw.integer(1, 3)
        return Model(
            layers=draw.integer(1, 3),
            heads=key_heads * draw.integer(1, 2),
            key_heads=key_heads,
            hidden=draw.integer(5, 20),
            words=draw.integer(9, 60),
            experts=draw.pick(0, 0, 3, 4),
            window=draw.pick(None, None, 3),
            is_tied=draw.chance(),
            dropout=draw.pick(0, 0.1),
            has_remat=draw.chance(0.2),
        )

    def weights(self, make):
        """Each is `make(shape, spec)`, split as the layout "axes" would."""
        width, stored = self.heads * HEAD, ("data", "expert", "context")
        columns, rows = (stored, "model"), ("model", stored)

        def layer():
            sizes = {"q": width, "k": self.key_heads * HEAD, "v": self.key_heads * HEAD}
            made = {name: make((width, size), columns) for name, size in sizes.items()}
            made |= {"out": make((width, width), rows), "norm": make((width,), (None,))}
            if not self.experts:
                up, down = make((width, self.hidden), columns), make((self.hidden, width), rows)
                return made | {"mlp": (up, down)}
            up = make((self.experts, width, self.hidden), ("expert", "data", "model"))
            down = make((self.experts, self.hidden, width), ("expert", "model", "data"))
            return made | {"mlp": (up, down), "router": make((width, self.experts), (None, None))}

        made = {"table": make((self.words, width), rows)}
        made["layers"] = [layer() for _ in range(self.layers)]
        return made if self.is_tied else made | {"head": make((width, self.words), columns)}

    def layer(self, w, x):
        def heads(y):
            return sw.permute_dims(sw.reshape(y, (*y.shape[:2], -1, HEAD)), (0, 2, 1, 3))

        def mlp(p, rows):
            return sw.nn.silu(rows @ p[0]) @ p[1]

        y = sw.nn.rms_norm(x, w["norm"] + 1, eps=1e-3)
        q, k, v = (heads(y @ w[name]) for name in "qkv")
        mixed = sw.nn.attention(q, k, v, causal=True, window=self.window)
        x = x + sw.reshape(sw.permute_dims(mixed, (0, 2, 1, 3)), x.shape) @ w["out"]
        if not self.experts:
            return x + mlp(w["mlp"], x)
        shares, chosen = sw.top_k(sw.nn.softmax(x @ w["router"]), 2)
        return x + sw.nn.experts(mlp, w["mlp"], x, chosen, shares)

    def loss(self, params, batch):
        x = params["table"][batch[0]]
        for i, w in enumerate(params["layers"]):
            x = (sw.remat(self.layer) if self.has_remat else self.layer)(w, x)
            x = sw.nn.dropout(x, self.dropout, i) if self.dropout else x
        return sw.nn.cross_entropy(x @ params.get("head", params["table"].T), batch[1])


def drawn_mesh(draw):
    backend = plugin() if draw.chance(0.15) and sw.process_count() == 1 else None
    most = min(backend.device_count, 8) if backend else 16
    while math.prod(sizes := [draw.pick(1, 1, 2, 2, 3) for _ in AXES]) > most:
        pass
    return sw.Mesh(dict(zip(AXES, sizes, strict=True)), backend=backend, stages="stage")


def arguments(model, optimizer, batch, mesh):
    rng = np.random.default_rng(0)

    def place(array, spec):
        return sw.asarray(array) if mesh is None else sw.shard(array, mesh, spec)

    params = model.weights(lambda shape, spec: place(rng.standard_normal(shape) / 4, spec))
    return params, optimizer.init(params), [place(x, (ROW_AXES, "context")) for x in batch]


def train(step, params, state, batch):
    """The losses of three steps, and the most that a device of this process held in the last."""
    losses = []
    for _ in range(3):
        sw.reset_metrics()
        params, state, loss = step(params, state, batch)
        sw.sync(params, state, loss)
        peak = sw.metrics()["peak_bytes"]
        losses.append(loss.item())
        del loss
    return losses, peak


def check(number):
    draw = Draw("composed", number)
    model, mesh, optimizer = Model.drawn(draw), drawn_mesh(draw), sw.optim.AdamW(1e-2, eps=1e-4)
    tokens = draw.rng.integers(model.words, size=(draw.integer(2, 12), draw.integer(4, 13)))
    batch = tokens, np.where(draw.rng.random(tokens.shape) < 0.2, -100, np.roll(tokens, 1))
    batch[1][0, 0] = 0

    def step(params, state, batch):
        loss, gradients = sw.value_and_grad(model.loss)(params, batch)
        norm = sw.sqrt(sum(sw.sum(g * g) for g in sw.tree_leaves(gradients)))
        clipped = sw.tree_map(lambda g: g / sw.maximum(norm, 1), gradients)
        return *optimizer.update(params, clipped, state), loss

    def compiled(limit):
        jitted = sw.jit(step, donate=(0, 1), memory_limit=limit, **options)
        return jitted.compile(*arguments(model, optimizer, batch, mesh))

    most = -(-len(tokens) // math.prod(mesh.shape[axis] for axis in ROW_AXES))
    options = {
        "microbatches": draw.pick(None, "auto", *[draw.integer(min(2, most), most)] * 3),
        "schedule": draw.pick(None, *SCHEDULES),
    }
    share = draw.pick(None, None, draw.rng.uniform(0.6, 1.2))
    if share and mesh.backend:
        share += 8  # a plugin's compiler has the last word, and pads tiny tensors
    about = f"draw {number}: {model}\n{mesh}\n{tokens.shape} {options} {share=}"
    program, limit = compiled(None), None
    if share:
        try:
            program = compiled(limit := int(share * program.plan.peak_bytes))
        except sw.MemoryLimitError as refusal:
            program = compiled(limit := refusal.plan.peak_bytes)
        assert program.plan.peak_bytes <= limit, about

    wanted, _ = train(sw.jit(step), *arguments(model, optimizer, batch, None))
    losses, peak = train(program, *arguments(model, optimizer, batch, mesh))
    np.testing.assert_allclose(losses, wanted, rtol=1e-9, err_msg=about)
    if mesh.backend is None and sw.process_count() == 1:
        assert peak == program.plan.peak_bytes, f"{about}\n{peak} != {program.plan.peak_bytes}"
    elif mesh.backend is None:
        assert peak <= program.plan.peak_bytes, about


def check_range(first, end):
    for number in range(int(first), int(end)):
        check(number)


if __name__ == "__main__":
    check_range(*sys.argv[1:])
