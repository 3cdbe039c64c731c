"""The workloads in Shardwise."""

import numpy as np

import shardwise as sw
from job import (
    CHAIN,
    DEVICES,
    LEARNING_RATE,
    MESHES,
    SMALL_ELEMENTS,
    WEIGHT_DECAY,
    Job,
    calls_per_turn,
)


def forward(size, p, tokens):
    def linear(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        return sw.nn.layer_norm(x, p[f"{name}.gain"], p[f"{name}.bias"])

    def by_head(x):
        return sw.permute_dims(sw.reshape(x, (*tokens.shape, size.heads, -1)), (0, 2, 1, 3))

    x = p["words"][tokens] + p["places"][: size.length]
    for i in range(size.layers):
        normed = norm(f"{i}.norm1", x)
        q, k, v = (by_head(linear(f"{i}.{name}", normed)) for name in "qkv")
        mixed = sw.permute_dims(sw.nn.attention(q, k, v, causal=True), (0, 2, 1, 3))
        x = x + linear(f"{i}.out", sw.reshape(mixed, x.shape))
        hidden = sw.nn.gelu(linear(f"{i}.up", norm(f"{i}.norm2", x)), approximate=True)
        x = x + linear(f"{i}.down", hidden)
    return norm("norm", x) @ p["words"].T


def resident(array, mesh, spec):
    tensor = sw.shard(array, mesh, spec)
    sw.sync(tensor)
    return tensor


def counted(call, **options):
    def note():
        return f"{sw.metrics()['allocations']} allocations"

    return Job(call, before=sw.reset_metrics, note=note, **options)


def model_job(workload, variant, size):
    mesh, rng = sw.Mesh(MESHES[variant]), np.random.default_rng(0)
    params = {}
    for name, (shape, spec) in size.parameters(size.vocabulary).items():
        if len(shape) == 2:
            array = 0.02 * rng.standard_normal(shape, np.float32)
        else:
            array = np.full(shape, name.endswith("gain"), np.float32)
        params[name] = resident(array, mesh, spec)
    text = rng.integers(size.vocabulary, size=(2, size.batch, size.length))
    tokens, targets = (resident(part, mesh, ("data", None)) for part in text)

    if workload == "forward":
        predict = sw.jit(lambda params, tokens: forward(size, params, tokens))
        return counted(lambda: sw.sync(predict(params, tokens)))

    optimizer = sw.optim.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    state = optimizer.init(params)
    sw.sync(state)

    def loss_of(params, tokens, targets):
        return sw.nn.cross_entropy(forward(size, params, tokens), targets)

    @sw.jit
    def step(params, state, tokens, targets):
        loss, grads = sw.value_and_grad(loss_of)(params, tokens, targets)
        return *optimizer.update(params, grads, state), loss

    if workload == "compile":
        return Job(
            lambda: step(params, state, tokens, targets),
            note=lambda: "until the first call returns, so it also queues the step",
        )

    def train():
        nonlocal params, state
        params, state, loss = step(params, state, tokens, targets)
        sw.sync(params, state, loss)

    return counted(train)


def exchange_job(workload, size):
    mesh, rows, calls = sw.Mesh({"x": DEVICES}), ("x", None), calls_per_turn(workload)
    if workload in ("columns", "replicate"):
        x = resident(np.ones((size.matrix, size.matrix), np.float32), mesh, rows)
        target = (None, "x") if workload == "columns" else ()
        return counted(lambda: sw.sync(sw.shard(x, mesh, target)), calls=calls)

    if workload in ("reduce", "reduce-small"):
        length = size.matrix**2 if workload == "reduce" else SMALL_ELEMENTS
        terms = resident(np.ones((DEVICES, length), np.float32), mesh, rows)
        total = sw.jit(lambda terms: sw.shard(sw.sum(terms, axis=0), mesh, ()))
        return counted(lambda: sw.sync(total(terms)), calls=calls)

    x = resident(np.ones((8, 8), np.float32), mesh, rows)
    adds = CHAIN if workload == "add-chain" else 1

    def add():
        y = x
        for _ in range(adds):
            y = y + x
        sw.sync(y)

    return counted(add, units=adds, calls=calls)


def prepare(workload, variant, size, rank, scratch):
    if workload in ("forward", "step", "compile"):
        return model_job(workload, variant, size)
    return exchange_job(workload, size)
