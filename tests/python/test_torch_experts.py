"""transformers' mixtures of experts, unmodified, against the same on the CPU."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

import shardwise as sw
import shardwise.torch as swt

TEXT = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "experts_implementation": "eager",
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(**TEXT, **BALANCED, num_local_experts=5),
    "qwen3": lambda: hf.Qwen3MoeConfig(
        **TEXT, **BALANCED, num_experts=7, moe_intermediate_size=10, head_dim=4
    ),
    "deepseek": lambda: hf.DeepseekV3Config(
        **TEXT | {"num_key_value_heads": 4},
        **LATENT,
        v_head_dim=6,
        n_routed_experts=6,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        moe_intermediate_size=10,
    ),
    "gpt-oss": lambda: hf.GptOssConfig(
        **TEXT, **BALANCED, num_local_experts=4, head_dim=4, sliding_window=8, swiglu_limit=0.5
    ),
}


def built(name):
    torch.manual_seed(0)
    return hf.AutoModelForCausalLM.from_config(CONFIGS[name]())


def gradients(model, tokens, forward=None):
    tokens = tokens.to(model.device)
    loss = (forward or model)(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return [loss, *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_alike(ours, theirs):
    swt.sync()
    for a, b in zip(ours, theirs, strict=True):
        torch.testing.assert_close(a.cpu(), b, rtol=1e-3, atol=1e-3 * float(b.detach().abs().max()))


def forbid_transformers_own(monkeypatch):
    """Its own functions must not run on the mesh."""
    interface = hf.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(interface._global_mapping, "batched_mm", None)
    return "batched_mm"


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("mixtral", {"data": 2, "expert": 3}),
        ("qwen3", {"expert": 2, "context": 2}),
        ("deepseek", {"expert": 3}),
        ("gpt-oss", {"expert": 2, "model": 2}),
    ],
)
def test_a_mixture_trains_and_generates_as_on_the_cpu(name, axes, monkeypatch):
    plain = built(name)
    model = swt.shard_module(copy.deepcopy(plain), sw.Mesh(axes))
    model.set_experts_implementation(forbid_transformers_own(monkeypatch))
    tokens = torch.randint(53, (6, 50))
    assert_alike(gradients(model, tokens), gradients(plain, tokens))

    options = {"max_new_tokens": 5, "do_sample": False}
    ours, theirs = (
        m.eval().generate(tokens[:2, :7].to(m.device), **options) for m in (model, plain)
    )
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("how", ["checkpoints", "compiled", "microbatches"])
def test_how_a_mixture_is_run_does_not_change_it(how):
    plain = built("mixtral" if how == "checkpoints" else "deepseek")
    options = {"microbatches": 2} if how == "microbatches" else {}
    model = swt.shard_module(copy.deepcopy(plain), sw.Mesh({"expert": 2}), **options)
    if how == "checkpoints":
        model.gradient_checkpointing_enable()
    forward = torch.compile(model, fullgraph=True) if how == "compiled" else None
    tokens = torch.randint(53, (4, 9))
    assert_alike(gradients(model, tokens, forward), gradients(plain, tokens))


def experts_and_arguments(name="gpt-oss"):
    experts = built(name).model.layers[1].mlp.experts
    arguments = torch.randn(9, 16), torch.randint(4, (9, 2)), torch.rand(9, 2)
    return (experts, *arguments), (
        copy.deepcopy(experts).to("mesh"),
        *(a.to("mesh") for a in arguments),
    )


def test_a_gate_has_the_gradient_of_pytorch_at_its_limit():
    found = []
    for experts, x, chosen, weights in experts_and_arguments():
        torch.nn.init.zeros_(experts.gate_up_proj)
        torch.nn.init.constant_(experts.gate_up_proj_bias, experts.limit)
        found.append(torch.autograd.grad(experts(x, chosen, weights).sum(), experts.gate_up_proj))
    assert_alike(found[1], found[0])


def test_a_gradient_of_a_gradient():
    found = []
    for experts, x, chosen, weights in experts_and_arguments("mixtral"):
        y = experts(x.requires_grad_(), chosen, weights)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), list(experts.parameters())))
    assert_alike(found[1], found[0])


def by_rows(experts, x, chosen, weights):
    return [torch.func.grad(lambda x: experts(x, chosen, weights).square().sum())(x)]


def by_params(experts, *arguments):
    def loss(params):
        return torch.func.functional_call(experts, params, arguments).square().sum()

    return list(torch.func.grad(loss)(dict(experts.named_parameters())).values())


def traced_through(experts, *arguments):
    with torch.no_grad():
        is_plain = arguments[0].is_cpu
        return [(experts if is_plain else torch.compile(experts, backend="aot_eager"))(*arguments)]


def with_a_hook(experts, *arguments):
    seen = []
    experts.act_fn.register_forward_hook(lambda _, x, y: seen.append(y.max().item()))
    return [experts(*arguments), torch.tensor(max(seen))]


@pytest.mark.parametrize("run", [by_rows, by_params, traced_through, with_a_hook])
def test_transforms_and_hooks_see_the_experts(run):
    theirs, ours = (run(*each) for each in experts_and_arguments("mixtral"))
    assert_alike(ours, theirs)


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_activation_with_a_gradient_rule_of_its_own_keeps_it(is_nested):
    class Straight(torch.nn.Module):
        def forward(self, x):
            return x + (x.round() - x).detach()

    found = []
    for experts, x, chosen, weights in experts_and_arguments("mixtral"):
        experts.act_fn = torch.nn.Sequential(Straight()) if is_nested else Straight()
        found.append(torch.autograd.grad(experts(x, chosen, weights).sum(), experts.gate_up_proj))
    assert_alike(found[1], found[0])


@pytest.mark.parametrize(("checkpoints", "passes"), [(False, 3), (True, 4)])
def test_the_gradient_does_not_run_the_experts_again(checkpoints, passes):
    config = hf.GptOssConfig(num_hidden_layers=1, num_local_experts=8, vocab_size=8)
    with torch.device("meta"):
        experts = hf.AutoModelForCausalLM.from_config(config).model.layers[0].mlp.experts
    mesh = sw.Mesh({"expert": 4}, backend=sw.Hardware.named("h100"))
    swt.shard_module(experts, mesh)

    def step(x, chosen, weights):
        given = swt.wrap(x).requires_grad_(), swt.wrap(chosen), swt.wrap(weights).requires_grad_()
        run = torch.utils.checkpoint.checkpoint if checkpoints else lambda f, *a, **_: f(*a)
        loss = run(experts, *given, use_reentrant=False).square().sum()
        by = torch.autograd.grad(loss, [given[0], given[2], *experts.parameters()])
        return [swt.unwrap(each) for each in by]

    shapes = {(8192, 2880): sw.float32, (8192, 4): sw.int64}
    x, chosen = (sw.placeholder(*each, mesh, ("expert", None)) for each in shapes.items())
    plan = (
        sw.jit(step)
        .compile(x, chosen, sw.placeholder((8192, 4), sw.float32, mesh, ("expert", None)))
        .plan
    )
    np.testing.assert_allclose(plan.flops, passes * 8192 * 4 * 6 * 2880**2, rtol=0.02)
