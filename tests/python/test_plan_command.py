"""`shardwise plan` for Hugging Face models."""

import gc
import json
import math
import re

import pytest
import torch
import transformers as hf

import shardwise as sw
import shardwise.torch as swt
from shardwise._cli import main, plan_step
from shardwise._core import parse_byte_count
from shardwise.torch._models.estimates import Estimator
from shardwise.torch._models.mesh_choice import possible_sizes
from shardwise.torch._models.recipe import Recipe
from summaries import bytes_in, summary_in

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 1001,
    "hidden_size": 256,
    "intermediate_size": 700,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a configuration. Gives the status, and all that was printed."""

    def run(flags, config=LLAMA, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding)
        mesh = [] if "--devices" in flags else ["--mesh", "x=2,model=3"]
        try:
            status = main(["plan", str(tmp_path), *mesh, *flags.split()])
        except SystemExit as exit:
            status = exit.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def figures(plan, tmp_path):
    """Runs the command. Gives its JSON, with what was printed as "text"."""

    def run(flags, config=LLAMA):
        status, text = plan(f"{flags} --json {tmp_path / 'plan.json'}", config)
        assert status in (0, 1), text
        found = json.loads((tmp_path / "plan.json").read_text())
        assert found["fits"] == (status == 0)
        return found | {"text": text}

    return run


def memory_parts(text):
    parts = re.search("Memory at the peak +(.*)", text)[1].split(", ")
    return {use: bytes_in(size) for size, use in (part.rsplit(" ", 1) for part in parts)}


def peak_of(answer):
    status, text = answer
    assert status == 0, text
    return parse_byte_count(re.match(r"It fits: (.*?) per device", text)[1])


def assert_fully_sharded(text, devices=6):
    """The figures fit an AdamW step, fully sharded, of the model that the output describes."""
    summary, weights = summary_in(text), re.search(r"\(([\d,]+) weights\)", text)[1]
    weight_bytes = 4 * int(weights.replace(",", ""))
    assert summary.devices == devices
    state = 3 * weight_bytes / devices  # with the two moments
    assert 0.95 * state < summary.inputs < 1.05 * state + (1 << 20)  # the batch is an input too
    assert re.search(r"all_gather +over", text)
    return summary, weight_bytes


def test_the_answer_comes_first_and_is_the_exit_status(plan, tmp_path):
    sw.reset_metrics()
    status, text = plan(f"--html {tmp_path / 'plan.html'}")
    assert status == 0
    assert re.match(r"It fits: .*\nAn AdamW step of LlamaForCausalLM.*\(6, 2048\), fully", text)
    assert sw.metrics()["peak_bytes"] < 4 << 20
    assert "<html" in (tmp_path / "plan.html").read_text()
    assert re.search(r"all_gather .* modeling_llama\.py:\d+", text)
    summary, weight_bytes = assert_fully_sharded(text)
    assert weight_bytes == 4 * hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(LLAMA)).num_parameters()
    assert summary.inputs == pytest.approx(3 * weight_bytes / 6, rel=0.02)
    layers = weight_bytes - 2 * 4 * 1001 * 256
    # Each weight is gathered in bfloat16, and its gradient is reduced in float32.
    assert summary.traffic > 1.5 * 5 * layers
    assert summary.peak == peak_of((status, text))

    status, text = plan("--memory 1MiB")
    assert status == 1
    assert text.startswith("It does not fit")
    assert "The time is that of the leanest schedule" in text


def test_recomputation_is_chosen_forbidden_or_asked_for(figures):
    full, free = figures("--checkpointing"), figures("")
    assert figures("--recompute full")["flops"] == full["flops"]
    assert full["flops"] > 1.2 * free["flops"]
    memory = f"--memory {int(1.05 * full['peak_bytes'])}"
    chosen, refused = figures(memory), figures(f"{memory} --recompute none")
    assert chosen["fits"] and 0 < chosen["recomputed_flops"] <= full["flops"] - free["flops"]
    assert not refused["fits"] and refused["recomputed_flops"] == 0
    assert "Try --recompute auto" in refused["text"]


def test_microbatches_are_chosen_or_asked_for(figures):
    config, step = LLAMA | {"num_hidden_layers": 1}, "--mesh data=2 --batch 16 --sequence 512"
    whole, four = figures(step, config), figures(f"{step} --microbatches 4", config)
    assert (whole["microbatches"], four["microbatches"]) == (1, 4)
    assert four["peak_bytes"] < whole["peak_bytes"] / 2
    assert work_of(four, 2) == pytest.approx(work_of(whole, 2))
    assert "in 4 microbatches" in four["text"] and "microbatches=4" in four["text"]
    step += f" --recompute none --memory {four['peak_bytes']}"
    chosen, refused = figures(step, config), figures(f"{step} --microbatches 1", config)
    assert chosen["fits"] and chosen["microbatches"] >= 4
    assert not refused["fits"] and "--microbatches auto" in refused["text"]


WIDE = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}


def test_the_count_that_is_estimated_for_a_deep_model_is_as_fast_as_the_compilers(
    figures, monkeypatch
):
    flags = "--mesh data=8 --batch 64 --sequence 8192 --memory 16GiB"
    compilers = figures(flags, WIDE)
    monkeypatch.setattr(plan_step, "MANY_LAYERS", 2)
    estimated = figures(flags, WIDE)
    assert estimated["fits"] and estimated["microbatches"] > 1
    assert estimated["estimated_seconds"] < 1.03 * compilers["estimated_seconds"]


def test_a_number_of_devices_gets_the_axes_that_the_step_needs(figures):
    config, step = WIDE | {"num_hidden_layers": 3}, "--batch 16 --sequence 2048"
    assert figures("--devices 1", config)["mesh"] == [{"name": "data", "size": 1}]
    one_row, wide = (
        figures(f"{how} --batch 1", config) for how in ("--devices 8", "--mesh model=8")
    )
    assert one_row["estimated_seconds"] <= wide["estimated_seconds"]
    meshes = "data=16", "replica=16", "replica=2,model=8"
    by_hand = [figures(f"--mesh {mesh} {step}", config) for mesh in meshes]
    fastest = min(found["estimated_seconds"] for found in by_hand)
    assert figures(f"--devices 16 {step}", config)["estimated_seconds"] <= fastest
    assert by_hand[1]["memory"]["input_bytes"] > 2 << 30
    assert figures(f"--devices 16 {step} --memory 2GiB", config)["fits"]


def test_a_number_of_devices_splits_long_rows(figures):
    found = figures("--devices 32 --batch 1 --sequence 65536", WIDE | {"num_hidden_layers": 1})
    assert {axis["name"]: axis["size"] for axis in found["mesh"]}.get("context", 1) >= 4


def test_the_search_considers_every_axis():
    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 4, "num_local_experts": 6}
    config = hf.MixtralConfig.from_dict(LLAMA | sizes | {"architectures": None})
    mesh = sw.Mesh({"data": 32}, backend=sw.Hardware.named("h100"))
    estimator = Estimator(config, Recipe(mesh, "axes", 1 << 30, torch.float32), 8, 4096)
    found = list(possible_sizes(32, estimator))
    assert {math.prod(sizes) for sizes in found} == {32}
    assert [max(axis) for axis in zip(*found, strict=True)] == [2, 8, 8, 2, 4, 8]
    assert max(sizes.parts_of_batch for sizes in found) == 8


def test_the_search_finds_a_pipeline_where_links_are_slow_and_says_why_others_lost(
    figures, tmp_path
):
    rates = RATES | {"devices_per_host": 1, "inter_host": 2e9, "memory": "40GiB"}
    (tmp_path / "slow.json").write_text(json.dumps(rates))
    step = f"--batch 32 --sequence 512 --hardware {tmp_path / 'slow.json'}"
    found = figures(f"--devices 2 {step}", WIDE)
    assert found["mesh"] == [{"name": "stage", "size": 2}] and found["microbatches"] >= 4
    assert found["estimated_seconds"] < figures(f"--mesh data=2 {step}", WIDE)["estimated_seconds"]
    assert re.search(r"stage=2 +\d+ +\S+ +[\d.]+ +chosen\n", found["text"])
    assert re.search(r"data=2 .*% slower: it waits longer for weights", found["text"])
    assert "Planning stage=2 in" in found["text"]


@pytest.mark.parametrize("flags", ["--checkpointing", "--lora 2", "--inference", "--layout fsdp"])
def test_an_axis_named_stage_makes_a_pipeline(figures, flags):
    step = f"--sequence 64 --batch 8 --microbatches 4 {flags}"
    whole = figures(f"--mesh data=2 {step}")
    staged = figures(f"--mesh stage=2,data=2 --schedule gpipe {step}")
    assert staged["schedule"] == "gpipe" and 0.15 < staged["idle_share"] < 0.5
    assert max(stage["peak_bytes"] for stage in staged["stages"]) == staged["peak_bytes"]
    assert work_of(staged, 4) == pytest.approx(work_of(whole, 2))
    parts, whole_parts = memory_parts(staged["text"]), memory_parts(whole["text"])
    assert sum(parts.values()) == pytest.approx(staged["peak_bytes"], rel=0.01)
    assert 0.3 < parts["weights"] / whole_parts["weights"] < 0.8
    assert 'stages="stage"' in staged["text"] and 'schedule="gpipe"' in staged["text"]


def test_weights_are_cast_once_and_gathered_once_over_a_context_axis(figures):
    config, step = LLAMA | {"num_hidden_layers": 1}, "--mesh context=2 --batch 8 --sequence 2048"
    whole, parts = (figures(f"{step} --microbatches {count}", config) for count in (1, 8))
    assert parts["bytes_exchanged"] < 1.05 * whole["bytes_exchanged"]
    casts = figures("--mesh data=1 --batch 8 --sequence 8 --microbatches 8", config)
    weights = casts["memory"]["input_bytes"] / 12
    assert memory_parts(casts["text"])["weights"] > 5.5 * weights


def test_the_usual_step_has_sixteen_bytes_a_weight_whatever_the_configuration_says(figures):
    config = LLAMA | {"dtype": "bfloat16"}
    weights = hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(LLAMA)).num_parameters()
    found = figures("--mesh data=1 --sequence 4", config)
    assert "float32 weights and bfloat16 work" in found["text"]
    assert found["memory"]["input_bytes"] == pytest.approx(12 * weights, rel=0.001)
    parts = memory_parts(found["text"])
    assert parts["optimizer"] == pytest.approx(8 * weights, rel=0.01)
    assert 4 * weights <= 1.01 * parts["weights"] < 5 * weights
    assert 2 * weights < parts["gradients"] < 5 * weights  # clipping needs them all at once
    assert sum(parts.values()) == pytest.approx(found["peak_bytes"], rel=0.01)
    longer = memory_parts(figures("--mesh data=1 --sequence 4096", config)["text"])
    assert longer["activations"] > 4096 * 4 * 700 * 2 > 10 * parts["activations"] / 4


def test_replicas_split_the_optimizers_state(figures):
    alone, four = (memory_parts(figures(f"--mesh replica={n}")["text"]) for n in (1, 4))
    assert four["optimizer"] == pytest.approx(alone["optimizer"] / 4, rel=0.02)
    assert four["weights"] > 0.7 * alone["weights"]


def work_of(found, devices=6, peak=989e12):
    return found["mfu"] * found["estimated_seconds"] * devices * peak


def test_mfu_counts_the_models_own_flops_with_causal_attention(figures):
    tokens, layers = 6 * 512, 4 * (4 * 256 * 256 + 3 * 256 * 700)
    products, attention = 2 * tokens * (layers + 1001 * 256), 4 * tokens * 4 * 256 * 513 / 2
    for flags in "", "--checkpointing", "--mesh data=2,model=3":
        found = figures(f"--batch 6 --sequence 512 {flags}")
        assert work_of(found) == pytest.approx(3 * (products + attention), rel=0.001)
        assert found["tokens_per_second"] == pytest.approx(tokens / found["estimated_seconds"])
        assert f"{found['mfu']:.1%}" in found["text"]
    assert found["memory_limit"] == sw.Hardware.named("h100").memory
    assert (found["format"], found["version"]) == ("shardwise.plan", 1)
    assert figures("--hardware cpu --sequence 8", LLAMA | SMALL)["mfu"] is None


def test_mfu_counts_only_the_chosen_experts(figures):
    dense = LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 4}
    mixture = dense | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    routed = figures("--sequence 64", mixture | {"num_local_experts": 8, "num_experts_per_tok": 2})
    twice = figures("--sequence 64", dense | {"intermediate_size": 1400})
    assert work_of(routed) == pytest.approx(work_of(twice), rel=0.01)


def test_adapters_need_no_state_or_gradients_for_the_frozen_weights(figures):
    whole, adapted = (figures(f"--mesh data=2 --sequence 64 {more}") for more in ("", "--lora 4"))
    adapters = 4 * 4 * (4 * (256 + 256) + 3 * (256 + 700))
    assert memory_parts(adapted["text"])["optimizer"] == pytest.approx(8 * adapters / 2, rel=0.01)
    assert adapted["peak_bytes"] < whole["peak_bytes"] / 2
    assert 0.6 < work_of(adapted) / work_of(whole) < 0.72


def test_weights_that_are_never_read_count_in_the_dtype_of_a_nested_configuration(figures):
    text = SMALL | {"vocab_size": 53, "num_key_value_heads": 2, "head_dim": 128, "dtype": "float16"}
    vision = {"depth": 1, "hidden_size": 128, "intermediate_size": 128}
    config = {"model_type": "qwen3_vl", "text_config": text, "vision_config": vision}
    for flags, size in ("--inference", 2), ("", 12):
        found = figures(f"--mesh data=1 --sequence 8 {flags}", config)
        weights = int(re.search(r"\(([\d,]+) weights", found["text"])[1].replace(",", ""))
        assert found["memory"]["input_bytes"] == pytest.approx(size * weights, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "share"),  # of the peak with no limit
    [
        ("--mesh replica=2,data=1,model=2 --microbatches 2", None),
        ("--mesh data=2 --microbatches 1", 0.9),
        ("--mesh data=2 --recompute none", 0.8),
        ("--mesh x=2,y=2 --autocast --checkpointing", None),
        ("--mesh data=2 --lora 2 --dtype float32", None),
        ("--mesh stage=2,data=2 --microbatches 2", None),
    ],
)
def test_the_printed_lines_run_the_very_plan(figures, flags, share):
    config = LLAMA | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
    flags += " --hardware cpu --batch 8 --sequence 64"
    found = figures(flags, config)
    if share is not None:
        found = figures(f"{flags} --memory {int(share * found['peak_bytes'])}", config)
        assert found["fits"] and (found["recomputed_flops"] > 0) != (found["microbatches"] > 1)
    gc.collect()
    sw.reset_metrics()
    of_others = sw.metrics()["peak_bytes"]
    tokens = torch.randint(1001, (8, 64))
    seen = []

    def batches():
        for _ in range(3):
            swt.sync(wait=True)
            sw.reset_metrics()
            yield {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
            swt.sync(wait=True)
            seen.append(sw.metrics())

    model = hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(config))
    first = model(tokens, labels=tokens).loss.item()
    names = {"model": model, "batches": batches()}
    exec(found["text"][found["text"].index("# To run this plan") :], names)
    assert names["loss"].item() < first
    assert seen[-1]["bytes_exchanged"] == pytest.approx(found["bytes_exchanged"], rel=0.001)
    assert seen[-1]["peak_bytes"] - of_others == pytest.approx(found["peak_bytes"], rel=0.02)


RATES = {
    "flops": 4e14,
    "memory_bandwidth": 2e12,
    "devices_per_host": 4,
    "intra_host": 1e11,
    "inter_host": 1e10,
}


def test_hardware_comes_from_a_file(figures, tmp_path):
    def on(rates):
        (tmp_path / "ours.json").write_text(json.dumps(RATES | rates))
        return figures(f"--hardware {tmp_path / 'ours.json'}", LLAMA | {"num_hidden_layers": 1})

    fast, slow = on({"memory": "1GiB"}), on({"memory": 2e9, "inter_host": 1e8, "peak_flops": 8e14})
    assert (fast["memory_limit"], slow["memory_limit"]) == (2**30, 2e9)
    assert slow["estimated_seconds"] > 2 * fast["estimated_seconds"]
    assert work_of(fast, peak=4e14) == pytest.approx(work_of(slow, peak=8e14))
    assert " on ours: " in fast["text"]


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ("[", "is no file of rates: Expecting"),
        ([], "holds no object"),
        ({"flops": 1}, "lacks 'memory_bandwidth'"),
        (RATES | {"flop": 1}, "has 'flop'"),
        (RATES | {"flops": "many"}, "flops is 'many'"),
        (RATES | {"peak_flops": float("nan")}, "peak_flops is nan"),
        (RATES | {"devices_per_host": 2.5}, "devices_per_host"),
        (RATES | {"memory": "lots"}, "no amount of memory"),
        (RATES, "give --memory"),
    ],
)
def test_a_bad_file_of_rates_is_named(plan, tmp_path, rates, message):
    (tmp_path / "rates").write_text(rates if isinstance(rates, str) else json.dumps(rates))
    status, text = plan(f"--hardware {tmp_path / 'rates'}")
    assert status == 2
    assert message in text


def test_the_page_has_the_subject_the_limit_and_the_verdict(plan, tmp_path):
    (tmp_path / "<i>&.json").write_text(json.dumps(RATES))
    flags = f"--hardware {tmp_path / '<i>&.json'} --sequence 8 --html {tmp_path / 'plan.html'}"
    for memory, verdict in ("1.0 MiB", "It fits"), ("1.0 KiB", "It does not fit"):
        plan(f"{flags} --memory {memory.replace(' ', '')}", LLAMA | SMALL)
        page = (tmp_path / "plan.html").read_text()
        assert "<title>LlamaForCausalLM on 6 x &#60;i&#62;&#38;</title>" in page
        assert "<i>" not in page
        words = verdict, "a batch of (6, 8)", f"limit, {memory}", "MFU", "optimizer, "
        assert [text for text in words if text not in page] == []
        assert ("leanest" in page) == (verdict != "It fits")


def test_an_output_does_not_overwrite_the_model_or_the_other_output(plan, tmp_path):
    for flags in f"--json {tmp_path / 'config.json'}", f"--json {tmp_path}/a --html {tmp_path}/a":
        status, text = plan(flags)
        assert (status, "would be lost" in text) == (2, True)


def test_the_default_memory_is_what_a_program_may_use(plan):
    assert "per device, of 75.2 GiB." in plan("--sequence 8", LLAMA | SMALL)[1]
    assert "per device, of 37.5 GiB." in plan("--sequence 8 --hardware a100-40gb", LLAMA | SMALL)[1]


@pytest.mark.parametrize(
    ("memory", "expected", "verdict"), [("1GiB", 0, "fits"), ("1MiB", 1, "does not fit")]
)
def test_a_check_gives_the_compilers_peak_beside_the_plans(plan, memory, expected, verdict):
    config = LLAMA | {"num_hidden_layers": 1}
    status, text = plan(f"--check --mesh x=2 --sequence 8 --inference --memory {memory}", config)
    assert status == expected
    planned = re.match(rf"It {verdict}: (.*?) per device", text)[1]
    compiled = re.search(
        rf"compiler needs (.*?) per device, where the plan says {planned}\. .* step {verdict} in",
        text,
    )[1]
    weights = 4 * hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(config)).num_parameters()
    assert parse_byte_count(compiled) > weights / 2


def test_a_check_that_fails_does_not_stop_the_plan(plan):
    status, text = plan("--check --hardware cpu --sequence 8", LLAMA | SMALL)
    assert status == 0
    assert text.startswith("It fits")
    assert "The plan was not checked: no plugin compiles for the CPU backend" in text


def test_weights_and_two_moments_are_split_by_the_layout(plan):
    weights = 4 * hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(LLAMA)).num_parameters()
    assert 3 * weights < peak_of(plan("--sequence 4 --layout data")) < 4.2 * weights
    for layout in "fsdp", "tensor":
        assert 3 * weights / 6 < peak_of(plan(f"--sequence 4 --layout {layout}")) < weights
    half = peak_of(plan("--sequence 4 --layout data --dtype bfloat16 --inference"))
    assert weights / 2 < half < weights * 0.6


def test_activations_are_split_and_shrink_with_the_options(plan):
    whole = peak_of(plan("--batch 96 --dtype float32 --mesh x=1"))
    split = peak_of(plan("--batch 96 --dtype float32"))
    assert split < whole / 5
    assert peak_of(plan("--batch 96 --dtype float32 --checkpointing")) < split * 0.6
    assert peak_of(plan("--batch 96 --autocast")) < split * 0.9


def test_the_search_prints_layouts_that_give_its_plan_again(plan, tmp_path):
    config, flags = LLAMA | {"num_hidden_layers": 2}, "--sequence 64 --batch 6 --memory 12MiB"
    assert plan(f"{flags} --layout data", config)[0] == 1
    answer = plan(f"{flags} --layout auto", config)
    (tmp_path / "layout.json").write_text(re.search(r"^\{$.*?^\}$", answer[1], re.M | re.S)[0])
    pinned = plan(f"{flags} --layout {tmp_path / 'layout.json'}", config)
    assert peak_of(pinned) == pytest.approx(peak_of(answer), rel=0.02)


def test_a_number_of_devices_gets_a_mesh(plan):
    status, text = plan("--devices 6 --layout auto --sequence 8", LLAMA | SMALL)
    assert status == 0
    assert "laid out by the search" in text
    assert "Plan for 6 devices (data=2, model=3)" in text
    status, text = plan("--devices 7 --layout auto --sequence 8 --memory 1KiB", LLAMA | SMALL)
    assert status == 1
    assert "Plan for 7 devices" in text
    assert plan("--devices 4 --mesh x=4")[0] == 2


def test_patterns_come_from_a_file(plan, tmp_path):
    patterns = {"*.up_proj.weight": ["model", None], "*.down_proj.weight": [None, "model"]}
    (tmp_path / "layout.json").write_text(json.dumps(patterns), "utf-8-sig")
    status, text = plan(f"--layout {tmp_path / 'layout.json'} --hardware cpu", encoding="utf-16")
    assert status == 0
    assert re.search("all_reduce +over model", text)
    weights = hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(LLAMA)).num_parameters()
    elsewhere = 4 * 2 * 256 * (700 - 234)  # of the matrices that the patterns split
    assert summary_in(text).inputs <= 1.01 * 12 * (weights - elsewhere)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("GPT2LMHeadModel", {"model_type": "gpt2", "n_layer": 1}),
        ("BertForSequenceClassification", {"model_type": "bert", **SMALL}),
        ("BertModel", {"model_type": "bert", **SMALL}),
        ("T5ForConditionalGeneration", {"model_type": "t5", "num_layers": 1}),
        ("ViTForImageClassification", {"model_type": "vit", **SMALL}),
        ("MixtralForCausalLM", {"model_type": "mixtral", "num_hidden_layers": 1}),
        ("ResNetForImageClassification", {"model_type": "resnet", "depths": [1, 1, 1, 1]}),
    ],
)
def test_other_architectures(plan, architecture, settings):
    status, text = plan("", settings | {"architectures": [architecture]})
    assert status == 0, text
    assert f"step of {architecture} " in text
    assert_fully_sharded(text)


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        ("--mesh data=0", LLAMA, "is not a mesh"),
        ("--mesh x=2,x=2", LLAMA, "is not a mesh"),
        ("--memory lots", LLAMA, "no amount of memory"),
        ("--hardware h1000", LLAMA, "Use one of a100, a100-40gb"),
        ("--layout ring", LLAMA, "neither one of axes, auto"),
        ("--html no/such/plan.html", LLAMA, "no such folder"),
        ("--json .", LLAMA, "it is a folder"),
        ("--hardware absent.json", LLAMA, "No such file"),
        ("--recompute some", LLAMA, "invalid choice"),
        ("--recompute none --checkpointing", LLAMA, "not allowed with"),
        ("--microbatches 0", LLAMA, "not a whole number"),
        ("--lora 0", LLAMA, "not a whole number"),
        ("--schedule 1f1b", LLAMA, "is for a pipeline"),
        ("--mesh stage=2 --schedule ring", LLAMA, "invalid choice"),
        ("--mesh stage=2 --layout auto", LLAMA, "does not search a pipeline"),
        ("--mesh stage=64 --sequence 8", LLAMA | SMALL, "Use fewer stages"),
        ("--layout axes", LLAMA, '"x"'),
        ("--batch 1000000", LLAMA, "Lower --batch"),
        ("--sequence 1025", {"model_type": "gpt2"}, "has 1024 positions"),
        ("--layout tensor", {"model_type": "bert", **SMALL}, "no tensor-parallel plan"),
        ("", "{", "is no model configuration"),
        ("", {}, "model_type"),
        ("", {"model_type": "nothing"}, "nothing"),
        ("", LLAMA | {"architectures": ["Nothing"]}, "has no Nothing"),
        ("", LLAMA | {"hidden_act": "nothing"}, "nothing"),
    ],
)
def test_bad_input_is_named(plan, flags, config, message):
    status, text = plan(flags, config)
    assert status == 2
    assert message in text


def test_a_path_that_is_not_there(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "absent"), "--mesh", "x=2"]) == 2
    assert "is no file or folder" in capsys.readouterr().err


def test_an_output_never_replaces_an_input(plan, tmp_path):
    (layout := tmp_path / "layout.json").write_text("{}")
    for flags in (f"--layout={layout} --json {layout}", f"--html {tmp_path}/config.json"):
        status, text = plan(flags)
        assert status == 2 and "is given twice" in text
    assert layout.read_text() == "{}"


def test_a_tiny_limit_on_the_cpu_gives_the_steps_own_figures(figures):
    found = figures("--sequence 64 --hardware cpu --memory 100B")
    assert not found["fits"] and memory_parts(found["text"])["weights"] > 0


def test_a_deep_mixture_fits_by_recomputing(figures):
    """Its routings offer hundreds of savings that are free, and that leave the peak as it is."""
    flags = "--mesh data=32,expert=64 --batch 4096 --sequence 4096 --microbatches 1"
    assert figures(flags, {"model_type": "deepseek_v3"})["fits"]
