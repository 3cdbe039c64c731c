"""Machines that `shardwise plan` knows by name."""

from typing import NamedTuple

import shardwise as sw

# What large kernels sustain of a data sheet's peak. These are assumptions, not measurements.
SUSTAINED_FLOPS, SUSTAINED_BANDWIDTH = 0.6, 0.8
HOST_DEVICES = 8


class Preset(NamedTuple):
    """One accelerator in a host of eight, by its data sheet. Links are rated one way."""

    memory: str
    flops: float  # dense, in 16 bits; half of that in TF32
    memory_bandwidth: float
    intra_host: float
    inter_host: float


PRESETS = {
    "a100": Preset("80GB", 312e12, 2.039e12, 300e9, 25e9),
    "h100": Preset("80GB", 989e12, 3.35e12, 450e9, 50e9),
    "h200": Preset("141GB", 989e12, 4.8e12, 450e9, 50e9),
    "b200": Preset("180GB", 2250e12, 7.7e12, 900e9, 50e9),
}


def backend_named(name: str, is_half_precision: bool) -> sw.Hardware | None:
    """That of a preset, or None for this machine."""
    if name not in PRESETS:
        return None
    preset = PRESETS[name]
    return sw.Hardware(
        flops=preset.flops * SUSTAINED_FLOPS * (1 if is_half_precision else 0.5),
        memory_bandwidth=preset.memory_bandwidth * SUSTAINED_BANDWIDTH,
        devices_per_host=HOST_DEVICES,
        intra_host=preset.intra_host * SUSTAINED_BANDWIDTH,
        inter_host=preset.inter_host * SUSTAINED_BANDWIDTH,
    )
