"""A pipeline's launch: its memory, failures and profile, in one process, in jobs and on plugins."""

import json
import os
import re
import signal

import numpy as np
import pytest

import shardwise as sw
from jobs import run_job
from spies import Spy
from staged import WORDS, check_losses, loss, pipeline, sgd, tokens, weights

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


def settled_step(mesh, **options):
    """A step that has run twice, its plan, and a function that runs it again."""
    step, params, batch = sw.jit(sgd, donate=0, **options), weights(mesh), tokens(mesh)

    def run():
        nonlocal params
        params, value = step(params, 0.01, batch)
        sw.sync(params, value)

    run()
    run()
    return step.compile(params, 0.01, batch).plan, run


def check_peaks_and_traffic():
    """With one stage in each process, the metrics are that stage's."""
    for schedule in SCHEDULES:
        plan, run = settled_step(pipeline(stage=3), microbatches=4, schedule=schedule)
        sw.reset_metrics()
        run()
        metrics = sw.metrics()
        peaks = plan.stage_peak_bytes
        assert metrics["peak_bytes"] == (
            peaks[sw.process_index()] if sw.process_count() > 1 else max(peaks)
        )
        assert (metrics["allocations"], metrics["executions"]) == (0, 1)
        moves = json.loads(plan.to_json())["collectives"]
        own = [m for m in moves if sw.process_count() == 1 or m["to_stage"] == sw.process_index()]
        assert metrics["bytes_exchanged"] == sum(move["bytes"] for move in own) > 0
        del run


def test_a_steady_step_has_the_peak_and_traffic_of_its_plan_and_allocates_nothing():
    run_job(check_peaks_and_traffic, processes=1)  # where no other test has left a tensor


def check_bad_index(mesh):
    def both(params, batch):
        return loss(params, batch), params["layers"][-1] + 1

    params, batch = weights(mesh), tokens()
    batch[-1, 0] = WORDS + 3
    if "data" in mesh.shape:
        batch = sw.shard(batch, mesh, ("data", None))
    step = sw.jit(both, microbatches=3)
    bad, good = step(params, batch)
    np.testing.assert_allclose(good.numpy(), weights()["layers"][-1].numpy() + 1)
    later, _ = step(params | {"words": params["words"] * bad}, tokens(mesh))
    for failed in (bad, later):
        for read in (sw.sync, sw.Tensor.item):
            with pytest.raises(IndexError, match=rf"index {WORDS + 3} .*staged\.py"):
                read(failed)
    assert np.isfinite(step(params, tokens(mesh))[0].item())


@pytest.mark.parametrize("plugin", [None, "cpu"])
def test_a_bad_index_fails_what_depends_on_it_in_later_stages(plugin):
    check_bad_index(pipeline(plugin and sw.PjrtBackend(plugin), stage=2, data=2))


