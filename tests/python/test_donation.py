"""Results that take their arguments' memory: by name in jit, and unasked outside it."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS
from probes import COLUMNS, ROWS, close, cost_of, same, uploaded

SIDE = 48  # a square of these is large enough for memory to be reused unasked
SEEDS = range(25 * ROUNDS)


def growth_of(action):
    """How far the fullest device's memory rises while `action` runs, and what that returns."""
    sw.sync()
    sw.reset_metrics()
    before = sw.metrics()["live_bytes"]
    result = action()
    sw.sync(result)
    return sw.metrics()["peak_bytes"] - before, result


def test_a_result_takes_its_donor_s_memory(trio, normal):
    array, step = normal(100, 30), sw.jit(lambda w: w * 2, donate=0)
    old = uploaded(array, trio, ROWS)
    growth, new = growth_of(lambda: step(old))
    assert (growth, old.state, new.annotation) == (0, "donated", old.annotation)
    same(new, array * 2)


@pytest.mark.parametrize(
    "use",
    [sw.Tensor.numpy, sw.Tensor.shards, sw.sync, sw.exp, sw.jit(sw.exp), sw.jit(sw.exp).compile,
     sw.grad(sw.sum), lambda x: sw.shard(x, sw.Mesh({"x": 2}), ()), lambda x: sw.ones(3).copy_(x),
     lambda x: sw.jit(lambda: x)()],
)  # fmt: skip
def test_a_donated_tensor_says_so(use):
    x = sw.ones(3)
    sw.jit(sw.negative, donate=0)(x)
    assert "donated" in repr(x)
    with pytest.raises(sw.StateError, match="donated"):
        use(x)
    sw.sync()
    same(x.copy_(np.zeros(3, np.float32)), np.zeros(3, np.float32))


def test_copy_revives_a_donor_that_has_a_mesh_but_no_annotation(trio, normal):
    array = normal(7, 3)
    x = uploaded(array, trio, ROWS) + 1
    sw.jit(sw.exp, donate=0)(x)
    assert (x.state, x.annotation) == ("donated", None)
    same(x.copy_(array), array)


def test_a_donated_argument_is_named():
    params, step = {"w": sw.ones(3)}, sw.jit(lambda params: params["w"] + 1, donate=0)
    step(params)
    with pytest.raises(sw.StateError, match=r"params\['w'\].*donated"):
        step(params)


def test_results_take_layouts_and_annotations_in_order(pair, normal):
    a, b = normal(6, 4), normal(6, 4)
    first, second = sw.jit(lambda a, b: (b, a), donate=(0, 1))(
        uploaded(a, pair, ROWS), uploaded(b, pair, COLUMNS)
    )
    assert (first.annotation.spec, second.annotation.spec) == (ROWS, COLUMNS)
    assert (first.sharding, second.sharding) == (first.annotation, second.annotation)
    same(first, b)
    same(second, a)


def test_a_result_keeps_its_annotation_if_the_donor_has_none(pair, normal):
    array = normal(6, 4)
    x = sw.clear_sharding(uploaded(array, pair, ROWS))
    result = sw.jit(lambda x: sw.shard(x + 1, pair, COLUMNS), donate=0)(x)
    assert result.sharding.spec == result.annotation.spec == COLUMNS
    same(result, array + 1)


def test_rotating_buffers_moves_nothing(pair, normal):
    old, now = normal(SIDE, SIDE), normal(SIDE, SIDE)
    step = sw.jit(lambda old, now: (now, 2 * now - old), donate=(0, 1))
    inputs = uploaded(old, pair, ROWS), uploaded(now, pair, ROWS)
    growth, (first, second) = growth_of(lambda: step(*inputs))
    assert (growth, inputs[0].state, inputs[1].state) == (0, "donated", "donated")
    same(first, now)
    close(second, 2 * now - old)


@pytest.mark.parametrize(
    "f",
    [lambda x, y: (x,), lambda x, y: (y + 1,), lambda x, y: (x + 1, x), lambda x, y: (y, x * y)],
)
@pytest.mark.parametrize(
    "make", [uploaded, sw.shard, lambda *a: -sw.shard(-a[0], *a[1:]), lambda a, *_: sw.asarray(a)]
)
def test_a_donor_may_be_virtual_pending_unread_or_returned(f, make, pair, normal):
    a, b = normal(5, 3), normal(5, 3)
    x, y = make(a, pair, ROWS), uploaded(b, pair, COLUMNS)
    for result, expected in zip(sw.jit(f, donate=0)(x, y), f(a, b), strict=True):
        same(result, expected)
    assert x.state == "donated"
    same(y, b)


