"""cuDNN's call cannot run without a GPU. So it is compared with JAX's, field by field; and the CPU
plugin plays an H100, with a plain function in the call's place."""

import ctypes

import jax
import pytest

import long_attention
import shardwise as sw
from attention_cases import CASES, check_native, check_torch
from cudnn_calls import calls_in, calls_of_jax, with_stand_ins
from spies import build_h100
from test_pjrt_torch import placed
from test_torch_models import build
from torch_probes import torch


def module_for(
    hardware, dtype, width=64, causal=False, bias=None, kv_heads=4, keys=128, window=None
):
    mesh = sw.Mesh({"x": 1}, backend=sw.Hardware.named(hardware))
    shapes = (2, 4, 128, width), (2, kv_heads, keys, width), (2, kv_heads, keys, width)
    qkv = [sw.placeholder(shape, dtype, mesh, ()) for shape in shapes]

    def loss(qkv, mask):
        return sw.sum(
            sw.nn.attention(*qkv, causal=causal, mask=mask, scale=0.3, window=window) ** 2
        )

    mask = bias and sw.placeholder(bias, dtype, mesh, ())
    return sw.jit(sw.grad(loss)).compile(qkv, mask).to_stablehlo()


@pytest.mark.parametrize("dtype", [sw.bfloat16, sw.float16], ids=str)
@pytest.mark.parametrize(
    "causal, bias, kv_heads, keys, window",
    [
        (False, None, 4, 96, None),
        (True, None, 2, 128, None),
        (True, None, 2, 128, 40),
        (False, (1, 4, 128, 96), 1, 96, None),
        (True, (2, 1, 128, 128), 2, 128, None),
    ],
)
def test_every_field_is_that_of_jax(dtype, causal, bias, kv_heads, keys, window):
    ours = calls_in(module_for("h100", dtype, 64, causal, bias, kv_heads, keys, window))
    q = jax.ShapeDtypeStruct((2, 128, 4, 64), dtype)
    k = jax.ShapeDtypeStruct((2, keys, kv_heads, 64), dtype)
    theirs = calls_of_jax(q, k, k, bias and jax.ShapeDtypeStruct(bias, dtype), 0.3, causal, window)
    for call in theirs:  # JAX spells out the defaults of this one message
        shape = call.config["cudnn_fmha_backend_config"]["intermediate_tensor_shape"]
        assert shape.pop("tuple_shapes") == []
        defaults = {
            name: shape["layout"].pop(name)
            for name in [*shape["layout"]]
            if name != "minor_to_major"
        }
        assert all(value in ([], "0", "PRIMITIVE_TYPE_INVALID") for value in defaults.values())
    assert len(ours) == 2
    assert list(map(vars, ours)) == list(map(vars, theirs))


@pytest.mark.parametrize(
    "hardware, dtype, width, is_fused",
    [
        ("h100", sw.bfloat16, 256, True),
        ("h100", sw.bfloat16, 264, False),
        ("a100", sw.float16, 128, True),
        ("a100", sw.float16, 136, False),
        ("h100", sw.float32, 64, False),
    ],
)
def test_only_what_cudnn_takes_is_fused(hardware, dtype, width, is_fused):
    module = module_for(hardware, dtype, width)
    assert bool(calls_in(module)) == is_fused
    assert ("HIGHEST" in module) == (dtype == sw.float32)


@pytest.fixture(scope="module")
def pretender(spy_path, tmp_path_factory):
    """A plugin that calls itself CUDA's, and the modules that it has been given."""
    path = build_h100(spy_path, tmp_path_factory.mktemp("pretender"))
    given, rewritten = [], []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
    def rewrite(text):
        given.append(text.decode())
        rewritten.append(ctypes.create_string_buffer(with_stand_ins(given[-1]).encode()))
        return ctypes.addressof(rewritten[-1])

    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "rewrite_module")
    hook.value = ctypes.cast(rewrite, ctypes.c_void_p).value
    yield sw.PjrtBackend(path), given
    hook.value = None


@pytest.fixture
def mesh(pretender):
    """Every test that has it also shows that it made both calls."""
    backend, given = pretender
    given.clear()
    yield sw.Mesh({"x": 3}, backend=backend)
    targets = {call.target for module in given for call in calls_in(module)}
    assert {target.endswith("Backward") for target in targets} == {False, True}


@pytest.mark.parametrize("name", CASES)
def test_the_call_gives_the_values_and_gradients_of_attention(name, mesh):
    check_native(CASES[name], sw.bfloat16, mesh)


@pytest.mark.parametrize("name", ["causal padding of odd lengths", "a huge finite mask"])
def test_in_float16(name, mesh):
    check_native(CASES[name], sw.float16, mesh)


@pytest.mark.parametrize(
    "name", ["causal, uneven batch", "parted groups of heads", "padding", "a bias for each head"]
)
def test_from_pytorch(name, mesh):
    check_torch(CASES[name], mesh)


# The last three have so many scores that a bias is made for one tile of them at a time.
LONG = {
    "a halo": long_attention.Case({"x": 3}, 200, window=20),
    "a split cache": long_attention.Case({"x": 3}, 200, 2, spec=(), key_spec=long_attention.ROWS),
    "a zigzag": long_attention.Case({"x": 2}, 8301, heads=1),
    "documents": long_attention.Case(
        {"x": 1}, 3001, batch=2, heads=1, segments="packed", mask="padding"
    ),
    "a bias for each key": long_attention.Case({"x": 1}, 4201, heads=1, mask="by key"),
}


@pytest.mark.parametrize("name", LONG)
def test_long_sequences(name, mesh):
    LONG[name].check(mesh.backend, sw.bfloat16)


def test_a_llama_under_autocast(mesh):
    (model, batch), (reference, whole) = placed("llama", mesh), build("llama")
    with torch.autocast("mesh", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    reference(**whole).loss.backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() < 0.03 * theirs.grad.norm()
