"""The hardware that `shardwise plan` plans for: a named GPU, this machine, or a file of rates."""

import argparse
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import shardwise as sw
from shardwise import _core
from shardwise._command_line import json_object

RATES = "flops", "memory_bandwidth", "devices_per_host", "intra_host", "inter_host"
OPTIONAL = "memory", "peak_flops"


class Machine(NamedTuple):
    name: str
    backend: sw.Hardware | None  # None is this machine's CPU
    memory: int | None = None  # of one device
    peak_flops: float | None = None  # what MFU is a share of

    def memory_of_each(self, devices: int) -> int | None:
        if self.backend is not None:
            return self.memory
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // devices


def machine(text: str) -> Machine:
    """The type of --hardware."""
    if text == "cpu":
        return Machine(text, None)
    try:
        named = sw.Hardware.named(text)
    except sw.ShardingError as error:
        if not text.endswith(".json") and not os.path.exists(text):
            cause = str(error).partition(": ")[2].rpartition(", or ")[0]
            raise argparse.ArgumentTypeError(f"{cause}, cpu, or a JSON file of rates") from None
    else:
        return Machine(text, named, named.memory, _core.data_sheet_flops(named))
    try:
        return _from_rates(Path(text).stem, json_object(text))
    except (ValueError, sw.Error) as error:
        cause = str(error).removeprefix("Hardware: ").rstrip(".")
        raise argparse.ArgumentTypeError(f"{text!r} is no file of rates: {cause}") from None


def _from_rates(name: str, rates: dict[str, Any]) -> Machine:
    wrong = [f"has {key!r}" for key in rates if key not in RATES + OPTIONAL]
    wrong += [f"lacks {key!r}" for key in RATES if key not in rates]
    if wrong:
        raise ValueError(
            f"it {wrong[0]}. Give {', '.join(RATES)}, and if you like {' and '.join(OPTIONAL)}"
        )
    for key, value in rates.items():
        is_number = type(value) in (int, float) and 0 < value < 1e30
        if not is_number and not (key == "memory" and isinstance(value, str)):
            raise ValueError(f"{key} is {value!r:.40}. Give a number above 0")
    hardware = sw.Hardware(*(rates[key] for key in RATES))
    memory = rates.get("memory")
    if memory is not None:
        text = memory if isinstance(memory, str) else f"{math.ceil(memory)}B"
        memory = _core.parse_byte_count(text)
    return Machine(name, hardware, memory, rates.get("peak_flops", rates["flops"]))
