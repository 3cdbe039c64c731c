"""Grouped products and exchanges with run-time counts, on a plugin."""

import numpy as np
import pytest

import shardwise as sw
from mixtures import assert_alike, dense, routings, with_gradients
from plugins import mesh_of
from probes import ROWS, close
from routed_rows import check_routings


def test_any_routing_to_experts_that_are_cut_unevenly():
    uneven = sw.Split("x", sizes=[1, 0, 4, 2])
    check_routings(mesh_of(x=4), "x", (uneven, None, None), 1501, 200)


def test_any_routing_within_copies_of_the_experts():
    check_routings(mesh_of(x=2, y=3), ("y", "x"), ("x", "y", None), 901, 200, sw.bfloat16, 0.03)


def test_any_routing_of_tokens_that_are_gathered():
    def narrow(matrix, rows):
        return sw.tanh(rows @ matrix)

    rng, mesh = np.random.default_rng(0), mesh_of(x=3)
    given = [rng.standard_normal(s, np.float32) / 4 for s in [(5, 64, 2), (403, 64), (403, 8)]]
    placed = [sw.shard(a, mesh, ("x", *[None] * (a.ndim - 1))) for a in given]
    step = with_gradients(sw.nn.experts, narrow)
    for chosen in routings(rng, (403,), 5, 8).values():
        split = sw.shard(chosen, mesh, ROWS)
        assert_alike(step(placed, split), with_gradients(dense, narrow)(given, chosen))
    assert "all_to_all" not in [each.kind for each in step.compile(placed, split).plan.collectives]


@pytest.mark.parametrize("split", ["copies", "parts", "depth", "columns"])
def test_a_device_with_several_stacks_or_none(split):
    rng, starts = np.random.default_rng(0), [0, 2, 2, 5]
    sizes = rng.integers(7, size=(3, 3, 3)) * (np.arange(3) < np.diff(starts)[:, None])
    ends = np.cumsum(sizes, -1)
    experts = np.array(starts[:3])[:, None] + (np.arange(20)[:, None] >= ends[:, :, None]).sum(-1)
    is_used = np.arange(20) < ends[..., -1:]
    meets = (experts[..., None] == np.arange(5)) & is_used[..., None]
    a, b, w = (rng.standard_normal(s, np.float32) for s in [(3, 3, 20, 3)] * 2 + [(5, 3, 3)])

    mesh, cuts = mesh_of(x=3), sw.Split("x", sizes=[2, 0, 1])
    copies, parts, depth, columns = (
        cuts if split == name else None for name in ["copies", "parts", "depth", "columns"]
    )
    deep, wide = (
        sw.shard(np.where(is_used[..., None], x, np.nan), mesh, (copies, parts, None, width))
        for x, width in [(a, depth), (b, columns)]
    )
    matrices, counts = sw.shard(w, mesh, (None, depth, columns)), sw.asarray(sizes)
    attrs = {"part_starts": starts, "dtype": sw.float32, "expected_rows": 9.0, "busiest_rows": 9.0}
    (product,) = sw._core.record("grouped_dot", [deep, matrices, counts], **attrs)
    (outer,) = sw._core.record("grouped_outer", [deep, wide, counts], **attrs)
    close(product, np.einsum("cpre,cprk,ekn->cprn", meets, a, w))
    close(outer, np.einsum("cpre,cprk,cprn->ekn", meets, a, b))


def test_a_lookup_in_a_large_split_table():
    rng, mesh = np.random.default_rng(0), mesh_of(x=3)
    table = rng.standard_normal((5000, 256), np.float32)
    lookup = sw.jit(lambda table, indices: table[indices])
    for indices in rng.integers(5000, size=2400), rng.integers(1500, size=2400):
        arguments = sw.shard(table, mesh, ROWS), sw.shard(indices, mesh, ("x",))
        close(lookup(*arguments), table[indices])
    assert "all_to_all" in [each.kind for each in lookup.compile(*arguments).plan.collectives]
