"""The workloads in Shardwise."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

import shardwise as sw
from job import (
    CHAIN,
    COMPILE_MESHES,
    DEVICES,
    LEARNING_RATE,
    MESHES,
    MICROBATCHES,
    SIZES,
    SMALL_ELEMENTS,
    TRIPS,
    WEIGHT_DECAY,
    Job,
    LlamaSize,
    calls_per_turn,
)
from shardwise._demo.generation import generate
from shardwise._demo.gpt import GPT

OPTIMIZER = sw.optim.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY)


def llama_forward(size, p, tokens):
    angles, head_width = np.array(size.angles(), np.float32), size.width // size.heads
    cos, sin = (sw.asarray(f(angles), dtype=p["words"].dtype) for f in (np.cos, np.sin))

    def by_head(x):
        return sw.permute_dims(sw.reshape(x, (*tokens.shape, -1, head_width)), (0, 2, 1, 3))

    def rotated(x):
        first, second = x[..., : head_width // 2], x[..., head_width // 2 :]
        return sw.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)

    x = p["words"][tokens]
    for i in range(size.layers):
        w = {name: p[f"{i}.{name}.weight"] for name in size.layer()}
        normed = sw.nn.rms_norm(x, p[f"{i}.norm1.gain"])
        q, k, v = (by_head(normed @ w[name]) for name in "qkv")
        mixed = sw.nn.attention(rotated(q), rotated(k), v, causal=True)
        x = x + sw.reshape(sw.permute_dims(mixed, (0, 2, 1, 3)), x.shape) @ w["out"]
        normed = sw.nn.rms_norm(x, p[f"{i}.norm2.gain"])
        x = x + (sw.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]
    return sw.nn.rms_norm(x, p["norm.gain"]) @ p["words"].T


def gpt_forward(size, p, tokens, wrap=lambda layer: layer):
    def linear(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        return sw.nn.layer_norm(x, p[f"{name}.gain"], p[f"{name}.bias"])

    def by_head(x):
        return sw.permute_dims(sw.reshape(x, (*tokens.shape, size.heads, -1)), (0, 2, 1, 3))

    def layer(i, x):
        normed = norm(f"{i}.norm1", x)
        q, k, v = (by_head(linear(f"{i}.{name}", normed)) for name in "qkv")
        mixed = sw.permute_dims(sw.nn.attention(q, k, v, causal=True), (0, 2, 1, 3))
        x = x + linear(f"{i}.out", sw.reshape(mixed, x.shape))
        hidden = sw.nn.gelu(linear(f"{i}.up", norm(f"{i}.norm2", x)), approximate=True)
        return x + linear(f"{i}.down", hidden)

    x = p["words"][tokens] + p["places"][: size.length]
    for i in range(size.layers):
        x = wrap(lambda x, i=i: layer(i, x))(x)
    return norm("norm", x) @ p["words"].T


def forward(size, p, tokens):
    return (llama_forward if isinstance(size, LlamaSize) else gpt_forward)(size, p, tokens)


def resident(array, mesh, spec):
    tensor = sw.shard(array, mesh, spec)
    sw.sync(tensor)
    return tensor


def counted(call, **options):
    def note():
        return f"{sw.metrics()['allocations']} allocations"

    def before():
        sw.reset_metrics()
        sw.barrier()

    return Job(call, before=before, note=note, **options)


def gpt_loss(size, params, tokens, targets):
    return sw.nn.cross_entropy(forward(size, params, tokens), targets)


def remat_loss(size, params, tokens, targets):
    return sw.nn.cross_entropy(gpt_forward(size, params, tokens, sw.remat), targets)


def bfloat16_loss(size, params, *batch):
    halves = sw.tree_map(lambda p: sw.astype(p, sw.bfloat16), params)
    return gpt_loss(size, halves, *batch)


def mlp_loss(size, params, x, labels):
    for i in range(len(params) // 2):
        x = sw.nn.relu(x @ params[f"{i}.up"]) @ params[f"{i}.down"]
    return sw.nn.cross_entropy(x, labels)


def conv_loss(size, params, x, labels):
    for weight in params.values():
        x = sw.nn.relu(sw.nn.conv2d(x, weight, padding=1))
    return sw.nn.cross_entropy(sw.mean(x, axis=(2, 3)), labels)


def model_of(name, size, rng):
    """The loss, the shape and tensor-parallel spec of each parameter, and a batch."""
    width, rows = size.width, size.batch * size.length
    if name == "mlp":
        pair = {
            "up": ((width, 4 * width), (None, "model")),
            "down": ((4 * width, width), ("model", None)),
        }
        table = {f"{i}.{half}": pair[half] for i in range(size.layers) for half in pair}
        x = rng.standard_normal((rows, width), np.float32)
        return mlp_loss, table, (x, rng.integers(width, size=rows))
    if name == "conv":
        channels, images, side = width // 8, 4 * size.batch, size.length // 4
        specs = ("model", None, None, None), (None, "model", None, None)
        table = {i: ((channels, channels, 3, 3), specs[i % 2]) for i in range(size.layers)}
        x = rng.standard_normal((images, channels, side, side), np.float32)
        return conv_loss, table, (x, rng.integers(channels, size=images))
    text = rng.integers(size.vocabulary, size=(2, size.batch, size.length))
    return bfloat16_loss if name == "bfloat16" else gpt_loss, size.parameters(size.vocabulary), text


def training_step(loss_of, size, memory_limit=None):
    def step(params, state, *batch):
        loss, grads = sw.value_and_grad(lambda params: loss_of(size, params, *batch))(params)
        return *OPTIMIZER.update(params, grads, state), loss

    return sw.jit(step, donate=(0, 1), memory_limit=memory_limit)


def initial_arrays(table, rng):
    for key, (shape, _) in table.items():
        if len(shape) > 1:
            yield key, 0.02 * rng.standard_normal(shape, np.float32)
        else:
            yield key, np.full(shape, key.endswith("gain"), np.float32)


def initial_params(table, mesh, rng):
    return {key: resident(x, mesh, table[key][1]) for key, x in initial_arrays(table, rng)}


def staged_model(name, variant, size, backend=None, memory_limit=None):
    """A function that compiles the model's Program, and one that runs it and waits."""
    mesh, rng = sw.Mesh(MESHES[variant], backend=backend), np.random.default_rng(0)
    loss_of, table, arrays = model_of(name, size, rng)
    params = initial_params(table, mesh, rng)
    batch = [resident(array, mesh, ("data", *[None] * (array.ndim - 1))) for array in arrays]

    if name == "forward":
        predict, tokens = sw.jit(lambda params, tokens: forward(size, params, tokens)), batch[0]
        return lambda: predict.compile(params, tokens), lambda: sw.sync(predict(params, tokens))

    step, state = training_step(loss_of, size, memory_limit), OPTIMIZER.init(params)
    sw.sync(state)

    def train():
        nonlocal params, state
        params, state, loss = step(params, state, *batch)
        sw.sync(params, state, loss)

    return lambda: step.compile(params, state, *batch), train


