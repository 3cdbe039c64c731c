"""What an accelerator is given, and what XLA's CUDA compiler makes of it. No GPU is needed."""

import json
import re

import numpy as np
import pytest

import shardwise as sw
import test_scan
from harness import FLOATS, ROUNDS, Draw, as_list
from op_table import ROWS
from probes import close, uploaded
from spies import build_h100
from torch_probes import plan_of, swt, torch

H100 = sw.Hardware.named("h100")
WIDTH = 256


def h100s(**axes):
    return sw.Mesh(axes, backend=H100)


def bytes_of(plan, kind):
    return sum(collective.bytes for collective in plan.collectives if collective.kind == kind)


def assert_compiles(program):
    """XLA takes the module, and finds memory for all the results that the plan has."""
    memory = json.loads(program.plan.to_json())["memory"]
    assert program.vendor_peak_bytes() >= memory["output_bytes"] > 0


# ---- Every op compiles

GROUPS = 8


def with_gradient(function):
    def both(*tensors):
        varied = [i for i, x in enumerate(tensors) if x.dtype in FLOATS]

        def loss(values):
            arguments = dict(enumerate(tensors)) | dict(zip(varied, values, strict=True))
            results = as_list(function(*arguments.values()))
            floats = [sw.astype(y, sw.float32) for y in results if y.dtype in FLOATS]
            return sum((sw.sum(y * y) for y in floats), sw.zeros(())), results

        return sw.grad(loss, has_aux=True)([tensors[i] for i in varied])

    return both


