"""One process of one contender. It takes a turn for each line of input, and sleeps between them.

Arguments: library, variant, workload, size, rank, and a scratch folder that the ranks share.
Under mpirun, the rank is the word "mpirun". It answers each turn with a line of JSON.
"""

import importlib
import json
import os
import resource
import sys
import time
from pathlib import Path

from job import FITTED_SIZES, GPU_SIZES, LLAMA_SIZES, PIPELINE_SIZES, SIZES


def turns_under_mpirun(rank, scratch):
    """Only rank 0 has the input. It passes it on through pipes, on which the others can sleep."""
    if rank > 0:
        with open(f"{scratch}/turns{rank}") as pipe:
            yield from pipe
        return
    pipes = [os.open(path, os.O_WRONLY) for path in Path(scratch).glob("turns*")]
    for line in sys.stdin:
        for pipe in pipes:
            os.write(pipe, line.encode())
        yield line
    for pipe in pipes:
        os.close(pipe)


def main(library, variant, workload, size, rank, scratch):
    # Libraries print what they like, so the answers keep the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    turns = sys.stdin
    if rank == "mpirun":
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        turns = turns_under_mpirun(rank, scratch)
    module = importlib.import_module(f"with_{library}")
    # These are "step" at sizes of their own.
    steps = {"step-llama": LLAMA_SIZES, "step-fitted": FITTED_SIZES, "pipeline": PIPELINE_SIZES}
    steps |= GPU_SIZES
    workload, sizes = ("step", steps[workload]) if workload in steps else (workload, SIZES)
    job = module.prepare(workload, variant, sizes[size], int(rank), scratch)
    first_seconds = None
    for _ in turns:
        job.before()
        start = time.perf_counter()
        for _ in range(job.calls):
            job.call()
            first_seconds = first_seconds or time.perf_counter() - start
        answer = {
            "seconds": (time.perf_counter() - start) / (job.calls * job.units),
            "first_seconds": first_seconds,
            "rss": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10,
            "note": job.note(),
        }
        answers.write(json.dumps(answer) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
