"""Checks that a random step agrees with itself under random stages and schedules."""

import math
from functools import partial

import shardwise as sw
from harness import FLOATS, assert_matches, read_checked
from microbatched_programs import LAYERS, LOSSES
from random_programs import random_program

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
REFUSALS = ("needs all", "to deal out", "inside a loop", "over a stack", "which no schedule")


def with_stages(mesh, stages, draw):
    """The axis of the stages may stand anywhere."""
    axes = list(mesh.shape.items())
    axes.insert(draw.integer(0, len(axes)), ("stage", stages))
    size = math.prod(length for _, length in axes)
    devices = draw.permutation(size) if draw.chance(0.3) else None
    return sw.Mesh(dict(axes), devices=devices, backend=mesh.backend, stages="stage")


def stage_of(mesh, index):
    return mesh.submesh(stage=slice(index, index + 1))


def check_step(step_on, weights, batch, inner, draw, about, may_refuse=()):
    """`step_on(mesh)` takes weights and a batch, and returns new weights first. It runs twice,
    the second time where the first has left the weights. Returns the plan, unless it is refused."""
    stages = draw.pick(2, 2, 3, 4)
    mesh = with_stages(inner, stages, draw)
    step, reference = step_on(mesh), sw.jit(step_on(inner))
    rows = draw.spec(inner, batch[0].shape)[0]
    specs = [draw.spec(inner, x.shape) if draw.chance() else () for x in weights]
    share = draw.pick(0, 0, 0, 0.3, 1)
    pins = [draw.integer(0, stages - 1) if draw.chance(share) else None for _ in weights]
    pins = sorted(pins) if share == 1 and draw.chance() else pins

    def arguments():
        homes = [mesh if pin is None else stage_of(mesh, pin) for pin in pins]
        return (
            [sw.shard(*given) for given in zip(weights, homes, specs, strict=True)],
            [sw.shard(x, mesh, (rows, *[None] * (x.ndim - 1))) for x in batch],
        )

    most = max(arguments()[1][0].sharding.sizes(0))
    options = {
        "microbatches": draw.pick(None, "auto", *[draw.integer(min(2, most), most)] * 4),
        "schedule": draw.pick(None, *SCHEDULES),
        "donate": draw.pick((), 0),
    }
    about = f"{about}\n{mesh}\n{rows}\n{specs}\n{pins}\n{options}"
    try:
        program = sw.jit(step, **options).compile(*arguments())
        if draw.chance(0.3):
            options["memory_limit"] = random_limit(step, arguments(), options, program.plan, draw)
            program = sw.jit(step, **options).compile(*arguments())
            assert program.plan.peak_bytes <= options["memory_limit"]
        actual, wanted = arguments(), (weights, batch)
        options["memory_limit"] = (
            None  # a weight that is not donated may come back on another stage
        )
        for run in (program, sw.jit(step, **options)):
            results = run(*actual), reference(*wanted)
            for leaves in zip(*map(sw.tree_leaves, results), strict=True):
                assert_matches(read_checked(leaves[0]), leaves[1])
            actual, wanted = (results[0][0], actual[1]), (results[1][0], batch)
    except sw.ShardingError as error:
        assert any(words in str(error) for words in may_refuse), f"{about}\n{error}"
        return None
    except Exception as error:
        raise AssertionError(about) from error
    for pin, weight in zip(pins, actual[0], strict=True):
        assert pin in (None, weight.sharding.mesh.stage) or options["donate"] == (), about
    return program.plan


def random_limit(step, arguments, options, plan, draw):
    """A limit that is met, since it was the peak of a plan."""
    try:
        limit = draw.integer(plan.peak_bytes // 2, plan.peak_bytes) + 1
        sw.jit(step, memory_limit=limit, **options).compile(*arguments)
    except sw.MemoryLimitError as refusal:
        return refusal.plan.peak_bytes
    return limit


def descend(weights, gradients):
    """A step with clipping by the global norm."""
    norm = sw.sqrt(sum(sw.sum(gradient * gradient) for gradient in gradients) + 1)
    return [w - gradient / norm / 4 for w, gradient in zip(weights, gradients, strict=True)]


def check_random_program(draw):
    """The ops know nothing of layers or rows."""
    case = random_program(draw, most_steps=30)
    is_batch = [x.shape[:1] == case.arrays[0].shape[:1] and draw.chance(0.3) for x in case.arrays]
    is_batch[0] = True
    has_gradient = draw.chance(0.7)

    def loss(weights, batch, mesh):
        sources = iter(weights), iter(batch)
        results = case.ours(*[next(sources[own]) for own in is_batch], mesh=mesh)
        return sum(sw.sum(sw.sin(y)) for y in results if y.dtype in FLOATS), results

    def step(mesh, weights, batch):
        if not has_gradient or not weights:
            return [w / 2 for w in weights], loss(weights, batch, mesh)
        results, gradients = sw.value_and_grad(loss, has_aux=True)(weights, batch, mesh)
        return descend(weights, gradients), results

    weights, batch = (
        [x for x, own in zip(case.arrays, is_batch, strict=True) if own == side]
        for side in (False, True)
    )
    return check_step(
        lambda mesh: partial(step, mesh),
        weights,
        batch,
        case.mesh,
        draw,
        case.description,
        REFUSALS,
    )


def check_random_model(draw):
    """A table, which may be the head too, and layers that may share weights or skip others."""
    rows, length, width = draw.integer(2, 13), draw.pick(2, 3, 4), 4
    names = [draw.pick(*LAYERS) for _ in range(draw.integer(3, 9))]
    owners = [i if draw.chance(0.9) else draw.integer(0, i) for i in range(len(names))]
    skips = [draw.integer(0, i) if draw.chance(0.3) else None for i in range(len(names))]
    loss_name, is_tied, passes = draw.pick(*LOSSES), draw.chance(), draw.pick(1, 1, 1, 1, 2)
    trains, returns_rows = draw.chance(0.85), draw.chance(0.3)
    weights = [draw.array((width, width), -0.6, 0.6) for _ in range(len(names) + 2)]
    labels = draw.rng.integers(0, width, (rows, length))
    labels[1:][draw.rng.random((rows - 1, length)) < 0.3] = -100
    batch = [draw.rng.integers(0, width, (rows, length)), labels]

    def model(weights, tokens):
        values = [weights[0][tokens]]
        for i, (name, owner, skip) in enumerate(zip(names, owners, skips, strict=True)):
            y = LAYERS[name](values[-1], weights[1 + owner], i)
            values.append(y if skip is None else (y + values[skip]) / 2)
        return values[-1] @ (weights[0].T if is_tied else weights[-1]), sw.max(values[1])

    def loss(weights, batch):
        outputs = [model(weights, (batch[0] + i) % width) for i in range(passes)]
        logits = sum(y for y, _ in outputs)
        return LOSSES[loss_name](logits, batch[1]), outputs[0][0 if returns_rows else 1]

    def step(weights, batch):
        if not trains:
            return [w / 2 for w in weights], loss(weights, batch)
        results, gradients = sw.value_and_grad(loss, has_aux=True)(weights, batch)
        return descend(weights, gradients), results

    about = f"{rows=} {names} {owners=} {skips=} {loss_name} {is_tied=} {passes=} {trains=}"
    return check_step(lambda _: step, weights, batch, draw.mesh(), draw, about, REFUSALS)
