"""transformers' masks: none made from positions is a square, and all give the CPU's answer."""

import types

import pytest

import shardwise as sw
from hugging_face import WORDS, arguments, hf, logged, token_rows
from shardwise.torch._device.masks import structure_of
from shardwise.torch._models.staging import Step
from torch_probes import close, swt, torch

masking = pytest.importorskip("transformers.masking_utils")
attend = torch.nn.functional.scaled_dot_product_attention

ROWS, LENGTH = 3, 13
GRID = sw.Mesh({"data": 2, "context": 3})


def padding(length=LENGTH):
    """On the right, on the left, and none."""
    places = torch.arange(length)
    return torch.stack([places < length - 4, places >= 5, places >= 0]).long()


def packed_positions(length=LENGTH):
    documents = [(3, 6, length - 9), (length,), (1, length - 1)]
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in documents])


def on(device, tree):
    return sw.tree_map(lambda x: x.to(device) if torch.is_tensor(x) else x, tree)


# ---- Masks alone

MAKERS = {
    "causal": masking.create_causal_mask,
    "window": masking.create_sliding_window_causal_mask,
    "chunks": masking.create_chunked_causal_mask,
    "both ways": masking.create_bidirectional_mask,
    "radius": masking.create_bidirectional_sliding_window_mask,
}


def cache_of(offset, keys, first=0):
    return types.SimpleNamespace(
        get_query_offset=lambda layer: offset, get_mask_sizes=lambda *_: (keys, first)
    )


def make(kind, device, queries=LENGTH, implementation="sdpa", **given):
    config = hf.PreTrainedConfig(sliding_window=4, attention_chunk_size=5)
    config._attn_implementation = implementation
    options = {"attention_mask": None, "cache": None} | on(device, given)
    return MAKERS[kind](config, torch.zeros(ROWS, queries, 1, device=device), **options)


def attended(mask, device, shape=(LENGTH, LENGTH), order=1):
    """The result, and the gradient of its squares or of the squares of that gradient."""
    seeded = torch.Generator().manual_seed(0)
    sizes = (4, shape[0]), (2, shape[1]), (2, shape[1])
    qkv = [torch.randn(ROWS, *s, 4, generator=seeded).to(device).requires_grad_() for s in sizes]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = [out := attend(*qkv, mask, enable_gqa=True)]
    for left in reversed(range(order)):
        loss = sum(x.square().sum() for x in results)
        results = torch.autograd.grad(loss, qkv, create_graph=left > 0)
    return [out, *results]


INPUTS = {
    "padded": {"attention_mask": padding()},
    "packed": {"position_ids": packed_positions()},
    "after a cache": {"queries": 6, "attention_mask": padding(), "cache": cache_of(7, 13)},
    "after a window": {"queries": 6, "attention_mask": padding(), "cache": cache_of(7, 9, 4)},
    "with room": {"queries": 6, "attention_mask": padding(), "cache": cache_of(7, 20)},
}


@pytest.mark.parametrize("inputs", INPUTS)
@pytest.mark.parametrize("kind", MAKERS)
def test_a_structure_gives_what_its_square_does(kind, inputs):
    expected, mask = (make(kind, device, **INPUTS[inputs]) for device in ("cpu", "mesh"))
    assert structure_of(mask) is not None
    close(attended(mask, "mesh", mask.shape[2:]), attended(expected, "cpu", mask.shape[2:]))
    assert torch.equal(mask.cpu(), expected) and mask.stride() == expected.stride()


@pytest.mark.parametrize("kind", ["causal", "window", "chunks"])
def test_the_length_of_a_cache_may_be_data(kind):
    def with_length(length, device):
        cache = cache_of(torch.tensor(length, device=device), 16)
        return make(kind, device, 6, attention_mask=padding(length + 6), cache=cache)

    for length in 0, 7, 10:
        mask, expected = with_length(length, "mesh"), with_length(length, "cpu")
        assert structure_of(mask) is not None
        close(attended(mask, "mesh", (6, 16)), attended(expected, "cpu", (6, 16)))
        assert torch.equal(mask.cpu(), expected)
    with pytest.raises(RuntimeError, match="the cache is too short"):
        attended(with_length(11, "mesh"), "mesh", (6, 16))[0].cpu()


def test_a_structure_has_second_derivatives():
    masks = {d: make("window", d, position_ids=packed_positions()) for d in ("mesh", "cpu")}
    close(*(attended(mask, device, order=2) for device, mask in masks.items()), 1e-3)


def written(mask):
    mask[0, :, :, 2] = True
    return mask


