"""`shardwise plan`: whether a step fits on a mesh, and what it costs. Exits with 1 if not."""

import argparse
import os
import re
from pathlib import Path

import shardwise as sw
from shardwise import _core
from shardwise._cli import plan_hardware, plan_model, plan_report, plan_stablehlo
from shardwise._command_line import InputError, integer, printable

DOES_NOT_FIT = 1
MAX_DEVICES = 1 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name, folder or config.json, or a StableHLO file",
    )
    devices = parser.add_mutually_exclusive_group(required=True)
    devices.add_argument("--mesh", type=mesh_axes, help="such as data=8,model=8")
    devices.add_argument(
        "--devices", type=integer(1, MAX_DEVICES), metavar="N", help="choose the mesh's shape too"
    )
    add("--memory", type=byte_count, help="per device, such as 80GiB; default: the hardware's")
    add(
        "--hardware",
        type=plan_hardware.machine,
        default="h100",
        help="hosts of eight GPUs (a100, a100-40gb, h100, h200 or b200), cpu for this machine, or "
        "a JSON file of rates; default: %(default)s",
    )
    add(
        "--microbatches",
        type=microbatches,
        default="auto",
        metavar="N",
        help="the parts in which each device works through its rows; default: auto, the fastest "
        "count that fits",
    )
    recompute = parser.add_mutually_exclusive_group()
    recompute.add_argument(
        "--recompute",
        choices=["auto", "none", "full"],
        help="as little as fits (the default), nothing, or every layer",
    )
    recompute.add_argument(
        "--checkpointing",
        dest="recompute",
        action="store_const",
        const="full",
        help="the same as --recompute full",
    )
    parser.set_defaults(recompute="auto")
    add(
        "--check",
        action="store_true",
        help="also compile with XLA's CUDA plugin, which needs no GPU, and print its peak",
    )
    add("--html", metavar="FILE", type=output_file, help="write the plan as a page")
    add("--json", metavar="FILE", type=output_file, help="write the plan and the answer as JSON")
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


def microbatches(text: str) -> int | str:
    return text if text == "auto" else integer(1, plan_model.MAX_TOKENS)(text)


def output_file(text: str) -> Path:
    path = Path(text).expanduser()
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: it is a folder")
    if not os.path.isdir(path.absolute().parent):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: there is no such folder")
    return path


def run(flags: argparse.Namespace) -> int:
    _check_outputs(flags)
    devices = flags.devices or sw.Mesh(flags.mesh, backend=flags.hardware.backend).size
    flags.memory = flags.memory or flags.hardware.memory_of_each(devices)
    if flags.memory is None:
        raise InputError('the file of rates has no "memory". Add it, or give --memory.')
    kind = plan_stablehlo if plan_stablehlo.is_module(Path(flags.model)) else plan_model
    flags.layout = kind.checked_layout(flags)
    answer = min(kind.answers(flags), key=plan_report.Answer.rank)

    if flags.json is not None:
        flags.json.write_text(plan_report.to_json(answer), "utf-8")
    if flags.html is not None:
        flags.html.write_text(plan_report.to_html(answer), "utf-8")
    print(printable(plan_report.to_text(answer)))
    if flags.check:
        print(flush=True)  # the plan is then out before the compiler takes its minutes
        print(printable(_checked(answer.plan, flags.memory)))
    if answer.instructions:
        print(f"\n{printable(answer.instructions)}")
    return 0 if answer.fits else DOES_NOT_FIT


def _check_outputs(flags: argparse.Namespace) -> None:
    """No output may be a file that the command line names elsewhere."""
    words = [word.partition("=")[2] if word.startswith("--") else word for word in flags.words]
    words.append(os.path.join(flags.model, "config.json"))
    named = [os.path.realpath(os.path.expanduser(word)) for word in words]
    for path in filter(None, (flags.json, flags.html)):
        if named.count(os.path.realpath(path)) > 1:
            raise InputError(f"{str(path)!r} is given twice, and would be lost. Use another name.")


def _checked(plan: sw.Plan, memory: int) -> str:
    """The vendor's peak beside the plan's, or why there is none."""
    try:
        vendor = plan._vendor_peak_bytes()
    except sw.Error as error:
        return f"The plan was not checked: {str(error).removeprefix('vendor_peak_bytes: ')}"
    theirs, ours, limit = map(_core.format_byte_count, (vendor, plan.peak_bytes, memory))
    return (
        f"XLA's compiler needs {theirs} per device, where the plan says {ours}. By its figure the "
        f"step {'fits' if vendor <= memory else 'does not fit'} in {limit}."
    )
