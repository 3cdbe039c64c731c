"""Our side of the benchmarks runs, at a size that says nothing about speed."""

import math
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from summaries import SECONDS

DRIVER = Path(__file__).parents[2] / "benchmarks" / "run.py"


def test_every_workload_runs(tmp_path):
    flags = [
        "--size",
        "tiny",
        "--rounds",
        "1",
        "--contenders",
        "shardwise-dp",
        "mpi-bare",
        "layout-tp",
        "floor-threads",
        "shardwise-window",
        "--chart",
        tmp_path / "chart.svg",
    ]
    result = subprocess.run([sys.executable, DRIVER, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"Shardwise, tensor-parallel +\d", result.stdout)) == 16
    assert len(re.findall(r"bare threads +\d", result.stdout)) == 3
    assert re.search(r"with a window +\d", result.stdout)
    assert re.search(r"bfloat16 +\d", result.stdout)
    assert len(re.findall(r"(on MPI, tensor-parallel|MPI_Allreduce) +\d", result.stdout)) == 3
    assert re.search(r"two stages: \S+, idle for [\d.]+%, and planned [\d.]+%", result.stdout)
    assert re.search(r"on the CPU plugin +\d", result.stdout)
    assert len(re.findall(r"Shardwise, data-parallel +\d", result.stdout)) == 2
    assert len(re.findall(r"(?m)^ *(GPT-2|MLP|conv) .* += +[\d.]+ += ", result.stdout)) == 12
    assert len(re.findall(r"(?m)^ *(save|load|start).*: .* \d+ MiB", result.stdout)) == 8
    losses = re.findall(r"Imported, .*first losses ([\d.]+), ([\d.]+)", result.stdout)
    assert [float(first) > float(second) for first, second in losses] == [True]
    assert len(re.findall(r"layers, \d+ devices +\d", result.stdout)) == 3
    assert re.search(r"--mesh data=8 +\d.* MiB +data=8 +1 +yes", result.stdout)
    assert re.search(r"1 of 1\s+fit|has no published_runs", result.stdout)
    assert len(re.findall(r"2 x 2, 1 GiB +\d", result.stdout)) == 4
    assert re.search(r"(?m)^ *Megatron +\d", result.stdout)
    assert re.search(r"matrix products +[\d.]+% +[\d.]+%", result.stdout)
    assert len(re.findall(r"(llama|gpt2|resnet)\S*, 2 x \d( +[\d.]+){3} ", result.stdout)) == 4
    assert len(re.findall(r"(?m)^ .*, 4 \w+.* \d+ MiB +\d+ MiB", result.stdout)) == 7
    assert len(re.findall(r"(?m)( +[\d.]+ GiB){2} *$", result.stdout)) == 5
    assert "bare threads" in (tmp_path / "chart.svg").read_text()


def benchmark(*flags):
    command = [sys.executable, DRIVER, "--backend", "cpu", "--size", "tiny", "--rounds", "1"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_an_imported_step_has_the_losses_of_jax():
    output = benchmark("--workloads", "stablehlo", "--contenders", "stablehlo-one", "jax-one")
    _, ours, theirs = (
        [float(loss) for loss in losses.split(", ")]
        for losses in re.findall(r"first losses (.*)", output)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert ours[0] > ours[1] > ours[2]


def test_the_steps_for_a_gpu_run_beside_their_peers():
    output = benchmark(
        *("--workloads", "gpu", "gpu-llama", "--contenders", "jax-gpu", "torch-gpu-eager")
    )
    rows = re.findall(r"(?m)^ (Shardwise|JAX|torch eager) +([\d.]+) (\w+) +([\d.]+) ", output)
    assert [row[0] for row in rows] == ["Shardwise", "JAX", "torch eager"] * 2
    assert "Llama, bfloat16" in output
    verdicts = re.findall(r"runs at ([\d.]+) times the speed of the best tuned peer", output)
    for table, verdict in zip((rows[:3], rows[3:]), verdicts, strict=True):
        seconds = [float(amount) * SECONDS[unit] for _, amount, unit, _ in table]
        ratios = [float(row[3]) for row in table]  # of the one round, to two decimals
        assert ratios == pytest.approx([s / seconds[0] for s in seconds], rel=0.02, abs=0.02)
        assert float(verdict) == min(ratios[1:])


def test_the_peaks_for_a_gpu_cover_the_state_and_shrink_when_it_is_split():
    output = benchmark("--workloads", "gpu-peaks")
    rows = re.findall(r"model=[12] +([\d.]+) +([\d.]+) +([\d.]+)", output)
    rows = [[float(figure) for figure in row] for row in rows]
    for planned, compiled, ratio in rows:
        assert ratio * compiled == pytest.approx(planned, abs=0.01 * (1 + ratio + compiled))
    size = runpy.run_path(str(DRIVER.with_name("job.py")))["SIZES"]["tiny"]
    weights = sum(math.prod(shape) for shape, _ in size.parameters(size.vocabulary).values())
    gpt2, split_gpt2, llama, split_llama = (row[:2] for row in rows)
    assert min(gpt2) >= round(12 * weights / 2**20, 2)  # float32, with two moments
    assert split_gpt2[0] < gpt2[0] and split_llama[0] < llama[0]
