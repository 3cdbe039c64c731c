"""A training step of transformers' Mixtral, and of a dense model with equal active flops."""

from job import DEVICES, LEARNING_RATE, Job

EXPERTS, CHOSEN = 16, 2


def built(size, variant):
    """Four layers of GPT-2's width, whose chosen experts together have its MLP's weights."""
    import torch
    import transformers as hf

    hidden = 4 * size.width // 3
    sizes = {
        "num_hidden_layers": min(size.layers, 4),
        "hidden_size": size.width,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.heads,
        "vocab_size": min(size.vocabulary, 4096),
    }
    torch.manual_seed(0)
    if variant == "dense":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=CHOSEN * hidden))
    config = hf.MixtralConfig(
        **sizes,
        intermediate_size=hidden + -hidden % 4,  # PyTorch's grouped product wants aligned rows
        num_local_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        experts_implementation=variant if variant in ("eager", "grouped_mm") else None,
    )
    model = hf.MixtralForCausalLM(config)
    # With larger embeddings each token's own decides its experts, so the routing is about as even
    # as a trained router's. Otherwise deep layers of a random model see nearly one vector.
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    return model


def to_the_first_device(_, arguments):
    rows, chosen, weights = arguments
    return rows, chosen % (EXPERTS // DEVICES), weights


def training_job(model, size, end_step=lambda: None, **options):
    import torch

    tokens = torch.randint(model.config.vocab_size, (size.batch, 4 * size.length)).to(model.device)
    # A router that learns the one batch would soon leave most experts idle.
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE / 1000, **options)

    def train():
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()

    return Job(train)


def prepare(workload, variant, size, rank, scratch):
    import shardwise as sw
    import shardwise.torch as swt

    model = swt.shard_module(built(size, variant), sw.Mesh({"expert": DEVICES}))
    if variant == "skewed":
        for layer in model.model.layers:
            layer.mlp.experts.register_forward_pre_hook(to_the_first_device)
    job = training_job(model, size, lambda: swt.sync(wait=True))
    job.call()  # the first step makes the optimizer's state, so the second is another Program
    return job
