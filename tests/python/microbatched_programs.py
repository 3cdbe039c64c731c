"""Checks that a random step agrees with itself under random counts of microbatches."""

import shardwise as sw
from harness import FLOATS, assert_matches
from random_programs import random_program


def check_step(step, weights, batch, mesh, draw, about, may_refuse=False):
    """`step` takes the weights and the batch. Returns whether it ran in more than one part."""
    rows = draw.spec(mesh, batch[0].shape)[0]
    specs = [draw.spec(mesh, x.shape) if draw.chance() else () for x in weights]
    about = f"{about}\n{mesh}\n{rows}\n{specs}"

    def arguments():
        return (
            [sw.shard(x, mesh, spec) for x, spec in zip(weights, specs, strict=True)],
            [sw.shard(x, mesh, (rows, *[None] * (x.ndim - 1))) for x in batch],
        )

    most = max(arguments()[1][0].sharding.sizes(0))
    count = draw.integer(min(2, most), most)
    whole = sw.jit(step).compile(*arguments())
    limit = draw.pick(None, None, 8 * whole.plan.peak_bytes + 4096)
    try:
        program = sw.jit(step, microbatches=count, memory_limit=limit).compile(*arguments())
    except sw.ShardingError as error:
        assert may_refuse and "needs all" in str(error), about
        return False
    assert program.plan.microbatches in (1, count), about  # 1 if nothing reads the batch
    results = [sw.tree_leaves(f(*arguments())) for f in (program, whole)]
    for actual, wanted in zip(*results, strict=True):
        try:
            assert_matches(actual, wanted)
        except AssertionError as error:
            raise AssertionError(f"{about}\n{count=}") from error
    return program.plan.microbatches > 1


def check_random_program(draw):
    """The ops know nothing of rows, so they mix them, move them and reduce them in every way."""
    case = random_program(draw, most_steps=20)
    is_batch = [x.shape[:1] == case.arrays[0].shape[:1] and draw.chance() for x in case.arrays]
    is_batch[0] = True
    has_gradient = draw.chance(0.7)

    def loss(weights, batch):
        sources = iter(weights), iter(batch)
        results = case.ours(*[next(sources[own]) for own in is_batch])
        return sum(sw.sum(sw.sin(y)) for y in results if y.dtype in FLOATS), results

    def step(weights, batch):
        if not has_gradient:
            return loss(weights, batch)
        return sw.value_and_grad(lambda both: loss(*both)[0])((weights, batch))

    weights, batch = (
        [x for x, own in zip(case.arrays, is_batch, strict=True) if own == side]
        for side in (False, True)
    )
    return check_step(step, weights, batch, case.mesh, draw, case.description, may_refuse=True)


def _attention(x, w, seed):
    q = sw.permute_dims(sw.reshape(x @ w, (*x.shape[:2], 2, -1)), (0, 2, 1, 3))
    mixed = sw.nn.attention(q, q, sw.sin(q), causal=True)
    return sw.reshape(sw.permute_dims(mixed, (0, 2, 1, 3)), x.shape)


def _scanned(x, w, seed):
    def layer(x, row):
        y = sw.nn.dropout(sw.tanh(x @ row[0] + w[0]), 0.25, (seed, row[1]))
        return x / 2 + y, None

    return sw.scan(layer, x, (sw.stack([w, w.T, -w]), sw.arange(3)))[0]


def _sequence_first(x, w, seed):
    flat = sw.reshape(sw.permute_dims(x, (1, 0, 2)), (-1, x.shape[2]))
    mixed = sw.nn.dropout(flat @ w, 0.25, seed)
    return sw.permute_dims(sw.reshape(mixed, (x.shape[1], x.shape[0], -1)), (1, 0, 2))


def _two_views(x, w, seed):
    both = sw.tanh(sw.concat([x, x * x]) @ w)
    return both[: len(x)] - both[len(x) :]


def _convolution(x, w, seed):
    return sw.nn.conv2d(x[:, None], w[None, None, :3, :3], padding=1)[:, 0]


# Each treats the rows of a (rows, length, width) tensor alone.
LAYERS = {
    "dense": lambda x, w, seed: sw.tanh(x @ w),
    "norm": lambda x, w, seed: sw.nn.layer_norm(x @ w, w[0], w[1], 0.5),
    "dropout": lambda x, w, seed: sw.nn.dropout(x @ w, 0.25, seed),
    "remat": lambda x, w, seed: sw.remat(lambda x, w: sw.nn.dropout(x @ w, 0.25, seed))(x, w),
    "numbered": lambda x, w, seed: x @ w + sw.astype(sw.arange(len(x)), x.dtype)[:, None, None] / 9,
    "cond": lambda x, w, seed: sw.cond(
        w[0, 0] > 0, lambda x, w: sw.sin(x @ w), lambda x, w: x * w[1], x, w
    ),
    "attention": _attention,
    "scan": _scanned,
    "sequence first": _sequence_first,
    "two views": _two_views,
    "convolution": _convolution,
}
LOSSES = {
    "cross-entropy": sw.nn.cross_entropy,
    "its root": lambda y, labels: sw.sqrt(sw.nn.cross_entropy(y, labels)),
    "mean": lambda y, labels: sw.mean(y),
    "looked up": lambda y, labels: sw.mean(y[sw.arange(len(y)), 0, sw.maximum(labels[:, 0], 0)]),
    "contrastive": lambda y, labels: sw.nn.cross_entropy(y[:, 0] @ y[:, 1].T, sw.arange(len(y))),
}


def check_random_model(draw):
    """Such a model can always be split."""
    rows, length, width = draw.integer(2, 13), draw.pick(2, 3, 4), 4
    layers, loss_name = [draw.pick(*LAYERS) for _ in range(draw.integer(1, 3))], draw.pick(*LOSSES)
    weights = [draw.array((width, width), -1, 1) for _ in range(2)]
    labels = draw.rng.integers(0, width, (rows, length))
    labels[1:][draw.rng.random((rows - 1, length)) < 0.3] = -100
    batch = [draw.array((rows, length, width), -1, 1), labels]

    def loss(weights, batch):
        x = batch[0]
        for i, name in enumerate(layers):
            x = LAYERS[name](x, weights[i % 2], i)
        return LOSSES[loss_name](x, batch[1]), (x, sw.max(x))

    def step(weights, batch):
        (value, outputs), gradients = sw.value_and_grad(loss, has_aux=True)(weights, batch)
        return value, outputs, gradients

    return check_step(step, weights, batch, draw.mesh(), draw, f"{rows=} {layers} {loss_name}")
