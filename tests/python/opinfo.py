"""Runs PyTorch's OpInfo samples on the CPU and on the "mesh" device, split unevenly.

Importing OpInfo changes PyTorch's global state, so the tests run this in a process of its own.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import shardwise as sw
import shardwise.torch as swt

aten = torch.ops.aten

MESHES = [sw.Mesh({"x": 3}), sw.Mesh({"x": 3}), sw.Mesh({"x": 2, "y": 2})]
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

INFOS = defaultdict(list)
for _info in op_db:
    INFOS[_info.name].append(_info)


@dataclass
class Call:
    function: Callable
    args: tuple
    kwargs: dict = field(default_factory=dict)

    def run(self):
        return self.function(*self.args, **self.kwargs)

    def map(self, change):
        return Call(self.function, *tree_map(change, (self.args, self.kwargs)))

    def copy(self):
        """With tensors of its own, since a call may write to them."""
        return self.map(lambda x: _copy(x) if isinstance(x, torch.Tensor) else x)

    def tensors(self):
        return [x for x in tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype)[6:]}{list(x.shape)}"

        return str(tree_map_only(torch.Tensor, brief, (self.args, self.kwargs)))


def _copy(x):
    return x.detach().clone().requires_grad_(x.requires_grad)


def samples(info, dtype, requires_grad=False):
    """As calls of the public function."""
    if not info.supports_dtype(dtype, "cpu"):
        return []
    if info.variant_test_name == "partial_views":  # they read storage that `to` does not move
        return []
    found = info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
    return [Call(info.op, (sample.input, *sample.args), sample.kwargs) for sample in found]


def with_gradients(function):
    """Also returns the gradients of a weighted sum of what `function` returns."""

    def both(*args, **kwargs):
        inputs = [x for x in Call(function, args, kwargs).tensors() if x.requires_grad]
        result = function(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if getattr(x, "requires_grad", False)]
        if not outputs or not inputs:
            return result
        weights = [torch.arange(x.numel()).cos().view(x.shape).to(x) for x in outputs]
        return result, torch.autograd.grad(outputs, inputs, weights, allow_unused=True)

    return both


class Recorder(TorchDispatchMode):
    """Lists the ATen calls that are made while it is on."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = Call(op, args, kwargs or {})
        self.calls.append(call.map(lambda x: x.detach().clone() if torch.is_tensor(x) else x))
        return call.run()


def uneven_spec(shape, mesh, rng):
    """Cuts random dimensions at random places, so that some shards are empty."""
    spec = [None] * len(shape)
    dims = rng.sample(range(len(shape)), len(shape))
    for dim, (axis, parts) in zip(dims, mesh.shape.items(), strict=False):
        cuts = [0, *sorted(rng.randint(0, shape[dim]) for _ in range(parts - 1)), shape[dim]]
        spec[dim] = sw.Split(axis, sizes=[end - start for start, end in itertools.pairwise(cuts)])
    return tuple(spec)


def on_mesh(call, rng):
    mesh = rng.choice(MESHES)

    def moved(x):
        if isinstance(x, torch.Tensor):
            there = x.detach().to("mesh")
            swt.mark_sharding(there, mesh, uneven_spec(x.shape, mesh, rng))
            return there.requires_grad_(x.requires_grad)
        return "mesh" if isinstance(x, (str, torch.device)) and str(x) == "cpu" else x

    return call.map(moved)


def assert_alike(actual, expected):
    """Shapes and dtypes."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


def assert_agree(actual, expected, elementwise=False):
    """Also values. Sums may cancel, so their error is relative to the largest of them."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or (ours != ours and theirs != theirs), f"{ours} != {theirs}"
            continue
        tolerance, scale = TOLERANCES.get(theirs.dtype, 0), 1
        if tolerance and theirs.numel() and not elementwise:
            scale = max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
        torch.testing.assert_close(
            ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True
        )


def run_on_mesh(call, rng):
    """What the call returns, and its tensors afterwards, back on the CPU."""
    there = on_mesh(call, rng)
    result = there.run()
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), (result, there.tensors()))


def failure_of(call, check, *arguments):
    """What `check` raises, in one line, or None."""
    try:
        check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())} On {call}"
    return None


@dataclass
class Outcome:
    agreed: int = 0
    failures: list = field(default_factory=list)

    def add(self, failure):
        if failure is None:
            self.agreed += 1
        else:
            self.failures.append(failure)

    @property
    def calls(self):
        return self.agreed + len(self.failures)

    @property
    def passes(self):
        return self.agreed > 0 and not self.failures
