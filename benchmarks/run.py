"""Times Shardwise beside PyTorch and JAX, interleaved, and prints ratios."""

import argparse
import dataclasses
import os
import platform
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from rich.console import Console

import h100
from contest import groups_that_fit, run_cold, run_warm
from job import BACKEND_VARIABLE, COMPILE_MESHES, CORES, DEVICES, GPU_SIZES, SIZES
from tables import OWN_TABLES, table_of, table_of_h100, verdict
from workloads import CONTENDERS, PEERS, WORKLOADS


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=[name for name in WORKLOADS if not name.startswith("gpu")],
        help="default: all but the gpu ones",
    )
    parser.add_argument(
        "--backend",
        choices=["cuda", "cpu"],
        default="cuda",
        help="of the gpu workloads; cpu only checks their code",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        default=list(CONTENDERS),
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
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the contests there")
    h100.add_flags(parser)
    flags = parser.parse_args()
    h100.check_flags(parser, flags)
    if flags.chart and not (flags.chart.suffix in (".png", ".svg") and flags.chart.parent.is_dir()):
        parser.error("--chart takes a .png or an .svg file, in a folder that exists")
    if flags.rounds is not None and flags.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if flags.openblas_python and not shutil.which(flags.openblas_python):
        parser.error(f"--openblas-python: {flags.openblas_python} is not a program")
    return flags


def entrants(workload, flags):
    """The reference comes first."""
    for place, key in enumerate(workload.entrants.split()):
        if place > 0 and key not in flags.contenders:
            continue
        contender = CONTENDERS[key]
        contender = dataclasses.replace(contender, gib=contender.gib * workload.memory_share)
        # XLA takes a step's temporaries from malloc, in its CPU plugin as in JAX.
        if contender.library not in PEERS and key != "plugin-cpu":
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


def has_bfloat16():
    features = system_value("/proc/cpuinfo", "flags") or system_value("/proc/cpuinfo", "Features")
    return "bf16" in (features or "")


def describe_machine():
    processor = system_value("/proc/cpuinfo", "model name") or platform.machine()
    versions = [
        f"{name} {package.version}"
        for name in ("shardwise", *PEERS)
        for package in metadata.distributions(name=name)
    ]
    return f"{processor}, {CORES} cores; {', '.join(versions)}"


def main():
    flags = parse_flags()
    console = Console(width=None if sys.stdout.isatty() else 100, markup=False, highlight=False)
    size = SIZES[flags.size]
    console.print(describe_machine())
    os.environ[BACKEND_VARIABLE] = flags.backend
    if not all(name.startswith("gpu") for name in flags.workloads):
        console.print(f"{size}, float32, {DEVICES} devices.")
    console.print(
        "Peers are tuned unless marked. A ratio is a contender's time over the first row's in the "
        "same round: above 1, Shardwise is faster. 'first' is the first call; RSS is the peak.\n"
    )

    has_failed, contests = False, {}
    for name in flags.workloads:
        workload = WORKLOADS[name]
        contenders, rounds = list(entrants(workload, flags)), flags.rounds or workload.rounds

        def announce(text, name=name):
            if sys.stderr.isatty():
                print(f"\r\033[K{text and f'{name}: {text}'}", end="", file=sys.stderr, flush=True)

        if name == "step-bfloat16" and flags.size != "tiny" and not has_bfloat16():
            console.print(f"{workload.title}: skipped, since this processor has none.\n")
            continue
        if name == "h100":
            rows, remarks, has_row_failed = h100.measured(flags, announce)
            announce("")
            console.print(table_of_h100(workload.title, rows), *remarks, "", sep="\n")
            has_failed |= has_row_failed
            continue
        if name in GPU_SIZES:
            console.print(f"{GPU_SIZES[name][flags.size]}, one {flags.backend} device.")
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
        title = workload.title.format(n=size.matrix, tokens=size.long_context, longest=size.longest)
        console.print(table_of(title, contenders, results))
        for contender, result in results.items():
            if remark := result.failure or result.note:
                console.print(f"  {contender.title}: {remark}")
        console.print(verdict(results))
        has_failed |= any(result.failure for result in results.values())
        contests[title] = results
    if flags.chart and contests:
        from chart import write_chart  # only this needs matplotlib

        write_chart(flags.chart, contests, describe_machine())
    return int(has_failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
