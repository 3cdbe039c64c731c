"""Unmodified PyTorch models train, evaluate and generate in a pipeline, with the CPU's answers."""

from pathlib import Path

import pytest

import shardwise as sw
from hugging_face import (
    WORDS,
    assert_same_weights,
    forget_accelerate,
    hf,
    llama,
    logged,
    token_rows,
    trained,
)
from jobs import run_job
from torch_probes import close, shard_shapes, swt, torch

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4, "vocab_size": 256}
WIDE |= {"num_hidden_layers": 3, "initializer_range": 0.05}
MATRIX_BYTES = 4 * 256 * 256  # of each of a wide model's, which outweighs all its activations
CHECKPOINTS = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    forget_accelerate()


def pipeline(**axes):
    return sw.Mesh(axes, stages="stage")


def stages_of(tensors):
    return [swt.sharding(tensor).mesh.stage for tensor in tensors]


def tied_llama():
    return llama(num_hidden_layers=2, tie_word_embeddings=True)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def training(model, tokens):
    """Yields the loss of each step."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
    while True:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def first(count, losses):
    return [next(losses) for _ in range(count)]


def generated(model, prompt, count=6, **options):
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return model.eval().generate(prompt.to(model.device), **lengths, **options)


@pytest.mark.parametrize(
    ("build", "axes", "options"),
    [
        (tied_llama, {"stage": 2, "data": 2}, {}),
        (tied_llama, {"replica": 2, "stage": 2, "model": 2}, {"microbatches": 2}),
        (t5, {"stage": 3}, {"microbatches": 3, "schedule": "gpipe"}),
    ],
    ids=["auto", "every axis", "t5"],
)
def test_a_model_trains_as_on_the_cpu(build, axes, options):
    model, reference = swt.shard_module(build(), pipeline(**axes), **options), build()
    tokens = token_rows(5)
    expected = first(3, training(reference, tokens))
    assert first(3, training(model, tokens)) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(model, reference)
    assert set(stages_of(model.parameters())) == set(range(axes["stage"]))


def test_weights_go_straight_to_their_stages_and_stay_there(tmp_path):
    llama(**WIDE).save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    sw.reset_metrics()
    swt.shard_module(model, pipeline(stage=3), microbatches=2, schedule="1f1b")
    assert sw.metrics()["bytes_uploaded"] == 0

    tokens = token_rows(2, 3)
    losses = training(model, tokens)
    next(losses)
    swt.sync(wait=True)
    weights = sum(4 * weight.numel() for weight in model.parameters())
    assert weights <= sw.metrics()["bytes_uploaded"] < weights + MATRIX_BYTES
    assert 0 < sw.metrics()["bytes_exchanged"] < MATRIX_BYTES
    stages = stages_of(model.parameters())
    assert set(stages) == {0, 1, 2}

    @torch.no_grad()
    def evaluate():
        return model(input_ids=tokens, labels=tokens).loss.item()

    for work in lambda: next(losses), evaluate, lambda: generated(model, tokens[:1], 3):
        work(), work()
        sw.reset_metrics()
        work()
        swt.sync(wait=True)
        assert sw.metrics()["compiles"] == 0
        assert 0 < sw.metrics()["bytes_exchanged"] < MATRIX_BYTES
    assert stages_of(model.parameters()) == stages


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("build", [tied_llama, t5])
def test_generate_gives_the_cpus_tokens(build, options):
    model, prompt = swt.shard_module(build(), pipeline(stage=2, data=2)), token_rows(4)
    expected = generated(build(), prompt, **options)
    assert generated(model, prompt, **options).tolist() == expected.tolist()


def test_a_tied_table_does_not_cross_for_each_token():
    model = llama(**WIDE, tie_word_embeddings=True)
    swt.shard_module(model, pipeline(stage=3), microbatches=2)
    sw.reset_metrics()
    generated(model, token_rows(2, 3), 8)
    assert sw.metrics()["bytes_exchanged"] < 2 * MATRIX_BYTES  # once, for the prompt


def test_a_model_from_scratch_keeps_gradients_and_state_with_their_weights():
    with torch.device("meta"):
        model = llama(**WIDE, tie_word_embeddings=True)
    swt.shard_module(model, pipeline(stage=3), microbatches=2, schedule="1f1b")
    model.to_empty(device="mesh").init_weights()
    model.tie_weights()
    optimizer, tokens = torch.optim.AdamW(model.parameters()), token_rows(2, 3)
    model(input_ids=tokens, labels=tokens).loss.backward()
    swt.sync()
    matrices = [weight for weight in model.parameters() if weight.ndim == 2]
    stages = stages_of(matrices)
    assert stages == sorted(stages) and set(stages) == {0, 1, 2}
    assert stages_of(weight.grad for weight in matrices) == stages
    optimizer.step()
    swt.sync()
    assert stages_of(matrices) == stages
    assert stages_of(optimizer.state[weight]["exp_avg"] for weight in matrices) == stages


def test_keys_and_values_lie_on_the_stage_of_their_layer():
    model = swt.shard_module(llama(**WIDE), pipeline(stage=3))
    cache = generated(model, token_rows(2), return_dict_in_generate=True).cache
    swt.sync()
    attentions = [layer.self_attn for layer in model.model.layers]
    assert stages_of(x.keys for x in cache.layers) == stages_of(a.k_proj.weight for a in attentions)
    assert len(set(stages_of(x.values for x in cache.layers))) > 1


def test_dropout_and_checkpoints_give_one_devices_gradients():
    def gradients(mesh, **options):
        model = llama(num_hidden_layers=2, attention_dropout=0.3).train()
        model.gradient_checkpointing_enable()
        swt.shard_module(model, mesh, **options)
        for rows in 4, 3:  # they add up
            model(input_ids=token_rows(rows), labels=token_rows(rows)).loss.backward()
        return [weight.grad.cpu() for weight in model.parameters()]

    close(gradients(pipeline(stage=2), microbatches=3), gradients(sw.Mesh({"data": 1})))


def train_in_job(folder, *expected):
    model = swt.shard_module(tied_llama(), pipeline(stage=2), microbatches=2)
    trainer = trained(model, Path(folder), gradient_accumulation_steps=2, **CHECKPOINTS)
    losses = logged(trainer) + logged(trainer, "eval_loss")
    assert losses == pytest.approx([float(loss) for loss in expected], rel=1e-4)
    reference = hf.AutoModelForCausalLM.from_pretrained(Path(folder, "checkpoint-4"))
    assert generated(model, token_rows()).tolist() == generated(reference, token_rows()).tolist()


def test_trainer_runs_a_stage_in_each_process_and_resumes_on_another_mesh(tmp_path):
    options = {"gradient_accumulation_steps": 2}
    alone = trained(tied_llama(), tmp_path / "alone", **options, **CHECKPOINTS)
    run_job(train_in_job, tmp_path, *logged(alone), *logged(alone, "eval_loss"), processes=2)

    model = swt.shard_module(tied_llama(), pipeline(stage=3, data=2), microbatches=2)
    resumed = trained(model, tmp_path / "again", resume=tmp_path / "checkpoint-2", **options)
    assert logged(resumed) == pytest.approx(logged(alone), rel=1e-4)
    assert_same_weights(model, alone.model)
    moments = [resumed.optimizer.state[weight]["exp_avg"] for weight in model.parameters()]
    assert stages_of(moments) == stages_of(model.parameters())


@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_the_first_and_last_axes_are_those_of_a_stage(layout):
    mesh = pipeline(stage=2, x=2) if layout == "fsdp" else pipeline(x=2, stage=2)
    model = swt.shard_module(llama(), mesh, layout, microbatches=2)
    close(model(token_rows()).logits, llama()(token_rows()).logits)
    assert shard_shapes(model.model.layers[0].mlp.up_proj.weight) == [(12, 16), (12, 16)]


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        (sw.Mesh({"stage": 2}), {}, 'Add stages="stage"'),
        (sw.Mesh({"data": 2}), {"schedule": "1f1b"}, "a schedule is for a pipeline"),
        (pipeline(stage=2), {"schedule": "fast"}, 'no schedule "fast"'),
        (pipeline(stage=2), {"layout": "auto", "example": {}}, 'does not search .* Give "axes"'),
        (pipeline(stage=2), {"layout": "tensor"}, "no axis for tensor parallelism"),
        (pipeline(stage=2), {"layout": {"lm_head.*": ("stage", None)}}, "axis of the stages"),
    ],
)
def test_a_mistake_is_refused_before_the_model_moves(mesh, options, message):
    model = llama()
    with pytest.raises(sw.ShardingError, match=message):
        swt.shard_module(model, mesh, **options)
    assert model.device.type == "cpu"
