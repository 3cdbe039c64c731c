"""transformers' Trainer, TRL and PEFT, with a sharded model and no other change."""

import gc
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from hugging_face import (
    MESH,
    WORDS,
    arguments,
    assert_same_weights,
    examples,
    forget_accelerate,
    hf,
    llama,
    logged,
    sharded,
    token_rows,
    trained,
    word_tokenizer,
)
from jobs import run_job
from torch_probes import close, shard_shapes, swt, torch

peft = pytest.importorskip("peft")

SAVING = {"save_strategy": "steps", "save_steps": 2}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    forget_accelerate()


def with_lora(model):
    """The adapters are drawn on the CPU wherever the model is."""
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"]))


def rows_seen_by(module):
    seen = []
    module.register_forward_hook(lambda _, __, y: seen.append(y.detach()))
    return lambda: [shape[0] for shape in shard_shapes(seen[0])]


def test_it_trains_and_evaluates_as_on_the_cpu(tmp_path):
    options = EVALUATING | {"gradient_accumulation_steps": 2, "max_grad_norm": 0.1}
    expected = trained(llama(), tmp_path, **options)
    assert expected.model.device.type == "cpu"

    model = sharded(llama())
    rows = rows_seen_by(model.model.norm)
    actual = trained(model, tmp_path, **options)
    for key in "loss", "eval_loss", "grad_norm":
        assert logged(actual, key) == pytest.approx(logged(expected, key), rel=1e-4)
    assert rows() == [2, 2, 0]
    weight = model.lm_head.weight
    assert shard_shapes(weight) == [(17, 16), (17, 16), (16, 16)]
    assert shard_shapes(actual.optimizer.state[weight]["exp_avg"]) == shard_shapes(weight)


def test_later_steps_compile_nothing(tmp_path):
    class Count(hf.TrainerCallback):
        def on_log(self, *_, **__):
            compiles.append(sw.metrics()["compiles"])

    compiles, settings = [], arguments(tmp_path, max_steps=6)
    hf.Trainer(sharded(llama()), settings, train_dataset=examples(), callbacks=[Count]).train()
    assert compiles[2] == compiles[5]


def test_batches_of_any_length_compile_a_few_times_and_give_the_cpus_losses(tmp_path):
    data = [{"input_ids": token_rows(1, 3 + 2 * i)[0]} for i in range(14)]
    collator = hf.DataCollatorForLanguageModeling(word_tokenizer(), mlm=False)

    def run(model):
        lengths = set()
        model.lm_head.register_forward_hook(lambda _, __, y: lengths.add(y.shape[1]))
        options = {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 2}
        settings = arguments(tmp_path, max_steps=14, **options)
        trainer = hf.Trainer(model, settings, collator, train_dataset=data, eval_dataset=data)
        trainer.train()
        return [*logged(trainer), trainer.evaluate()["eval_loss"]], lengths

    losses, lengths = run(sharded(llama()))
    assert losses == pytest.approx(run(llama())[0], rel=1e-3)
    assert lengths == {16, 32}


def padded_examples(side, labels_padding=False):
    rows = token_rows(16, 6)
    mask = torch.arange(6) < 3 + torch.arange(16)[:, None] % 4
    mask = mask if side == "right" else mask.flip(1)
    labels = rows if labels_padding else rows.masked_fill(~mask, -100)
    return [
        {"input_ids": rows[i], "attention_mask": mask[i].long(), "labels": labels[i]}
        for i in range(16)
    ]


