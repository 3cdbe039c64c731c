"""A plan's figures, against arithmetic and against what then happens."""

import gc
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from probes import CLUSTER, COLUMNS, ROWS, plan_of, uploaded
from random_programs import random_program
from summaries import assert_summarises

LLAMA = Path(__file__).parents[2] / "examples" / "plan_llama.py"


def given(shape, mesh=None, spec=(), dtype=sw.float32):
    return sw.placeholder(shape, dtype, mesh, spec) if mesh else sw.placeholder(shape, dtype)


def check_against_a_run(f, make_arguments, **options):
    gc.collect()
    assert sw.metrics()["live_bytes"] == 0
    arguments = make_arguments()

    def reading_all(*tensors):  # an argument that is never read is no part of the plan
        return f(*tensors), [sw.sum(x) for x in tensors]

    program = sw.jit(reading_all, **options).compile(*arguments)
    sw.reset_metrics()
    sw.sync(program(*arguments))
    plan, metrics = program.plan, sw.metrics()
    assert plan.bytes_exchanged == metrics["bytes_exchanged"]
    assert plan.bytes_exchanged == sum(collective.bytes for collective in plan.collectives)
    assert plan.peak_bytes == metrics["peak_bytes"]

    memory = json.loads(plan.to_json())["memory"]
    assert sum(t["bytes"] for t in memory["at_peak"]) + memory["gap_bytes"] == plan.peak_bytes
    assert all(used <= memory["arena_bytes"] for _, used in memory["temporaries_over_time"])
    assert all(c.axes and c.reason for c in plan.collectives)
    assert "nan" not in plan.to_html() + str(plan)


def check_random_programs(batch):
    for number in range(15 * ROUNDS):
        draw = Draw("plans", batch, number)
        case = random_program(draw, has_control_flow=False)

        def arguments(case=case, draw=draw):
            return [uploaded(a, case.mesh, draw.spec(case.mesh, a.shape)) for a in case.arrays]

        def gradient(*tensors, case=case):
            return sw.grad(lambda xs: sum(sw.sum(y * y) for y in case.ours(*xs)))(list(tensors))

        print(case.description, case.mesh)
        if number % 2:
            check_against_a_run(case.ours, arguments)
        else:
            check_against_a_run(gradient, arguments, donate=(0,) * draw.integer(0, 1))


def check_large_exchanges_and_loops():
    mesh = sw.Mesh({"x": 3, "y": 2})

    def arguments():
        weights = uploaded(np.ones((4, 301, 301), np.float32), mesh, (None, "x", "y"))
        return weights, uploaded(np.ones((130, 301), np.float32), mesh, (None, "x"))

    def scanned(weights, x):
        return sw.sum(sw.scan(lambda x, w: (sw.tanh(x @ w), None), x, weights)[0])

    check_against_a_run(lambda weights, x: sw.shard(x @ weights[0], mesh, ()), arguments)
    check_against_a_run(scanned, arguments)
    check_against_a_run(sw.grad(scanned), arguments, donate=(0,))


@pytest.fixture
def alone(run_script):
    """Calls a function of this file in a new process, where no other test's tensors are alive."""
    folder = str(Path(__file__).parent)
    return lambda call: run_script(
        f"import sys; sys.path.insert(0, {folder!r}); import test_plan; test_plan.{call}"
    )


@pytest.mark.parametrize("batch", range(8))
def test_random_programs_take_exactly_what_was_planned(batch, alone):
    alone(f"check_random_programs({batch})")


def test_so_do_large_exchanges_and_loops(alone):
    alone("check_large_exchanges_and_loops()")


# Flops


@pytest.mark.parametrize("spec", [ROWS, COLUMNS, (sw.Split("x", sizes=[0, 9, 1]), None)])
def test_a_split_matmul_is_counted_once(spec, trio):
    assert plan_of(sw.matmul, given((10, 7), trio, spec), given((7, 5))).flops == 2 * 10 * 7 * 5


def test_what_replicas_repeat_is_counted_for_each(grid):
    assert plan_of(lambda x: sw.exp(x) + x, given((5, 4), grid, ROWS)).flops == 3 * 2 * 20


def test_a_convolution_and_its_gradients(pair):
    x, w = given((4, 6, 9, 9), pair, ("x", None, None, None)), given((8, 3, 3, 2))
    flops = 2 * (4 * 8 * 7 * 8) * (3 * 3 * 2)
    assert plan_of(lambda x, w: sw.nn.conv2d(x, w, groups=2), x, w).flops == flops
    backward = sw.grad(lambda both: sw.sum(sw.nn.conv2d(*both, groups=2)))
    assert plan_of(backward, [x, w]).flops == pytest.approx(2 * flops, rel=0.05)


@pytest.mark.parametrize("causal, pairs", [(False, 6 * 10), (True, sum(range(5, 11)))])
def test_attention_counts_the_keys_that_are_seen(causal, pairs, trio):
    q, kv = given((2, 4, 6, 8), trio, (None, None, "x", None)), given((2, 2, 10, 8))
    plan = plan_of(lambda q, kv: sw.nn.attention(q, kv, kv, causal=causal), q, kv)
    assert plan.flops == 2 * 4 * pairs * 4 * 8


