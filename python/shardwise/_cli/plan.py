"""`shardwise plan`: whether a step fits on a mesh, and what it costs. Exits with 1 if not."""

import argparse
import os
import re
from pathlib import Path

import shardwise as sw
from shardwise import _core
from shardwise._cli import plan_model, plan_stablehlo
from shardwise._cli.hardware import PRESETS
from shardwise._demo.display import printable

DOES_NOT_FIT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name, folder or config.json, or a StableHLO file",
    )
    add("--mesh", type=mesh_axes, required=True, help="such as data=8,model=8")
    add("--memory", type=byte_count, help="per device, such as 80GiB; default: the hardware's")
    add(
        "--hardware",
        choices=[*PRESETS, "cpu"],
        default="h100",
        help="hosts of eight such GPUs, or this machine; default: %(default)s",
    )
    add("--html", metavar="FILE", type=Path, help="write the plan as a page")
    plan_model.add_arguments(parser.add_argument_group("the step of a model"))


def mesh_axes(text: str) -> dict[str, int]:
    entries = [re.fullmatch(r"\s*(\w+)\s*=\s*([1-9]\d{0,8})\s*", e) for e in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a mesh. Give each axis once, with its size, as in data=8,model=8"
        )
    return sizes


def byte_count(text: str) -> int:
    try:
        return _core.parse_byte_count(text)
    except sw.ShapeError as error:
        raise argparse.ArgumentTypeError(str(error).partition(": ")[2]) from None


def run(flags: argparse.Namespace) -> int:
    if flags.html is not None and not flags.html.absolute().parent.is_dir():
        raise FileNotFoundError(f"cannot write {flags.html}: there is no such folder.")
    flags.memory = flags.memory or _memory_of(flags)
    kind = plan_stablehlo if plan_stablehlo.is_module(Path(flags.model)) else plan_model
    plan, subject = kind.plan(flags)
    fits = plan.peak_bytes <= flags.memory
    peak, limit = map(_core.format_byte_count, (plan.peak_bytes, flags.memory))
    verdict = "It fits" if fits else "It does not fit"
    print(printable(f"{verdict}: {peak} per device, of {limit}.\n{subject}\n\n{plan}"))
    if not fits:
        print(f"\n{kind.way_out(flags)}")
    if flags.html is not None:
        flags.html.write_text(plan.to_html(), "utf-8")
    return 0 if fits else DOES_NOT_FIT


def _memory_of(flags: argparse.Namespace) -> int:
    if flags.hardware in PRESETS:
        return byte_count(PRESETS[flags.hardware].memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // sw.Mesh(flags.mesh).size
