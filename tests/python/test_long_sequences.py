"""Attention over a split sequence: its answers, and what its plans move and hold."""

import json

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from limited_programs import leanest_plan
from long_attention import ROWS, Case, random_case, ways_of
from plugins import mesh_of, plugin
from probes import close
from torch_probes import swt, torch

CASES = {
    "heads": Case({"x": 3}, 301, heads=6, kv_heads=3, segments="scattered"),
    "balance gathers": Case({"x": 3}, 401, mask="padding"),
    "balance gathers heads": Case({"x": 8}, 601, heads=4, kv_heads=4, width=16, segments="packed"),
    "halo": Case({"x": 5}, 401, window=100, mask="boolean"),
    "ring": Case({"x": 5}, 203, heads=1, width=64, causal=False, mask="padding", is_leanest=True),
    "merge": Case({"x": 3}, 100, 2, window=50, spec=(), key_spec=ROWS),
}


@pytest.mark.parametrize("ways", CASES)
def test_each_way_gives_the_answer_of_a_dense_mask(ways):
    assert CASES[ways].check() >= set(ways.split())


@pytest.mark.parametrize("ways", ["balance gathers heads", "halo", "merge"])
def test_on_a_plugin(ways):
    mesh_of(**CASES[ways].axes)
    assert CASES[ways].check(plugin()) >= set(ways.split())


def test_a_ring_on_a_plugin():
    """The plugin's own peak must meet the limit too, so the keys are large beside all else."""
    case = Case({"x": 4}, 8003, 16, heads=1, width=32, mask="padding", memory_limit="4.5MiB")
    mesh_of(**case.axes)
    assert "ring" in case.check(plugin())


@pytest.mark.parametrize("queries, on_plugin", [(2, False), (20, False), (2, True)])
def test_unequal_parts_of_the_keys_are_merged_at_large_scores(queries, on_plugin):
    mesh = mesh_of(x=2) if on_plugin else sw.Mesh({"x": 2})
    spec = None, None, sw.Split("x", sizes=[10, 30]), None
    q, k = (np.full((1, 1, length, 1), 1e4, np.float32) for length in (queries, 40))
    v = sw.shard(np.arange(40, dtype=np.float32).reshape(k.shape), mesh, spec)
    out, pullback = sw.vjp(lambda v: sw.nn.attention(q, sw.shard(k, mesh, spec), v), v)
    close(out, np.full(q.shape, 19.5))
    close(pullback(sw.ones_like(out))[0], np.full(k.shape, queries / 40))


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
def test_random_cases(seed):
    for case in range(10):
        random_case(Draw(seed, case)).check()


def layers(x, ids, loop=False):
    def layer(x, _):
        return x + sw.nn.attention(x, x[:, :1], x[:, 1:], causal=True, segments=ids), None

    return sw.scan(layer, x, None, length=2)[0] if loop else layer(layer(x, None)[0], None)[0]


MESH = sw.Mesh({"x": 3})
STAGED = {
    "a loop": (lambda x, ids: layers(x, ids, loop=True), {}),
    "remat": (sw.remat(layers), {}),
    "vmap": (lambda x, ids: sw.vmap(layers)(x[:, None], ids[:, None])[:, 0], {}),
    "microbatches": (layers, {"microbatches": 2}),
    "the search": (layers, {"auto": MESH}),
}


@pytest.mark.parametrize("name", STAGED)
def test_under_other_transforms(name):
    def gradient(f):
        return sw.grad(lambda w, batch: sw.mean(f(batch[0] * w, batch[1]) ** 2))

    rng, (f, options) = np.random.default_rng(0), STAGED[name]
    w, x = rng.standard_normal(8, np.float32), rng.standard_normal((2, 2, 500, 8), np.float32)
    ids = np.sort(rng.integers(3, size=(2, 500)))
    batch = sw.shard(x, MESH, ROWS), sw.shard(ids, MESH, (None, "x"))
    step = sw.jit(gradient(f), **options)
    close(step(w, batch), gradient(layers)(sw.asarray(w), (sw.asarray(x), ids)).numpy())
    plan = step.compile(w, batch).plan
    assert plan.peak_bytes < 500 * 500 * 4 and (ways_of(plan) or name == "the search")