def written_through_a_view(mask):
    mask[:, 0].mT[:, :3].fill_(False)
    return mask


EDITS = {
    "written": written,
    "written through a view": written_through_a_view,
    "transposed": lambda mask: mask.mT,
    "one row for all": lambda mask: mask[1:2],
    "one query for all": lambda mask: mask[:, :, -1:],
    "joined": lambda mask: mask | mask.mT,
    "additive": lambda mask: torch.where(mask, 0.0, -1e9),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_mask_that_is_changed_counts_as_it_then_is(edit):
    masks = {d: EDITS[edit](make("window", d, attention_mask=padding())) for d in ("mesh", "cpu")}
    close(*(attended(mask, device) for device, mask in masks.items()))


def test_a_mask_keeps_the_padding_that_it_was_made_with():
    given = padding().bool().to("mesh")
    mask = make("causal", "mesh", attention_mask=given)
    given.fill_(False)
    expected = make("causal", "cpu", attention_mask=padding())
    close(attended(mask, "mesh"), attended(expected, "cpu"))
    assert torch.equal(mask.cpu(), expected)


OVERLAYS = {
    "a prefix": {"or_mask_function": lambda row, head, query, key: key < 3},
    "strides": {"and_mask_function": lambda row, head, query, key: (query - key) % 2 == 0},
    "images": {"block_sequence_ids": torch.tensor([-1, 0, 0, 0, -1, *[1] * 8]).repeat(ROWS, 1)},
}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_other_masks_stay_squares(overlay):
    given = {"attention_mask": padding(), **OVERLAYS[overlay]}
    masks = {device: make("window", device, **given) for device in ("mesh", "cpu")}
    close(*(attended(mask, device) for device, mask in masks.items()))


@pytest.mark.parametrize("given", [padding(), torch.ones(ROWS, LENGTH)])
def test_gemmas_masks_for_images_name_their_arguments(given):
    from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

    def masks(device):
        config = hf.PreTrainedConfig(sliding_window=4)
        config._attn_implementation = "sdpa"
        inputs = torch.zeros(ROWS, LENGTH, 1), given, None, None, *OVERLAYS["images"].values()
        return create_masks_for_vision_model(config, *on(device, inputs))

    torch.testing.assert_close(on("cpu", masks("mesh")), masks("cpu"))


def test_only_positions_that_count_up_need_no_look():
    places = torch.arange(LENGTH, device="mesh")
    sw.reset_metrics()
    for positions in (places + 5)[None], places.expand(ROWS, -1), torch.arange(LENGTH)[None]:
        assert make("causal", "mesh", position_ids=positions) is None
    assert make("causal", "mesh", attention_mask=torch.ones(ROWS, LENGTH)) is None
    assert sw.metrics()["executions"] == 0
    for positions in (
        (places + places)[None],
        places[:ROWS, None].expand(-1, LENGTH),
        places[None] % 5,
    ):
        expected = make("causal", "cpu", position_ids=positions)
        assert torch.equal(make("causal", "mesh", position_ids=positions).cpu(), expected)


# ---- Whole models

MIXED = ["sliding_attention", "full_attention"]
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "batched_mm"}
FAMILIES = {
    "mistral": {"sliding_window": 4},
    "qwen3": {"sliding_window": 4, "use_sliding_window": True, "layer_types": MIXED},
    "gemma3_text": {"sliding_window": 4, "layer_types": MIXED},
    "gpt_oss": {"sliding_window": 4, **EXPERTS},
    "llama4_text": {"attention_chunk_size": 5, "moe_layers": [], "intermediate_size_mlp": 24},
    "modernbert": {
        "local_attention": 6,
        "cls_token_id": 1,
        "sep_token_id": 2,
        "layer_types": MIXED,
    },
}
BATCHES = {
    "padded": lambda length: {"attention_mask": padding(length)},
    "packed": lambda length: {"position_ids": packed_positions(length)},
    "plain": lambda length: {},
}


