"""What the Plan of a pipeline reports, as figures, text, JSON and a page."""

import json
import re

import pytest

import shardwise as sw
from staged import WORDS, pipeline, sgd

H100 = sw.Hardware.named("h100")
WIDTH = 512


def compiled(mesh, layers=8, rows=32, **options):
    def weight(length):
        return sw.placeholder((length, WIDTH), sw.float32, mesh, ())

    params = {"words": weight(WORDS), "layers": [weight(WIDTH) for _ in range(layers)]}
    spec = ("data", None) if "data" in mesh.shape else ()
    batch = sw.placeholder((rows, 256), sw.int64, mesh, spec)
    return sw.jit(sgd, donate=0, **options).compile(params, 0.01, batch)


@pytest.fixture(scope="module")
def plan():
    return compiled(pipeline(H100, stage=4, data=2), microbatches=8, schedule="1f1b").plan


def test_the_work_is_that_of_one_stage_with_all_the_layers(plan):
    whole = compiled(sw.Mesh({"data": 2}, backend=H100), microbatches=8).plan
    assert plan.flops == pytest.approx(whole.flops, rel=0.01)

    def reduced(plan):
        return sum(c.bytes for c in plan.collectives if c.kind == "all_reduce")

    assert reduced(plan) == pytest.approx(reduced(whole), rel=0.01)
    sent = [c for c in plan.collectives if c.kind == "permute"]
    assert {tuple(c.axes) for c in sent} == {("stage",)}
    assert sum(c.bytes for c in sent) == pytest.approx(2 * 3 * 32 * 256 * WIDTH * 4, rel=0.02)
    assert plan.bytes_exchanged == sum(c.bytes for c in plan.collectives)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble"])
def test_the_json_adds_up(schedule):
    plan = compiled(pipeline(H100, stage=4, data=2), microbatches=8, schedule=schedule).plan
    facts = json.loads(plan.to_json())
    memory, stages = facts["memory"], facts["stages"]
    assert (facts["version"], facts["schedule"]) == (1, schedule)
    assert [stage["peak_bytes"] for stage in stages] == list(plan.stage_peak_bytes)
    assert facts["peak_bytes"] == stages[memory["stage"]]["peak_bytes"] == plan.peak_bytes
    assert sum(memory[f"{part}_bytes"] for part in ("input", "output", "arena")) == plan.peak_bytes
    assert sum(t["bytes"] for t in memory["at_peak"]) + memory["gap_bytes"] == plan.peak_bytes
    assert max(amount for _, amount in memory["temporaries_over_time"]) >= memory["arena_bytes"]
    busy = sum(stage["busy_seconds"] for stage in stages) / 4 / facts["estimated_seconds"]
    assert facts["idle_share"] == plan.idle_share == pytest.approx(1 - busy)

    own = {x["name"] for x in facts["inputs"] if x.get("stage") == memory["stage"]}
    assert {t["name"] for t in memory["at_peak"] if t["role"] in ("input", "donated")} == own
    assert any("['layers']" in name for name in own)
    shardings = sw.tree_leaves(plan.output_shardings)
    assert sorted(x["stage"] for x in facts["outputs"]) == sorted(s.mesh.stage for s in shardings)


def test_the_text_has_a_line_for_each_stage(plan):
    text = str(plan)
    assert f"stages   4 on the 1f1b schedule, idle for {plan.idle_share:.1%} of the time" in text
    assert re.findall(r"iB  stage (\d)  busy for", text) == list("0123")
    assert re.search(r"permute +over stage", text)


def chart_of(plan):
    return re.search(r'<svg class="sw-schedule".*?</svg>', plan.to_html(), re.DOTALL)[0]


def test_the_page_draws_each_task_in_the_row_of_its_stage(plan):
    rows = re.split(r">stage \d<", chart_of(plan))[1:]
    assert len(rows) == 4
    assert re.findall(r"<title>forward (\d)", rows[0]) == list("01234567")


def test_the_page_stays_small_for_many_tasks():
    options = {"layers": 64, "rows": 512, "microbatches": 512, "schedule": "interleaved"}
    plan = compiled(pipeline(H100, stage=16), **options).plan
    assert chart_of(plan).count(">stage ") == 16
    assert len(plan.to_html()) < 200_000


def test_a_refusal_lists_what_the_fullest_stage_holds():
    with pytest.raises(sw.MemoryLimitError, match=r"params\['layers'\]"):
        compiled(pipeline(H100, stage=2), rows=2, microbatches=2, memory_limit="1MiB")


def test_stages_that_take_turns_on_the_cpu_leave_no_core_idle():
    staged = compiled(pipeline(stage=4), microbatches=4).plan
    whole = compiled(sw.Mesh({"x": 1}), microbatches=4).plan
    assert staged.idle_share == pytest.approx(0, abs=1e-9)
    assert staged.estimated_seconds == pytest.approx(whole.estimated_seconds, rel=0.2)