def rows_of_profile(path):
    """The events in the row of each stage."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return {
        name: [e for e in events if e["ph"] == "X" and e["tid"] == row]
        for row, name in names.items()
        if name.startswith("stage")
    }


@pytest.mark.parametrize("plugin", [None, "cpu"])
def test_a_profile_has_a_row_of_tasks_for_each_stage(plugin, tmp_path):
    mesh = pipeline(plugin and sw.PjrtBackend(plugin), stage=2)
    _, run = settled_step(mesh, microbatches=3, schedule="1f1b")
    with sw.profile(tmp_path / "trace.json"):
        run()
    rows = rows_of_profile(tmp_path / "trace.json")
    assert list(rows) == ["stage 0", "stage 1"]
    tasks = [e["name"] for e in rows["stage 0"] if e["cat"] == "task" and e["name"] != "step"]
    assert tasks == [
        *("forward 0", "forward 1", "backward 0", "forward 2", "backward 1", "backward 2")
    ]
    for events in rows.values():
        ends = [e["ts"] + e["dur"] for e in events]
        assert all(e["ts"] >= end - 0.002 for e, end in zip(events[1:], ends, strict=False))


def test_a_plugin_copies_from_device_to_device_or_else_permutes(spy_path):
    spy = Spy(spy_path)
    mesh = pipeline(spy.mesh.backend, stage=2, data=2)
    _, run = settled_step(mesh, microbatches=3)
    before = {name: spy[name] for name in ("copies", "live_buffers", "live_events")}
    run()
    assert spy["copies"] > before.pop("copies")
    assert {name: spy[name] for name in before} == before

    spy["copy_refusal"] = 12  # UNIMPLEMENTED
    try:
        check_losses(mesh, microbatches=3)
    finally:
        spy["copy_refusal"] = 0


def test_a_plugin_that_fails_halfway_fails_the_results(spy_path):
    spy = Spy(spy_path)
    mesh = pipeline(spy.mesh.backend, stage=2)
    step, params = sw.jit(loss, microbatches=3), weights(mesh)
    expected = step(params, tokens()).item()
    spy["refusal"] = 8  # RESOURCE_EXHAUSTED
    try:
        value = step(params, tokens())
        with pytest.raises(sw.MemoryLimitError, match="as asked"):
            value.item()
    finally:
        spy["refusal"] = 0
    with pytest.raises(sw.MemoryLimitError, match="as asked"):
        (value + 1).item()
    assert step(params, tokens()).item() == expected


def run_in_three_processes():
    check_peaks_and_traffic()
    meshes = [
        pipeline(stage=3, data=2),  # a stage in each process
        pipeline(stage=2, data=3),  # the middle process has devices of both stages
        pipeline(stage=6),  # two stages in each
        pipeline(devices=[0, 1, 2, 3, 4, 5], stage=2, data=3),  # each has a device of each stage
        pipeline(devices=[2, 1], stage=2),  # the first has none
    ]
    for mesh, schedule in zip(meshes, [*SCHEDULES[::-1], None], strict=True):
        check_losses(mesh, microbatches=3, schedule=None if mesh.shape["stage"] > 3 else schedule)
    for mesh in meshes[:2]:
        check_bad_index(mesh)
    plan, _ = settled_step(pipeline(stage=3), microbatches=4, schedule="1f1b")
    busy = np.mean([stage["busy_seconds"] for stage in json.loads(plan.to_json())["stages"]])
    assert plan.idle_share == pytest.approx(1 - busy / plan.estimated_seconds)
    assert plan.idle_share > 0.1
    # That step is mostly transfers, at a measured rate. In this one the work outweighs them.
    mesh, step = pipeline(stage=3), sw.jit(sgd, donate=0, microbatches=4, schedule="1f1b")
    plan = step.compile(weights(mesh, width=1024), 0.01, tokens(rows=512)).plan
    assert 0.1 < plan.idle_share < 0.7


def test_stages_run_in_processes_however_these_hold_them():
    run_job(run_in_three_processes, processes=3)


def go_wrong(how):
    """The first stage is at fault, and the last hears of it only through the second."""
    mesh = pipeline(stage=3)

    def slow(params, batch):
        x = params["words"][batch]
        x, _ = sw.scan(lambda x, _: (sw.sin(x), ()), x, None, length=trips)
        for w in params["layers"]:
            x = x @ w
        return sw.mean(x)

    trips = 10**10 if how == "stalls" else 1
    params = weights(mesh.submesh(stage=slice(0, 1)), layers=3)
    params["layers"] = [
        sw.shard(w.numpy(), mesh.submesh(stage=slice(i, i + 1)), ())
        for i, w in enumerate(params["layers"])
    ]
    step = sw.jit(slow)
    sw.sync(step(params, tokens()))
    if sw.process_index() == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    print("finished", step(params, tokens()).item())


@pytest.mark.parametrize(
    "how, message",
    [
        ("stalls", r"PeerError: pipeline.* has waited for process 0 \(stage 0\) for 8 s"),
        ("dies", r"PeerError: process 0 \(stage 0\) has died"),
    ],
    ids=["stalls", "dies"],
)
def test_a_bad_stage_ends_the_job_and_is_named(how, message):
    limit = "8" if how == "stalls" else "600"
    output = run_job(go_wrong, how, processes=3, fails=True, SHARDWISE_TIMEOUT=limit)
    assert re.search(message, output), output
    assert not re.search(r"waited for process [12]|[12]\) has died|(?m:^finished)", output)


def use_a_plugin_in_a_job(spy_path):
    """The CPU plugin cannot run across processes, so the second pipeline only starts."""
    spy = Spy(spy_path)
    alone = sw.jit(loss)(weights(pipeline(spy.mesh.backend, [1, 3], stage=2)), tokens())
    assert alone.item() == pytest.approx(loss(weights(), tokens()).item(), rel=1e-5)
    print("alone it ran", flush=True)
    spy["stalls_in_call"] = 1
    value = sw.jit(loss)(weights(pipeline(spy.mesh.backend, [0, 1], stage=2)), tokens())
    if sw.process_index() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    sw.sync(value)


def test_a_stage_that_freezes_on_a_plugin_is_named(spy_path):
    output = run_job(
        use_a_plugin_in_a_job, spy_path, processes=2, fails=True, SHARDWISE_TIMEOUT="8"
    )
    assert output.count("alone it ran") == 2
    assert "PeerError: pipeline: process 0 (stage 0) has waited for process 1 (stage 1)" in output