HOLDERS = {
    "copy": lambda x: copy.copy(x).numpy,
    "equal layout": lambda x: sw.shard(x, x.sharding).numpy,
    "pending op": lambda x: (x * 1).numpy,
    "pending view": lambda x: x.T.T.numpy,
    "export": lambda x: np.from_dlpack(x).copy,
    "capture": lambda x: (f := sw.jit(lambda: x * 1), f(), lambda: f().numpy())[-1],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_is_held_elsewhere_is_copied_with_no_second_compile(holder, pair, normal):
    array, step = normal(6, 4), sw.jit(lambda x: x + 1, donate=0)
    step(uploaded(array, pair, ROWS))
    x = uploaded(array, pair, ROWS)
    read = HOLDERS[holder](x)
    assert cost_of(lambda: step(x))["compiles"] == 0
    assert x.state == "donated"
    np.testing.assert_array_equal(read(), array)


def test_a_donor_that_no_result_can_use_is_named_and_kept(pair, trio, normal):
    step = sw.jit(lambda p, x: x + 1, donate=0)
    for unfit in (sw.ones(5), sw.ones(4, dtype=sw.int32), uploaded(normal(4), trio, ())):
        with pytest.warns(UserWarning, match=r"donated argument `p\['k'\]`"):
            step({"k": unfit}, uploaded(normal(4), pair, ()))
        assert unfit.numpy().shape == unfit.shape


def test_a_warning_that_is_an_error_loses_nothing():
    a, b = sw.ones(3), sw.ones(4)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        sw.jit(lambda a, b: a + 1, donate=(0, 1))(a, b)
    assert (a.state, b.state) == ("pending", "pending")


def test_donors_go_by_position_or_name_however_they_are_passed():
    for donate in (1, "b", [1, "b"]):
        a, b = sw.ones(3), sw.ones(3)
        sw.jit(lambda a, b: a + b, donate=donate)(a, b=b)
        assert (a.state, b.state) == ("ready", "donated")


@pytest.mark.parametrize("donate", [2, -1, "c", (0.5,), True, None])
def test_a_bad_donate_is_refused(donate):
    with pytest.raises((sw.ShapeError, sw.DTypeError), match="donate"):
        sw.jit(lambda a, b: a + b, donate=donate)(sw.ones(3), sw.ones(3))


def test_donation_is_ignored_inside_a_transform():
    square, x = sw.jit(lambda x: x * x, donate=0), sw.full((), 3.0)
    assert sw.grad(lambda x: square(x) + x)(x).item() == 7
    assert sw.jit(lambda x: square(x) + x)(x).item() == 12
    assert x.item() == 3


def test_a_launch_that_is_too_large_loses_nothing(pair, normal):
    array = normal(SIDE, SIDE)

    def f(x):
        return x + 1, sw.broadcast_to(x, (2**36, SIDE, SIDE)) * 2

    x = uploaded(array, pair, ROWS)
    with pytest.raises(sw.MemoryLimitError):
        sw.jit(f, donate=0)(x)
    same(x, array)
    x, huge = f(x)
    with pytest.raises(sw.MemoryLimitError):
        sw.sync(x, huge)
    del huge
    same(x, array + 1)


def test_a_failure_follows_the_value_and_not_the_memory():
    bad = sw.ones(3)[sw.asarray([0, 9, 0])]
    sw.jit(lambda x: x + 0)(bad)
    fresh, spoiled = sw.jit(lambda a, b: (b * 2, a + 1), donate=(0, 1))(bad, sw.ones(3))
    same(fresh, np.full(3, 2, np.float32))
    with pytest.raises(IndexError):
        spoiled.numpy()


# Each gives a square from two, in NumPy as in Shardwise. Values stay small whole numbers.
FORMULAS = [
    lambda a, b: a,
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a + 1,
    lambda a, b: (a + b) % 7,
    lambda a, b: (a - b.T) % 5,
    lambda a, b: (a[:, ::-1] * b) % 11,
    lambda a, b: (a @ b) % 13,
    lambda a, b: (a + a.sum(axis=0)) % 9,
    lambda a, b: (a + b[:1]) % 6,
    lambda a, b: a.reshape(-1)[::-1].reshape(a.shape),
]


class Pool:
    """Tensors on a random mesh, each beside the array that it must equal."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.mesh = sw.Mesh({"x": int(self.rng.choice([1, 2, 5]))})
        self.entries = [self.fresh() for _ in range(4)]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def fresh(self):
        array = self.rng.integers(9, size=(SIDE, SIDE)).astype(np.float32)
        spec = self.pick([ROWS, ROWS, COLUMNS, (), None])
        tensor = sw.asarray(array) if spec is None else sw.shard(array, self.mesh, spec)
        if self.rng.random() < 0.7:
            sw.sync(tensor)
        return tensor, array

    def function(self, arity):
        steps = [
            (self.pick(FORMULAS), *self.rng.integers(arity + i, size=2))
            for i in range(self.rng.integers(1, 6))
        ]
        returned = self.rng.integers(arity + len(steps), size=self.rng.integers(1, 5))

        def f(*arguments):
            values = list(arguments)
            for formula, i, j in steps:
                values.append(formula(values[i], values[j]))
            return [values[i] for i in returned]

        return f

    def apply(self, wrap):
        chosen = [self.pick(self.entries) for _ in range(self.rng.integers(1, 4))]
        f, (tensors, arrays) = self.function(len(chosen)), zip(*chosen, strict=True)
        self.entries += zip(wrap(f, tensors)(*tensors), f(*arrays), strict=True)
        self.entries = [entry for entry in self.entries if entry[0].state != "donated"]
        while len(self.entries) > 4:
            del self.entries[self.rng.integers(len(self.entries) - 1)]

    def check(self):
        for tensor, array in self.entries:
            same(tensor, array)
            assert tensor.annotation in (None, tensor.sharding)


@pytest.mark.filterwarnings("ignore:jit. no result can use")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_with_donors_agree_with_numpy(seed):
    pool = Pool(seed)

    def donating(f, tensors):
        step = sw.jit(f, donate=[i for i in range(len(tensors)) if pool.rng.random() < 0.7])
        return step.compile(*tensors) if pool.rng.random() < 0.3 else step

    for _ in range(10):
        pool.apply(donating if pool.rng.random() < 0.8 else lambda f, _: f)
        if pool.rng.random() < 0.3:
            pool.check()
            pool.entries.append(pool.fresh())
    pool.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_random_lazy_steps_agree_with_numpy(seed):
    pool = Pool(seed)
    for _ in range(14):
        pool.apply(lambda f, _: f)
        if pool.rng.random() < 0.6:
            sw.sync([tensor for tensor, _ in pool.entries if pool.rng.random() < 0.7])
    pool.check()


def test_a_lazy_loop_updates_in_place(pair, normal):
    array = normal(SIDE, SIDE)
    x = uploaded(array, pair, ROWS)
    for _ in range(3):
        x = x + 1
        sw.reset_metrics()
        before = sw.metrics()["live_bytes"]
        sw.sync(x)
        assert sw.metrics()["peak_bytes"] == before
    close(x, array + 3)


def test_a_lazy_training_loop_settles_and_holds_one_generation(pair, normal):
    optimizer, x = sw.optim.AdamW(0.01), normal(2, 256)
    params = [uploaded(normal(256, 256) / 16, pair, spec) for spec in (COLUMNS, ROWS) * 3]
    state = optimizer.init(params)

    def loss(params):
        h = x
        for w in params:
            h = sw.tanh(h @ w)
        return sw.mean(h * h)

    for step in range(4):
        params, state = optimizer.update(params, sw.grad(loss)(params), state)
        sw.reset_metrics()
        before = sw.metrics()["live_bytes"]
        sw.sync(params, state)
        if step >= 2:
            assert sw.metrics()["compiles"] == sw.metrics()["allocations"] == 0
            assert sw.metrics()["peak_bytes"] - before < 2 * params[0].nbytes


def test_reuse_changes_no_layout(pair, normal):
    array = normal(SIDE, SIDE)
    x = uploaded(array, pair, ROWS).T * 2 + 1
    assert cost_of(lambda: x)["bytes_exchanged"] == 0
    assert x.sharding.spec == COLUMNS
    close(x, array.T * 2 + 1)


def test_a_read_under_grad_overwrites_nothing_that_the_gradient_needs(pair, normal):
    scale = normal(SIDE, SIDE)

    def loss(w):
        total = sw.sum(product := w * uploaded(scale, pair, ROWS))
        sw.sync(product)
        return total

    same(sw.grad(loss)(uploaded(normal(SIDE, SIDE), pair, ROWS)), scale)


def test_threads_that_share_a_pending_update_apply_it_once(pair):
    with ThreadPoolExecutor(4) as threads:
        for start in range(40):
            shared = uploaded(np.full((256, 256), start, np.float32), pair, ROWS) + 1
            views = [shared * (i + 1) for i in range(4)]
            for i, array in enumerate(threads.map(sw.Tensor.numpy, views)):
                assert (array == (start + 1) * (i + 1)).all()


@pytest.mark.parametrize("depth", [40, 256, 700])
@pytest.mark.parametrize("spec", [(), ("x", None), (None, "x")])
def test_a_product_that_adds_to_a_sum_in_place_rounds_as_a_separate_addition(depth, spec, tmp_path):
    rng, mesh = np.random.default_rng(depth), sw.Mesh({"x": 3})
    total, x, y = (
        rng.standard_normal(s, np.float32) for s in [(400, 500), (depth, 400), (depth, 500)]
    )
    expected = total + sw.jit(lambda x, y: sw.shard(x.T @ y, mesh, spec))(x, y).numpy()
    add = sw.jit(lambda total, x, y: total + sw.shard(x.T @ y, mesh, spec), donate=0)
    with sw.profile(tmp_path / "trace.json"):
        actual = add(sw.shard(total, mesh, spec), x, y).numpy()
    np.testing.assert_array_equal(actual, expected)
    assert ("fused add" in (tmp_path / "trace.json").read_text()) == (depth > 256)


def test_a_product_of_the_sum_itself_reads_it_before_it_is_overwritten():
    x = np.random.default_rng(0).standard_normal((200, 200), np.float32)
    actual = sw.jit(lambda x: x + x @ x.T, donate=0)(sw.asarray(x) + 0).numpy()
    np.testing.assert_allclose(actual, x + x @ x.T, atol=1e-3)
