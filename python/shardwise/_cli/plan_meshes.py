"""The meshes that `shardwise plan` is given, or tries for a layout other than "axes"."""

import argparse
import math

import shardwise as sw

SHAPES_TO_TRY = 3
HOST_DEVICES = 8


def shapes_for(flags: argparse.Namespace) -> list[dict[str, int]]:
    return [flags.mesh] if flags.mesh else _shapes(flags.devices, flags.layout)


def mesh_for_a_model(shape: dict[str, int], flags: argparse.Namespace) -> sw.Mesh:
    """It is a pipeline if it has an axis named "stage"."""
    stages = "stage" if "stage" in shape else None
    return sw.Mesh(shape, backend=flags.hardware.backend, stages=stages)


def _shapes(devices: int, layout: object) -> list[dict[str, int]]:
    """Those whose last axis is nearest to a host. A layout may use two axes as if they were one."""
    if layout in ("fsdp", "data"):
        return [{"data": devices}]
    widths = [n for n in range(2, devices + 1) if devices % n == 0]
    if layout == "auto":
        # It can swap the axes, which inside one host are alike.
        widths = [n for n in widths[:-1] if devices > HOST_DEVICES or n * n >= devices]
    widths.sort(key=lambda n: abs(math.log2(n / HOST_DEVICES)))
    return [{"data": devices // n, "model": n} for n in widths[:SHAPES_TO_TRY] or [1]]
