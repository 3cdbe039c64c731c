"""Every row of op_table, through the harness."""

import itertools

import numpy as np
import pytest

import shardwise as sw
from harness import (
    FLOATS,
    ROUNDS,
    TOLERANCES,
    Case,
    Draw,
    boxes,
    bytes_exchanged,
    check_gradients,
    check_second_gradients,
    check_values,
    widened,
)
from op_table import BY_NAME, ROWS
from shardwise import _array_api

ELEMENTWISE = [row for row in ROWS if row.elementwise]

# These take or give no tensor, always raise, or are random. Each has its own tests.
WITHOUT_A_ROW = {
    *("can_cast", "finfo", "iinfo", "isdtype", "result_type", "__array_namespace_info__"),
    *("nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
    "nn.dropout",
}


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=[row.name for row in rows])


def rounds(row):
    """Elementwise ops share one splitting rule, so each needs fewer layouts."""
    return range(ROUNDS * (2 if row.elementwise else 8))


def arity(row):
    return len(row.draw(Draw(dtype=row.dtypes[-1]))[0])


def test_every_public_op_has_a_row():
    names = {name for name in _array_api.__all__ if callable(getattr(sw, name))}
    names |= {f"nn.{name}" for name in sw.nn.__all__}
    assert names - WITHOUT_A_ROW == BY_NAME.keys()


@each(ROWS)
def test_values(row):
    for number, dtype in itertools.product(rounds(row), row.dtypes):
        draw = Draw("values", row.name, dtype.name, number, dtype=dtype)
        check_values(row.case(draw), draw)


@each([row for row in ROWS if row.gradient])
def test_gradients(row):
    for number, dtype in itertools.product(rounds(row), FLOATS):
        draw = Draw("gradients", row.name, dtype.name, number, dtype=dtype)
        check_gradients(row.case(draw), draw)


# Products of many random factors leave the range of floats, and these three multiply the size.
NOT_LARGE = {"prod", "cumulative_prod", "meshgrid", "tile", "take_along_axis"}


@each([row for row in ROWS if not row.elementwise and row.name not in NOT_LARGE] + [BY_NAME["add"]])
def test_large_shapes(row):
    for number in range(4 * ROUNDS):
        dtype = sw.bfloat16 if number % 4 == 3 else sw.float32
        draw = Draw("large", row.name, number, dtype=dtype, large=True)
        case = row.case(draw)
        check_values(case, draw)
        if row.gradient:
            check_gradients(case, draw)


@pytest.mark.parametrize("dtype", [sw.float32, sw.float64], ids=str)
def test_the_harness_notices_small_faults(dtype):
    def off_by(error):
        return lambda x: sw.sin(x) + error * x

    draw = Draw("faults", dtype=dtype)
    case = Case(off_by(1e-3), np.sin, [draw.array((5, 7))], "a faulty sine", dtype)
    with pytest.raises(AssertionError):
        check_values(case, draw)
    if dtype == sw.float32:  # its gradient is compared with that of float64, so fault it alone
        case.ours = lambda x: off_by(1e-3 * (x.dtype == dtype))(x)
    with pytest.raises(AssertionError):
        check_gradients(case, draw)


@each(ELEMENTWISE)
def test_aligned_elementwise_work_stays_where_it_is(row):
    for number in range(2 * ROUNDS):
        draw = Draw("aligned", row.name, number, dtype=row.dtypes[-2])
        mesh, shape = draw.mesh(), draw.shape(1, least=1)
        spec = draw.spec(mesh, shape)
        operands = [sw.shard(draw.array(shape), mesh, spec) for _ in range(arity(row))]
        result, moved = bytes_exchanged(row.function, *operands)
        assert (boxes(result), moved) == (boxes(operands[0]), 0)
        assert result.annotation is None


def special_values(dtype):
    if dtype == sw.bool:
        return np.array([False, True])
    if dtype not in FLOATS:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 7, -1, -2, -7, info.min, info.min + 1, info.max - 1, info.max]
        return np.array([value for value in values if value >= info.min], dtype)
    sizes = [0, sw.finfo(dtype).smallest_normal, 1e-3, 0.5, 1, 1.5, 2, 3, 30, 200, 1e4, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan]).astype(dtype)


# The references of these lose their precision, or give NaN, far from zero.
NAIVE = {"nn.gelu", "nn.silu"}


@each([row for row in ELEMENTWISE if row.name not in NAIVE])
def test_special_values(row):
    for dtype in row.dtypes:
        if row.real and dtype not in FLOATS:
            continue
        arrays = [grid.ravel() for grid in np.meshgrid(*[special_values(dtype)] * arity(row))]
        if row.name == "pow" and dtype not in FLOATS:  # NumPy refuses negative exponents
            arrays = [array[arrays[1] >= 0] for array in arrays]
        in_own_dtype = row.name in ("nextafter", "floor_divide", "remainder")
        with np.errstate(all="ignore"):
            expected = row.reference(*(arrays if in_own_dtype else map(widened, arrays)))
            actual = row.function(*arrays).numpy()
            expected = widened(expected.astype(actual.dtype))
        if actual.dtype not in FLOATS or row.name == "nextafter":
            np.testing.assert_array_equal(widened(actual), expected, err_msg=dtype.name)
        else:
            tiny = sw.finfo(dtype).smallest_normal
            np.testing.assert_allclose(
                widened(actual), expected, TOLERANCES[dtype], tiny, err_msg=dtype.name
            )


@each([row for row in ROWS if row.gradient])
def test_second_gradients(row):
    for number in rounds(row):
        draw = Draw("second gradients", row.name, number, dtype=sw.float64)
        check_second_gradients(row.case(draw), draw)
