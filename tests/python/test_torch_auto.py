"""shard_module(model, mesh, "auto"), and its layouts as patterns."""

import copy
import json

import pytest
import torch
import transformers as hf
from torch import nn

import shardwise as sw
import shardwise.torch as swt

MESH = sw.Mesh({"x": 2, "y": 2})


class Net(nn.Module):
    def __init__(self, width=96, hidden=500):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
            for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


def build(name):
    torch.manual_seed(0)
    if name == "net":
        return Net(), {"x": torch.randn(900, 96)}
    if name == "resnet":
        config = hf.ResNetConfig(embedding_size=10, hidden_sizes=[12], depths=[1], num_labels=3)
        batch = {"pixel_values": torch.randn(5, 3, 32, 32), "labels": torch.randint(3, (5,))}
        return hf.ResNetForImageClassification(config), batch
    config = hf.GPT2Config(vocab_size=101, n_embd=48, n_layer=2, n_head=6, n_positions=32)
    tokens, mask = torch.randint(101, (7, 21)), torch.ones(7, 21, dtype=torch.int64)
    mask[1, 15:] = 0
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    return hf.GPT2LMHeadModel(config).eval(), batch


def train(model, batch, device="mesh"):
    """The losses, and the metrics of each step."""
    optimizer, losses, metrics = torch.optim.AdamW(model.parameters(), eps=1e-5), [], []
    for _ in range(3):
        sw.reset_metrics()
        output = model(**{name: value.to(device) for name, value in batch.items()})
        loss = getattr(output, "loss", output)
        del output
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        swt.sync(wait=True)
        losses.append(loss.item())
        metrics.append(sw.metrics())
    return losses, metrics


def shardings(model):
    return {name: swt.sharding(p) for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", ["net", "gpt2", "resnet"])
def test_training_is_right_and_the_patterns_pin_it(name):
    model, batch = build(name)
    pinned = copy.deepcopy(model)
    expected, _ = train(copy.deepcopy(model), batch, "cpu")
    swt.shard_module(model, MESH, "auto", example=batch)
    swt.shard_module(pinned, MESH, json.loads(json.dumps(swt.patterns(model))))
    assert shardings(pinned) == shardings(model)

    losses, metrics = train(model, batch)
    assert losses == pytest.approx(expected, rel=1e-3)
    assert metrics[2]["compiles"] == 0
    assert train(pinned, batch)[1][2]["bytes_exchanged"] == metrics[2]["bytes_exchanged"] > 0


def test_a_limit_splits_the_weights_and_is_kept():
    model, batch = Net(hidden=4000), {"x": torch.randn(8, 96)}
    with pytest.raises(sw.MemoryLimitError, match="smallest limit") as refusal:
        swt.shard_module(model, MESH, "auto", example=batch, memory_limit="1MiB")
    assert str(refusal.value).startswith("shard_module: the smallest")
    assert "microbatches" in str(refusal.value) and "remat" not in str(refusal.value)
    assert swt.patterns(model) == {}
    limit = int(1.01 * refusal.value.plan.peak_bytes)  # the search has not seen the loss
    assert limit < 4 * sum(p.numel() for p in model.parameters()) * 1.3

    before = sw.metrics()["live_bytes"]
    swt.shard_module(model, MESH, "auto", example=batch, memory_limit=limit)
    assert train(model, batch)[1][2]["peak_bytes"] - before <= limit


def test_under_torch_compile_nothing_moves_early_or_compiles_twice():
    model, batch = build("net")
    expected, _ = train(copy.deepcopy(model), batch, "cpu")
    compiled = torch.compile(model, backend="shardwise", fullgraph=True)
    sw.reset_metrics()
    swt.shard_module(compiled, MESH, "auto", example=batch)
    assert sw.metrics()["bytes_uploaded"] == sw.metrics()["executions"] == 0
    assert swt.patterns(compiled)["forward(x)"][0] is not None

    with torch._dynamo.config.patch(error_on_recompile=True):
        losses, metrics = train(compiled, batch)
    assert losses == pytest.approx(expected, rel=1e-3)
    # The second step is the first that has the optimizer's state.
    assert metrics[1]["compiles"] <= 1 and metrics[2]["compiles"] == 0
    assert metrics[2]["bytes_exchanged"] > 0


def test_annotations_stand():
    model, batch = build("net")
    cut = sw.Split("y", sizes=[300, 200])
    swt.shard_module(model, MESH, {"*.0.weight": (cut, sw.ANY), "*.2.weight": ()})
    swt.shard_module(model, MESH, "auto", example=batch)
    patterns = swt.patterns(model)
    assert patterns["blocks.*.0.weight"][0] == {"axes": "y", "sizes": [300, 200]}
    assert patterns["blocks.*.2.weight"] == (None, None)
    assert shardings(swt.shard_module(Net(), MESH, patterns)) == shardings(model)

    x = swt.mark_sharding(batch["x"].to("mesh"), MESH, (None, "x"))
    model(x).item()
    assert swt.sharding(x).spec == (None, "x")


def test_a_meta_model_is_searched_for_inference():
    with torch.device("meta"), torch.no_grad():
        model = Net(width=4096, hidden=16384)
        swt.shard_module(model, MESH, "auto", {"x": torch.empty(4, 4096)}, memory_limit="400MiB")
    assert all(swt.unwrap(p).state == "placeholder" for p in model.parameters())


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("auto", {}, "needs a batch"),
        ("fsdp", {"example": {}}, 'is for the layout "auto"'),
        ({"forward(y)": ("x", None)}, {}, r"names no argument. forward takes \(x\)"),
        ({"forward(x)": ("z", None)}, {}, 'names the axis "z"'),
    ],
)
def test_bad_requests_are_refused(layout, options, message):
    with pytest.raises(sw.ShardingError, match=message):
        swt.shard_module(Net(), MESH, layout, **options)
