import collections
import gc
import types
import warnings
import weakref

import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, close, cost_of, same, shard_shapes, uploaded


def counting(f):
    """The jitted function, and a list that grows with each trace."""
    traces = []

    def traced(*args, **kwargs):
        traces.append(None)
        return f(*args, **kwargs)

    return sw.jit(traced), traces


def test_trees_go_in_and_out(pair, normal):
    @sw.jit
    def f(p, *, shift):
        return {"y": [p["w"] @ p["x"][0] + shift, None], "label": "text", "count": 3}

    w, x = normal(5, 4), normal(4, 2)
    result = f({"w": sw.shard(w, pair, ROWS), "x": (x,)}, shift=0.5)
    assert (result["y"][0].state, result["y"][1:], result["label"]) == ("ready", [None], "text")
    close(result["y"][0], w @ x + 0.5)


def test_what_causes_a_trace(pair):
    f, traces = counting(lambda x, scale=1.0, flag=None: x * scale)
    x = np.ones(4, np.float32)
    calls = [
        ((x, 1.5), True),
        ((x * 2, 2.5), False),
        ((sw.asarray(x) + 1, 2.5), False),
        ((x, np.float32(2)), True),
        ((x, np.float32(3)), False),
        ((x, 1), True),
        ((x, True), True),
        ((x, 1), False),
        ((x, 1, "a"), True),
        ((x[:2], 1), True),
        ((x.astype(float), 1), True),
        ((sw.shard(x, pair, ("x",)), 1), True),
        ((uploaded(x, pair, ("x",)), 1), False),
        ((sw.shard(x, pair, ()), 1), True),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for args, is_new in calls:
            traces.clear()
            close(f(*args), np.asarray(args[0]) * args[1])
            assert bool(traces) == is_new, args


def test_a_call_never_takes_the_trace_of_a_tree_with_the_same_tensors():
    x, y = sw.asarray(np.float32(2)), sw.asarray(np.float32(3))
    trees = [(x, y), [x, y], (x, y, None), (None, x, y), ((x,), y), (x, (y,)), (x, (), y)]
    trees += [{"a": x, "b": y}, {"a": x, "c": y}, {0: x, 1: y}, {"0": x, "1": y}, (x, y, 1)]
    trees += [{"a": x, "b": y, "c": None}, collections.OrderedDict(a=x, b=y), (x, y, {})]
    f, traces = counting(lambda tree: sw.tree_map(lambda leaf: leaf * 2, tree))

    def described(tree):
        return repr(sw.tree_map(float, tree))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for tree in trees * 2:
            assert described(f(tree)) == described(sw.tree_map(lambda leaf: leaf * 2, tree))
    assert len(traces) == len(trees)


def test_the_order_of_keys_changes_neither_values_nor_the_program():
    f, a, b = sw.jit(lambda p: p["a"] - p["b"]), np.float32([5, 6, 7]), np.float32([1, 1, 1])
    same(f({"a": a, "b": b}), a - b)
    assert cost_of(lambda: same(f({"b": b, "a": a}), a - b))["compiles"] == 0


@pytest.mark.parametrize("dtype", [sw.bfloat16, sw.float32, sw.float64, sw.int32], ids=str)
def test_a_float_argument_combines_as_it_does_without_jit(dtype):
    def f(x, rate):
        return x * (1 - rate)

    x = sw.asarray([1, 2, 3], dtype=dtype)
    same(sw.jit(f)(x, 0.1), f(x, 0.1).numpy())


def test_repeated_retracing_names_the_argument():
    f = sw.jit(lambda x, position: x + position)
    with pytest.warns(UserWarning, match="`position`") as caught:
        for position in range(12):
            assert f(np.int32(1), position).item() == position + 1
    assert [warning.filename for warning in caught] == [__file__]


def test_repeated_retracing_says_that_a_shape_changes():
    f = sw.jit(lambda count, batch: batch["x"])
    with pytest.warns(UserWarning, match="`batch` keeps changing. Shapes") as caught:
        for length in range(6):
            f.compile(1, {"x": sw.ones(length)})
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("ignore:jit.*again and again")
def test_the_last_256_traces_are_kept():
    f, traces = counting(lambda n: n)
    assert [f(n) for n in (*range(257), 1)] == [*range(257), 1]
    assert len(traces) == 257
    assert (f(0), len(traces)) == (0, 258)


@pytest.mark.parametrize("through", ["closure", "argument", "result"])
def test_a_cycle_through_a_jitted_function_is_freed(through):
    class Owner:
        pass

    def cycle():
        owner, captured = Owner(), sw.asarray(np.ones(1000))
        owner.f = sw.jit(lambda x, _: (x + captured, owner if through == "result" else None))
        owner.f(1.0, owner if through == "argument" else None)[0].numpy()
        return weakref.ref(owner), weakref.ref(owner.f)

    gc.collect()
    before = sw.metrics()["live_bytes"]
    references = cycle()
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert sw.metrics()["live_bytes"] <= before


def test_a_program_outlives_its_function():
    f = sw.jit(lambda x: x + 1, memory_limit="1MiB")
    program, reference = f.compile(sw.ones(2)), weakref.ref(f)
    del f
    gc.collect()
    assert (reference(), program(sw.ones(2)).tolist()) == (None, [2, 2])


def test_an_error_in_comparing_static_values_is_raised():
    class Factory:
        def __call__(self):
            return 0

        def __hash__(self):
            return 0

        def __eq__(self, other):
            raise LookupError

    f = sw.jit(len)
    assert f(collections.defaultdict(Factory())) == 0
    with pytest.raises(LookupError):
        f(collections.defaultdict(Factory()))


def test_a_closure_is_captured_when_it_is_traced(pair):
    ready, pending = uploaded(np.ones(4), pair, ("x",)), sw.asarray(np.ones(4)) * 10
    f = sw.jit(lambda x: x + ready + pending)
    f(np.zeros(4))
    ready += 1
    assert cost_of(lambda: same(f(np.ones(4)), np.full(4, 12.0)))["executions"] == 1


def test_results_may_be_arguments_constants_or_repeats(pair):
    x, closed = uploaded(np.arange(4), pair, ("x",)), sw.asarray([7])
    results = sw.jit(lambda x, unused: (x, closed, sw.ones(2), y := x + 1, y))(x, np.ones(999))
    results[0].copy_(0)
    results[3].copy_(0)
    assert [r.tolist() for r in results] == [[0] * 4, [7], [1, 1], [0] * 4, [1, 2, 3, 4]]
    assert (x.tolist(), results[0].annotation) == ([0, 1, 2, 3], x.annotation)
    assert sw.jit(lambda: None)() is None


@pytest.mark.parametrize("outer", [lambda f: f, sw.jit], ids=["alone", "inside jit"])
def test_updates_of_an_argument_stay_inside(outer):
    @sw.jit
    def bump(x):
        x += 1
        return x

    assert outer(lambda x: bump(x) * 10 + x)(sw.ones(())).item() == 21


def test_marks_inside_lay_out_the_results(pair, normal):
    array = normal(4, 6)
    y = sw.jit(lambda x: sw.shard(x * 2, pair, COLUMNS))(sw.shard(array, pair, ROWS))
    assert (y.annotation.spec, shard_shapes(y)) == (COLUMNS, [(4, 3)] * 2)
    same(y, array * 2)


def test_pending_arguments_are_launched_together(pair, normal):
    x = uploaded(normal(4, 6), pair, ROWS)
    assert cost_of(lambda: sw.jit(lambda a, b: a * b)(x + 1, x - 1))["executions"] == 2


def test_a_training_loop_settles_and_allocates_nothing(grid, normal):
    optimizer = sw.optim.AdamW(1e-2)

    def train(params, state, x, lr):
        loss, grads = sw.value_and_grad(lambda p: sw.mean((x @ p["w"] + p["b"]) ** 2))(params)
        return *optimizer.update(params, grads, state, lr=lr), loss

    step, traces = counting(train)
    params = {"w": sw.shard(normal(40, 50), grid, (None, "y")), "b": sw.shard(normal(50), grid, ())}
    state, batch, losses = optimizer.init(params), normal(9, 40), []
    for count in range(1, 6):
        sw.reset_metrics()
        params, state, loss = step(params, state, sw.shard(batch, grid, ROWS), 0.1 / count)
        losses.append(loss.item())
        sw.sync()
        assert count == 1 or (sw.metrics()["compiles"], sw.metrics()["executions"]) == (0, 1)
    assert (len(traces), sw.metrics()["allocations"]) == (1, 0)
    assert losses == sorted(losses, reverse=True)


def test_a_method_can_be_jitted():
    class Scaler:
        factor = 3

        @sw.jit()
        def scale(self, x):
            """Scales."""
            return x * self.factor

    assert (Scaler().scale(2.0).item(), Scaler.scale.__doc__) == (6, "Scales.")


@pytest.mark.parametrize("read", [bool, float, np.asarray, sw.sync, sw.Tensor.shards])
def test_a_traced_tensor_has_no_value(read):
    with pytest.raises(sw.StateError, match="traced by jit"):
        sw.jit(lambda x: read(x + 1))(sw.ones(()))
    assert sw.jit(lambda x: str(x))(sw.ones(2)) == "Tensor(shape=(2,), dtype=float32, state=traced)"


def test_a_tensor_that_escaped_says_so():
    leaked = []
    sw.jit(lambda x: leaked.append(x * 2))(sw.ones(2))
    uses = [sw.exp, sw.Tensor.numpy, sw.jit(sw.exp), sw.grad(sw.sum), sw.ones(2).copy_]
    for use in [*uses, lambda x: sw.jit(lambda: x)()]:
        with pytest.raises(sw.StateError, match="escaped"):
            use(leaked[0])
    sw.sync()


def test_one_function_has_one_list_of_devices(pair, trio):
    a, b = sw.shard(np.ones(4), pair, ()), sw.shard(np.ones(4), trio, ())
    with pytest.raises(sw.ShardingError, match="inside jit"):
        sw.jit(lambda a: sw.shard(a, trio, ()))(a)
    with pytest.raises(sw.ShardingError, match="shard"):
        sw.jit(lambda a, b: (-a, -b))(a, b)


def test_an_argument_that_is_neither_a_tree_nor_static():
    options = types.SimpleNamespace(size=3)
    with pytest.raises(sw.DTypeError, match="`options`"):
        sw.jit(lambda x, options: x)(1.0, options)
