"""Who competes, and in what."""

import dataclasses

from contest import Contender
from job import CHAIN, DEVICES, MICROBATCHES

PEERS = ("torch", "jax")
ON_MPI = {"processes": DEVICES, "is_under_mpirun": True}
PIPELINING = {
    "1f1b": "1F1B",
    "interleaved": "interleaved 1F1B",
    "zero-bubble": "interleaved zero-bubble",
    "zbv": "zero-bubble V",
}
CONTENDERS = {
    contender.key: contender
    for contender in [
        Contender("shardwise", "tp", "Shardwise, tensor-parallel", 4.5),
        Contender("shardwise", "one", "Shardwise, one device", 4.5),
        Contender("shardwise", "dp", "Shardwise, data-parallel", 8),
        Contender("shardwise", "tp-bfloat16", "Shardwise, tensor-parallel, bfloat16", 4.5),
        Contender("shardwise", "mpi-tp", "Shardwise on MPI, tensor-parallel", 4.5, **ON_MPI),
        Contender("shardwise", "mpi-dp", "Shardwise on MPI, data-parallel", 8, **ON_MPI),
        Contender("shardwise", "stages", "Shardwise on MPI, two stages", 3, **ON_MPI),
        Contender("shardwise", "half", "Shardwise, half the temporaries", 4.5),
        Contender("shardwise", "layer", "Shardwise, the peak of remat on each layer", 4.5),
        Contender("shardwise", "singles", "Shardwise, a call for each row", 4.5),
        Contender("shardwise", "microbatches", "Shardwise, a microbatch for each row", 4.5),
        Contender("shardwise", "heads", "Shardwise, split by heads", 2),
        Contender("shardwise", "sequence", "Shardwise, split by sequence", 2),
        Contender("shardwise", "zigzag", "Shardwise, by sequence, one key head", 2),
        Contender("shardwise", "window", "Shardwise, by sequence, with a window", 2),
        Contender("mesh", "tp", 'torch on "mesh", tensor-parallel', 4.5),
        Contender("gpt2", "tp", 'on "mesh", tensor-parallel', 4.5),
        Contender("gpt2", "one", 'on "mesh", one device', 4.5),
        Contender("mixture", "spread", "Shardwise", 3.3),
        Contender("mixture", "dense", "Shardwise, dense, equal active flops", 2),
        Contender("mixture", "skewed", "Shardwise, all tokens to one device", 3.3),
        Contender("stablehlo", "tp", "Imported, tensor-parallel", 4.5),
        Contender("stablehlo", "one", "Imported, one device", 4.5),
        Contender("plugin", "cpu", "Shardwise on the CPU plugin", 3.3),
        Contender("plugin", "cuda", "Shardwise", 2),
        Contender("layout", "auto", "the search's", 3.3),
        Contender("layout", "dp", "data-parallel", 4.5),
        Contender("layout", "fsdp", "fully sharded", 3.3),
        Contender("layout", "tp", "Megatron", 3.3),
        Contender("torch", "eager", "torch eager", 3.3),
        Contender("torch", "compile", "torch.compile", 3.3),
        Contender("torch", "checkpoint", "torch eager, a checkpoint on each layer", 4.5),
        Contender("torch", "budget", "torch.compile, activation budget 0.1", 4.5),
        Contender("torch", "grouped_mm", "torch eager, grouped_mm", 3.3),
        Contender("torch", "gpt2", "torch eager", 3.3),
        Contender("torch", "autocast", "torch eager, autocast", 3.3),
        Contender("torch", "dtensor", "DTensor, tensor-parallel", 4.5, processes=DEVICES),
        Contender("torch", "fsdp", "FSDP2", 8.5, processes=DEVICES),
        *(
            Contender("torch", f"stages-{schedule}", f"pipelining, {title}", 4, processes=DEVICES)
            for schedule, title in PIPELINING.items()
        ),
        Contender("torch", "gpu-eager", "torch eager", 2),
        Contender("torch", "gpu-compile", "torch.compile", 2),
        Contender("jax", "one", "JAX, one device", 3.3),
        Contender("jax", "dp", "JAX, data-parallel", 6.5),
        Contender("jax", "tp", "JAX, tensor-parallel", 4),
        Contender("jax", "gpu", "JAX", 2),
        Contender("mpi", "bare", "MPI_Allreduce", 1, **ON_MPI),
        Contender("floor", "fma", "the FMA floor", 0),
        Contender("floor", "threads", "bare threads", 1),
    ]
}

SHARDED = "shardwise-tp torch-dtensor jax-tp"
ON_A_GPU = "plugin-cuda jax-gpu torch-gpu-eager torch-gpu-compile"
TRAINERS = (
    "shardwise-tp shardwise-one shardwise-dp mesh-tp torch-eager torch-compile torch-dtensor "
    "torch-fsdp jax-one jax-dp jax-tp floor-fma"
)


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    entrants: str = SHARDED  # contenders' keys; ratios are to the first
    rounds: int = 9
    memory_share: float = 0.2  # of what the contender holds while it trains
    work: str | None = None  # what its workers do, if that is another workload's