def build(family, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
    sizes["num_hidden_layers"] = 2 if "layer_types" in FAMILIES[family] else 1
    config = hf.AutoConfig.for_model(family, **sizes | FAMILIES[family] | options)
    kind = hf.AutoModelForMaskedLM if family == "modernbert" else hf.AutoModelForCausalLM
    return kind.from_config(config)


def batch_of(kind, length=LENGTH):
    tokens = token_rows(ROWS, length)
    return {"input_ids": tokens, "labels": tokens, "use_cache": False, **BATCHES[kind](length)}


def results(model, batch, forward=None):
    """The logits of all rows, padded ones included, and the gradients."""
    output = (forward or model)(**batch)
    output.loss.backward()
    swt.sync()
    return [output.logits, *(p.grad for p in model.parameters())]


@pytest.fixture
def squares(monkeypatch):
    """Counts the masks whose square has been recorded, and attention's masks that are squares."""
    from shardwise.torch._device.masks import Structure
    from shardwise.torch._handlers import attention

    seen, square, attend = [], Structure.square, attention.whole

    def whole(composite, plain, *args):
        call = attention._Call(*args)
        if call.mask is not None and min(call.mask.shape[-2:]) > 1:
            seen.append("a square mask")
        return attend(composite, plain, *args)

    monkeypatch.setattr(Structure, "square", lambda *args: seen.append("read") or square(*args))
    monkeypatch.setattr(attention, "whole", whole)
    return seen


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("mistral", "padded"),
        ("qwen3", "packed"),
        ("gemma3_text", "padded"),
        ("gpt_oss", "packed"),
        ("llama4_text", "padded"),
        ("llama4_text", "packed"),
        ("modernbert", "padded"),
    ],
)
def test_a_model_gives_the_cpus_logits_and_gradients(family, kind, squares):
    model = swt.shard_module(build(family), GRID)
    close(results(model, batch_of(kind)), results(build(family), batch_of(kind)))
    assert squares == []


WAYS = ["checkpointed", "microbatches", "compiled"]


@pytest.mark.parametrize(
    ("family", "kind", "way"),
    [("mistral", "packed", way) for way in (*WAYS, "reentrant", "compiled by layers")]
    + [("gpt_oss", "padded", way) for way in (*WAYS, "bfloat16", "autocast")],
)
def test_a_structure_holds_however_the_step_is_run(family, kind, way, squares):
    options = {"microbatches": {"microbatches": 2}, "bfloat16": {"compute_dtype": torch.bfloat16}}
    model, forward = swt.shard_module(build(family), GRID, **options.get(way, {})), None
    torch.compiler.reset()
    if way in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    elif way == "compiled":
        forward = torch.compile(model, fullgraph=True)
    elif way == "compiled by layers":
        for layer in model.model.layers:
            layer.self_attn.compile(fullgraph=True)
    elif way == "autocast":
        forward = torch.autocast("mesh", torch.bfloat16)(model)
    actual = results(model, on("mesh", batch_of(kind)), forward)
    expected = results(build(family), batch_of(kind))
    if way in ("bfloat16", "autocast"):
        assert (actual[0].float().cpu() - expected[0]).abs().median() < 0.02
    else:
        close(actual, expected)
    assert squares == []


@pytest.mark.parametrize("kind", BATCHES)
def test_a_step_is_one_launch_and_other_masks_compile_nothing(kind):
    model, batch = swt.shard_module(build("mistral"), GRID), batch_of(kind)
    for rows in [0, 1, 2], [2, 0, 0]:
        sw.reset_metrics()
        model.zero_grad()
        results(model, {k: x[rows] if torch.is_tensor(x) else x for k, x in batch.items()})
    assert (sw.metrics()["compiles"], sw.metrics()["executions"]) == (0, 1)


@pytest.mark.parametrize(("family", "kind"), [("gemma3_text", "packed"), ("gpt_oss", "padded")])
def test_memory_grows_with_the_length_and_not_its_square(family, kind):
    def peak(length):
        model = swt.shard_module(build(family), sw.Mesh({"data": 1}))
        step = Step(model, on("mesh", batch_of(kind, length)))
        return sw.jit(step.function).compile(*step.arguments()).plan.peak_bytes

    assert peak(32768) < 4.2 * peak(8192)


@pytest.mark.parametrize("kind", BATCHES)
def test_what_a_device_holds_and_receives_does_not_grow_with_the_context_axis(kind):
    def per_device(devices):
        model = build("mistral", hidden_size=256, head_dim=64, sliding_window=256)
        swt.shard_module(model, sw.Mesh({"context": devices}, backend=sw.Hardware.named("h100")))
        step = Step(model, on("mesh", batch_of(kind, 8192 * devices)))
        plan = sw.jit(step.function).compile(*step.arguments()).plan
        return plan.peak_bytes, plan.bytes_exchanged / (devices - 1)

    assert per_device(8) == pytest.approx(per_device(4), rel=0.15)


def test_dropout_is_drawn_again_by_a_checkpoint():
    def run(is_checkpointed):
        model = swt.shard_module(build("gpt_oss", attention_dropout=0.3), sw.Mesh({"context": 2}))
        if is_checkpointed:
            model.gradient_checkpointing_enable()
        return results(model, batch_of("padded"))

    plain = run(False)
    close(run(True), plain)
    assert (plain[0].cpu() - build("gpt_oss")(**batch_of("padded")).logits).abs().max() > 0.1


