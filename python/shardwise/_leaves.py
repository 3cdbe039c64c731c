"""The leaves of a jitted function's arguments and results: run-time inputs, and static values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwise import _core
from shardwise._core import Tensor
from shardwise._static import ATOMS, Static
from shardwise._trees import Structure, flatten, paths_of, unflatten

# The role of a leaf in a trace is one of these two run-time inputs, or a static value. The role of
# a static value is a Static or, where comparing the value is enough, the pair (type, value).
TENSOR, FLOAT = "tensor", "float"
FLOAT64 = np.dtype(np.float64)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, (str, bytes, type)):
        return False
    return isinstance(leaf, np.generic) or hasattr(leaf, "__dlpack__")


def is_settings(node: Any) -> bool:
    """Whether a dataclass or a Mapping is static as a whole, so that its floats have values."""
    try:
        hash(node)
    except TypeError:
        return False
    return not any(map(_is_array, flatten(node)[0]))


def static_value(role: Any) -> Any:
    return role.value if isinstance(role, Static) else role[1]


def sort_leaves(tree: Any) -> tuple[Structure, tuple[Any, ...], list[Tensor]]:
    """The structure of `tree`, the role of each leaf, and the run-time inputs."""
    leaves, structure = flatten(tree, is_settings)
    roles: list[Any] = []
    tensors = []
    for leaf in leaves:
        if type(leaf) is Tensor:
            roles.append(TENSOR)
            tensors.append(leaf)
        elif type(leaf) in ATOMS:
            roles.append((type(leaf), leaf))
        elif _is_array(leaf):
            roles.append(TENSOR)
            tensors.append(_core.asarray(leaf))
        elif isinstance(leaf, float):
            roles.append(FLOAT)
            tensors.append(_core.asarray(leaf, FLOAT64))
        else:
            roles.append(Static(leaf))
    return structure, tuple(roles), tensors


def rebuild(structure: Structure, roles: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    """The inverse of `sort_leaves`."""
    rest = iter(tensors)
    leaves = [
        next(rest)
        if role is TENSOR
        else _core.weak_scalar(next(rest))
        if role is FLOAT
        else static_value(role)
        for role in roles
    ]
    return unflatten(structure, leaves)


def input_paths(structure: Structure, roles: tuple[Any, ...], root: str) -> list[str]:
    """The path of each run-time input."""
    paths = zip(paths_of(structure, root), roles, strict=True)
    return [encodable(path) for path, role in paths if role is TENSOR or role is FLOAT]


def encodable(name: str) -> str:
    """`name` without lone surrogates, which UTF-8 cannot hold."""
    return name.encode(errors="backslashreplace").decode()
