"""Floors: matrix products at the processor's FMA peak, and memory moved by bare threads."""

import ctypes
import math
import mmap
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from job import CORES, SMALL_ELEMENTS, TRIPS, Job

FLOPS_PER_CORE = 20 * 10**9  # in one turn, which is then scaled to the workload
REPEATS = 5  # in one call, to hide the waking of threads
THREADS = [
    ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, [core]))
    for core in sorted(os.sched_getaffinity(0)) * 2  # an all-reduce has two, even on one core
]


def compiled(scratch):
    source, path = Path(__file__).with_name("floors.cpp"), f"{scratch}/floors.so"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    address, count, real = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
    library.fma_loop.argtypes = count, real, real
    library.read_all.argtypes = address, count
    library.rows_to_columns.argtypes = address, address, count, count, count
    library.all_reduce.argtypes = address, count, count, count
    return library


def floats(count):
    """Zeros, in huge pages that have been touched."""
    memory = mmap.mmap(-1, 4 * count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    array = (ctypes.c_float * count).from_buffer(memory)
    ctypes.memset(array, 0, 4 * count)
    return array


def on_threads(work, threads=CORES, repeats=1):
    """Calls `work(thread)` on that many pinned threads at once. Returns the seconds per call."""
    barrier = threading.Barrier(threads)  # so that none takes the core of the one that starts them

    def repeated(thread):
        barrier.wait()
        for _ in range(repeats):
            work(thread)

    start = time.perf_counter()
    for future in [THREADS[thread].submit(repeated, thread) for thread in range(threads)]:
        future.result()
    return (time.perf_counter() - start) / repeats


def fma_job(library, flops):
    peak = 0.0

    def call():
        nonlocal peak
        peak = (
            CORES * FLOPS_PER_CORE / on_threads(lambda _: library.fma_loop(FLOPS_PER_CORE, 0.5, 1))
        )

    def note():
        return f"{flops / 1e9:.1f} GFLOP at {peak / 1e9:.0f} GFLOP/s"

    return Job(call, units=CORES * FLOPS_PER_CORE / flops, note=note)


def reading_job(library, size):
    """Reads as much as a token needs of the weights: all but the table of positions."""
    shapes = size.parameters(size.vocabulary)
    count = sum(math.prod(shape) for name, (shape, _) in shapes.items() if name != "places")
    shares, rate = [floats(count // CORES) for _ in range(CORES)], 0.0

    def call():
        nonlocal rate
        seconds = on_threads(lambda i: library.read_all(shares[i], len(shares[i])), repeats=REPEATS)
        rate = 4 * count / seconds

    return Job(
        call, REPEATS, note=lambda: f"{4 * count / 1e6:.0f} MB read at {rate / 1e9:.1f} GB/s"
    )


def prepare(workload, variant, size, rank, scratch):
    library = compiled(scratch)
    if workload == "decode":
        return reading_job(library, size)
    if workload == "columns":
        side = size.matrix
        matrix, halves = floats(side**2), floats(side**2)

        def copy(i):
            library.rows_to_columns(
                matrix, halves, side, side * i // CORES, side * (i + 1) // CORES
            )

        return Job(lambda: on_threads(copy, repeats=REPEATS), REPEATS)
    if workload == "reduce-inside":
        terms, trips = floats(2 * SMALL_ELEMENTS), 50 * TRIPS

        def reduce(thread):
            library.all_reduce(terms, SMALL_ELEMENTS, thread, trips)

        return Job(lambda: on_threads(reduce, threads=2), trips)
    return fma_job(library, size.forward_flops * (3 if workload == "step" else 1))