def test_a_loop_counts_every_trip(pair):
    def plan(trips):
        def power(x, w):
            return sw.scan(lambda x, _: (sw.shard(x @ w, pair, COLUMNS), None), x, None, trips)[0]

        return plan_of(power, given((64, 64), pair, COLUMNS), given((64, 64), pair, ROWS))

    short, long = plan(10), plan(1000)
    assert long.flops == pytest.approx(1000 * 2 * 64**3, rel=0.001)
    assert long.bytes_exchanged == 100 * short.bytes_exchanged == 1000 * 4 * 64 * 64
    assert long.estimated_seconds == pytest.approx(100 * short.estimated_seconds, rel=0.1)
    assert (len(long.collectives), long.peak_bytes) == (1, short.peak_bytes)


# Collectives


@pytest.mark.parametrize(
    "before, after, kind, axes, elements",
    [
        (("x", "y"), (None, "y"), "all_gather", ("x",), 144),
        (("x", "y"), (), "all_gather", ("x", "y"), 5 * 144),
        ((("x", "y"), None), ("x", None), "all_gather", ("y",), 2 * 144),
        (("y", None), (None, "y"), "all_to_all", ("y",), 2 * 96),
    ],
)
def test_a_collective_has_its_kind_axes_and_bytes(before, after, kind, axes, elements, grid):
    (found,) = plan_of(
        lambda x: sw.shard(x, grid, after), given((12, 12), grid, before)
    ).collectives
    assert (found.kind, found.axes, found.bytes) == (kind, axes, 4 * elements)
    assert kind in repr(found)


def test_a_collective_has_the_user_s_line_and_a_reason(grid):
    def total(x):
        return sw.sum(x, axis=1)

    (found,) = plan_of(total, given((4, 9), grid, ("x", "y"))).collectives
    assert (found.kind, found.axes) == ("all_reduce", ("y",))
    assert found.source == f"{__file__}:{total.__code__.co_firstlineno + 1}"
    assert "partial" in found.reason


def test_counts_that_would_overflow_stop_at_the_largest_integer():
    mesh = sw.Mesh({"x": 4096}, backend=CLUSTER)
    plan = plan_of(lambda x: sw.shard(x, mesh, ()), given((2**29, 2**29), mesh, ROWS))
    assert plan.bytes_exchanged == 2**63 - 1
    assert "8.0 EiB" in str(plan) and "8.0 EiB" in plan.to_html()


# Time


def test_a_large_matmul_takes_its_flops_and_a_large_sum_its_bytes():
    mesh = sw.Mesh({"x": 8}, backend=CLUSTER)
    x = given((2**16, 2**13), mesh, ROWS)
    product = plan_of(sw.matmul, x, given((2**13, 2**13), mesh))
    assert product.estimated_seconds == pytest.approx(2 * 2**39 / 1e14, rel=0.01)
    assert plan_of(sw.exp, x).estimated_seconds == pytest.approx(2 * 2**28 / 2e12, rel=0.01)


def test_an_axis_that_crosses_hosts_is_slower():
    mesh = sw.Mesh({"across": 8, "within": 8}, backend=CLUSTER)
    across, within = (
        plan_of(lambda x: sw.shard(x, mesh, ()), given((2**30,), mesh, (axis,)))
        for axis in mesh.shape
    )
    assert across.bytes_exchanged == within.bytes_exchanged
    assert across.estimated_seconds == pytest.approx(10 * within.estimated_seconds, rel=0.01)


def test_measuring_the_machine_changes_nothing(run_script):
    run_script("""
        import os
        threads = len(os.listdir("/proc/self/task"))
        x = sw.placeholder((512, 512), sw.float32, sw.Mesh({"x": 3}), ("x", None))
        first, second = (sw.jit(lambda x: x @ x).compile(x).plan for _ in range(2))
        sw.reset_metrics()
        assert first.estimated_seconds == second.estimated_seconds > 0
        assert not any(sw.metrics().values())
        assert len(os.listdir("/proc/self/task")) <= threads
    """)


# The example


def plan_llama(*flags):
    return subprocess.run([sys.executable, LLAMA, *map(str, flags)], capture_output=True, text=True)


def test_llama_is_gathered_a_layer_at_a_time_and_in_bfloat16(tmp_path):
    result = plan_llama("--layers", 4, "--html", tmp_path / "plan.html")
    assert result.returncode == 0, result.stderr
    example, h100 = runpy.run_path(str(LLAMA)), sw.Hardware.named("h100")
    mesh = sw.Mesh({"data": 512, "model": 8}, backend=h100)
    plan = example["compile_step"](example["Size"](4), mesh, 512, 8192, h100.memory).plan
    assert assert_summarises(result.stdout, plan).devices == 4096

    # A weight takes 6 flops for each token, and a layer's take up to 2 more to be computed again.
    tokens, layers, head = 512 * 8192, 4 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 8192 * 128256
    attention = 4 * 4 * (4 * 8192 * 8192 // 2)
    assert 6 * (layers + head) < plan.flops / tokens < 1.02 * (8 * layers + 6 * head + attention)
    rate = re.search(r"About ([\d,]+) tokens a second", result.stdout)[1].replace(",", "")
    assert int(rate) == round(tokens / plan.estimated_seconds)
    assert re.search(r"all_gather +over data +bfloat16 \(8192, 28672\)", result.stdout)
    assert re.search(r"reduce_scatter +over data ", result.stdout)
    assert not re.search(r"all_gather +over data +\w+ \(512, ", result.stdout)
    assert (tmp_path / "plan.html").stat().st_size < 200_000


@pytest.mark.parametrize(
    "flags, cause",
    [(["--memory", "64MiB"], "largest tensors"), (["--memory", "much"], "much")],
)
def test_llama_says_what_is_wrong(flags, cause):
    result = plan_llama("--layers", 1, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: ") and cause in result.stderr
