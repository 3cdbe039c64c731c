"""The workloads in PyTorch: eager, compiled, and on DTensor and FSDP2 over gloo."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch._functorch import config as functorch_config
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, parallel
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import with_mixture
import with_pipelining
from job import (
    CHAIN,
    CORES,
    DEVICES,
    GPU_CALLS,
    LEARNING_RATE,
    SMALL_ELEMENTS,
    WEIGHT_DECAY,
    Job,
    LlamaSize,
    calls_per_turn,
    gpu_backend,
)


class Layer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.head_width = size.width // size.heads
        for name in ("q", "k", "v", "out"):
            self.add_module(name, nn.Linear(size.width, size.width))
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)
        self.norm1, self.norm2 = nn.LayerNorm(size.width), nn.LayerNorm(size.width)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LlamaLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.head_width = size.width // size.heads
        for name, (shape, _) in size.layer().items():
            self.add_module(name, nn.Linear(*shape, bias=False))
        self.norm1, self.norm2 = nn.RMSNorm(size.width, 1e-6), nn.RMSNorm(size.width, 1e-6)
        angles = torch.tensor(size.angles())
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x):
        (first, second), cos, sin = x.chunk(2, dim=-1), self.cos, self.sin
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def forward(self, x):
        normed = self.norm1(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Model(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.words = nn.Embedding(size.vocabulary, size.width)
        if isinstance(size, LlamaSize):
            layer, self.norm, self.places = LlamaLayer, nn.RMSNorm(size.width, 1e-6), None
        else:
            layer, self.norm = Layer, nn.LayerNorm(size.width)
            self.places = nn.Parameter(torch.empty(size.positions, size.width))
        self.layers = nn.Sequential(*(layer(size) for _ in range(size.layers)))
        self.unembed = nn.Linear(size.width, size.vocabulary, bias=False, device="meta")
        self.unembed.weight = self.words.weight
        for matrix in (p for p in self.parameters() if p.ndim == 2):
            nn.init.normal_(matrix, std=0.02)

    def forward(self, tokens, targets=None):
        x = self.words(tokens)
        if self.places is not None:
            x = x + self.places[: tokens.shape[1]]
        logits = self.unembed(self.norm(self.layers(x)))
        if targets is None:
            return logits
        return functional.cross_entropy(logits.flatten(0, 1), targets.ravel())


def split_tensors(model, mesh):
    plan = {
        "words": parallel.RowwiseParallel(input_layouts=Replicate()),
        "unembed": parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    wide = [name for name in ("q", "k", "v", "gate", "up") if hasattr(model.layers[0], name)]
    plan |= {f"layers.*.{name}": parallel.ColwiseParallel() for name in wide}
    plan |= {f"layers.*.{name}": parallel.RowwiseParallel() for name in ("out", "down")}
    parallel.parallelize_module(model, mesh, plan)
    model.unembed.weight = model.words.weight


def model_call(workload, variant, size, mesh, autocast=None):
    """`autocast` is the type of device on which the forward pass works in bfloat16, if any."""
    torch.manual_seed(0)
    model = Model(size)
    tokens, targets = torch.randint(size.vocabulary, (2, size.batch, size.length))
    if variant == "dtensor":
        split_tensors(model, mesh)
    elif variant == "fsdp":
        for module in [*model.layers, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        tokens, targets = (part.chunk(DEVICES)[dist.get_rank()] for part in (tokens, targets))
    elif variant == "checkpoint":
        for layer in model.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    elif variant in ("compile", "budget"):
        if variant == "budget":
            functorch_config.activation_memory_budget = 0.1
        model = torch.compile(model)
    if autocast:
        model.forward = torch.autocast(autocast, torch.bfloat16)(model.forward)

    if workload == "forward":
        return torch.no_grad()(lambda: model(tokens))

    # The fused optimizer takes DTensors and plain tensors in separate groups.
    split = [p for p in model.parameters() if isinstance(p, DTensor)]
    plain = [p for p in model.parameters() if not isinstance(p, DTensor)]
    groups = [{"params": group} for group in (split, plain) if group]
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    split_loss = parallel.loss_parallel if variant == "dtensor" else contextlib.nullcontext

    def train():
        with split_loss():
            model(tokens, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def attention_job(workload, size):
    shape = 1, size.heads, size.long_context, size.width // size.heads
    qkv = [torch.randn(shape, requires_grad=workload == "attention-grad") for _ in range(3)]

    def attend():
        return functional.scaled_dot_product_attention(*qkv, is_causal=True)

    return Job(
        attend if workload == "attention" else lambda: torch.autograd.grad(attend().sum(), qkv)
    )


def exchange_job(workload, size, mesh):
    options = {"calls": calls_per_turn(workload), "before": dist.barrier}
    if workload in ("columns", "replicate"):
        x = distribute_tensor(torch.ones(size.matrix, size.matrix), mesh, [Shard(0)])
        target = [Shard(1) if workload == "columns" else Replicate()]
        return Job(lambda: x.redistribute(mesh, target).to_local(), **options)

    if workload in ("reduce", "reduce-small"):
        term = torch.zeros(size.matrix**2 if workload == "reduce" else SMALL_ELEMENTS)
        return Job(lambda: dist.all_reduce(term), **options)

    x = distribute_tensor(torch.ones(8, 8), mesh, [Shard(0)])
    adds = CHAIN if workload == "add-chain" else 1

    def add():
        y = x
        for _ in range(adds):
            y = y + x

    return Job(add, units=adds, **options)


def gpu_job(workload, variant, size):
    device, is_llama = gpu_backend(), isinstance(size, LlamaSize)
    with torch.device(device):
        train = model_call(workload, variant, size, None, autocast=device if is_llama else None)
    has_cudnn = is_llama and device == "cuda"

    def call():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if has_cudnn else contextlib.nullcontext():
            train()
        torch.get_device_module(device).synchronize()

    return Job(call, calls=GPU_CALLS)


def prepare(workload, variant, size, rank, scratch):
    if variant.startswith("gpu-"):
        return gpu_job(workload, variant.removeprefix("gpu-"), size)
    if workload == "experts":
        return with_mixture.training_job(with_mixture.built(size, variant), size, fused=True)
    if variant == "gpt2":
        import with_gpt2  # only this needs transformers

        return with_gpt2.training_job(with_gpt2.built(size), size, fused=True)
    if workload.startswith("attention"):
        return attention_job(workload, size)
    if variant in ("eager", "compile", "autocast", "checkpoint", "budget"):
        autocast = "cpu" if variant == "autocast" else None
        return Job(model_call(workload, variant, size, None, autocast))

    torch.set_num_threads(max(CORES // DEVICES, 1))
    store = dist.FileStore(f"{scratch}/store", DEVICES)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=DEVICES)
    if variant.startswith("stages-"):
        torch.manual_seed(0)
        return with_pipelining.training_job(Model(size), variant.removeprefix("stages-"), size)
    mesh = init_device_mesh("cpu", (DEVICES,))
    if workload in ("forward", "step"):
        return Job(model_call(workload, variant, size, mesh), before=dist.barrier)
    return exchange_job(workload, size, mesh)
