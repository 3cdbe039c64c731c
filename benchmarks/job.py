"""What the driver and every contender agree on. It imports only the standard library."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

CORES = len(os.sched_getaffinity(0))
DEVICES = 2
CHAIN = 200  # adds between waits, in the add-chain workload
GPU_CALLS = 10  # steps in one turn on a GPU
BACKEND_VARIABLE = "SHARDWISE_BENCH_BACKEND"  # takes the driver's --backend to its workers
SMALL_ELEMENTS = 1024  # of the small all-reduce
TRIPS = 1000  # small all-reduces in one Program
MICROBATCHES = 8  # of the pipeline workload
ROTARY_BASE = 500_000.0
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01


@dataclass(frozen=True)
class Size:
    """A GPT-2 with separate q, k and v projections, its batch, and a matrix to move about."""

    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int
    batch: int
    length: int
    matrix: int

    @property
    def long_context(self):
        return 4 * self.positions

    @property
    def longest(self):
        """The tokens of the long-sequence workload, whose window is `positions`."""
        return 16 * self.positions

    @property
    def forward_flops(self):
        """Of the matrix products. A training step has three times as many."""
        block = 12 * self.width**2 + 2 * self.length * self.width
        return 2 * self.batch * self.length * (self.layers * block + self.width * self.vocabulary)

    def parameters(self, vocabulary):
        """The shape and tensor-parallel spec of each parameter, by name. Matrices are (in, out)."""
        width = self.width
        table = {
            "words": ((vocabulary, width), ("model", None)),
            "places": ((self.positions, width), ()),
        }
        norms = ["norm"]
        for i in range(self.layers):
            norms += [f"{i}.norm1", f"{i}.norm2"]
            for name, outer in {"q": width, "k": width, "v": width, "up": 4 * width}.items():
                table[f"{i}.{name}.weight"] = (width, outer), (None, "model")
                table[f"{i}.{name}.bias"] = (outer,), ("model",)
            for name, inner in {"out": width, "down": 4 * width}.items():
                table[f"{i}.{name}.weight"] = (inner, width), ("model", None)
                table[f"{i}.{name}.bias"] = (width,), ()
        for name in norms:
            table[f"{name}.gain"] = table[f"{name}.bias"] = (width,), ()
        return table


@dataclass(frozen=True)
class LlamaSize(Size):
    """RMS norms, rotary positions, a key head to four query heads, SwiGLU, and tied embeddings."""

    def layer(self):
        """The shape and tensor-parallel spec of each matrix of a layer."""
        width, hidden = self.width, 11 * self.width // 4
        outers = {"q": width, "k": width // 4, "v": width // 4, "gate": hidden, "up": hidden}
        table = {name: ((width, outer), (None, "model")) for name, outer in outers.items()}
        inners = {"out": width, "down": hidden}
        return table | {name: ((inner, width), ("model", None)) for name, inner in inners.items()}

    @property
    def forward_flops(self):
        block = sum(math.prod(shape) for shape, _ in self.layer().values())
        block += 2 * self.length * self.width
        return 2 * self.batch * self.length * (self.layers * block + self.width * self.vocabulary)

    def parameters(self, vocabulary):
        gain = (self.width,), ()
        table = {"words": ((vocabulary, self.width), ("model", None)), "norm.gain": gain}
        for i in range(self.layers):
            table |= {f"{i}.{name}.weight": entry for name, entry in self.layer().items()}
            table[f"{i}.norm1.gain"] = table[f"{i}.norm2.gain"] = gain
        return table

    def angles(self):
        """Of the rotary positions, by position and pair."""
        pairs = self.width // self.heads // 2
        return [[t * ROTARY_BASE ** (-i / pairs) for i in range(pairs)] for t in range(self.length)]


SIZES = {
    "gpt2": Size(12, 768, 12, 50257, 1024, batch=4, length=128, matrix=4096),
    "tiny": Size(1, 32, 2, 101, 16, batch=4, length=8, matrix=64),
}

# Those that stand in for them in the step-llama workload.
LLAMA_SIZES = {
    "gpt2": LlamaSize(8, 1024, 16, 32000, 1024, batch=2, length=256, matrix=4096),
    "tiny": LlamaSize(1, 32, 8, 101, 16, batch=4, length=8, matrix=64),
}

# In the step-fitted workload, activations must outweigh the weights' gradients.
FITTED_SIZES = SIZES | {"gpt2": replace(SIZES["gpt2"], length=512)}

# In the pipeline workload, each microbatch is one row, and there may be four chunks.
PIPELINE_SIZES = {
    "gpt2": replace(SIZES["gpt2"], batch=MICROBATCHES),
    "tiny": replace(SIZES["tiny"], batch=MICROBATCHES, layers=4),
}

# By workload. A GPU needs more tokens to be busy, and all contenders share its memory.
GPU_SIZES = {
    "gpu": SIZES | {"gpt2": replace(SIZES["gpt2"], length=1024)},
    "gpu-llama": {
        "gpt2": LlamaSize(8, 2048, 16, 32000, 2048, batch=2, length=2048, matrix=4096),
        "tiny": replace(LLAMA_SIZES["tiny"], width=64),  # cuDNN's heads are 8 wide at least
    },
}

MESHES = {
    "one": {"data": 1, "model": 1},
    "dp": {"data": DEVICES, "model": 1},
    "tp": {"data": 1, "model": DEVICES},
}

# By workload. The batch grows with the data axis.
COMPILE_MESHES = {"compile-8": {"data": 4, "model": 2}, "compile-64": {"data": 16, "model": 4}}


@dataclass
class Job:
    call: Callable[[], object]  # returns once the work is done
    units: float = 1  # how many times one call does the workload
    calls: int = 1  # in one timed turn
    before: Callable[[], object] = lambda: None  # each turn, untimed
    note: Callable[[], str] = lambda: ""  # about the last turn


def gpu_backend():
    """Where the GPU workloads run: "cuda", or "cpu" to check their code."""
    return os.environ.get(BACKEND_VARIABLE, "cuda")


def calls_per_turn(workload):
    """Enough for a turn to outlast the clock's noise."""
    return {"reduce-small": 100, "add": 200, "call": 500, "add-chain": 3}.get(workload, 5)
