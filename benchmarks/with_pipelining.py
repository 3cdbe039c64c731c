"""The pipelined training step in torch.distributed.pipelining, over gloo, cut by hand."""

import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional

from job import DEVICES, LEARNING_RATE, MICROBATCHES, WEIGHT_DECAY, Job

LOOPED = [*range(DEVICES)] * 2
# Each schedule, and the rank of each of its chunks.
SCHEDULES = {
    "1f1b": (pipelining.Schedule1F1B, [*range(DEVICES)]),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, LOOPED),
    "zero-bubble": (pipelining.ScheduleInterleavedZeroBubble, LOOPED),
    "zbv": (pipelining.ScheduleZBVZeroBubble, [*range(DEVICES), *reversed(range(DEVICES))]),
}


def balanced_cuts(size, ranks):
    """The first layer of each chunk, and the end. They even out the ranks, and then the chunks."""
    head = size.width * size.vocabulary / (12 * size.width**2 + 2 * size.length * size.width)

    def heaviest(cuts):
        costs = [end - begin for begin, end in itertools.pairwise(cuts)]
        costs[-1] += head
        loads = [0.0] * DEVICES
        for rank, cost in zip(ranks, costs, strict=True):
            loads[rank] += cost
        return max(loads), sum(cost**2 for cost in costs)

    inner = itertools.combinations(range(1, size.layers + 1), len(ranks) - 1)
    return min(((0, *cuts, size.layers) for cuts in inner), key=heaviest)


class Chunk(nn.Module):
    def __init__(self, model, layers, is_first, is_last):
        super().__init__()
        self.words, self.places = (model.words, model.places) if is_first else (None, None)
        head = [model.norm, model.unembed] if is_last else []
        self.layers = nn.Sequential(*model.layers[layers], *head)

    def forward(self, x):
        return self.layers(x if self.words is None else self.words(x) + self.places[: x.shape[1]])


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.ravel())


def training_job(model, variant, size):
    schedule_type, ranks = SCHEDULES[variant]
    rank, cuts, last = dist.get_rank(), balanced_cuts(size, ranks), len(ranks) - 1
    chunks = {
        i: Chunk(model, slice(*cuts[i : i + 2]), i == 0, i == last)
        for i in range(len(ranks))
        if ranks[i] == rank
    }
    cpu, tied = torch.device("cpu"), model.words.weight
    stages = [pipelining.PipelineStage(chunk, i, len(ranks), cpu) for i, chunk in chunks.items()]
    schedule = schedule_type(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_of)
    weights = nn.ModuleList(chunks.values()).parameters()
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    tokens, targets = torch.randint(size.vocabulary, (2, size.batch, size.length))

    def train():
        given = [tokens] if 0 in chunks else []
        schedule.step(*given, target=targets if last in chunks else None, return_outputs=False)
        if ranks[0] != ranks[last]:
            dist.all_reduce(tied.grad)
        optimizer.step()
        optimizer.zero_grad()

    layers = ", ".join(str(end - begin) for begin, end in itertools.pairwise(cuts))
    return Job(train, before=dist.barrier, note=lambda: f"chunks of {layers} layers")
