"""Hugging Face models, unmodified, on a mesh that divides none of their sizes."""

import pytest

import shardwise as sw
from torch_probes import by_rows, close, swt, torch

hf = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 53,
    "hidden_size": 20,
    "intermediate_size": 29,
    "num_hidden_layers": 1,
    "num_attention_heads": 5,
}
EXPERTS = {"num_key_value_heads": 1, "num_local_experts": 3, "experts_implementation": "batched_mm"}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=53, n_embd=20, n_layer=1, n_head=5, bos_token_id=0, eos_token_id=0)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=1)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=53, d_model=20, d_kv=4, d_ff=29, num_layers=1, decoder_start_token_id=0
        )
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **EXPERTS)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=4)),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=5, hidden_sizes=[8], depths=[1])
    ),
}


def build(name):
    torch.manual_seed(0)
    model = MODELS[name]().train(name == "resnet")  # the others would drop out differently
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(5, 3, 16, 16), "labels": torch.randint(2, (5,))}
    tokens, mask = torch.randint(3, 53, (5, 7)), torch.ones(5, 7, dtype=torch.int64)
    mask[1, 4:] = 0
    return model, {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.where(mask > 0, -100),
    }


def split_weights(model, mesh, axis):
    for parameter in model.parameters():
        if parameter.ndim > 1:
            swt.mark_sharding(parameter, mesh, (axis, *[None] * (parameter.ndim - 1)))


def train(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)
    schedule, losses, compiles = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), [], []
    for _ in range(3):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        swt.sync()
        losses.append(loss.item())
        compiles.append(sw.metrics()["compiles"])
    return losses, compiles


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_on_the_cpu_and_stops_compiling(name, grid):
    expected, _ = train(*build(name))
    for axis in None, "x", "y":  # data-parallel, fully sharded, tensor-parallel
        model, batch = build(name)
        split_weights(model.to("mesh"), grid, axis)
        losses, compiles = train(model, {key: by_rows(x, grid) for key, x in batch.items()})
        assert losses == pytest.approx(expected, abs=1e-4)
        assert compiles[1] == compiles[2]


def test_save_pretrained_sees_the_ties(grid, tmp_path):
    model, _ = build("gpt2")
    split_weights(model.to("mesh"), grid, "y")
    model.save_pretrained(tmp_path)
    close(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict(), 0)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "repetition_penalty": 1.3}])
def test_generate_gives_the_cpus_tokens(options, grid):
    model, batch = build("gpt2")
    prompt, options = batch["input_ids"][:2], dict(max_new_tokens=4, pad_token_id=0, **options)
    expected = model.generate(prompt, **options)
    split_weights(model.to("mesh"), grid, "y")
    assert model.generate(prompt.to("mesh"), **options).tolist() == expected.tolist()
