"""StableHLO programs as functions of tensors."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise import _core, _mlir
from shardwise._core import Tensor
from shardwise._errors import DTypeError, FormatError
from shardwise._leaves import FLOAT64, encodable

RUN_SCRIPT = (
    "import sys; sys.path[:] = sys.argv[2:]; import runpy; "
    "runpy.run_path(sys.argv[1], None, '__main__')"
)
DIAGNOSTIC = re.compile(r'error: (?:.*?"-":(\d+):(\d+)\W*: |unknown: )?(.*)')


def _from_bytecode(module: bytes) -> str:
    """In a process of its own, for MLIR's reader can crash on damaged bytecode."""
    if importlib.util.find_spec("jax") is None:
        raise ModuleNotFoundError("jax")
    child = subprocess.run(
        [sys.executable, "-c", RUN_SCRIPT, _mlir.__file__, *map(str, sys.path)],
        input=module,
        capture_output=True,
        check=False,
    )
    if child.returncode == 0:
        return child.stdout.decode()
    said = child.stderr.decode(errors="replace").strip()
    found = DIAGNOSTIC.search(said)
    cause = found[3] if found else said.rpartition("\n")[2] or "MLIR's reader crashed"
    raise ValueError(f"the bytecode cannot be read: {encodable(cause)}")


def _generic_text(name: str, module: bytes) -> str:
    """Pretty text or bytecode in the generic form."""
    try:
        is_bytecode = module.startswith(_mlir.BYTECODE_MAGIC)
        return _from_bytecode(module) if is_bytecode else _mlir.generic_text(module)
    except ImportError:
        raise FormatError(
            "from_stablehlo: pretty text and bytecode are read through JAX. Run `pip install jax`, "
            "or give the module in MLIR's generic form."
        ) from None
    except ValueError as error:
        found = DIAGNOSTIC.search(str(error))
        line, column, cause = found.groups() if found else (None, None, str(error))
        place = ", ".join(filter(None, [name, line and f"line {line}, column {column}"]))
        raise FormatError(
            f"from_stablehlo: {place and place + ': '}{cause[:300].strip()}. "
            "Export the program again, or upgrade JAX if a newer one wrote it."
        ) from None


def read_module(module: str | bytes | os.PathLike[str]) -> _core.Imported:
    name = ""
    if isinstance(module, os.PathLike):
        name, module = encodable(os.fspath(module)), Path(module).read_bytes()
    elif isinstance(module, str):
        if "\n" not in module and os.path.isfile(module):
            raise FormatError(
                f"from_stablehlo: a str is the text of a module, but '{encodable(module)}' is the "
                "name of a file. Give its pathlib.Path."
            )
        module = module.encode(errors="replace")
    elif not isinstance(module, (bytes, bytearray, memoryview)):
        raise DTypeError(
            f"from_stablehlo: got a {type(module).__name__}. Give text, bytes or a Path, such as "
            "lowered.as_text() or exported.mlir_module_serialized."
        )
    return _core.Imported(bytes(module), name, functools.partial(_generic_text, name))


def _as_tensor(argument: Any) -> Tensor:
    if type(argument) is float:
        return _core.weak_scalar(_core.asarray(argument, FLOAT64))
    return _core.asarray(argument)


def from_stablehlo(module: str | bytes | os.PathLike[str]) -> Callable[..., list[Tensor]]:
    """The entry function of a StableHLO module, with the shardings that it names.

    `module` is pretty text, generic text or bytecode, or the `Path` of a file that holds one. The
    function takes one tensor per argument and returns a list, and works under `jit` and `grad`.

    Raises `FormatError`, with the line and column, for a damaged module or an unsupported op.
    """
    imported = read_module(module)

    def main(*arguments: Any) -> list[Tensor]:
        return imported([_as_tensor(argument) for argument in arguments])

    return main
