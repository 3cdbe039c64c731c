"""Says where a training step's time goes, from its profile.

Run with a variant, a size and a number of steps, it answers with a line of JSON.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from job import DEVICES, SIZES

VARIANTS = {"tp": "float32", "tp-bfloat16": "bfloat16"}
KINDS = (
    "matrix products",
    "attention",
    "the optimizer",
    "other kernels",
    "exchanges",
    "waiting for the other device",
    "the host, and gaps",
)
PRODUCTS, ATTENTION, OPTIMIZER, KERNELS, EXCHANGES, WAITS, REST = KINDS


def kind_of(event):
    words = event["name"].split()
    if event["cat"] != "kernel":
        return {"exchange": EXCHANGES, "wait": WAITS}.get(event["cat"])
    if words[0] == "dot":
        return PRODUCTS
    if words[0].startswith("attention"):
        return ATTENTION
    return OPTIMIZER if "sqrt" in words else KERNELS  # only AdamW's loops take a root


def measure(variant, size, steps):
    """The seconds of each kind, in one step of an average device."""
    import shardwise as sw
    from with_shardwise import prepare

    with tempfile.TemporaryDirectory() as scratch:
        step, path = prepare("step", variant, SIZES[size], 0, scratch).call, Path(scratch, "trace")
        step()
        with sw.profile(path):
            start = time.perf_counter()
            for _ in range(steps):
                step()
            whole = (time.perf_counter() - start) / steps
        events = json.loads(path.read_text())["traceEvents"]
    seconds = Counter(dict.fromkeys(KINDS, 0.0))
    for event in events:
        if event["ph"] == "X" and (kind := kind_of(event)):
            seconds[kind] += event["dur"] / 1e6 / steps / DEVICES
    seconds[REST] = whole - seconds.total()
    return seconds


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
