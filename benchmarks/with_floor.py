"""The floor: how long the workload's matrix products would take at the processor's FMA peak."""

import ctypes
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from job import CORES, Job

FLOPS_PER_CORE = 20 * 10**9  # in one turn, which is then scaled to the workload


def prepare(workload, variant, size, rank, scratch):
    source, library = Path(__file__).with_name("fma_loop.cpp"), f"{scratch}/fma_loop.so"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
    fma_loop = ctypes.CDLL(library).fma_loop
    fma_loop.argtypes = ctypes.c_int64, ctypes.c_float, ctypes.c_float

    flops = size.forward_flops * (3 if workload == "step" else 1)
    cores, pool, peak = sorted(os.sched_getaffinity(0)), ThreadPoolExecutor(CORES), 0.0

    def on_core(core):
        os.sched_setaffinity(0, [core])
        fma_loop(FLOPS_PER_CORE, 0.5, 1.0)

    def call():
        nonlocal peak
        start = time.perf_counter()
        list(pool.map(on_core, cores))
        peak = CORES * FLOPS_PER_CORE / (time.perf_counter() - start)

    def note():
        return f"{flops / 1e9:.1f} GFLOP at {peak / 1e9:.0f} GFLOP/s"

    return Job(call, units=CORES * FLOPS_PER_CORE / flops, note=note)
