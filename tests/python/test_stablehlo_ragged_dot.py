"""JAX's ragged_dot, in each form that JAX writes it in."""

import numpy as np
import pytest

import shardwise as sw
from stablehlo_support import assert_same, jax, scattered

lax, jnp = jax.lax, jax.numpy
FORMS = ["for a CPU", "composite", "chlo"]


def imported(form, f, *arrays):
    if form == "composite":
        return sw.from_stablehlo(jax.export.export(jax.jit(f), platforms=["cuda"])(*arrays))
    platforms = ("cuda" if form == "chlo" else "cpu",)
    return sw.from_stablehlo(
        jax.jit(f).trace(*arrays).lower(lowering_platforms=platforms).as_text()
    )


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def with_gradients(x, w, sizes):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return y, *pull_back(jnp.cos(y))


@pytest.mark.parametrize("form", FORMS)
def test_any_sizes_on_any_layout(form):
    x, w, rng = normal(23, 5), normal(4, 5, 7), np.random.default_rng(0)
    function = imported(form, with_gradients, x, w, np.zeros(4, np.int32))
    for sizes in np.int32([[5, 6, 8, 4], [0, 9, 0, 3], [0, 0, 0, 0], [0, 0, 23, 0]]):
        x = np.where(np.arange(23)[:, None] < sizes.sum(), normal(23, 5), np.float32("nan"))
        expected = with_gradients(x, w, sizes)
        assert_same(function(x, w, sizes), expected)
        assert_same(function(*(scattered(array, rng) for array in (x, w, sizes))), expected)


@pytest.mark.parametrize(
    "form, dtype", [*((form, jnp.bfloat16) for form in FORMS), ("for a CPU", np.float32)]
)
def test_it_costs_the_chosen_experts_and_moves_no_weights(form, dtype):
    shapes = ((4096, 512), dtype), ((32, 512, 2048), dtype), ((32,), np.int32)
    function = imported(form, with_gradients, *(jax.ShapeDtypeStruct(*each) for each in shapes))
    mesh, specs = sw.Mesh({"x": 4}), [("x", None), ("x", None, None), ()]
    given = [sw.placeholder(*each, mesh, spec) for each, spec in zip(shapes, specs, strict=True)]
    plan = sw.jit(function).compile(*given).plan
    assert plan.flops == pytest.approx(3 * 2 * 4096 * 512 * 2048, rel=0.05)
    assert plan.bytes_exchanged < given[1].nbytes
    assert plan.output_shardings[2] == given[1].annotation


@pytest.mark.parametrize("form", ["for a CPU", "chlo"])
def test_sixteen_bits_are_summed_in_float32(form):
    def f(x, w, sizes):
        numbers = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        wide = {"preferred_element_type": np.float32}
        return lax.ragged_dot(x, w, sizes, **wide), lax.ragged_dot_general(
            x, x, sizes, numbers, **wide
        )

    x, w = normal(40, 64, dtype=jnp.bfloat16), normal(3, 64, 5, dtype=jnp.bfloat16)
    sizes = np.int32([30, 1, 7])
    expected = f(x.astype(np.float32), w.astype(np.float32), sizes)
    assert_same(imported(form, f, x, w, sizes)(x, w, sizes), expected)


GENERAL = {  # the shapes of both sides and of the sizes, and the dimension numbers
    "turned": ((5, 9), (7, 3, 5), (3,), (([0], [2]), ([], [])), [1], [1]),
    "two sums": ((9, 2, 5), (3, 5, 2, 4), (3,), (([2, 1], [1, 2]), ([], [])), [0], [0]),
    "a batch": ((2, 9, 5), (3, 2, 5, 4), (2, 3), (([2], [2]), ([0], [1])), [1], [0]),
    "two kinds of rows": ((2, 9, 5), (3, 5, 4), (2, 3), (([2], [1]), ([], [])), [1], [0]),
    "the same sizes for all": ((2, 9, 5), (3, 5, 4), (3,), (([2], [1]), ([], [])), [1], [0]),
    "summed, and turned": ((5, 9), (9, 4), (3,), (([1], [0]), ([], [])), [1], []),
    "summed, in a batch": ((2, 5, 9), (2, 9, 4), (2, 3), (([2], [1]), ([0], [0])), [2], []),
}


@pytest.mark.parametrize("form", ["for a CPU", "chlo"])
@pytest.mark.parametrize("case", GENERAL)
def test_other_dimension_numbers(form, case):
    lhs, rhs, groups, *numbers = GENERAL[case]
    arrays = (
        normal(*lhs),
        normal(*rhs),
        np.random.default_rng(1).integers(4, size=groups, dtype=np.int32),
    )

    def f(x, w, sizes):
        return lax.ragged_dot_general(x, w, sizes, lax.RaggedDotDimensionNumbers(*numbers))

    assert_same(imported(form, f, *arrays)(*arrays), f(*arrays))


def test_grad_reaches_through_an_export():
    def loss(x, w, sizes):
        return jnp.sum(jnp.sin(lax.ragged_dot(x, w, sizes)))

    arrays = normal(23, 5), normal(4, 5, 7), np.int32([5, 0, 8, 4])
    function = imported("composite", loss, *arrays)
    found = sw.grad(lambda pair: function(*pair, arrays[2])[0])(list(map(sw.asarray, arrays[:2])))
    assert_same(found, jax.grad(loss, (0, 1))(*arrays))


def test_masks_that_may_overlap_stay_a_dense_product():
    def f(x, w, ends):
        rows = lax.broadcasted_iota(np.int32, (3, 9, 5), 1)
        starts = lax.concatenate([jnp.zeros(1, np.int32), ends[:-1]], 0)
        starts, ends = (lax.broadcast_in_dim(each, rows.shape, [0]) for each in (starts, ends))
        copies = lax.broadcast_in_dim(x, rows.shape, [1, 2])
        masked = lax.select((starts <= rows) & (rows < ends), copies, jnp.zeros_like(copies))
        return lax.dot_general(masked, w, (([2, 0], [1, 0]), ([], [])))

    arrays = normal(9, 5), normal(3, 5, 4), np.int32([7, 2, 9])
    assert_same(imported("for a CPU", f, *arrays)(*arrays), f(*arrays))


def test_integers_are_multiplied_densely_or_refused():
    arrays = (
        np.arange(18, dtype=np.int32).reshape(9, 2),
        np.ones((3, 2, 4), np.int32),
        np.int32([2, 0, 5]),
    )
    for form in "for a CPU", "composite":
        assert_same(imported(form, lax.ragged_dot, *arrays)(*arrays), lax.ragged_dot(*arrays))
    with pytest.raises(sw.FormatError, match="ragged_dot of integers"):
        imported("chlo", lax.ragged_dot, *arrays)