@pytest.mark.parametrize("number", range(GROUPS * ROUNDS))
def test_every_op_compiles_for_an_h100(number):
    """Many ops share a module, since the compiler takes long to start on each."""
    mesh, functions, arguments = h100s(x=3, y=2), [], []
    for row in ROWS[number % GROUPS :: GROUPS]:
        halves = [dtype for dtype in (sw.bfloat16, sw.float32) if dtype in row.dtypes]
        dtype = Draw(row.name, number).pick(*halves, *halves, *row.dtypes[:: 1 + bool(halves)])
        draw = Draw("h100", row.name, number, dtype=dtype)
        case = row.case(draw)
        has_gradient = row.gradient and any(x.dtype in FLOATS for x in case.arrays)
        functions.append(with_gradient(case.ours) if has_gradient else case.ours)
        arguments.append(
            [sw.placeholder(x.shape, x.dtype, mesh, draw.spec(mesh, x.shape)) for x in case.arrays]
        )

    def all_of_them(arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    assert_compiles(sw.jit(all_of_them).compile(arguments))


def test_loops_writes_random_numbers_and_collectives_compile_for_an_h100():
    mesh = h100s(x=3)

    def step(x, w, indices, seed):
        def layer(x, w):
            return sw.nn.dropout(sw.tanh(x @ w), 0.1, seed), None

        def ring(x):
            passed = sw.collective_permute(x, "x", [(0, 1), (1, 2), (2, 0)])
            return [passed + sw.all_reduce(x, "x")]

        gradient = sw.grad(lambda w: test_scan.total(sw.scan(sw.remat(layer), x[indices], w)[0]))
        y = sw.shard_map(ring, mesh, [("x", None)], [("x", None)])(x)[0]
        y[indices] = sw.random.normal(seed, (7, 8))
        return gradient(w), y

    x, w = (
        sw.placeholder(shape, sw.float32, mesh, spec)
        for shape, spec in [((6, 8), ("x", None)), ((4, 8, 8), (None, "x", None))]
    )
    indices = sw.placeholder((7,), sw.int32, mesh, ("x",))
    assert_compiles(sw.jit(step).compile(x, w, indices, np.int64(1)))


# ---- Precision


def test_products_and_convolutions_stay_in_16_bits():
    def loss(arguments):
        x, kernel, w = arguments
        return sw.sum(sw.astype(sw.nn.conv2d(x, kernel) @ w, sw.float32) ** 2)

    mesh = h100s(x=2)
    shapes = [(4, 8, 10, 10), (8, 8, 3, 3), (8, 16)]
    specs = [("x", None, None, None), (), ()]
    arguments = [
        sw.placeholder(s, sw.bfloat16, mesh, p) for s, p in zip(shapes, specs, strict=True)
    ]
    module = sw.jit(sw.grad(loss)).compile(arguments).to_stablehlo()
    products = re.findall(r"stablehlo.(?:convolution|dot_general).* : \((.*)\) ->", module)
    assert len(products) == 6 and not any("f32" in operands for operands in products)
    assert "HIGHEST" not in module


@pytest.mark.parametrize("backend, size", [(H100, 2), (None, 4)])
def test_partial_products_of_activations_travel_in_16_bits_on_an_accelerator(backend, size):
    mesh = sw.Mesh({"x": 4}, backend=backend)
    h = sw.placeholder((512, WIDTH), sw.bfloat16, mesh, (None, "x"))
    w = sw.placeholder((WIDTH, 128), sw.bfloat16, mesh, ("x", None))
    plan = sw.jit(lambda h, w: sw.shard(h @ w, mesh, ())).compile(h, w).plan
    assert plan.bytes_exchanged == 2 * 3 * 512 * 128 * size


@pytest.mark.parametrize("spec, kind", [((), "all_reduce"), (("x", None), "reduce_scatter")])
def test_the_gradient_of_a_float32_weight_is_reduced_in_float32(spec, kind):
    def loss(w, x):
        return sw.sum(sw.astype(x @ sw.astype(w, sw.bfloat16), sw.float32) ** 2)

    mesh = h100s(x=4)
    w = sw.placeholder((WIDTH, WIDTH), sw.float32, mesh, spec)
    x = sw.placeholder((4096, WIDTH), sw.bfloat16, mesh, ("x", None))
    rounds = 2 if kind == "all_reduce" else 1
    assert bytes_of(sw.jit(sw.grad(loss)).compile(w, x).plan, kind) == rounds * 3 * WIDTH**2 * 4


# ---- Memory


def mlp(w, x):
    return x + sw.tanh(x @ w[0]) @ w[1]


@pytest.mark.parametrize("form", ["plain", "remat", "scan"])
def test_a_fully_sharded_weight_is_gathered_at_most_twice(form):
    def loss(layers, x):
        if form == "scan":
            return sw.sum(sw.scan(lambda x, w: (sw.remat(mlp)(w, x), None), x, layers)[0] ** 2)
        for w in layers:
            x = (sw.remat(mlp) if form == "remat" else mlp)(w, x)
        return sw.sum(x**2)

    mesh = h100s(x=4)
    if form == "scan":
        layers = [sw.placeholder((3, WIDTH, WIDTH), sw.float32, mesh, (None, "x", None))] * 2
    else:
        pairs = range(3), range(2)
        layers = [
            [sw.placeholder((WIDTH, WIDTH), sw.float32, mesh, ("x", None)) for _ in pairs[1]]
            for _ in pairs[0]
        ]
    x = sw.placeholder((4096, WIDTH), sw.float32, mesh, ("x", None))
    plan = sw.jit(sw.value_and_grad(loss)).compile(layers, x).plan
    once = 3 * 6 * WIDTH**2 * 4
    assert once < bytes_of(plan, "all_gather") <= 2 * once


def test_under_pytorchs_checkpoint_too():
    from torch.utils.checkpoint import checkpoint

    def gradients(x, *weights):
        weights = [w.requires_grad_() for w in weights]
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = checkpoint(
                lambda x, up, down: x + (x @ up.bfloat16()).tanh() @ down.bfloat16(),
                *(x, up, down),
                use_reentrant=False,
            )
        return torch.autograd.grad(x.float().square().sum(), weights)

    mesh = h100s(x=4)
    x = sw.placeholder((4096, WIDTH), sw.bfloat16, mesh, ("x", None))
    weights = [sw.placeholder((WIDTH, WIDTH), sw.float32, mesh, ("x", None)) for _ in range(6)]
    plan, once = plan_of(gradients, *map(swt.wrap, [x, *weights])), 3 * 6 * WIDTH**2 * 2
    assert once < bytes_of(plan, "all_gather") <= 2 * once


def test_recomputation_waits_for_the_cotangent():
    def loss(layers, x):
        for w in layers:
            x = sw.remat(mlp)(w, x)
        return sw.sum(x**2)

    def peak(count):
        mesh = h100s(x=1)
        shapes = (WIDTH, 16 * WIDTH), (16 * WIDTH, WIDTH)
        layers = [[sw.placeholder(s, sw.bfloat16, mesh, ()) for s in shapes] for _ in range(count)]
        x = sw.placeholder((32768, WIDTH), sw.bfloat16, mesh, ())
        return sw.jit(sw.grad(loss)).compile(layers, x).vendor_peak_bytes()

    hidden = 32768 * 16 * WIDTH * 2
    assert peak(6) - peak(2) < hidden


@pytest.mark.parametrize("parts, dtype", [(1, sw.bfloat16), (2, sw.bfloat16), (1, sw.float32)])
def test_logits_are_kept_once_and_in_their_own_dtype(parts, dtype):
    def loss(x, w, labels):
        return sw.nn.cross_entropy(sw.astype(x @ w, sw.float32), labels)

    mesh = h100s(x=parts)
    x = sw.placeholder((2, 4096, 64), dtype, mesh, ())
    w = sw.placeholder((64, parts * 32768), dtype, mesh, (None, "x"))
    labels = sw.placeholder((2, 4096), sw.int32, mesh, ())
    program = sw.jit(sw.value_and_grad(loss)).compile(x, w, labels)
    assert (
        max(program.plan.peak_bytes, program.vendor_peak_bytes())
        < 1.2 * 8192 * 32768 * dtype.itemsize
    )


def test_logits_that_are_overwritten_by_rows_give_the_gradient(normal, spy_path, tmp_path):
    mesh = sw.Mesh({"x": 2}, backend=sw.PjrtBackend(build_h100(spy_path, tmp_path)))
    gradient = sw.jit(sw.grad(lambda w, x, labels: sw.nn.cross_entropy(x @ w, labels)))
    w, x, labels = normal(4, 50), normal(3, 19, 4), np.arange(57).reshape(3, 19) % 50
    arguments = w, uploaded(x, mesh, ("x", None, None)), labels
    assert "stablehlo.while" in gradient.compile(*arguments).to_stablehlo()
    close(gradient(*arguments), gradient(w, x, labels).numpy())
    with pytest.raises(IndexError, match="index 50"):
        gradient(*arguments[:2], labels + 1).numpy()


def test_the_plan_counts_the_padded_copy_of_an_uneven_collective():
    mesh = h100s(x=7)
    x = sw.placeholder((7 * 4096, 1024), sw.float32, mesh, ("x", None))
    y = sw.placeholder((7 * 4096, 4096), sw.float32, mesh, ("x", None))
    program = sw.jit(lambda x, y: sw.shard(x.T @ y, mesh, ("x", None))).compile(x, y)
    assert program.plan.peak_bytes == pytest.approx(program.vendor_peak_bytes(), rel=0.1)


def test_a_grouped_product_copies_no_matrices_and_multiplies_a_tile_at_a_time():
    def products(rows, matrices, sizes):
        attrs = {"part_starts": [0, 16], "dtype": sw.bfloat16}
        attrs |= {"expected_rows": 4096.0, "busiest_rows": 4096.0}
        (y,) = sw._core.record("grouped_dot", [rows, matrices.mT, sizes], **attrs)
        return sw._core.record("grouped_outer", [y, rows, sizes], **attrs)

    shapes = (
        ((1, 1, 5120, 2048), sw.bfloat16),
        ((16, 768, 2048), sw.bfloat16),
        ((1, 1, 16), sw.int64),
    )
    program = sw.jit(products).compile(*(sw.placeholder(*each, h100s(x=1), ()) for each in shapes))
    assert program.plan.peak_bytes == pytest.approx(program.vendor_peak_bytes(), rel=0.1)


@pytest.mark.parametrize("rows, length", [(1024, 50257), (4096, 50257), (1024, 50304)])
def test_and_that_of_a_product_whose_long_sums_do_not_divide(rows, length):
    x, w = (sw.placeholder(s, sw.bfloat16, h100s(x=1), ()) for s in [(rows, length), (length, 768)])
    program = sw.jit(sw.matmul).compile(x, w)
    assert program.plan.peak_bytes == pytest.approx(program.vendor_peak_bytes(), rel=0.15)


def test_top_k_sorts_only_what_it_has_chosen():
    x = sw.placeholder((64, 50000), sw.bfloat16, h100s(x=2), ("x", None))
    module = sw.jit(lambda x: sw.top_k(x, 8)).compile(x).to_stablehlo()
    assert "chlo.top_k" in module
    assert re.findall(r"is_stable = true} : \((.*)\) ->", module) == ["tensor<32x8xi32>"]


# ---- Replicas


def test_replicas_add_the_updates_of_a_row_in_a_fixed_order(normal, spy_path, tmp_path):
    mesh = sw.Mesh({"x": 3}, backend=sw.PjrtBackend(build_h100(spy_path, tmp_path)))
    table, weights = normal(11, 4), normal(5, 37, 4)
    indices = np.random.default_rng(0).integers(0, 9, (5, 37))
    expected = np.zeros_like(table)
    np.add.at(expected, indices, weights)
    gradient = sw.jit(sw.grad(lambda table, indices: sw.sum(table[indices] * weights)))
    arguments = uploaded(table, mesh, ()), uploaded(indices, mesh, ())
    assert "stablehlo.sort" in gradient.compile(*arguments).to_stablehlo()
    close(gradient(*arguments), expected)
