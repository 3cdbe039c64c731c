"""The `shardwise` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from shardwise._errors import Error

COMMANDS = {
    "plan": "say whether a model fits on a mesh, and what a step costs",
    "inspect": "list what a checkpoint holds",
    "merge": "join the shards of a checkpoint into a weights folder",
    "solve": "run the sharding solver on a problem file",
}
BAD_INPUT = 2  # as argparse has it
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(prog="shardwise")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    flags = parser.parse_args(arguments)
    try:
        return int(flags.run(flags))
    except (Error, OSError) as error:
        print(f"shardwise {flags.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