def test_a_checkpoint_round_a_model_records_the_same_once_its_mask_is_known():
    model, tokens = swt.shard_module(build("mistral"), GRID), token_rows().to("mesh")
    mask, reference = torch.ones_like(tokens), build("mistral")
    loss = torch.utils.checkpoint.checkpoint(
        lambda: model(tokens, mask, labels=tokens, use_cache=False).loss, use_reentrant=False
    )
    swt.sync()
    loss.backward()
    reference(token_rows(), labels=token_rows()).loss.backward()
    close(model.lm_head.weight.grad, reference.lm_head.weight.grad)


def test_keys_are_not_repeated_for_each_query_head(monkeypatch):
    monkeypatch.delattr(hf.integrations.sdpa_attention, "repeat_kv")
    swt.shard_module(build("mistral"), GRID)(**batch_of("padded"))


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_eager_attention_gives_its_weights(family):
    model, reference = (build(family, attn_implementation="eager") for _ in range(2))
    batch = batch_of("padded") | {"output_attentions": True}
    actual, expected = swt.shard_module(model, GRID)(**batch), reference(**batch)
    close((actual.logits, actual.attentions), (expected.logits, expected.attentions))


def test_a_hook_sees_the_weights_of_attention_with_sinks():
    seen = []
    for model in swt.shard_module(build("gpt_oss"), GRID), build("gpt_oss"):
        model.model.layers[0].self_attn.register_forward_hook(lambda *call: seen.append(call[2][1]))
        model(**batch_of("padded"))
    close(*seen)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_a_users_own_square_is_followed(family):
    seen = torch.rand(ROWS, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) < 0.3
    seen[0, 0, 4] = False
    mask = seen if family == "mistral" else torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    batch = batch_of("plain") | {"attention_mask": mask}
    close(results(swt.shard_module(build(family), GRID), batch), results(build(family), batch))


def test_vmap_over_the_sinks_alone():
    def mapped(model):
        layer, states = model.model.layers[0].self_attn, torch.arange(80.0).view(1, 5, 16).sin()
        states, places, sinks = on(model.device, (states, torch.arange(5)[None], torch.eye(2, 4)))
        inputs = states, model.model.rotary_emb(states, places), None
        call = torch.func.functional_call
        return torch.vmap(lambda own: call(layer, {"sinks": own}, inputs)[0])(sinks)

    close(mapped(swt.shard_module(build("gpt_oss"), GRID)), mapped(build("gpt_oss")))


def test_sinks_have_second_derivatives():
    def penalty_gradient(model):
        sinks = model.model.layers[0].self_attn.sinks
        (first,) = torch.autograd.grad(model(**batch_of("padded")).loss, sinks, create_graph=True)
        return torch.autograd.grad(first.square().sum(), sinks)

    model = swt.shard_module(build("gpt_oss"), sw.Mesh({"context": 2}))
    close(penalty_gradient(model), penalty_gradient(build("gpt_oss")), 1e-6)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_generate_gives_the_cpus_tokens_with_no_square_and_compiles_once(family, squares):
    model, reference = swt.shard_module(build(family).eval(), GRID), build(family).eval()
    for length in 11, 11, 16:  # the first call lays out the buffers that have no annotation
        mask = (torch.arange(length) >= torch.tensor([[0], [length - 11], [16 - length]])).long()
        given = {"input_ids": token_rows(ROWS, length), "attention_mask": mask}
        given |= {"max_new_tokens": 4, "min_new_tokens": 4}
        sw.reset_metrics()
        assert torch.equal(model.generate(**given).cpu(), reference.generate(**given))
    assert sw.metrics()["compiles"] == 0 and squares == []


def test_trainer_gives_the_cpus_losses(tmp_path, squares):
    def losses(model):
        tokens, mask = token_rows(ROWS, LENGTH), padding()
        columns = {
            "input_ids": tokens,
            "attention_mask": mask,
            "labels": tokens.where(mask > 0, -100),
        }
        data = [{name: x[row] for name, x in columns.items()} for row in (0, 0, 1, 2, 2, 2)]
        settings = arguments(tmp_path, per_device_train_batch_size=2, max_steps=3)
        trainer = hf.Trainer(model, settings, train_dataset=data)
        trainer.train()
        return logged(trainer)

    actual = losses(swt.shard_module(build("mistral"), GRID))
    assert actual == pytest.approx(losses(build("mistral")), rel=1e-4) and squares == []
