"""The layout "axes", which goes by the names of the mesh's axes, and `compute_dtype`."""

import copy

import pytest

import shardwise as sw
from hugging_face import hf, llama, token_rows
from shardwise.torch._models.staging import Step
from torch_probes import close, shard_shapes, swt, torch

nn = torch.nn
CUBE = sw.Mesh({"replica": 2, "data": 2, "model": 2})


def gpt2():
    torch.manual_seed(0)
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **rates, **tokens))


def train(model, forward=None, steps=3):
    optimizer, tokens, losses = torch.optim.AdamW(model.parameters(), 0.01), token_rows(5, 7), []
    for _ in range(steps):
        loss = (forward or model)(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), optimizer


@pytest.mark.parametrize("make", [llama, gpt2], ids=["with a plan", "without"])
def test_a_model_trains_as_on_the_cpu_with_its_matrices_and_state_split(make):
    model = swt.shard_module(make(), CUBE)
    losses, optimizer = train(model)
    torch.testing.assert_close(losses, train(make())[0], rtol=1e-4, atol=1e-4)
    for weight in (p for p in model.parameters() if p.ndim == 2):
        for tensor, parts in (weight, 4), (optimizer.state[weight]["exp_avg"], 8):
            largest = max(torch.Size(shape).numel() for shape in shard_shapes(tensor))
            assert largest <= 1.15 * weight.numel() / parts


def test_the_sequence_is_split_between_layers():
    model = swt.shard_module(llama(num_hidden_layers=2), sw.Mesh({"data": 2, "model": 2}))
    seen = []
    model.model.layers[0].register_forward_hook(lambda layer, args, output: seen.append(output))
    model(token_rows(4, 6))
    assert shard_shapes(seen[0]) == [(2, 3, 16)] * 4


@pytest.mark.parametrize("make", [llama, gpt2], ids=["with a plan", "without"])
def test_context_and_expert_split_weights_as_data_does(make):
    model = swt.shard_module(make(), sw.Mesh({"expert": 2, "context": 2, "model": 2}))
    torch.testing.assert_close(train(model)[0], train(make())[0], rtol=1e-4, atol=1e-4)
    for weight in (p for p in model.parameters() if p.ndim == 2):
        largest = max(torch.Size(shape).numel() for shape in shard_shapes(weight))
        assert largest <= 1.15 * weight.numel() / 8


def test_context_splits_the_arguments_that_have_a_sequence():
    class Echo(nn.Linear):
        def forward(self, *arguments):
            return [swt.sharding(x) and swt.sharding(x).spec for x in arguments]

    model = swt.shard_module(Echo(3, 3), sw.Mesh({"expert": 2, "context": 3}))

    def specs(*shapes):
        return model(*(torch.zeros(shape, device="mesh") for shape in shapes))

    assert specs((4, 7, 3), (1, 7), (4, 1, 7, 7), (4, 5), (7,)) == [
        ("expert", "context", None),
        (None, "context"),
        ("expert", None, "context", None),
        ("expert", None),
        None,
    ]
    assert specs((4, 3, 8, 8)) == [("expert", None, None, None)]  # an image
    assert specs((4, 1)) == [("expert", None)]


def mixture(kind):
    sizes = {"hidden_size": 12, "intermediate_size": 5, "num_local_experts": 6, "head_dim": 4}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.AutoConfig.for_model(kind, vocab_size=50, num_experts_per_tok=2, **sizes)
    return hf.AutoModel.from_config(config)


def experts_in(model):
    return {n: swt.sharding(w) for n, w in model.layers[0].mlp.experts.named_parameters()}


def test_expert_splits_the_experts_and_model_their_hidden_units():
    mesh = sw.Mesh({"data": 2, "expert": 2, "model": 2})
    halves, pairs = (experts_in(swt.shard_module(mixture(k), mesh)) for k in ("mixtral", "gpt_oss"))
    assert {name: sharding.spec for name, sharding in halves.items()} == {
        "gate_up_proj": ("expert", "model", "data"),
        "down_proj": ("expert", "data", "model"),
    }
    assert {name: sharding.spec for name, sharding in pairs.items()} == {
        "gate_up_proj": ("expert", "data", "model"),
        "gate_up_proj_bias": ("expert", "model"),
        "down_proj": ("expert", "model", "data"),
        "down_proj_bias": ("expert", "data"),
    }
    assert list(pairs["gate_up_proj"].sizes(2)) == [2 * n for n in pairs["down_proj"].sizes(1)]


@pytest.mark.parametrize("layout", ["axes", "fsdp"])
def test_full_sharding_leaves_each_device_a_part_of_every_expert(layout):
    model = swt.shard_module(mixture("gpt_oss"), sw.Mesh({"data": 2}), layout)
    assert all(s.spec[0] is None and "data" in s.spec for s in experts_in(model).values())