def test_dropout_drops_the_same_weights_in_every_layout():
    def outcome(place, dtype=torch.float32):
        torch.manual_seed(0)
        *qkv, cotangent = (place(torch.randn(2, heads, 401, 8).to(dtype)) for heads in (2, 1, 1, 2))
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.requires_grad_() for x in qkv), dropout_p=0.3, is_causal=True, enable_gqa=True
        )
        return [x.cpu().float() for x in (out, *torch.autograd.grad(out, qkv, cotangent))]

    # No kernel takes float64, so this draws as any other op does.
    expected = outcome(lambda x: x.to("mesh"), torch.float64)
    for mesh in sw.Mesh({"x": 3}), mesh_of(x=min(3, plugin().device_count)):
        actual = outcome(lambda x, mesh=mesh: swt.mark_sharding(x.to("mesh"), mesh, ROWS))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


# ---- Plans

LENGTH = 2**16


def staged(devices, kv_heads=4, spec=ROWS, hardware="h100", **options):
    """The gradient of attention with 16 heads, and its arguments."""

    def loss(qkv, hiders):
        out = sw.nn.attention(*qkv, causal=True, window=options.get("window"), **hiders)
        return sw.sum(sw.astype(out, sw.float32) ** 2)

    mesh = sw.Mesh({"x": devices}, backend=hardware and sw.Hardware.named(hardware))
    shapes = [(1, heads, LENGTH, 128) for heads in (16, kv_heads, kv_heads)]
    hiders = {
        "mask": sw.placeholder((1, 1, 1, LENGTH), sw.bool, mesh, (None, None, None, "x")),
        "segments": sw.placeholder((1, LENGTH), sw.int32, mesh, (None, "x")),
    }
    qkv = [sw.placeholder(shape, sw.bfloat16, mesh, spec) for shape in shapes]
    return sw.grad(loss), qkv, hiders if options.get("hides") else {}


def plan_of(*arguments, **options):
    f, *arguments = staged(*arguments, **options)
    return sw.jit(f).compile(*arguments).plan


@pytest.mark.parametrize(
    "devices, kv_heads, ways",
    [(4, 4, "heads"), (7, 1, "balance gathers"), (16, 4, "balance gathers heads")],
)
def test_causal_work_is_shared_evenly(devices, kv_heads, ways):
    plan, alone = plan_of(devices, kv_heads), plan_of(1, kv_heads)
    assert ways_of(plan) == set(ways.split())
    working = plan.estimated_seconds - json.loads(plan.to_json())["exchange_seconds"]
    assert working < 1.1 * alone.estimated_seconds / devices
    assert plan.flops == pytest.approx(alone.flops, rel=1e-3)


def test_a_window_sends_its_halo_and_counts_its_own_pairs():
    plan, halo = plan_of(8, window=1000), 2 * 4 * 999 * 128 * 2
    assert plan.bytes_exchanged == 7 * 3 * halo  # for each pass, and its gradient
    pairs = 1000 * LENGTH - 999 * 1000 // 2
    assert plan.flops == pytest.approx(2 * 16 * pairs * 7 * 128, rel=0.01)


def test_a_ring_holds_few_of_the_keys():
    keys_and_values = 2 * LENGTH * 128 * 2
    free, lean = plan_of(64, 1), leanest_plan(*staged(64, 1))
    assert "ring" in ways_of(lean) - ways_of(free)
    assert lean.peak_bytes < free.peak_bytes - 2 * keys_and_values


@pytest.mark.parametrize("hardware", [None, "h100"])
@pytest.mark.parametrize("devices", [1, 8])
def test_padding_and_documents_are_no_square(hardware, devices):
    plain, hidden = (plan_of(devices, hardware=hardware, hides=hides) for hides in (False, True))
    assert hidden.peak_bytes < plain.peak_bytes + LENGTH**2 / 8 / devices
