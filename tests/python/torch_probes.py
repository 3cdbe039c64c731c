"""Ways to put PyTorch tensors on the mesh, and to compare them with the CPU's."""

import pytest

import shardwise as sw

torch = pytest.importorskip("torch")
swt = pytest.importorskip("shardwise.torch")


def marked(tensor, mesh, spec):
    return swt.mark_sharding(tensor.detach().to("mesh"), mesh, spec)


def by_rows(tensor, mesh):
    return marked(tensor, mesh, ("x", *[None] * (tensor.ndim - 1)) if tensor.ndim else ())


def shard_shapes(tensor):
    return [shard.data.shape for shard in swt.unwrap(tensor).shards()]


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def plan_of(function, *tensors):
    """Of a function from PyTorch tensors to a tree of them."""

    def staged(*values):
        return sw.tree_map(swt.unwrap, function(*map(swt.wrap, values)))

    return sw.jit(staged).compile(*map(swt.unwrap, tensors)).plan


def with_gradients(function, *tensors):
    """The result, and the gradients of its squares by the tensors that are floats."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    result = function(*inputs)
    result.square().sum().backward()
    return [result.detach(), *(x.grad for x in inputs if x.grad is not None)]