def placeholder_step(loss_of, mesh, size):
    """A function that compiles the training step, from placeholders."""
    params = {
        name: sw.placeholder(shape, sw.float32, mesh, spec)
        for name, (shape, spec) in size.parameters(size.vocabulary).items()
    }
    shape = size.batch * mesh.shape["data"], size.length
    batch = [sw.placeholder(shape, sw.int64, mesh, ("data", None)) for _ in range(2)]
    step, state = training_step(loss_of, size), OPTIMIZER.init(params)
    return lambda: step.compile(params, state, *batch)


def fitted_job(variant, size):
    """The step on one device, within a limit that comes from a plan with none."""
    loss_of = remat_loss if variant == "layer" else gpt_loss
    free = placeholder_step(loss_of, sw.Mesh(MESHES["one"]), size)().plan
    limit = free.peak_bytes
    # The size that only checks the code has too few activations to free half.
    if variant == "half" and size != SIZES["tiny"]:
        limit -= json.loads(free.to_json())["memory"]["arena_bytes"] // 2
    compile_step, run = staged_model("step", "one", size, memory_limit=limit)
    plan = compile_step().plan
    note = f"{plan.peak_bytes >> 20:,} MiB, {plan.recomputed_flops / plan.flops:.1%} recomputed"
    return Job(run, note=lambda: note)


def microbatches_job(variant, size):
    """The loss and gradients of 8 rows, from one call in microbatches or from a call for each."""
    mesh, rng = sw.Mesh(MESHES["one"]), np.random.default_rng(0)
    size = replace(size, batch=8, length=4 * size.length if size != SIZES["tiny"] else size.length)
    _, table, text = model_of("step", size, rng)
    params = initial_params(table, mesh, rng)
    count = size.batch if variant == "microbatches" else None
    parts = [text] if count else np.split(text, size.batch, axis=1)
    batches = [[resident(array, mesh, ()) for array in part] for part in parts]
    gradient = sw.value_and_grad(lambda params, batch: gpt_loss(size, params, *batch))
    step = sw.jit(gradient, microbatches=count)

    def run():
        for batch in batches:
            sw.sync(step(params, batch))

    return Job(run)


def measured_idle_share(run, scratch):
    """Of one more step, from the profiles of all processes."""
    with sw.profile(Path(scratch, "trace.json")):
        run()
    sw.barrier()
    traces = [json.loads(path.read_text()) for path in Path(scratch).glob("trace*.json")]
    events = [event for trace in traces for event in trace["traceEvents"] if event["ph"] == "X"]
    sw.barrier()
    step = max(event["dur"] for event in events if event["cat"] == "program")
    return 1 - sum(event["dur"] for event in events if event["cat"] == "task") / step / DEVICES


