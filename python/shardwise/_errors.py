"""The errors. Messages name the op, then the shapes, then the way out."""

import builtins
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwise._plan import Plan


class Error(Exception):
    """The base of all of Shardwise's errors."""


class ShapeError(Error, ValueError):
    """A wrong shape, axis or argument value, raised at the call that is wrong."""


class DTypeError(Error, TypeError):
    """A dtype, or a type of argument, that a function is not defined for."""


class IndexError(Error, builtins.IndexError):
    """An index outside its dimension. For one held in a tensor, raised when a result is read."""


class ShardingError(Error, ValueError):
    """A bad mesh or spec, or a conflict between two."""


class StateError(Error, RuntimeError):
    """A tensor, or the process, is in no state to do what was asked."""


class MemoryLimitError(Error, MemoryError):
    """Something does not fit in memory. Raised before anything runs."""

    plan: "Plan | None" = None
    """The leanest plan that was found. None if what does not fit is no program."""


class FormatError(Error, ValueError):
    """A damaged or unsupported file."""


class PeerError(Error, RuntimeError):
    """Another process is stuck, or runs another program."""


def check_callable(op: str, f: object) -> None:
    if not callable(f):
        raise DTypeError(f"{op}: a {type(f).__name__} is not callable. Give a function.")
