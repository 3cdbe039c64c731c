"""Joins the shards of a checkpoint into a Hugging Face weights folder."""

import argparse
import os

from shardwise import _core
from shardwise._command_line import printable
from shardwise._errors import FormatError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="or a weights folder, or a .safetensors file")
    parser.add_argument("folder", help="weights that it holds are replaced; other files stay")
    parser.add_argument(
        "--only",
        metavar="NAME",
        help="take only this part of the tree, such as 'params', and drop that from the names",
    )
    parser.add_argument(
        "--max-file-size", metavar="SIZE", default="5GB", help="default: %(default)s"
    )


def run(flags: argparse.Namespace) -> int:
    limit = _core.parse_byte_count(printable(flags.max_file_size))
    stored = _core.Stored(os.fsencode(flags.checkpoint))
    prefix = "" if flags.only is None else flags.only.removesuffix(".") + "."
    names = [name for name in stored.names() if name.startswith(prefix)]
    if not names:
        raise FormatError(
            f"{flags.checkpoint!r} has no tensors{prefix and f' under {flags.only!r}'}. "
            "`shardwise inspect` lists what it has."
        )
    tensors = [stored.tensor(name) for name in names]
    size = _core.format_byte_count(sum(tensor.nbytes for tensor in tensors))
    short_names = [name.removeprefix(prefix) for name in names]
    _core.save_weights(os.fsencode(flags.folder), short_names, tensors, limit)
    print(
        printable(
            f"Wrote {len(names):,} of {len(stored.names()):,} tensors, {size}, to {flags.folder}"
        )
    )
    return 0
