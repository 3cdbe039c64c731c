"""Times Shardwise beside PyTorch and JAX, interleaved, and prints ratios."""

import argparse
import dataclasses
import json
import math
import platform
import re
import shutil
import statistics
import sys
from importlib import metadata
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

import auto_sharding
import checkpoints
from contest import Contender, groups_that_fit, run_cold, run_warm
from job import CHAIN, COMPILE_MESHES, CORES, DEVICES, SIZES
from planning import llama_costs, output_of, planned_and_measured
from solving import contest_scores, instances_folder

ON_MPI = {"processes": DEVICES, "is_under_mpirun": True}
CONTENDERS = [
    Contender("shardwise", "mpi-tp", "Shardwise on MPI, tensor-parallel", 4.5, **ON_MPI),
    Contender("shardwise", "mpi-dp", "Shardwise on MPI, data-parallel", 8, **ON_MPI),
    Contender("mpi", "bare", "MPI_Allreduce", 1, **ON_MPI),
    Contender("shardwise", "tp", "Shardwise, tensor-parallel", 4.5),
    Contender("shardwise", "one", "Shardwise, one device", 4.5),
    Contender("shardwise", "dp", "Shardwise, data-parallel", 8),
    Contender("mesh", "tp", 'torch on "mesh", tensor-parallel', 4.5),
    Contender("stablehlo", "tp", "Imported, tensor-parallel", 4.5),
    Contender("stablehlo", "one", "Imported, one device", 4.5),
    Contender("torch", "eager", "torch eager", 3.3),
    Contender("torch", "compile", "torch.compile", 3.3),
    Contender("torch", "dtensor", "DTensor, tensor-parallel", 4.5, processes=DEVICES),
    Contender("torch", "fsdp", "FSDP2", 8.5, processes=DEVICES),
    Contender("jax", "one", "JAX, one device", 3.3),
    Contender("jax", "dp", "JAX, data-parallel", 6.5),
    Contender("jax", "tp", "JAX, tensor-parallel", 4),
    Contender("floor", "fma", "the FMA floor", 0),
]
IMPORTERS = ("stablehlo-tp", "stablehlo-one")
WITHOUT_MPI = tuple(c.key for c in CONTENDERS if not c.is_under_mpirun and c.key not in IMPORTERS)
ON_THE_CPU_PLUGIN = Contender("plugin", "cpu", "Shardwise on the CPU plugin", 3.3)
ON_A_GPU = [
    Contender("plugin", "cuda", "Shardwise on the CUDA plugin", 2),
    Contender("jax", "gpu", "JAX", 2),
    Contender("torch", "gpu-eager", "torch eager", 2),
    Contender("torch", "gpu-compile", "torch.compile", 2),
]
BY_LAYOUT = [
    Contender("layout", "auto", "the search's", 3.3),
    Contender("layout", "dp", "data-parallel", 4.5),
    Contender("layout", "fsdp", "fully sharded", 3.3),
    Contender("layout", "tp", "Megatron", 3.3),
]
CONTENDERS = [ON_THE_CPU_PLUGIN, *CONTENDERS, *ON_A_GPU, *BY_LAYOUT]
KEYS = tuple(contender.key for contender in CONTENDERS)
SHARDED = ("shardwise-tp", "torch-dtensor", "jax-tp")
COMPILERS = ("shardwise-tp", "jax-tp")
MPI_TRAINERS = ("shardwise-mpi-tp", "shardwise-mpi-dp", "torch-dtensor", "torch-fsdp")
MPI_REDUCERS = ("shardwise-mpi-tp", "mpi-bare", "torch-dtensor")
PEERS = ("torch", "jax")


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    entrants: tuple[str, ...] = SHARDED
    rounds: int = 9
    memory_share: float = 0.2  # of what the contender holds while it trains
    work: str | None = None  # what its workers do, if that is another workload's


