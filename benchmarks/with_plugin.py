"""Shardwise's training step on one device of a PJRT plugin, whose name is the variant."""

import shardwise as sw
from job import GPU_CALLS, Job
from with_shardwise import staged_model


def prepare(workload, variant, size, rank, scratch):
    # XLA sizes its pools of threads by the number of devices, and JAX has one.
    backend = sw.PjrtBackend(variant, {"cpu_device_count": 1} if variant == "cpu" else {})
    _, train = staged_model(workload, "one", size, backend)
    return Job(train, calls=1 if variant == "cpu" else GPU_CALLS)
