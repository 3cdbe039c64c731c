"""Times `shardwise plan` for large models, from the start of its process to the end."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LLAMA_405B = LLAMA_70B | {
    "num_hidden_layers": 126,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_attention_heads": 128,
}
STEP_405B = "--batch 2048 --sequence 8192"
STEP = "--batch 512 --sequence 8192"

# A title, a configuration, the flags that choose a mesh, and the others.
CASES = {
    "gpt2": [
        ("Llama 3 70B", LLAMA_70B, "--mesh data=32,model=8", STEP),
        ("Llama 3 70B", LLAMA_70B, "--devices 256", STEP),
        ("Llama 3 405B", LLAMA_405B, "--mesh stage=16,data=64,model=8", STEP_405B),
        ("Llama 3 405B", LLAMA_405B, "--devices 8192", STEP_405B),
        (
            "DeepSeek-V3",
            {"model_type": "deepseek_v3"},
            "--mesh data=32,expert=64",
            "--batch 4096 --sequence 4096",
        ),
    ],
    "tiny": [("One layer", LLAMA_70B | {"num_hidden_layers": 1}, "--mesh data=8", "--sequence 8")],
}


def run_once(folder, flags):
    """The seconds, the peak resident bytes, and the JSON of the answer."""
    answer = Path(folder, "plan.json")
    answer.unlink(missing_ok=True)
    command = [sys.executable, "-m", "shardwise", "plan", folder, *flags, "--json", answer]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        said = child.stderr.read().decode()
        usage = os.wait4(child.pid, 0)[2]
    seconds = time.perf_counter() - start
    if not answer.exists():
        raise ChildProcessError((said.strip().splitlines() or ["it was killed"])[-1])
    return seconds, usage.ru_maxrss << 10, json.loads(answer.read_text())


def command_costs(size, rounds, announce):
    """Yields each case's title, its median seconds, its most bytes, and its answer."""
    with tempfile.TemporaryDirectory() as folder:
        for title, config, flags, step in CASES[size]:
            Path(folder, "config.json").write_text(json.dumps(config))
            announce(f"{title} {flags}")
            runs = [run_once(folder, f"{flags} {step}".split()) for _ in range(rounds)]
            seconds, resident, answers = zip(*runs, strict=True)
            yield f"{title} {flags}", statistics.median(seconds), max(resident), answers[0]
