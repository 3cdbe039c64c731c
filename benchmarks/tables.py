"""The table that each workload prints."""

import json
import math
import statistics
from pathlib import Path

from rich import box
from rich.table import Column, Table

import auto_sharding
import breakdown
import checkpoints
import published_runs
import with_transformers
from gpu_peaks import planned_and_compiled
from growth import growth_costs
from plan_command import command_costs
from planning import llama_costs, output_of, planned_and_measured
from solving import contest_scores, instances_folder
from workloads import PEERS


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


def table_of_breakdown(title, size, rounds, announce):
    announce("profiling")
    steps = [
        json.loads(output_of(breakdown.__file__, variant, size, rounds).stdout)
        for variant in breakdown.VARIANTS
    ]
    table = new_table(title, *breakdown.VARIANTS.values())
    for kind in breakdown.KINDS:
        table.add_row(kind, *(f"{step[kind] / sum(step.values()):.1%}" for step in steps))
    table.add_row("the step", *(duration(sum(step.values())) for step in steps))
    return table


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


def table_of_gpu_peaks(title, size, _rounds, announce):
    table = new_table(title, "planned", "compiled", "ratio")
    for case, planned, compiled in planned_and_compiled(size, announce):
        mib = (f"{count / 2**20:,.2f}" for count in (planned, compiled))
        table.add_row(case, *mib, f"{planned / compiled:.2f}")
    return table


def table_of_llama(title, size, rounds, announce):
    table, first = new_table(title, "median", "ratio", "RSS"), None
    for case, seconds, rss in llama_costs(size, rounds, announce):
        first = first or seconds
        table.add_row(case, duration(seconds), f"{seconds / first:.2f}", f"{rss >> 20} MiB")
    return table


def table_of_command(title, size, rounds, announce):
    table = new_table(title, "median", "RSS", "mesh", "microbatches", "fits", "MFU")
    for case, seconds, rss, answer in command_costs(size, rounds, announce):
        mesh = ",".join(f"{axis['name']}={axis['size']}" for axis in answer["mesh"])
        found = (
            str(answer["microbatches"]),
            "yes" if answer["fits"] else "no",
            f"{answer['mfu']:.0%}",
        )
        table.add_row(case, duration(seconds), f"{rss >> 20} MiB", mesh, *found)
    return table


def table_of_published(title, size, _rounds, announce):
    if not (runs := published_runs.read_runs()):
        return f"{title}: skipped, since SHARDWISE_TEST_DATA has no published_runs/runs.csv."
    results = list(published_runs.planned_runs(runs, size, announce))
    table = new_table(title, "published", "fits", "planned / it", "search / planned")
    for result in results:
        ratio = f"{result.ratio:.2f}" if result.run.is_timed else f"({result.ratio:.2f})"
        cells = "yes" if result.fits else "no", ratio, f"{result.searched / result.planned:.2f}"
        table.add_row(result.run.title, f"{result.run.published:,.0f}", *cells)
    table.caption = published_runs.summary_of(results)
    if size != "tiny":
        published_runs.write_chart(Path(__file__).parents[1] / "build/published.png", results)
        table.caption += " build/published.png has the plot."
    return table


def table_of_growth(title, size, rounds, announce):
    table = new_table(title, "time", "x 10", "ratio", "RSS", "x 10")
    for case, small, large in growth_costs(size, rounds, announce):
        times = duration(small[0]), duration(large[0]), f"{large[0] / small[0]:.1f}"
        table.add_row(case, *times, *(f"{cost[1] >> 20} MiB" for cost in (small, large)))
    table.caption = "Processor time, and the rise of resident memory."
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


def transformers_runs(size, rounds, announce):
    """Yields each case, and for each round its answers on the mesh and on the CPU."""

    def answers(device, cases):
        output = output_of(with_transformers.__file__, device, *map(",".join, cases)).stdout
        return json.loads(output.splitlines()[-1])

    cases = with_transformers.CASES
    groups = [{title: case} for title, case in cases.items()]
    if size == "tiny":  # they share a process, whose imports take longer than they do
        groups = [{title: (work, "tiny", dtype) for title, (work, _, dtype) in cases.items()}]
    for group in groups:
        announce(next(iter(group)))
        runs = [[answers(d, group.values()) for d in ("mesh", "cpu")] for _ in range(rounds)]
        for i, title in enumerate(group):
            yield title, [(ours[i], theirs[i]) for ours, theirs in runs]


def table_of_transformers(title, size, rounds, announce):
    table = new_table(title, "mesh", "CPU", "ratio", "range", "RSS", "CPU's")
    for case, runs in transformers_runs(size, rounds, announce):
        ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in runs]
        sides = list(zip(*runs, strict=True))
        table.add_row(
            case,
            *(duration(statistics.median(run["seconds"] for run in side)) for side in sides),
            f"{statistics.median(ratios):.2f}",
            f"{min(ratios):.2f}-{max(ratios):.2f}",
            *(f"{max(run['rss'] for run in side) / 2**30:.1f} GiB" for side in sides),
        )
    return table


def table_of_h100(title, rows):
    peaks, times = ("plan", "compiled", "ratio", "JAX", "ratio"), ("cold", "cached", "JAX")
    table = new_table(title, *peaks, "float32", *times)
    for case, ours, theirs in rows:
        if ours is None:
            table.add_row(case.title, "failed")
            continue
        planned, compiled = ours["planned"] / 2**30, ours["compiled"] / 2**30
        peer = theirs and theirs["compiled"] / 2**30
        table.add_row(
            case.title,
            *(f"{figure:.2f}" for figure in (planned, compiled, planned / compiled)),
            *((f"{peer:.2f}", f"{compiled / peer:.2f}") if peer else ("", "")),
            str(ours["full_precision"]),
            *map(duration, (ours["seconds"], ours["cached_seconds"], theirs and theirs["seconds"])),
        )
    table.caption = (
        "Peaks are GiB per device. The ratios are plan / compiled, and compiled / JAX. 'float32' "
        "counts products at full precision. Times are for tracing and compiling."
    )
    return table


# The workloads that run no contest.
OWN_TABLES = {
    "breakdown": table_of_breakdown,
    "auto-plans": table_of_auto_plans,
    "solver": table_of_solver,
    "gpu-peaks": table_of_gpu_peaks,
    "plans": table_of_plans,
    "llama": table_of_llama,
    "command": table_of_command,
    "published": table_of_published,
    "growth": table_of_growth,
    "checkpoints": table_of_checkpoints,
    "transformers": table_of_transformers,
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
        if contender.library in PEERS and contender.is_tuned and result.ratios
    }
    if not ratios:
        return ""
    best = min(ratios, key=ratios.get)
    return f"Shardwise runs at {ratios[best]:.2f} times the speed of the best tuned peer: {best}.\n"