WORKLOADS = {
    "forward": Workload("Forward pass", WITHOUT_MPI, rounds=3, memory_share=0.45),
    "step": Workload("AdamW training step", WITHOUT_MPI, rounds=3, memory_share=1),
    "stablehlo": Workload("JAX's step, as StableHLO", (*IMPORTERS, "jax-one", "jax-tp"), 5, 1),
    "compile-8": Workload("Trace and compile the step, 8 devices", COMPILERS, rounds=2),
    "compile-64": Workload("Trace and compile the step, 64 devices", COMPILERS, rounds=2),
    "columns": Workload("Rows to columns, {n} x {n}"),
    "replicate": Workload("Rows to replicated, {n} x {n}"),
    "reduce": Workload("All-reduce, {n} x {n}"),
    "reduce-small": Workload("All-reduce, 4 KiB"),
    "add": Workload("An 8 x 8 sharded add, waited for"),
    "add-chain": Workload(f"An 8 x 8 sharded add, in a chain of {CHAIN}"),
    "auto-plans": Workload("Estimated, over the search", ()),
    "auto-step": Workload("AdamW training step, by layout", tuple(c.key for c in BY_LAYOUT), 7, 1),
    "solver": Workload("The solver, over the contest's best", ()),
    "hosts-step": Workload("AdamW training step, 2 processes", MPI_TRAINERS, 3, 1, "step"),
    "hosts-reduce": Workload("All-reduce, {n} x {n}, 2 processes", MPI_REDUCERS, work="reduce"),
    "plugin": Workload("AdamW training step, on XLA", ("plugin-cpu", "jax-one"), 5, 1, "step"),
    "gpu": Workload("AdamW training step, on a GPU", tuple(c.key for c in ON_A_GPU), 9, 1, "step"),
    "plans": Workload("Measured, and planned / measured", (), rounds=5),
    "llama": Workload("Planning a Llama 3 70B step", (), rounds=3),
    "checkpoints": Workload("Saving and loading the parameters", (), rounds=5),
}


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=[name for name in WORKLOADS if name != "gpu"],
        help="default: all but gpu",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=KEYS,
        default=KEYS,
        help="a workload's first always runs, since ratios are to it",
    )
    parser.add_argument("--untuned", action="store_true", help="add the peers as they come")
    parser.add_argument(
        "--openblas-python",
        metavar="PYTHON",
        help="add the torch of this Python, such as conda-forge's pytorch=*=cpu_generic*",
    )
    parser.add_argument("--rounds", type=int, help="default: from 2 to 9, by workload")
    parser.add_argument("--size", choices=SIZES, default="gpt2", help="tiny only checks the code")
    flags = parser.parse_args()
    if flags.rounds is not None and flags.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if flags.openblas_python and not shutil.which(flags.openblas_python):
        parser.error(f"--openblas-python: {flags.openblas_python} is not a program")
    return flags


def entrants(workload, flags):
    """The reference comes first."""
    for contender in CONTENDERS:
        if contender.key not in workload.entrants:
            continue
        if contender.key not in (workload.entrants[0], *flags.contenders):
            continue
        contender = dataclasses.replace(contender, gib=contender.gib * workload.memory_share)
        if contender.library not in PEERS:
            yield contender
            continue
        yield dataclasses.replace(contender, is_tuned=True)
        if flags.openblas_python and contender.library == "torch":
            title, python = f"{contender.title}, OpenBLAS", flags.openblas_python
            yield dataclasses.replace(contender, title=title, is_tuned=True, python=python)
        if flags.untuned:
            yield dataclasses.replace(contender, title=f"{contender.title}, untuned")


def system_value(path, name):
    match = re.search(rf"^{name}\s*:\s*(.*)", Path(path).read_text(), re.MULTILINE)
    return match and match[1]


def describe_machine():
    processor = system_value("/proc/cpuinfo", "model name") or platform.machine()
    versions = [
        f"{name} {package.version}"
        for name in ("shardwise", *PEERS)
        for package in metadata.distributions(name=name)
    ]
    return f"{processor}, {CORES} cores; {', '.join(versions)}"


def duration(seconds):
    if seconds is None:
        return ""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    amount = seconds * scale
    return f"{amount:.{max(2 - math.floor(math.log10(amount)), 0)}f} {unit}"


def new_table(title, *headers):
    numbers = [Column(header, justify="right", no_wrap=True) for header in headers]
    return Table(
        Column(title), *numbers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1)
    )


def table_of_auto_plans(title, size, _rounds, announce):
    table = new_table(title, "auto", "search", *auto_sharding.BY_HAND)
    for case, plans, seconds in auto_sharding.planned(size, announce):
        if (found := plans.pop("auto")) is None:
            raise ChildProcessError(f"{case}: the search found nothing that fits")
        ratios = [
            f"{plan.estimated_seconds / found.estimated_seconds:.2f}" if plan else "no fit"
            for plan in plans.values()
        ]
        table.add_row(case, duration(found.estimated_seconds), duration(seconds), *ratios)
    return table


def table_of_solver(title, size, _rounds, announce):
    if not (folder := instances_folder()):
        return f"{title}: skipped, since SHARDWISE_TEST_DATA has no iopddl/best_known.csv."
    table = new_table(title, "cost", "lower bound", "took")
    for case, seconds, cost, bound in contest_scores(folder, size, announce):
        table.add_row(case, f"{cost:.4f}", f"{bound:.4f}", duration(seconds))
    return table


