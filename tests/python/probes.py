"""Ways to put tensors on devices, and to see what happens there."""

import numpy as np

import shardwise as sw

ROWS, COLUMNS = ("x", None), (None, "x")
CLUSTER = sw.Hardware(
    flops=1e14, memory_bandwidth=2e12, devices_per_host=8, intra_host=2e11, inter_host=2e10
)


def uploaded(array, mesh, spec):
    tensor = sw.shard(array, mesh, spec)
    sw.sync(tensor)
    return tensor


def shard_shapes(tensor):
    return [shard.data.shape for shard in tensor.shards()]


def cost_of(action):
    """The metrics of calling `action` and computing what it returns."""
    sw.reset_metrics()
    sw.sync(action())
    return sw.metrics()


def plan_of(f, *arguments, **options):
    return sw.jit(f, **options).compile(*arguments).plan


def same(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


def close(tensor, expected):
    assert tensor.shape == np.shape(expected)
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=1e-4, atol=1e-5)