def training(title, entrants, rounds=5, work="step"):
    return Workload(f"AdamW training step{title}", entrants, rounds, 1, work)


WORKLOADS = {
    "forward": Workload("Forward pass", TRAINERS, rounds=3, memory_share=0.45),
    "step": training("", TRAINERS, rounds=3),
    "step-bfloat16": training(", bfloat16", "shardwise-tp-bfloat16 shardwise-tp torch-autocast"),
    "step-llama": training(
        ", Llama", f"{SHARDED} torch-eager torch-compile jax-one floor-fma", work=None
    ),
    "step-transformers": training(", Hugging Face's GPT-2", "gpt2-tp gpt2-one torch-gpt2"),
    "step-fitted": training(
        ", under a memory limit",
        "shardwise-one shardwise-half shardwise-layer torch-checkpoint torch-budget",
        rounds=3,
        work=None,
    ),
    "microbatches": Workload(
        "Loss and gradients of 8 rows", "shardwise-singles shardwise-microbatches", 3, 1
    ),
    "experts": training(
        ", 2 of 16 experts",
        "mixture-spread mixture-dense mixture-skewed torch-eager torch-grouped_mm",
        work=None,
    ),
    "decode": Workload("Decoding a token", "shardwise-tp shardwise-one floor-threads"),
    "attention": Workload("Attention, {tokens:,} tokens", "shardwise-tp torch-eager"),
    "attention-grad": Workload("Attention and its gradient", "shardwise-tp torch-eager"),
    "long-sequence": Workload(
        "Causal attention and its gradient, {longest:,} tokens",
        "shardwise-heads shardwise-sequence shardwise-zigzag shardwise-window",
        rounds=5,
    ),
    "columns": Workload("Rows to columns, {n} x {n}", f"{SHARDED} floor-threads"),
    "replicate": Workload("Rows to replicated, {n} x {n}"),
    "reduce": Workload("All-reduce, {n} x {n}"),
    "reduce-small": Workload("All-reduce, 4 KiB"),
    "reduce-inside": Workload("All-reduce, 4 KiB, in a Program", "shardwise-tp floor-threads"),
    "call": Workload("A tiny jitted function, waited for", "shardwise-tp jax-tp"),
    "call-one": Workload("The same on one device", "shardwise-one jax-one", work="call"),
    "add": Workload("An 8 x 8 sharded add, waited for"),
    "add-chain": Workload(f"An 8 x 8 sharded add, in a chain of {CHAIN}"),
    "compile-8": Workload("Trace and compile the step, 8 devices", "shardwise-tp jax-tp", 2),
    "compile-64": Workload("Trace and compile the step, 64 devices", "shardwise-tp jax-tp", 2),
    "stablehlo": training(", JAX's", "stablehlo-tp stablehlo-one jax-one jax-tp", work=None),
    "plugin": training(", on XLA", "plugin-cpu jax-one"),
    "gpu": training(", GPT-2, float32", ON_A_GPU, work=None),
    "gpu-llama": training(", Llama, bfloat16", ON_A_GPU, work=None),
    "gpu-peaks": Workload("Peak memory of a device, MiB", ""),
    "hosts-step": training(
        ", 2 processes", "shardwise-mpi-tp shardwise-mpi-dp torch-dtensor torch-fsdp", 3
    ),
    "pipeline": training(
        f", 2 stages, {MICROBATCHES} microbatches",
        " ".join(["shardwise-stages", *(f"torch-stages-{schedule}" for schedule in PIPELINING)]),
        work=None,
    ),
    "hosts-reduce": Workload(
        "All-reduce, {n} x {n}, 2 processes",
        "shardwise-mpi-tp mpi-bare torch-dtensor",
        work="reduce",
    ),
    "auto-step": training(", by layout", "layout-auto layout-dp layout-fsdp layout-tp", 7),
    # These run no contest.
    "breakdown": Workload("The tensor-parallel step, by kind of work", "", rounds=5),
    "auto-plans": Workload("Estimated, over the search", ""),
    "solver": Workload("The solver, over the contest's best", ""),
    "plans": Workload("Measured, and planned / measured", "", rounds=5),
    "llama": Workload("Planning a Llama 3 70B step", "", rounds=3),
    "command": Workload("shardwise plan", "", rounds=3),
    "published": Workload("Tokens a second on each GPU", ""),
    "growth": Workload("At one and ten times the size", "", rounds=3),
    "h100": Workload("For H100s, data x model", ""),
    "transformers": Workload("transformers on the mesh, and on the CPU", "", rounds=3),
    "checkpoints": Workload("Saving and loading the parameters", "", rounds=5),
}