@pytest.mark.parametrize("side", [None, "right", "left"])
def test_a_step_reads_nothing_and_is_one_program(side, tmp_path):
    data = padded_examples(side) if side else examples()

    class Count(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            launches.append(sw.metrics()["executions"])

    launches, settings = [], arguments(tmp_path, logging_strategy="no")
    hf.Trainer(sharded(llama()), settings, train_dataset=data, callbacks=[Count]).train()
    assert launches[3] - launches[1] == 2


@pytest.mark.parametrize("padding", [("right",), ("right", True), ("left",)], ids=str)
def test_a_mask_is_left_out_only_where_no_loss_needs_it(padding, tmp_path):
    def losses(model):
        return logged(trained(model, tmp_path, data=padded_examples(*padding), max_steps=2))

    assert losses(sharded(llama())) == pytest.approx(losses(llama()), rel=1e-4)


@pytest.mark.parametrize("filters", [True, False])
def test_a_loss_that_is_not_finite_is_logged_as_on_the_cpu(filters, tmp_path):
    class Spoiled(hf.Trainer):
        def training_step(self, *args):
            return super().training_step(*args) * (math.inf if self.state.global_step == 1 else 1)

    def losses(model):
        options = SAVING | {"logging_steps": 2, "logging_nan_inf_filter": filters}
        trainer = Spoiled(model, arguments(tmp_path, **options), train_dataset=examples())
        trainer.train()
        saved = torch.load(tmp_path / "checkpoint-2" / "training_args.bin", weights_only=False)
        assert saved.logging_nan_inf_filter == trainer.args.logging_nan_inf_filter == filters
        return logged(trainer)

    actual = losses(sharded(llama()))
    assert math.isfinite(actual[0]) == filters
    assert actual == pytest.approx(losses(llama()), rel=1e-4, nan_ok=True)


def test_bfloat16_autocasts_on_the_mesh(tmp_path):
    model, dtypes = sharded(llama()), set()
    model.lm_head.register_forward_hook(lambda _, __, y: dtypes.add(y.dtype))
    expected = logged(trained(llama(), tmp_path))
    assert logged(trained(model, tmp_path, bf16=True)) == pytest.approx(expected, abs=0.05)
    assert dtypes == {torch.bfloat16}


def test_a_model_from_model_init_stays_on_the_mesh(tmp_path):
    settings = arguments(tmp_path, max_steps=1)
    trainer = hf.Trainer(
        model_init=lambda: sharded(llama()), args=settings, train_dataset=examples()
    )
    trainer.train()
    assert swt.sharding(trainer.model.lm_head.weight).spec == ("data", None)
    assert hf.Trainer(llama(), settings).model.device.type == "cpu"


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_a_resumed_run_goes_on_exactly(adapt, tmp_path):
    def model():
        return sharded(adapt(llama(attention_dropout=0.5)))

    whole = trained(model(), tmp_path / "a", **SAVING)
    resumed = trained(model(), tmp_path / "b", resume=tmp_path / "a" / "checkpoint-2")
    assert logged(resumed) == pytest.approx(logged(whole), abs=1e-6)
    assert_same_weights(resumed.model, whole.model, 1e-6)
    layouts = [[swt.sharding(p) for p in each.model.parameters()] for each in (resumed, whole)]
    assert layouts[0] == layouts[1]


@pytest.mark.parametrize("reads_each_loss", [True, False])
def test_memory_does_not_grow_with_accumulation(reads_each_loss, tmp_path):
    def peak(steps):
        gc.collect()
        model = sharded(llama(vocab_size=2000, use_cache=False))
        swt.sync(wait=True)
        sw.reset_metrics()
        before = sw.metrics()["live_bytes"]
        options = {"gradient_accumulation_steps": steps, "logging_nan_inf_filter": reads_each_loss}
        trained(model, tmp_path, data=examples(48, 32), max_steps=1, **options)
        swt.sync(wait=True)
        return sw.metrics()["peak_bytes"] - before

    assert peak(12) < 1.2 * peak(3)


def test_lora_that_is_added_after_sharding_trains_saves_loads_and_merges(tmp_path):
    expected = trained(with_lora(llama()), tmp_path)
    model = with_lora(sharded(llama()))
    rows = rows_seen_by(model.base_model.model.model.norm)
    assert logged(trained(model, tmp_path)) == pytest.approx(logged(expected), rel=1e-4)
    assert rows() == [2, 2, 0]

    model.save_pretrained(tmp_path / "adapter")
    reference = expected.model.merge_and_unload()
    for base in llama(), sharded(llama()):
        merged = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload()
        assert_same_weights(merged, reference)
    assert swt.sharding(merged.model.layers[0].self_attn.q_proj.weight).spec == ("data", None)


def test_trls_sft_trainer_with_its_defaults(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = [" ".join(f"w{i}" for i in row[: 3 + n % 3]) for n, row in enumerate(token_rows(8))]

    def run(model):
        settings = arguments(tmp_path, trl.SFTConfig, max_steps=2)
        data = datasets.Dataset.from_dict({"text": texts})
        trainer = trl.SFTTrainer(
            model, settings, train_dataset=data, processing_class=word_tokenizer()
        )
        trainer.train()
        return logged(trainer)

    model = sharded(llama())
    assert run(model) == pytest.approx(run(llama()), abs=0.05)  # in bfloat16
    assert swt.sharding(model.lm_head.weight).spec == ("data", None)


def train_in_job(folder, *expected):
    folder, expected = Path(folder), [float(loss) for loss in expected]
    writes = []
    sys.addaudithook(
        lambda event, args: event == "open" and "w" in str(args[1]) and writes.append(str(args[0]))
    )
    options = SAVING | EVALUATING | {"load_best_model_at_end": True}
    trainer = trained(sharded(llama(tie_word_embeddings=True)), folder, **options)
    assert logged(trainer) == pytest.approx(expected, rel=1e-4)
    again = sharded(llama(tie_word_embeddings=True))
    resumed = trained(again, folder / "again", resume=folder / "checkpoint-2")
    assert logged(resumed) == pytest.approx(expected, rel=1e-4)
    again.save_pretrained(folder / "final")
    with_lora(again).save_pretrained(folder / "adapter")
    assert any(name.startswith(str(folder)) for name in writes) == (sw.process_index() == 0)


def test_a_job_gives_one_processs_losses_and_writes_once(tmp_path):
    alone = trained(llama(tie_word_embeddings=True), tmp_path / "alone")
    run_job(train_in_job, tmp_path, *logged(alone), processes=2)
    for name in "checkpoint-4", "final":
        assert_same_weights(hf.AutoModelForCausalLM.from_pretrained(tmp_path / name), alone.model)
    adapted = peft.PeftModel.from_pretrained(llama(), tmp_path / "adapter")
    assert sum("lora" in name for name in adapted.state_dict()) == 2


@pytest.mark.parametrize("options", [{}, {"device_map": "mesh"}], ids=str)
def test_a_pretrained_model_trains_on_the_device(options, tmp_path):
    llama().save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to("mesh").train()
    close(model(token_rows().to("mesh")).logits, llama()(token_rows()).logits)


def test_a_pipeline_generates_on_the_mesh():
    def text(model):
        generator = hf.pipeline("text-generation", model, tokenizer=word_tokenizer())
        return generator("w5 w9", max_new_tokens=4, do_sample=False)[0]["generated_text"]

    model = sharded(llama())
    assert text(model) == text(llama())
    assert swt.sharding(model.lm_head.weight).spec == ("data", None)


@pytest.mark.filterwarnings("ignore:.*ran on the host")
@pytest.mark.parametrize("is_tied", [False, True])
def test_resized_embeddings_keep_their_rows_and_layout(is_tied):
    model = sharded(llama(tie_word_embeddings=is_tied))
    model.resize_token_embeddings(WORDS + 5)
    reference = llama(tie_word_embeddings=is_tied)
    for name in "model.embed_tokens.weight", "lm_head.weight":
        assert shard_shapes(model.get_parameter(name)) == [(19, 16), (19, 16), (17, 16)]
        close(model.get_parameter(name)[:WORDS], reference.get_parameter(name).data)


def test_resized_embeddings_keep_the_proportions_of_an_uneven_cut():
    layout = {"*.embed_tokens.weight": (sw.Split("data", sizes=[40, 10, 0]), None)}
    table = swt.shard_module(llama(), MESH, layout).resize_token_embeddings(100, None, False).weight
    assert shard_shapes(table) == [(80, 16), (20, 16), (0, 16)]


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_the_tensor_layout_follows_the_models_plan_and_splits_the_batch(adapt):
    model = swt.shard_module(adapt(llama()), sw.Mesh({"data": 3, "model": 2}), "tensor")
    specs = {name: swt.sharding(weight).spec for name, weight in model.named_parameters()}
    assert {s for name, s in specs.items() if "down_proj" in name} == {("data", "model")}
    assert {s for n, s in specs.items() if "q_proj" in n and "lora" not in n} == {("model", "data")}
    logits = model(token_rows()).logits  # from the CPU, as a tokenizer gives them
    close(logits, llama()(token_rows()).logits)
    assert [shape[0] for shape in shard_shapes(logits)] == [2, 2, 2, 2, 0, 0]


def test_a_model_with_no_tensor_plan_is_refused():
    with pytest.raises(sw.ShardingError, match=r'no tensor-parallel plan for Linear. Give "auto"'):
        swt.shard_module(torch.nn.Linear(2, 2), MESH, "tensor")


def test_prefetch_splits_what_a_collator_gives_by_rows():
    batch = hf.BatchEncoding(
        {"input_ids": token_rows(), "label": torch.ones(4), "n": torch.ones(())}
    )
    placed = next(sw.prefetch([batch], MESH, "data"))
    assert [swt.sharding(placed[key]).spec for key in batch] == [("data", None), ("data",), ()]
    close(placed["input_ids"], batch["input_ids"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama4_text", {"head_dim": 4, "num_local_experts": 2, "intermediate_size_mlp": 8}),
        (
            "deepseek_v2",
            {
                "n_routed_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 8,
                "q_lora_rank": 8,
            }
            | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_models_with_complex_rotary_embeddings(kind, options):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = hf.AutoConfig.for_model(kind, vocab_size=WORDS, num_hidden_layers=1, **sizes | options)

    def gradients(place):
        torch.manual_seed(0)
        model = place(hf.AutoModelForCausalLM.from_config(config))
        loss = model(token_rows(), labels=token_rows()).loss
        loss.backward()
        return [loss, *(weight.grad for weight in model.parameters())]

    close(gradients(sharded), gradients(lambda model: model))


def test_an_untested_release_is_named_and_the_order_of_imports_is_free():
    code = """if True:
        import importlib.metadata as metadata, accelerate, torch
        version = metadata.version
        metadata.version = lambda name: "99.0.1" if name == "accelerate" else version(name)
        import shardwise.torch
        print(accelerate.Accelerator().device)
    """
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == "mesh\n"
    assert "tested with accelerate" in result.stderr and "this is 99.0.1" in result.stderr


def test_it_compiles_the_model_if_asked(tmp_path, monkeypatch):
    expected = logged(trained(llama(), tmp_path))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # TrainingArguments leaves settings there
    actual = logged(trained(sharded(llama()), tmp_path, torch_compile=True))
    assert actual == pytest.approx(expected, rel=1e-3)


def test_it_trains_and_resumes_with_named_axes(tmp_path):
    def model(**options):
        return swt.shard_module(llama(), sw.Mesh({"replica": 2, "model": 2}), **options)

    whole = trained(model(), tmp_path, **SAVING)
    mixed = trained(model(compute_dtype=torch.bfloat16), tmp_path / "mixed")
    assert logged(whole) == pytest.approx(logged(trained(llama(), tmp_path / "cpu")), rel=1e-3)
    assert logged(mixed) == pytest.approx(logged(whole), rel=0.02)
    resumed = trained(model(), tmp_path, tmp_path / "checkpoint-2")
    assert_same_weights(resumed.model, whole.model)
