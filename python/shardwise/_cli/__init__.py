"""The `shardwise` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwise._command_line import BROKEN_PIPE, INTERRUPTED, InputError, discard_output
from shardwise._errors import Error

COMMANDS = {
    "demo": "train a small GPT on a data x model mesh, and print samples",
    "plan": "say whether a model fits on a mesh, and what a step costs",
    "inspect": "list what a checkpoint holds",
    "merge": "join the shards of a checkpoint into a weights folder",
    "solve": "run the sharding solver on a problem file",
}
BAD_INPUT = 2  # as argparse has it


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: {message}. See --help.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = _Parser(prog="shardwise")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, words=arguments[1:])
    flags = parser.parse_args(arguments)
    try:
        status = int(flags.run(flags))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        discard_output()
        return BROKEN_PIPE
    except (Error, InputError, OSError) as error:
        print(f"shardwise {flags.command}: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
