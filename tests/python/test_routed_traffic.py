"""What plans, metrics and profiles say of an exchange with run-time counts."""

import json

import pytest

import shardwise as sw
from probes import ROWS, cost_of, uploaded
from routed_rows import (
    CHOICES,
    EXPERTS,
    arrays,
    crossing_rows,
    mixture,
    result_and_gradients,
    routings,
)

BY_EXPERT = ("x", None, None)


def placed(devices, tokens, width):
    mesh = sw.Mesh({"x": devices})
    x, up, down = arrays(tokens, width)
    return mesh, [uploaded(x, mesh, ROWS), *(uploaded(w, mesh, BY_EXPERT) for w in (up, down))]


def routed(plan):
    return [each for each in plan.collectives if "their indices choose" in each.reason]


def test_the_metrics_count_the_rows_that_cross():
    mesh, values = placed(4, 1000, 64)
    step, others = sw.jit(mixture), set()
    for chosen in routings(1000).values():
        choices = uploaded(chosen, mesh, ROWS)
        moved = cost_of(lambda choices=choices: step(*values, choices))["bytes_exchanged"]
        others.add(moved - 2 * crossing_rows(chosen, 4) * 64 * 4)
    assert len(others) == 1 and 0 < others.pop() < 2048  # the tables of counts


def test_the_plan_counts_an_even_routing():
    mesh, values = placed(4, 1000, 64)
    plan = sw.jit(mixture).compile(*values, uploaded(routings(1000)["spread"], mesh, ROWS)).plan
    each_way = ("all_to_all", ["x"], 1000 * CHOICES * 64 * 4 * 3 // 4)
    assert [(each.kind, list(each.axes), each.bytes) for each in routed(plan)] == [each_way] * 2
    assert plan.bytes_exchanged == sum(each.bytes for each in plan.collectives)
    assert "all_to_all" in str(plan) and "their indices choose" in plan.to_html()
    assert json.loads(plan.to_json())["version"] == 1


def test_its_time_is_that_of_the_busiest_device():
    def seconds(sizes):
        links = {"devices_per_host": 8, "intra_host": 1e9, "inter_host": 1e9}
        mesh = sw.Mesh({"x": 2}, backend=sw.Hardware(flops=1e18, memory_bandwidth=1e18, **links))
        spec = (sw.Split("x", sizes=sizes), None, None)
        w = sw.placeholder((EXPERTS, 1024, 8), sw.float32, mesh, spec)
        x = sw.placeholder((65536, 1024), sw.float32, mesh, ROWS)
        chosen = sw.placeholder((65536, CHOICES), sw.int32, mesh, ROWS)
        return sw.jit(mixture).compile(x, w, w, chosen).plan.estimated_seconds

    both_ways = 2 * 65536 * CHOICES * 1024 * 4 / 2 / 1e9
    assert seconds([4, 3]) == pytest.approx(both_ways * 4 / 7, rel=0.02)
    assert seconds([6, 1]) == pytest.approx(both_ways * 6 / 7, rel=0.02)


def test_a_profile_shows_the_exchange_and_the_products(tmp_path):
    mesh, values = placed(2, 100, 8)
    with sw.profile(tmp_path / "trace.json"):
        sw.sync(result_and_gradients(*values, sw.shard(routings(100)["spread"], mesh, ROWS)))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"all_to_all", "grouped_dot"} <= {event["name"].split()[0] for event in events}
    # Both gradients are computed as their matrices are stored, and neither is turned round later.
    outers = [event["name"] for event in events if event["name"].startswith("grouped_outer")]
    assert outers and all(name.endswith(",8,11]") for name in outers)
