"""GPUs that are known by name, and their rates."""

import copy
import pickle

import pytest

import shardwise as sw

H100 = sw.Hardware.named("h100")
RATES = "flops", "memory_bandwidth", "devices_per_host", "intra_host", "inter_host"
TWIN = sw.Hardware(*(getattr(H100, name) for name in RATES))


def flops_a_second(f, shapes, dtype, hardware=H100):
    mesh = sw.Mesh({"x": 1}, backend=hardware)
    plan = sw.jit(f).compile(*(sw.placeholder(shape, dtype, mesh, ()) for shape in shapes)).plan
    return plan.flops / plan.estimated_seconds


@pytest.mark.parametrize(
    ("name", "gib"),
    [("a100", 75.3), ("a100-40gb", 37.5), ("h100", 75.2), ("h200", 133.9), ("b200", 169.4)],
)
def test_a_name_gives_the_memory_that_a_program_may_use(name, gib):
    hardware = sw.Hardware.named(name)
    assert (hardware.name, hardware.devices_per_host) == (name, 8)
    assert round(hardware.memory / 2**30, 1) == gib


def test_named_hardware_is_not_its_plain_twin():
    assert (TWIN.name, TWIN.memory) == (None, None)
    assert TWIN != H100 and hash(TWIN) != hash(H100)
    named, plain = (sw.Mesh({"x": 2}, backend=hardware) for hardware in (H100, TWIN))
    assert named != plain and hash(named) != hash(plain)
    assert repr(H100) == 'Hardware.named("h100")'
    for mesh in named, plain:
        for again in pickle.loads(pickle.dumps(mesh)), copy.deepcopy(mesh):
            assert again == mesh and hash(again) == hash(mesh)
        assert eval(repr(mesh), vars(sw).copy()) == mesh


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("H100", "a100, a100-40gb, h100"),
        ("", "none is named"),
        (None, "Give a str"),
        (1, "no name"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.Hardware.named(name)


def test_each_dtype_has_its_own_rate_unless_the_rates_are_plain():
    square = [(16384, 16384)] * 2
    assert flops_a_second(sw.matmul, square, sw.bfloat16) == pytest.approx(0.6 * 989e12, rel=0.05)
    assert flops_a_second(sw.matmul, square, sw.float32) == pytest.approx(0.6 * 67e12, rel=0.05)
    assert flops_a_second(sw.matmul, square, sw.float32, TWIN) == pytest.approx(
        H100.flops, rel=0.05
    )


def test_attention_and_convolution_stay_below_a_matmul():
    attention = flops_a_second(sw.nn.attention, [(1, 32, 8192, 128)] * 3, sw.bfloat16)
    convolution = flops_a_second(sw.nn.conv2d, [(256, 512, 30, 30), (512, 512, 3, 3)], sw.bfloat16)
    assert attention == pytest.approx(0.7 * H100.flops, rel=0.1)
    assert convolution == pytest.approx(0.6 * H100.flops, rel=0.1)


def test_the_search_splits_a_product_only_where_its_dtype_makes_that_pay():
    mesh = sw.Mesh({"x": 8}, backend=H100)

    def repeats(dtype):
        x = sw.placeholder((2048, 2048), dtype, mesh, ())
        step = sw.jit(lambda x: sw.shard(x @ x, mesh, ()), auto=mesh)
        return step.compile(x).plan.flops / (2 * 2048**3)

    assert (repeats(sw.bfloat16), repeats(sw.float32)) == (8, 1)
