"""Holds plans against what then happens, and times the planning of a large model.

Run with a model, a variant and a size, it measures that one case and answers with a line of JSON.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from job import MESHES, SIZES

MODELS = {"forward": "GPT-2 forward", "step": "GPT-2 step", "mlp": "MLP step", "conv": "conv step"}
VARIANTS = {"one": "one device", "dp": "data-parallel", "tp": "tensor-parallel"}
LLAMA = Path(__file__).parents[1] / "examples" / "plan_llama.py"

# Layers, and the size of the data axis: the model, ten times as deep, and ten times as wide.
LLAMA_CASES = {
    "gpt2": [(80, 512), (800, 512), (80, 5120)],
    "tiny": [(1, 2), (10, 2), (1, 20)],
}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(model, variant, size, rounds):
    import shardwise as sw
    from with_shardwise import staged_model

    # Loads the kernels and starts the workers, whose memory is no part of a plan.
    sw.sync(sw.ones((512, 512)) @ sw.ones((512, 512)))
    before = resident_bytes()
    program_of, run = staged_model(model, variant, SIZES[size])
    plan = program_of().plan
    estimate = plan.estimated_seconds
    run()
    seconds = []
    for _ in range(int(rounds)):
        sw.reset_metrics()
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    metrics = sw.metrics()
    return {
        "peak": (plan.peak_bytes, metrics["peak_bytes"]),
        "exchanged": (plan.bytes_exchanged, metrics["bytes_exchanged"]),
        "resident": (plan.peak_bytes * sw.Mesh(MESHES[variant]).size, resident_bytes() - before),
        "seconds": (estimate, statistics.median(seconds)),
    }


def output_of(*command):
    result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if result.returncode != 0:
        raise ChildProcessError((result.stderr.strip().splitlines() or ["it was killed"])[-1])
    return result


def planned_and_measured(size, rounds, announce):
    """Yields each case's title, and pairs of planned and measured figures by name."""
    for model, model_title in MODELS.items():
        for variant, variant_title in VARIANTS.items():
            title = f"{model_title}, {variant_title}"
            announce(title)
            yield title, json.loads(output_of(__file__, model, variant, size, rounds).stdout)


def llama_costs(size, rounds, announce):
    """Yields each case's title, and the median seconds and the most bytes that planning took."""
    for layers, data in LLAMA_CASES[size]:
        title, seconds, most = f"{layers} layers, {8 * data:,} devices", [], 0
        announce(title)
        # The limit grows with the layers, so that every case fits as the first does.
        flags = "--layers", layers, "--mesh", f"data={data},model=8", "--memory"
        for _ in range(rounds):
            report = output_of(LLAMA, *flags, f"{max(layers, 80)}GiB").stderr
            took, mib = re.search(r"Planned in (\S+) s and (\d+) MiB", report).groups()
            seconds.append(float(took))
            most = max(most, int(mib) << 20)
        yield title, statistics.median(seconds), most


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
