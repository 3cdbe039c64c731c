"""A function that has been traced, and one that has been compiled, over trees."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from shardwise import _core
from shardwise._core import Sharding, Tensor
from shardwise._errors import DTypeError, MemoryLimitError, ShapeError
from shardwise._leaves import (
    FLOAT,
    FLOAT64,
    TENSOR,
    encodable,
    is_settings,
    rebuild,
    sort_leaves,
    static_value,
)
from shardwise._plan import Plan
from shardwise._static import Static
from shardwise._trees import (
    LEAF,
    Place,
    Structure,
    describe,
    flatten,
    is_builtin,
    step_to,
    unflatten,
    unmet_by,
    unpacked,
    walk,
)

R = TypeVar("R")


def _tree_of(structure: Structure, roles: tuple[Any, ...], shardings: list[Sharding]) -> Any:
    """The shardings in the places of the run-time inputs, and None in those of static values."""
    rest = iter(shardings)
    return unflatten(structure, [next(rest) if r is TENSOR or r is FLOAT else None for r in roles])


class Traced(NamedTuple):
    """A trace, and the trees that go in and come out."""

    trace: _core.Trace
    arguments: list[_core.JitArgument]  # the positional ones, then the keywords
    structure: Structure  # of args, or of (args, kwargs)
    roles: tuple[Any, ...]
    has_keywords: bool
    result: Structure
    result_roles: tuple[Any, ...] | None  # None if all are tensors

    @property
    def names(self) -> list[str]:
        return [argument.name for argument in self.arguments]

    @property
    def has_only_tensors(self) -> bool:
        """Whether a call with this structure has nothing else that is static, nor keywords."""
        is_all = all(role is TENSOR for role in self.roles)
        return is_all and self.result_roles is None and not self.has_keywords

    def result_from(self, tensors: list[Tensor]) -> Any:
        if self.result_roles is None:
            return unflatten(self.result, tensors)
        return rebuild(self.result, self.result_roles, tensors)

    def plan_of(self, staged: _core.Staged) -> Plan:
        inputs, results = _tree_of(self.structure, self.roles, staged.arguments), staged.results
        return Plan(
            staged.plan,
            [*inputs[0], *inputs[1].values()] if self.has_keywords else list(inputs),
            _tree_of(self.result, self.result_roles or (TENSOR,) * len(results), results),
            staged,
        )

    def complete(self, error: MemoryLimitError, tensors: list[Tensor]) -> None:
        """Replaces the error's flat plan by one whose shardings are trees."""
        if error.plan is not None:
            error.plan = self.plan_of(self.trace.stage(tensors))


def _check_node(place: Place, root: str) -> None:
    """Refuses a node of an argument that is not like the compiled one. Dicts match by key."""
    structure, (node,) = place.structure, place.nodes
    own = flatten(node, is_settings)[1]
    if structure is LEAF:
        expected = None if own is LEAF else "one value"
    elif structure and isinstance(own, tuple) and _are_other_classes(own[0], structure[0]):
        expected = "another class"
    else:
        expected = unmet_by(structure, node)
    if expected:
        raise ShapeError(
            f"Program: argument `{place.path(root)}` is {describe(node)}, but the Program was "
            f"compiled for {expected}. Give a tree like that, or compile again."
        )
    if isinstance(structure, tuple) and structure[1] is not None:
        _check_keys(structure[0], structure[1], unpacked(node), place.path(root))


def _are_other_classes(first: Any, second: Any) -> bool:
    return first != second and not is_builtin(first) and not is_builtin(second)


def _check_keys(kind: Any, keys: Sequence[Any], members: dict[Any, Any], path: str) -> None:
    wanted, given = ({Static(key): key for key in side} for side in (keys, members))
    for typed, key in (wanted | given).items():
        if typed not in wanted or typed not in given:
            raise ShapeError(
                f"Program: argument `{path}{step_to(kind, key)}` is "
                f"{'extra' if typed in given else 'missing'}. Give the keys that the Program was "
                "compiled for, or compile again."
            )


def _describe_role(role: Any) -> str:
    if role is TENSOR or role is FLOAT:
        return f"a {role}"
    return repr(static_value(role))


class Program(Generic[R]):
    """A jitted function, compiled for one kind of arguments. Calling it never compiles it again.

    Arguments with no annotation are brought to the layouts of the plan. Any other difference from
    those that it was compiled for is an error, raised before anything is donated.
    """

    def __init__(self, traced: Traced, staged: _core.Staged, tensors: Sequence[Tensor]) -> None:
        self._traced = traced
        self._staged = staged
        self._dtypes = [tensor.dtype for tensor in tensors]
        self._key = (traced.structure, traced.roles, traced.has_keywords)

    @cached_property
    def plan(self) -> Plan:
        """What the Program will cost, and how it lays out its arguments and results."""
        return self._traced.plan_of(self._staged)

    def to_stablehlo(self) -> str:
        """The module that each device would run under a PJRT plugin, as text."""
        return _core.to_stablehlo(self._staged)

    def vendor_peak_bytes(self) -> int:
        """The bytes that one device needs, according to the plugin's own compiler.

        That is arguments + results - aliases + temporaries. It takes a PjrtBackend, or named
        Hardware with the CUDA plugin installed, which needs no GPU. Otherwise it is a StateError.
        """
        return _core.vendor_peak_bytes(self._staged)

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        structure, roles, tensors = sort_leaves((args, kwargs) if kwargs else args)
        if (structure, roles, bool(kwargs)) != self._key:
            tensors = self._match(args, kwargs)
        traced = self._traced
        return cast(R, traced.result_from(traced.trace.run_staged(self._staged, tensors)))

    def __repr__(self) -> str:
        return f"Program({', '.join(self._traced.names)})"

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """The path and the value of each leaf of a call, in the order of the compiled one."""
        traced, names = self._traced, self._traced.names
        given = dict(zip(names, args, strict=False)) | {encodable(k): v for k, v in kwargs.items()}
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            shown = [f"{len(args)} positional", *(f"{name}=" for name in kwargs)]
            raise ShapeError(
                f"Program: it was compiled for the arguments ({', '.join(names)}), but got "
                f"{', '.join(shown)}. Give those, or compile again."
            )
        parts = traced.structure[2] if traced.has_keywords else (traced.structure,)
        structures = [child for part in parts for child in part[2]]
        for name, structure in zip(names, structures, strict=True):
            for place in walk(structure, given[name]):
                _check_node(place, name)
                if place.structure is LEAF:
                    yield place.path(name), place.nodes[0]

    def _match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The run-time inputs of a call whose trees differ in form from the compiled ones."""
        tensors: list[Tensor] = []
        leaves = list(self._leaves(args, kwargs))
        for expected, (path, leaf) in zip(self._traced.roles, leaves, strict=True):
            _, (role,), inputs = sort_leaves(leaf)
            if expected is FLOAT and isinstance(leaf, np.floating):
                inputs = [_core.asarray(float(leaf), FLOAT64)]
            elif (
                expected is TENSOR
                and role is FLOAT
                and self._dtypes[len(tensors)].kind not in "biu"
            ):
                inputs = [_core.asarray(leaf, self._dtypes[len(tensors)])]
            elif role != expected:
                is_static = not isinstance(role, str) and not isinstance(expected, str)
                given, wanted = _describe_role(role), _describe_role(expected)
                raise (ShapeError if is_static else DTypeError)(
                    f"Program: argument `{path}` is {given}, but the Program was compiled for "
                    f"{'one with another state' if given == wanted else wanted}. Give that, or "
                    "compile again."
                )
            tensors += inputs
        return tensors
