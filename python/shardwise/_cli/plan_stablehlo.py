"""The part of `shardwise plan` that is about a StableHLO file."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import shardwise as sw
from shardwise import _core
from shardwise._cli.plan_meshes import shapes_for
from shardwise._cli.plan_report import Answer
from shardwise._jit import Jitted, plan_or_leanest
from shardwise._mlir import BYTECODE_MAGIC
from shardwise._stablehlo import read_module

START_OF_TEXT = re.compile(rb'(\xef\xbb\xbf)?\s*(//|#|module\b|func\.|"builtin\.|"func\.)')
MODEL_FLAGS = "batch", "sequence", "dtype", "autocast", "inference", "lora", "schedule"
WAY_OUT = "Try more devices, or export it with a smaller batch."


def is_module(path: Path) -> bool:
    if path.suffix in (".mlir", ".mlirbc"):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(BYTECODE_MAGIC) or START_OF_TEXT.match(start) is not None


def checked_layout(flags: argparse.Namespace) -> str:
    """It is "auto" for a search, and "own" for the module's shardings."""
    given = [name for name in MODEL_FLAGS if getattr(flags, name)]
    given += ["recompute full"] * (flags.recompute == "full")
    given += ["layout"] * (flags.layout not in (None, "auto"))
    if given:
        raise sw.ShapeError(
            f"--{given[0]} is for a Hugging Face model. A StableHLO program has its own shapes, "
            "dtypes and shardings: leave it out."
        )
    return flags.layout or ("auto" if flags.devices else "own")


def answers(flags: argparse.Namespace) -> Iterator[Answer]:
    program = read_module(Path(flags.model))
    for shape in shapes_for(flags):
        yield _answer(program, sw.Mesh(shape, backend=flags.hardware.backend), flags)


def _argument_names(program: _core.Imported) -> list[str]:
    names = [name.decode(errors="replace") for name in program.names()]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{name} (%arg{i})" if name else f"%arg{i}" for i, name in enumerate(names)]


def _answer(program: _core.Imported, mesh: sw.Mesh, flags: argparse.Namespace) -> Answer:
    arguments = program.placeholders()
    own = program.mesh_for(mesh)
    if own is not None:
        arguments = [sw.mark_sharding(x, own, (sw.ANY,) * x.ndim) for x in arguments]

    searches = flags.layout == "auto" or own is None
    names = _argument_names(program)
    has_batch = bool(arguments) and arguments[-1].ndim > 0
    step = Jitted(
        lambda **tensors: program([tensors[name] for name in names]),
        [names[i] for i in program.donated()],
        flags.memory,
        (own or mesh) if searches else None,
        None if flags.microbatches in (1, "auto") and not has_batch else flags.microbatches,
        may_recompute=flags.recompute != "none",
    )
    plan = plan_or_leanest(step, **dict(zip(names, arguments, strict=True)))
    how = "laid out by the search" if searches else "with its own shardings"
    description = f"{flags.model} on {flags.hardware.name}, {how}."
    name = Path(flags.model).name
    return Answer(plan, name, description, mesh.size, flags.hardware, flags.memory, WAY_OUT)
