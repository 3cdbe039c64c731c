"""The steps that the h100 workload compiles. It imports only the standard library."""

import dataclasses
from dataclasses import dataclass

HEAD_WIDTH = 128


@dataclass(frozen=True)
class Llama:
    """The default is Llama 3 8B."""

    width: int = 4096
    hidden: int = 14336
    kv_heads: int = 8
    words: int = 128256


@dataclass(frozen=True)
class Case:
    """One AdamW step with float32 weights and bfloat16 work, on `data` x `model` H100s.

    A long-llama has one row, and splits its sequence over the devices of `data`. A qwen-moe is
    Qwen3-30B-A3B, whose experts are split over them.
    """

    kind: str  # llama, torch-llama, fitted-llama, long-llama, qwen-moe, torch-gpt2 or torch-resnet
    layers: int
    data: int = 8
    model: int = 1
    rows: int = 1  # of the batch, for each place on the data axis
    length: int = 8192  # tokens in a row, or the side of an image
    llama: Llama = Llama()

    @property
    def name(self):
        return f"{self.kind}-{self.layers}" + "-tp" * (self.model > 1)

    @property
    def title(self):
        return f"{self.name}, {self.data} x {self.model}"

    @property
    def has_peer(self):
        return self.kind == "llama"


def by_name(*cases, **settings):
    return {case.name: dataclasses.replace(case, **settings) for case in cases}


TENSOR_PARALLEL = {"data": 2, "model": 4}

# By the driver's --size, and then by name.
CASES = {
    "gpt2": by_name(
        Case("llama", 4),
        Case("llama", 4, **TENSOR_PARALLEL),
        Case("llama", 32),
        Case("llama", 32, **TENSOR_PARALLEL),
        Case("torch-llama", 4),
        Case("torch-llama", 4, **TENSOR_PARALLEL),
        Case("fitted-llama", 32, rows=2),
        Case("long-llama", 4, data=64, length=2**20),
        Case("qwen-moe", 4, length=4096),
        Case("torch-gpt2", 12, rows=8, length=1024),
        Case("torch-resnet", 50, rows=64, length=224),
    ),
    "tiny": by_name(
        Case("llama", 1, data=2, model=2),
        Case("torch-llama", 1, data=2),
        Case("torch-gpt2", 1, data=2),
        Case("torch-resnet", 14, data=2),
        length=64,
        llama=Llama(width=256, hidden=512, kv_heads=2, words=1024),
    ),
}
