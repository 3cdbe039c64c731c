"""Holds the resident memory of large ops against their plans. Prints those that take too much.

Each case runs in a process of its own, since freed memory and scratch are kept for reuse.
"""

import math
import multiprocessing
import sys
from pathlib import Path

import numpy as np

import shardwise as sw
from harness import FLOATS, ROUNDS, Draw
from op_table import BY_NAME

MIB = 1 << 20
ELEMENTS = 4 * MIB
SLACK = 12 * MIB  # less than one float32 operand, so that a hidden copy shows
SLACK_WITH_ONEDNN = 32 * MIB  # it generates code, and those cases are larger


class LargeDraw(Draw):
    def shape(self, min_rank=0, max_rank=4, least=0):
        shapes = (ELEMENTS,), (2, ELEMENTS // 2), (ELEMENTS // 4, 4), (2048, 2048), (64, 256, 256)
        return self.pick(*(shape for shape in shapes if min_rank <= len(shape) <= max_rank))

    def small_shape(self, max_rank=2):
        return (2,)

    def array(self, shape, low=-3.0, high=3.0):
        return np.resize(super().array((min(math.prod(shape), 10_007),), low, high), shape)


def conv(**options):
    return lambda x, w: sw.nn.conv2d(x, w, **options)


def einsum(subscripts):
    return lambda a, b: sw.einsum(subscripts, a, b)


def attention(keys, width):
    return sw.nn.attention, [(1, 1, 2, width), (1, 1, keys, width), (1, 1, keys, width)]


# The rows of the table draw these small, or seldom draw them.
SHAPED = {
    "conv of an image": (conv(padding=1), [(1, 16, 768, 768), (16, 16, 3, 3)]),
    "conv of a batch": (conv(stride=2), [(512, 8, 56, 56), (8, 8, 3, 3)]),
    "conv of groups": (conv(groups=32, dilation=3), [(1, 32, 600, 600), (32, 1, 3, 3)]),
    "conv of channels": (conv(), [(1, 1024, 4, 4), (1024, 1024, 3, 3)]),
    "einsum of a transpose": (einsum("ij,ji->"), [(3300, 3300)] * 2),
    "einsum of crossed sums": (einsum("aij,jib->ab"), [(4, 1500, 1500), (1500, 1500, 4)]),
    "einsum to a transpose": (einsum("bik,bkj->ijb"), [(4, 1700, 2), (4, 2, 1700)]),
    "matmul": (sw.matmul, [(3300, 16), (16, 3300)]),
    "attention to many keys": attention(10 * MIB, 1),
    "attention of wide heads": attention(2, 1 << 16),
    "layer_norm": (sw.nn.layer_norm, [(2, ELEMENTS), (ELEMENTS,), (ELEMENTS,)]),
    "rms_norm": (sw.nn.rms_norm, [(2, ELEMENTS), (ELEMENTS,)]),
    "softmax of columns": (lambda x: sw.nn.softmax(x.T), [(10 * MIB, 2)]),
    "max_pool2d": (lambda x: sw.nn.max_pool2d(x, 3, 2), [(1, 4, 1024, 1024)]),
    "top_k of half": (lambda x: sw.top_k(x, ELEMENTS // 2), [(ELEMENTS,)]),
}


def status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))


def gradient_of(function, tensors):
    floats = [i for i, x in enumerate(tensors) if x.dtype in FLOATS]

    def loss(wanted, arguments):
        given = dict(enumerate(arguments)) | dict(zip(floats, wanted, strict=True))
        results = function(*given.values())
        results = results if isinstance(results, (list, tuple)) else [results]
        return sum((sw.sum(y * y) for y in results if y.dtype in FLOATS), sw.zeros(()))

    return lambda *arguments: sw.grad(loss)([arguments[i] for i in floats], arguments)


def excess_of(name, is_gradient, round_):
    """The bytes that the case takes beyond its plan and its slack."""
    row = BY_NAME.get(name) if name not in SHAPED else None
    dtype = row.dtypes[-1] if row and sw.float32 not in row.dtypes else sw.float32
    draw = LargeDraw(name, round_, dtype=dtype)
    if row:
        case = row.case(draw)
        function, arrays = case.ours, case.arrays
    else:
        function, arrays = SHAPED[name][0], [draw.array(shape) for shape in SHAPED[name][1]]
    mesh = sw.Mesh({"x": 1})
    tensors = [sw.shard(array, mesh, ()) for array in arrays]
    sw.sync(tensors)
    program = sw.jit(gradient_of(function, tensors) if is_gradient else function).compile(*tensors)
    planned = program.plan.peak_bytes - sum(x.nbytes for x in tensors)
    if name == "nn.experts":  # oneDNN generates the code of its products once, at the first
        sw.sync(sw.ones((256, 256)) @ sw.ones((256, 256)))
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    sw.sync(program(*tensors))
    has_products = any(word in name for word in ("conv", "einsum", "mul", "dot", "attention"))
    return status("VmHWM") - before - planned - (SLACK_WITH_ONEDNN if has_products else SLACK)


def main(names):
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name in names:
            has_gradient = name in SHAPED or BY_NAME[name].gradient
            for is_gradient in (False, True)[: 1 + has_gradient]:
                for round_ in range(1 if name in SHAPED else ROUNDS):
                    if (excess := pool.apply(excess_of, (name, is_gradient, round_))) > 0:
                        print(f"{name}, {is_gradient=}, {round_=}: {excess / MIB:.0f} MiB over")


if __name__ == "__main__":
    main(sys.argv[1:])
