"""Hugging Face's own GPT-2, with its fused qkv, on the mesh and in plain PyTorch."""

import torch
import transformers

from job import LEARNING_RATE, MESHES, WEIGHT_DECAY, Job

# transformers has no tensor-parallel plan for it. Its matrices are (in, out).
LAYOUT = {
    "*.wte.weight": ("model", None),
    **{f"*.{name}.weight": (None, "model") for name in ("c_attn", "c_fc")},
    **{f"*.{name}.bias": ("model",) for name in ("c_attn", "c_fc")},
    "*.c_proj.weight": ("model", None),
}


def built(size):
    """It has no dropout, like the other models here."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=size.vocabulary, n_embd=size.width, n_layer=size.layers, n_head=size.heads
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return transformers.GPT2LMHeadModel(config).train()


def training_job(model, size, after=lambda: None, **options):
    tokens = torch.randint(size.vocabulary, (size.batch, size.length)).to(model.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, **options
    )

    def train():
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        after()

    return Job(train)


def prepare(workload, variant, size, rank, scratch):
    import shardwise as sw  # a peer's Python may lack it
    import shardwise.torch as swt

    model = swt.shard_module(built(size), sw.Mesh(MESHES[variant]), LAYOUT)
    return training_job(model, size, lambda: swt.sync(wait=True))
