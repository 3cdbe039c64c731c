"""Draws contests as bars of time, over that of each one's first contender."""

import statistics

from matplotlib.figure import Figure

OURS, PEER, FLOOR = "#2563eb", "#9ca3af", "#16a34a"
INCHES_PER_BAR = 0.27


def color_of(contender):
    return {"floor": FLOOR, "torch": PEER, "jax": PEER, "mpi": PEER}.get(contender.library, OURS)


def draw_contest(axes, title, results):
    medians = {c: statistics.median(r.ratios) for c, r in results.items() if r.ratios}
    for row, contender in enumerate(sorted(medians, key=medians.get)):
        ratios = results[contender].ratios
        axes.barh(contender.title, medians[contender], color=color_of(contender))
        axes.plot([min(ratios), max(ratios)], [row, row], color="black", linewidth=0.8)
        axes.annotate(f" {medians[contender]:.2f}", (max(ratios), row), va="center")
    axes.set_title(title, loc="left")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def write_chart(path, contests, machine):
    """`contests` holds each one's results, by its title."""
    heights = [len(results) + 1 for results in contests.values()]
    figure = Figure((8, INCHES_PER_BAR * (sum(heights) + 2 * len(heights))), layout="constrained")
    panels = figure.subplots(len(contests), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, results) in zip(panels, contests.items(), strict=True):
        draw_contest(axes, title, results)
    legend = "Relative time; shorter is faster. Bars are medians, and lines span the rounds."
    figure.supxlabel(f"{legend}\n{machine}", fontsize="small")
    figure.savefig(path)