def pipeline_job(size, scratch, schedule=None):
    mesh, rng = sw.Mesh({"stage": DEVICES}, stages="stage"), np.random.default_rng(0)
    _, table, text = model_of("step", size, rng)
    params = {key: sw.shard(array, mesh, ()) for key, array in initial_arrays(table, rng)}
    state, batch, shares = OPTIMIZER.init(params), tuple(text), []

    @sw.jit(donate=(0, 1), microbatches=MICROBATCHES, schedule=schedule)
    def step(params, state, batch):
        loss, grads = sw.value_and_grad(lambda params: gpt_loss(size, params, *batch))(params)
        return *OPTIMIZER.update(params, grads, state), loss

    def train():
        nonlocal params, state
        params, state, loss = step(params, state, batch)
        sw.sync(params, state, loss)

    def note():
        shares.append(measured_idle_share(train, scratch))
        plan, measured = step.compile(params, state, batch).plan, statistics.median(shares)
        return f"{plan.schedule}, idle for {measured:.1%}, and planned {plan.idle_share:.1%}"

    return Job(train, before=sw.barrier, note=note)


def decoding_job(variant, size):
    """The demo's own loop, which reads each token back. Its cache has a row's length, or more."""
    mesh, tokens, calls = sw.Mesh(MESHES[variant]), iter(()), size.length // 8
    model = GPT(size.layers, size.heads, size.width, size.vocabulary, size.positions)
    params = model.random_params(mesh, seed=0)
    sw.sync(params)

    def before():
        nonlocal tokens
        tokens = generate(model, params, mesh, [0], size.length)
        next(tokens)  # traces

    return Job(lambda: next(tokens), calls=calls, before=before)


def attention_job(workload, size):
    mesh, rng, heads = sw.Mesh(MESHES["tp"]), np.random.default_rng(0), (None, "model", None, None)

    def attend(qkv):
        return sw.nn.attention(*qkv, causal=True)

    def shape(tokens):
        return 1, size.heads, tokens, size.width // size.heads

    f = sw.jit(attend if workload == "attention" else sw.grad(lambda qkv: sw.sum(attend(qkv))))
    arrays = (rng.standard_normal(shape(size.long_context), np.float32) for _ in range(3))
    qkv = [resident(array, mesh, heads) for array in arrays]
    longer = [sw.placeholder(shape(2 * size.long_context), sw.float32, mesh, heads) for _ in qkv]
    growth = f.compile(longer).plan.peak_bytes / f.compile(qkv).plan.peak_bytes
    note = f"twice the tokens take {growth:.2f} times the planned memory"
    return Job(lambda: sw.sync(f(qkv)), note=lambda: note)


def long_sequence_job(variant, size):
    """Four query heads on two key heads. One key head leaves none to exchange for rows."""
    mesh, rng = sw.Mesh({"x": DEVICES}), np.random.default_rng(0)
    spec = (None, "x", None, None) if variant == "heads" else (None, None, "x", None)
    window, kv_heads = size.positions if variant == "window" else None, 1 + (variant != "zigzag")
    shapes = [(1, n, size.longest, size.width // size.heads) for n in (4, kv_heads, kv_heads)]
    qkv = [resident(rng.standard_normal(shape, np.float32), mesh, spec) for shape in shapes]
    f = sw.jit(sw.grad(lambda qkv: sw.sum(sw.nn.attention(*qkv, causal=True, window=window) ** 2)))
    return Job(lambda: sw.sync(f(qkv)))


def reductions_job():
    mesh = sw.Mesh({"x": DEVICES})

    def trips(term):
        mask = sw.astype(sw.axis_index("x") == 0, sw.float32)  # makes the sum a term again

        def trip(term, _):
            return sw.all_reduce(term, "x") * mask, None

        return sw.scan(trip, term, None, length=TRIPS)[0]

    f = sw.jit(sw.shard_map(trips, mesh, [("x",)], [("x",)]))
    terms = resident(np.ones(DEVICES * SMALL_ELEMENTS, np.float32), mesh, ("x",))
    return counted(lambda: sw.sync(f(terms)), units=TRIPS, calls=5)


def call_job(variant):
    x = resident(np.ones((8, 8), np.float32), sw.Mesh(MESHES[variant]), ("model", None))
    f = sw.jit(lambda x: x + x)
    return counted(lambda: sw.sync(f(x)), calls=calls_per_turn("call"))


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
    if workload in COMPILE_MESHES:
        return Job(placeholder_step(gpt_loss, sw.Mesh(COMPILE_MESHES[workload]), size))
    if workload == "microbatches":
        return microbatches_job(variant, size)
    if variant == "stages":
        return pipeline_job(size, scratch)
    if variant in ("half", "layer"):
        return fitted_job(variant, size)
    if workload in ("forward", "step"):
        layout, _, dtype = variant.removeprefix("mpi-").partition("-")
        _, run = staged_model(dtype or workload, layout, size)
        return counted(run)
    if workload == "decode":
        return decoding_job(variant, size)
    if workload.startswith("attention"):
        return attention_job(workload, size)
    if workload == "long-sequence":
        return long_sequence_job(variant, size)
    if workload == "reduce-inside":
        return reductions_job()
    if workload == "call":
        return call_job(variant)
    return exchange_job(workload, size)