def test_layers_stay_tensor_parallel_when_their_weights_are_smaller_than_the_sequence():
    model = swt.shard_module(llama(num_hidden_layers=2), sw.Mesh({"model": 2}))
    tokens = token_rows(4, 64)
    step = Step(model, {"input_ids": tokens.to("mesh"), "labels": tokens.to("mesh")})
    plan = sw.jit(step.function, donate=step.donated).compile(*step.arguments()).plan
    states = tokens.numel() * model.config.hidden_size * 4
    large = [each.kind for each in plan.collectives if each.bytes >= states / 2]
    # Each of four sublayers has one of either kind in each pass, and the head has one in all.
    assert sorted(large) == ["all_gather"] * 9 + ["reduce_scatter"] * 9
    close(model(tokens).logits, llama(num_hidden_layers=2)(tokens).logits)


def test_without_a_plan_the_gradients_of_keys_and_values_are_scattered_over_the_sequence():
    def bert():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = hf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        return hf.BertModel(config, add_pooling_layer=False).eval()

    model, reference = swt.shard_module(bert(), sw.Mesh({"data": 2, "model": 2})), bert()
    tokens = token_rows(4, 64)
    step = Step(model, {"input_ids": tokens.to("mesh")})
    plan = sw.jit(step.function, donate=step.donated).compile(*step.arguments()).plan
    kinds = [c.kind for c in plan.collectives if c.reason.startswith("attention")]
    assert kinds == ["all_gather"] * 4 + ["reduce_scatter"] * 2
    for each in model, reference:
        each(tokens).last_hidden_state[..., 0].sum().backward()
    name = "encoder.layer.0.attention.self.value.weight"
    close(model.get_parameter(name).grad, reference.get_parameter(name).grad)


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_split_state_moves_no_more_than_whole_state(keeps_gradients):
    def train_with(layout):
        torch.manual_seed(0)
        mesh = sw.Mesh({"replica": 4})
        model = swt.shard_module(nn.Linear(256, 256, bias=False), mesh, layout)
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
        for _ in range(3):
            sw.reset_metrics()
            x = swt.mark_sharding(torch.randn(512, 256).to("mesh"), mesh, ("replica", None))
            optimizer.zero_grad()
            model(x).square().sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if not keeps_gradients:
                optimizer.zero_grad()
            swt.sync(wait=True)
        assert shard_shapes(model.weight) == [(256, 256)] * 4
        return sw.metrics()["bytes_exchanged"], model.weight.detach().cpu()

    (split, weight), (whole, expected) = train_with("axes"), train_with({"weight": ()})
    assert 0 < split <= 1.001 * whole
    torch.testing.assert_close(weight, expected)


def test_an_axis_with_no_known_name_is_refused_before_anything_is_marked():
    model = nn.Linear(3, 3)
    with pytest.raises(sw.ShardingError, match=r'axis "tp".*"expert", "context" and "model"'):
        swt.shard_module(model, sw.Mesh({"data": 2, "tp": 2}))
    assert model.weight.is_cpu


@pytest.mark.parametrize("way", ["plainly", "checkpointed", "compiled"])
def test_mixed_precision_computes_in_bfloat16_and_keeps_float32(way):
    model = swt.shard_module(llama(), sw.Mesh({"data": 3}), compute_dtype=torch.bfloat16)
    assert model.model(token_rows()).last_hidden_state.dtype == torch.bfloat16
    if way == "checkpointed":
        model.gradient_checkpointing_enable()
    forward = torch.compile(model, backend="shardwise") if way == "compiled" else None
    losses, optimizer = train(model, forward)
    torch.testing.assert_close(losses, train(llama())[0], rtol=0.02, atol=0)
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    assert {tensor.dtype for tensor in (*model.parameters(), *state)} == {torch.float32}


def test_mixed_precision_serves_modules_that_read_others_weights_or_keep_statistics():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 9, 0.0), nn.BatchNorm1d(4))
    model = copy.deepcopy(reference)
    swt.shard_module(model, sw.Mesh({"data": 2}), compute_dtype=torch.bfloat16)
    x = torch.randn(6, 4, 8)
    y = model(x.to("mesh"))
    assert y.dtype == torch.bfloat16
    close(y.float(), reference(x), 0.05)
    assert copy.deepcopy(model)(x.to("mesh")).dtype == torch.bfloat16

    def interrupt(*_):
        raise KeyboardInterrupt

    model[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(x.to("mesh"))
    assert all(isinstance(p, nn.Parameter) and p.dtype == torch.float32 for p in model.parameters())


def test_compute_dtype_must_be_a_float():
    with pytest.raises(sw.DTypeError, match=r"compute_dtype is 'bf16'\. Give torch\.bfloat16"):
        swt.shard_module(nn.Linear(3, 3), sw.Mesh({"data": 2}), compute_dtype="bf16")


def test_mixed_precision_generates_the_likeliest_tokens_up_to_rounding():
    model = swt.shard_module(
        llama().eval(), sw.Mesh({"data": 2, "model": 2}), compute_dtype=torch.bfloat16
    )
    tokens = model.generate(token_rows(2, 5).to("mesh"), max_new_tokens=3).cpu()
    logits = llama()(tokens).logits[:, 4:-1]
    chosen = logits.gather(2, tokens[:, 5:, None])
    assert tokens.shape == (2, 8) and (logits.amax(2, keepdim=True) - chosen).max() < 0.1
