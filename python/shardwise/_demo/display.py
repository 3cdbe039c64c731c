"""Layouts and progress, drawn for a terminal and written as plain lines for a log."""

import statistics
from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

import shardwise as sw


def show_layouts(tensors: Mapping[str, sw.Tensor], console: Console) -> None:
    table = Table("tensor", "shape", "split", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for name, tensor in tensors.items():
        table.add_row(name, str(tensor.shape), _describe_split(tensor.sharding))
    console.print(table)


def _describe_split(sharding: sw.Sharding | None) -> str:
    if sharding is None:
        return "not known yet"
    splits = [
        f"dim {dim} over {axis}: " + " + ".join(map(str, sharding.sizes(dim)))
        for dim, axis in enumerate(sharding.spec)
        if len(sharding.sizes(dim)) > 1
    ]
    return ", ".join(splits) or "whole on every device"


def follow(losses: Iterable[float], steps: int, console: Console) -> None:
    """Runs a training loop to its end. Shows the first loss, and the mean of each tenth."""
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("compiling", total=steps)
        recent = []
        for number, loss in enumerate(losses, start=1):
            recent.append(loss)
            progress.update(task, advance=1, description=f"loss {loss:.3f}")
            if number in (1, steps) or number % max(steps // 10, 1) == 0:
                console.print(f"step {number:>5}/{steps}  loss {statistics.fmean(recent):.3f}")
                recent.clear()
