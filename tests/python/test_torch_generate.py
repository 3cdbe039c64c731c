"""transformers' `generate` gives the CPU's tokens, from a few Programs."""

import copy

import pytest

import shardwise as sw
from hugging_face import WORDS, hf, llama, sharded, token_rows
from torch_probes import close, swt, torch

peft = pytest.importorskip("peft")


def by_heads(model):
    return swt.shard_module(model, sw.Mesh({"model": 2}), "tensor")


def generated(model, prompt, count, **options):
    torch.manual_seed(0)
    tensors = {name: x.to(model.device) for name, x in options.items() if torch.is_tensor(x)}
    options |= tensors | {"min_new_tokens": count, "max_new_tokens": count}
    return model.eval().generate(prompt.to(model.device), **options)


def sizes_of(model):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    names += "vocab_size", "num_hidden_layers", "initializer_range", "pad_token_id"
    return {name: getattr(model.config, name) for name in names}


def left_padded():
    mask = torch.arange(7) >= torch.tensor([[0], [4], [2]])
    return {"prompt": token_rows(3, 7) * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("place", [by_heads, sharded])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 3},
        {"use_cache": False},
    ],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_a_padded_batch_gets_the_cpus_tokens(options, place):
    count = 3 if "use_cache" in options else 10
    actual = generated(place(llama()), count=count, **left_padded(), **options)
    assert actual.device.type == "mesh"
    assert actual.tolist() == generated(llama(), count=count, **left_padded(), **options).tolist()


def test_any_prompt_and_length_reuses_the_programs_while_the_cache_grows():
    model = by_heads(llama())
    generated(model, token_rows(1, 5), 2)  # this lays out the buffers that have no annotation
    assert generated(model, token_rows(1, 5), 140).tolist() == (
        generated(llama(), token_rows(1, 5), 140).tolist()
    )
    sw.reset_metrics()
    for length, count in (3, 9), (11, 150), (15, 2):
        generated(model, token_rows(1, length), count)
    assert sw.metrics()["compiles"] == 0
    assert sw.metrics()["executions"] < 1.2 * (9 + 150 + 2)


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
ARCHITECTURES = {
    "gpt2": {"n_positions": 20},  # as long as the sequence, and no power of two
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 8},
    "mixtral": {"num_local_experts": 3},
    "llama": {"max_position_embeddings": 12, "rope_parameters": DYNAMIC_ROPE},  # reads positions
    "bloom": {},  # takes no positions
    "mpt": {},  # cannot do with a capacity
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_get_the_cpus_scores(kind):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": 8, "initializer_range": 0.3}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.AutoConfig.for_model(kind, **sizes | tokens | ARCHITECTURES[kind])

    def run(place):
        torch.manual_seed(0)
        model = place(hf.AutoModelForCausalLM.from_config(config))
        options = {"return_dict_in_generate": True, "output_logits": True}
        result = generated(model, count=3 if kind == "mpt" else 13, **left_padded(), **options)
        return result.sequences, result.logits

    close(run(sharded), run(lambda model: model))


def test_the_returned_cache_carries_on():
    def run(model):
        first = generated(model, token_rows(2, 5), 4, return_dict_in_generate=True)
        assert type(first.cache) is hf.DynamicCache and first.cache.get_seq_length() == 8
        return generated(model, first.sequences, 2, cache=first.cache).tolist()

    assert run(by_heads(llama())) == run(llama())


@pytest.mark.parametrize("kind", ["dynamic", "sliding", "static"])
def test_the_users_cache_is_filled_and_no_token_compiles(kind):
    def run(place):
        model = llama()
        if kind == "sliding":
            model = hf.MistralForCausalLM(hf.MistralConfig(**sizes_of(model), sliding_window=4))
        config = model.config if kind == "sliding" else None
        cache = (
            hf.StaticCache(model.config, 40) if kind == "static" else hf.DynamicCache(config=config)
        )
        first = generated(place(model), token_rows(2, 5), 4, cache=cache).cpu()
        sw.reset_metrics()
        second = generated(model, torch.cat([first, token_rows(2, 3)], 1), 20, cache=cache)
        assert sw.metrics()["compiles"] < 8
        return second, int(cache.get_seq_length()), cache.layers[0].keys, cache.layers[0].values

    close(run(by_heads), run(lambda model: model))


def test_a_model_with_no_position_ids_reuses_the_programs():
    config = hf.BloomConfig(vocab_size=WORDS, hidden_size=16, n_layer=1, n_head=2)
    model = sharded(hf.BloomForCausalLM(config))
    for _ in range(2):
        generated(model, token_rows(1, 5), 3)
    sw.reset_metrics()
    generated(model, token_rows(1, 9), 12)
    assert sw.metrics()["compiles"] == 0


def test_the_users_hooks_processors_and_criteria_run_for_each_token_on_their_device():
    def run(model):
        bias, calls = torch.linspace(0, 3, WORDS).to(model.device), []
        model.lm_head.register_forward_hook(lambda _, __, y: calls.append(y.device))
        end = torch.tensor(10, device=model.device)
        options = {
            "logits_processor": [lambda _, scores: scores + bias],
            "stopping_criteria": [lambda tokens, _: (end <= tokens.shape[1]).expand(len(tokens))],
        }
        tokens = generated(model, token_rows(2, 5), 20, **options)
        assert calls == [model.device] * 5
        return tokens.tolist()

    assert run(by_heads(llama())) == run(llama())


def test_a_change_to_the_model_between_calls_is_seen():
    def run(place):
        config = peft.LoraConfig("CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        model = place(peft.get_peft_model(llama(), config))
        adapted = generated(model, token_rows(1, 5), 8).tolist()
        with model.disable_adapter():
            plain = generated(model, token_rows(1, 5), 8).tolist()
        assert adapted != plain
        return adapted, plain

    assert run(by_heads) == run(lambda model: model)


def test_a_tuned_prompt_is_used():
    def run(place):
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        model = place(peft.get_peft_model(llama(), config)).eval()
        return model.generate(
            input_ids=token_rows(1, 5).to(model.device), max_new_tokens=3
        ).tolist()

    assert run(sharded) == run(lambda model: model)


def test_a_model_that_is_copied_or_back_on_the_cpu_still_generates():
    expected, model = generated(llama(), token_rows(2, 5), 3).tolist(), sharded(llama())
    assert generated(copy.deepcopy(model), token_rows(2, 5), 3).tolist() == expected
    assert generated(model.cpu(), token_rows(2, 5), 3).tolist() == expected


def test_a_prompt_from_the_cpu_gets_its_tokens_there():
    tokens = by_heads(llama()).generate(token_rows(1, 5), max_new_tokens=3)
    assert torch.equal(tokens, llama().generate(token_rows(1, 5), max_new_tokens=3))
