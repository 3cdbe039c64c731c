"""StableHLO programs as functions of tensors."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardwise import _core
from shardwise._core import Tensor
from shardwise._errors import DTypeError, FormatError
from shardwise._leaves import FLOAT64, printable

BYTECODE_MAGIC = b"ML\xefR"
DIAGNOSTIC = re.compile(r'error: (?:.*?"-":(\d+):(\d+)\W*: |unknown: )?(.*)')


def _context() -> Any:
    """An MLIR context with the dialects that JAX and torch_xla write."""
    try:
        mlir = importlib.import_module("jax.interpreters.mlir")
    except ImportError:
        raise FormatError(
            "from_stablehlo: pretty text and bytecode are read through JAX. Run `pip install jax`, "
            "or give the module in MLIR's generic form."
        ) from None
    return mlir.make_ir_context()


def _generic_text(name: str, module: bytes) -> str:
    """Pretty text or bytecode in the generic form, with each op's place in the original."""
    context = _context()
    ir = importlib.import_module("jaxlib.mlir.ir")
    try:
        with context:
            if module.startswith(BYTECODE_MAGIC):
                dialect = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
                parsed = dialect.deserialize_portable_artifact(context, module)
            else:
                parsed = ir.Module.parse(module)
            return str(parsed.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))
    except (ir.MLIRError, ValueError) as error:
        found = DIAGNOSTIC.search(str(error))
        line, column, cause = found.groups() if found else (None, None, str(error))
        place = ", ".join(filter(None, [name, line and f"line {line}, column {column}"]))
        raise FormatError(
            f"from_stablehlo: {place and place + ': '}{cause[:300]}. "
            "Export the program again, or upgrade JAX if a newer one wrote it."
        ) from None


def read_module(module: str | bytes | os.PathLike[str]) -> _core.Imported:
    name = ""
    if isinstance(module, os.PathLike):
        name, module = printable(os.fspath(module)), Path(module).read_bytes()
    elif isinstance(module, str):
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
