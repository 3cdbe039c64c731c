"""One process of one contender. It takes a turn for each line of input, and sleeps between them.

Arguments: library, variant, workload, size, rank, and a scratch folder that the ranks share.
It answers each turn with a line of JSON.
"""

import importlib
import json
import os
import resource
import sys
import time

from job import SIZES


def main(library, variant, workload, size, rank, scratch):
    # Libraries print what they like, so the answers keep the real standard output to themselves.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    module = importlib.import_module(f"with_{library}")
    job = module.prepare(workload, variant, SIZES[size], int(rank), scratch)
    first_seconds = None
    for _ in sys.stdin:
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
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