def table_of_plans(title, size, rounds, announce):
    def exactness(planned, measured):
        return "=" if planned == measured else f"{planned - measured:+,} B"

    def ratio(planned, measured):
        return f"{planned / measured:.2f}" if measured > 0 else ""

    table = new_table(title, "peak MiB", "", "moved MiB", "", "RSS MiB", "", "time", "")
    for case, figures in planned_and_measured(size, rounds, announce):
        cells = []
        for name, compare in {"peak": exactness, "exchanged": exactness, "resident": ratio}.items():
            cells += f"{figures[name][1] / 2**20:.1f}", compare(*figures[name])
        table.add_row(case, *cells, duration(figures["seconds"][1]), ratio(*figures["seconds"]))
    return table


def table_of_llama(title, size, rounds, announce):
    table, first = new_table(title, "median", "ratio", "RSS"), None
    for case, seconds, rss in llama_costs(size, rounds, announce):
        first = first or seconds
        table.add_row(case, duration(seconds), f"{seconds / first:.2f}", f"{rss >> 20} MiB")
    return table


def table_of_checkpoints(title, size, rounds, announce):
    announce("measuring")
    answer = json.loads(output_of(checkpoints.__file__, size, rounds).stdout)
    table = new_table(f"{title}, {answer['bytes'] >> 20} MiB", "median", "ratio", "range", "extra")
    for case, costs in answer["costs"].items():
        ours = [seconds for seconds, _ in next(iter(costs.values()))]
        for contender, rows in costs.items():
            seconds, extra = zip(*rows, strict=True)
            ratios = [theirs / own for theirs, own in zip(seconds, ours, strict=True)]
            table.add_row(
                f"{case}: {contender}",
                duration(statistics.median(seconds)),
                f"{statistics.median(ratios):.2f}",
                f"{min(ratios):.2f}-{max(ratios):.2f}",
                f"{max(extra) >> 20} MiB",
            )
    return table


# The workloads that run no contest.
OWN_TABLES = {
    "auto-plans": table_of_auto_plans,
    "solver": table_of_solver,
    "plans": table_of_plans,
    "llama": table_of_llama,
    "checkpoints": table_of_checkpoints,
}


def table_of(title, contenders, results):
    table = new_table(title, "median", "ratio", "range", "first", "RSS")
    for contender in contenders:
        result = results[contender]
        if result.failure:
            table.add_row(contender.title, "failed")
            continue
        ratios, is_floor = result.ratios, contender.library == "floor"
        table.add_row(
            contender.title,
            duration(statistics.median(result.seconds)),
            f"{statistics.median(ratios):.2f}" if ratios else "",
            f"{min(ratios):.2f}-{max(ratios):.2f}" if ratios else "",
            "" if is_floor else duration(result.first_seconds),
            "" if is_floor else f"{result.rss / 2**30:.1f} GiB",
        )
    return table


def verdict(results):
    ratios = {
        contender.title: statistics.median(result.ratios)
        for contender, result in results.items()
        if contender.is_tuned and result.ratios
    }
    if not ratios:
        return ""
    best = min(ratios, key=ratios.get)
    return f"Shardwise runs at {ratios[best]:.2f} times the speed of the best tuned peer: {best}.\n"


def main():
    flags = parse_flags()
    console = Console(width=None if sys.stdout.isatty() else 100, markup=False, highlight=False)
    size = SIZES[flags.size]
    console.print(describe_machine())
    console.print(f"{size}, float32, {DEVICES} devices.")
    console.print(
        "Peers are tuned unless marked. A ratio is a contender's time over the first row's in the "
        "same round: above 1, Shardwise is faster. 'first' is the first call; RSS is the peak.\n"
    )

    has_failed = False
    for name in flags.workloads:
        workload = WORKLOADS[name]
        contenders, rounds = list(entrants(workload, flags)), flags.rounds or workload.rounds

        def announce(text, name=name):
            if sys.stderr.isatty():
                print(f"\r\033[K{text and f'{name}: {text}'}", end="", file=sys.stderr, flush=True)

        if name in OWN_TABLES:
            try:
                table = OWN_TABLES[name](workload.title, flags.size, rounds, announce)
            except ChildProcessError as failure:
                table, has_failed = f"{workload.title}: failed: {failure}", True
            announce("")
            console.print(table, "")
            continue
        if name in COMPILE_MESHES:
            results = run_cold(contenders, name, flags.size, rounds, announce)
        else:
            free_gib = int(system_value("/proc/meminfo", "MemAvailable").split()[0]) / 2**20
            groups = groups_that_fit(contenders, 0.9 * free_gib)
            results = run_warm(groups, workload.work or name, flags.size, rounds, announce)
        announce("")
        console.print(table_of(workload.title.format(n=size.matrix), contenders, results))
        for contender, result in results.items():
            if remark := result.failure or result.note:
                console.print(f"  {contender.title}: {remark}")
        console.print(verdict(results))
        has_failed |= any(result.failure for result in results.values())
    return int(has_failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
