"""What torch_xla, GSPMD and JAX's rarer features write."""

import numpy as np
import pytest

import shardwise as sw
from harness import bytes_exchanged
from stablehlo_support import GRID, assert_same, check, imported, jax, module

lax = jax.lax


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm), ids=lambda a: a.name)
def test_random_bits_are_xla_s(algorithm):
    def f(key):
        results = []
        for shape, dtype in [((), "u4"), ((3, 5), "u4"), ((3, 4, 2), "u1"), ((7,), "u8")]:
            key, bits = lax.rng_bit_generator(key, shape, dtype, algorithm)
            results.append(bits)
        return key, results

    with jax.enable_x64():
        check(f, np.uint64([0x123456789ABCDEF, 2**64 - 3]))


def test_random_bits_are_drawn_where_they_are_used():
    def f(x):
        return x * jax.random.bernoulli(jax.random.key(7, impl="rbg"), 0.5, x.shape)

    x = np.ones((50, 21), np.float32)
    function = imported(f, x)
    result, moved = bytes_exchanged(lambda x: function(x)[0], sw.shard(x, GRID, ("x", "y")))
    assert_same([result], f(x))
    assert moved == 0


def test_ops_and_attributes_that_change_no_value():
    body = """
      %a = stablehlo.custom_call @annotate_device_placement(%x) {has_side_effect = true,
        mhlo.frontend_attributes = {_xla_buffer_placement = "pinned_host"}} : (T) -> T
      %b = stablehlo.custom_call @LayoutConstraint(%a) : (T) -> T
      %c = stablehlo.custom_call @MoveToHost(%b) : (T) -> T
      %d = stablehlo.custom_call @MoveToDevice(%c) : (T) -> T
      sdy.sharding_group %d group_id=0 : T
      %e = sdy.propagation_barrier %d allowed_direction=BACKWARD : T
      %f = sdy.named_computation<"inner">(%e) (%y: T) {
        %z = stablehlo.add %y, %y {vendor.hint = #vendor.tile<[2, 2], "a>b">} : T
        sdy.return %z : T
      } : (T) -> T
      return %f : T
    """.replace(" T", " tensor<3xf32>").replace("(T)", "(tensor<3xf32>)")
    parameter = "%x: tensor<3xf32> {vendor.kind = #vendor.argument_type<input>}"
    text = module(parameter, "tensor<3xf32>", body, "attributes {vendor.mesh = #vendor<grid 1x2>}")
    assert sw.from_stablehlo(text)(sw.ones(3))[0].tolist() == [2, 2, 2]


GSPMD = """
    import os
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=6"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from jax import lax
    from jax.sharding import PartitionSpec as P

    jax.config.update("jax_use_shardy_partitioner", False)
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 3), ("a", "b"))

    def mapped(f, ins, outs, **options):
        return jax.shard_map(f, mesh=mesh, in_specs=ins, out_specs=outs, **options)

    def two_results(x, y):
        return lax.psum(x, "a") + y, x + lax.axis_index("b")

    def twice(x):
        ring = mapped(lambda x: lax.ppermute(x, "b", [(0, 1), (1, 2), (2, 0)]), P("b"), P("b"))
        return ring(ring(x).T * 2).sum(0)

    both = P(("a", "b"))
    functions = [
        lambda x: mapped(two_results, (P("a"), P()), (P(), both))(x, x[:3]),
        mapped(lambda x: x - lax.psum(x, "b"), both, both),
        mapped(lambda x: lax.psum(x * x, "a"), P("a"), P(), axis_names={"a"}),
        lambda x: x + mapped(lambda: lax.axis_index("b")[None] * 1.0, (), both)(),
        mapped(lambda x: x * lax.axis_index("b"), P("b"), P("b")),
        twice,
        jax.grad(lambda x: lax.fori_loop(0, 2, lambda i, y: y * twice(y) / 999, x).sum()),
    ]
    x = np.arange(36, dtype=np.float32).reshape(6, 6)
    for f in functions:
        text = jax.jit(f).lower(x).as_text()
        assert "SPMDShardToFullShape" in text
        for argument in x, sw.shard(x, sw.Mesh({"x": 6}), (None, "x")):
            results = sw.from_stablehlo(text)(argument)
            for actual, expected in zip(results, jax.tree.leaves(jax.jit(f)(x)), strict=True):
                np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5)
"""


def test_the_manual_regions_of_gspmd(run_script):
    run_script(GSPMD)


def manual_module(devices="0,1,2,3", ending="SPMDShardToFullShape"):
    """As torch_xla writes it: ops lie in the function itself, and a parameter has a sharding."""
    tiles = f'{{mhlo.sharding = "{{devices=[4]{devices}}}"}}'
    body = f"""
      %two = stablehlo.constant dense<2.0> : tensor<2xf32>
      %own = stablehlo.custom_call @SPMDFullToShardShape(%x) {{mhlo.sharding = "{{manual}}"}}
        : (tensor<8xf32>) -> tensor<2xf32>
      %unused = stablehlo.negate %own : tensor<2xf32>
      %flipped = stablehlo.reverse %own, dims = [0] : tensor<2xf32>
      %scaled = stablehlo.multiply %flipped, %two : tensor<2xf32>
      %y = stablehlo.custom_call @{ending}(%scaled) {tiles} : (tensor<2xf32>) -> tensor<8xf32>
      return %y, %two : tensor<8xf32>, tensor<2xf32>
    """
    return module(f"%x: tensor<8xf32> {tiles}", "tensor<8xf32>, tensor<2xf32>", body)


def test_a_manual_region_among_other_ops():
    y, two = sw.from_stablehlo(manual_module())(np.arange(8, dtype=np.float32))
    assert (y.tolist(), two.tolist()) == ([2, 0, 6, 4, 10, 8, 14, 12], [2, 2])


@pytest.mark.parametrize(
    "change, message",
    [({"devices": "0,1,3,2"}, "order of devices"), ({"ending": "Sharding"}, "same block")],
)
def test_a_manual_region_that_cannot_be_followed(change, message):
    with pytest.raises(sw.FormatError, match=message):
        sw.from_stablehlo(manual_module(**change))
