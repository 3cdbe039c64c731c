import numpy as np
import pytest

import shardwise as sw
from probes import ROWS, close, cost_of, same, uploaded


def test_looking_at_a_tensor_computes_nothing(pair, normal):
    y = sw.exp(sw.shard(normal(3, 4), pair, ROWS))
    cost = cost_of(lambda: (repr(y), y.shape, y.dtype, y.sharding, y.device, y.nbytes))
    assert cost["compiles"] == cost["uploads"] == 0
    assert repr(y) == "Tensor(shape=(3, 4), dtype=float32, state=pending)"


def test_a_read_keeps_what_is_still_needed_and_leaves_the_rest(pair, normal):
    array = normal(3, 4)
    on_the_way = sw.tanh(sw.shard(array, pair, ROWS))
    aside = on_the_way * 2
    close(sw.sum(on_the_way), np.tanh(array).sum())
    assert (on_the_way.state, aside.state) == ("ready", "pending")
    close(aside, 2 * np.tanh(array))


def live_bytes_added(action):
    sw.sync()
    before = sw.metrics()["live_bytes"]
    result = action()
    sw.sync([result[0]])
    return sw.metrics()["live_bytes"] - before, result


def test_only_what_something_refers_to_is_stored(normal):
    x = uploaded(normal(256, 256), sw.Mesh({"x": 1}), ())

    def with_a_later_user_of(make):
        shared = make(x)
        return sw.sum(shared), shared + 1

    assert live_bytes_added(lambda: [sw.sum(sw.exp(x) * 2)])[0] < 1024
    assert live_bytes_added(lambda: with_a_later_user_of(sw.exp))[0] >= x.nbytes
    added, (_, later) = live_bytes_added(lambda: with_a_later_user_of(lambda x: x.T))
    assert added < 1024
    same(later, x.numpy().T + 1)


def test_both_results_of_one_op_come_from_one_launch(normal):
    values, indices = sw.top_k(sw.asarray(normal(9)), 3)
    sw.sync(values)
    assert indices.state == "ready"


def test_sync_launches_once_per_list_of_devices(pair, trio, normal):
    a, b = uploaded(normal(4, 4), pair, ROWS), uploaded(normal(4, 4), trio, ROWS)
    cost = cost_of(lambda: {"a": [a + 1, a * 2, sw.asarray(1) + 1], "b": (b + 1, "text", None)})
    assert cost["executions"] == 2


def test_sync_with_no_arguments(pair, normal):
    marked, unmarked = sw.shard(normal(4, 4), pair, ROWS), sw.asarray(normal(40, 40))
    result = sw.ones(3) * 2
    sw.sync([])
    assert result.state == "pending"
    sw.sync(wait=False)
    assert (marked.state, result.state, unmarked.state) == ("ready", "ready", "pending")
    sw.sync(unmarked)
    assert unmarked.state == "ready"


def test_scalars_and_small_arrays_are_not_part_of_the_program(pair):
    x = uploaded(np.arange(4.0), pair, ("x",))
    sw.sync(x * 2 + 3 - np.ones(4))
    results = []
    for scale, shift in [(0, 0), (1, 1), (-2.5, 1e300)]:
        results.append(x * scale + shift - np.full(4, float(scale)))
        cost = cost_of(lambda: results[-1])
        assert (cost["compiles"], cost["uploads"]) == (0, 1)
        same(results[-1], np.arange(4.0) * scale + shift - scale)


def test_a_new_batch_needs_no_new_program_once_the_weights_have_settled(trio, normal):
    weights, shift = sw.asarray(normal(21, 21)), uploaded(normal(30, 21), trio, ROWS)
    costs = [cost_of(lambda: sw.asarray(normal(30, 21)) @ weights + shift) for _ in range(3)]
    assert [cost["compiles"] for cost in costs[1:]] == [0, 0]


def test_a_steady_lazy_step_neither_compiles_nor_allocates(pair, normal):
    w, x = sw.shard(normal(64, 64), pair, ROWS), sw.shard(normal(32, 64), pair, ())
    for step in range(6):
        sw.reset_metrics()
        w -= 0.01 * step * sw.grad(lambda w: sw.mean(sw.tanh(x @ w)))(w)
        sw.sync(w)
    cost = sw.metrics()
    assert (cost["compiles"], cost["allocations"], cost["executions"]) == (0, 0, 1)


def test_a_graph_that_nobody_reads_is_flushed_past_what_cannot_run(pair):
    too_large, x = sw.ones((2**24, 2**24)), sw.shard(np.ones(3, np.int32), pair, ("x",))
    sw.reset_metrics()
    for _ in range(80_001):
        x = -x
    assert sw.metrics()["executions"] >= 1
    assert x.tolist() == [-1] * 3
    assert too_large.state == "pending"


def test_a_long_chain_is_dropped_without_recursion():
    def abandon(x):
        for _ in range(200_000):
            x = -x
        raise LookupError

    with pytest.raises(LookupError):
        sw.grad(abandon)(sw.ones(()))
    assert cost_of(lambda: sw.ones(()) + 1)["executions"] == 1


def test_the_program_cache_is_bounded():
    def compiles(length):
        return cost_of(lambda: sw.zeros(length, dtype=sw.uint16))["compiles"]

    assert [compiles(1), compiles(1)] == [1, 0]
    for length in range(2, 1100):
        compiles(length)
    assert [compiles(1099), compiles(1)] == [0, 1]
