"""What the `shardwise` command and the examples share: flags, exit statuses and safe output."""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from shardwise._errors import FormatError, MemoryLimitError

INTERRUPTED, BROKEN_PIPE = 130, 141  # a shell's exit statuses for SIGINT and SIGPIPE
MAX_JSON_BYTES = 16 << 20


class InputError(Exception):
    """A mistake that the user can put right."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def run(main: Callable[[], None]) -> None:
    """Runs an example's `main`, and turns what users cause into an exit status."""
    try:
        main()
        sys.stdout.flush()
    except (InputError, FormatError, MemoryLimitError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        discard_output()
        sys.exit(BROKEN_PIPE)


def discard_output() -> None:
    """Discards output after a broken pipe, so that the flush at exit does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def integer(low: int, high: int) -> Callable[[str], int]:
    """The type of a flag that takes a whole number from `low` to `high`."""

    def parse(text: str) -> int:
        if not (re.fullmatch(r"\d{1,18}", text) and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number in {low}..{high}")
        return int(text)

    return parse


def non_negative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 0.5")
    return value


def json_object(name: str) -> dict[str, Any]:
    """The object in a file that a flag names. A ValueError says why there is none."""
    try:
        with Path(name).expanduser().open("rb") as file:
            found = json.loads(file.read(MAX_JSON_BYTES))
    except (OSError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if not isinstance(found, dict):
        raise ValueError("it holds no object")
    return found


def printable(text: str) -> str:
    """`text` without control characters, or characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)
    return text.encode(encoding, "replace").decode(encoding)
