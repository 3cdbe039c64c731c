"""jit over trees: sorts leaves into run-time inputs and static values, and keeps the traces."""

import copy
import functools
import inspect
import types
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast, overload

import numpy as np

from shardwise import _core
from shardwise._core import Tensor
from shardwise._errors import DTypeError
from shardwise._trees import Structure, flatten, unflatten

R = TypeVar("R")

MAX_TRACES = 256  # of one function; the oldest makes room
RETRACES_BEFORE_WARNING = 4  # caused by one argument

# What a leaf is to a trace: one of these two run-time inputs, or a static (type, value).
TENSOR, FLOAT = "tensor", "float"
FLOAT64 = np.dtype(np.float64)


def _sort_leaves(tree: Any) -> tuple[Structure, tuple[Any, ...], list[Tensor]]:
    """The structure of `tree`, the role of each leaf, and the run-time inputs."""
    leaves, structure = flatten(tree)
    roles: list[Any] = []
    tensors = []
    for leaf in leaves:
        if type(leaf) is Tensor:
            roles.append(TENSOR)
            tensors.append(leaf)
        elif isinstance(leaf, (int, str, bytes, type)):
            roles.append((type(leaf), leaf))
        elif isinstance(leaf, np.generic) or hasattr(leaf, "__dlpack__"):
            roles.append(TENSOR)
            tensors.append(_core.asarray(leaf))
        elif isinstance(leaf, float):
            roles.append(FLOAT)
            tensors.append(_core.asarray(leaf, FLOAT64))
        else:
            roles.append((type(leaf), leaf))
    return structure, tuple(roles), tensors


def _rebuild(structure: Structure, roles: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    rest = iter(tensors)
    leaves = [
        next(rest)
        if role is TENSOR
        else _core.weak_scalar(next(rest))
        if role is FLOAT
        else role[1]
        for role in roles
    ]
    return unflatten(structure, leaves)


class _Traced(NamedTuple):
    trace: _core.Trace
    structure: Structure  # of the result
    roles: tuple[Any, ...] | None  # of its leaves; None if all are tensors


class Jitted(Generic[R]):
    """A function that is traced once per kind of call, and then costs one launch."""

    def __init__(self, f: Callable[..., R]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._name: str = getattr(f, "__name__", type(f).__name__)
        self._traces: dict[Hashable, _Traced] = {}
        self._last_traced_with: dict[str, Hashable] = {}
        self._retraces: Counter[str] = Counter()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        structure, roles, tensors = _sort_leaves((args, kwargs) if kwargs else args)
        signature = _core.signature_of(tensors)
        key = (structure, roles, signature, not kwargs)
        if signature is None:
            return self._call(key, [copy.copy(tensor) for tensor in tensors])
        try:
            traced = self._traces.get(key)
        except TypeError:
            self._describe(args, kwargs)  # raises, naming the argument
            raise
        if traced is None:
            self._note_retrace(self._describe(args, kwargs))
            traced = self._trace(key, tensors)

        results = traced.trace.run(tensors)
        if traced.roles is None:
            return cast(R, unflatten(traced.structure, results))
        return cast(R, _rebuild(traced.structure, traced.roles, results))

    def _call(self, key: tuple[Any, ...], tensors: Sequence[Tensor]) -> R:
        structure, roles, _, is_positional = key
        tree = _rebuild(structure, roles, tensors)
        return self._f(*tree) if is_positional else self._f(*tree[0], **tree[1])

    def _trace(self, key: tuple[Any, ...], tensors: list[Tensor]) -> _Traced:
        leaves: list[Any] = []
        structure = None

        def flat(tracers: Sequence[Tensor]) -> list[Tensor]:
            nonlocal leaves, structure
            leaves, structure = flatten(self._call(key, tracers))
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        trace = _core.Trace(flat, tensors)
        roles = tuple(TENSOR if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves)
        traced = _Traced(trace, structure, None if all(r is TENSOR for r in roles) else roles)
        self._traces[key] = traced
        for oldest in list(self._traces)[:-MAX_TRACES]:
            self._traces.pop(oldest, None)
        return traced

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Hashable]:
        """Each argument's part of the key, by name."""
        try:
            parameters = inspect.signature(self._f).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except (TypeError, ValueError):  # a built-in function
            names = []
        named = {names[i] if i < len(names) else f"#{i}": arg for i, arg in enumerate(args)}
        described: dict[str, Hashable] = {}
        for name, argument in (named | kwargs).items():
            structure, roles, tensors = _sort_leaves(argument)
            described[name] = (structure, roles, _core.signature_of(tensors))
            try:
                hash(described[name])
            except TypeError as error:
                raise DTypeError(
                    f"jit: argument `{name}` of {self._name} holds what is neither a tensor nor a "
                    f"static value ({error}). Use dicts, lists and tuples, or a hashable object."
                ) from None
        return described

    def _note_retrace(self, described: dict[str, Hashable]) -> None:
        last, self._last_traced_with = self._last_traced_with, described
        for name, description in described.items():
            if last.get(name, description) == description:
                continue
            self._retraces[name] += 1
            if self._retraces[name] == RETRACES_BEFORE_WARNING:
                warnings.warn(
                    f"jit: {self._name} is traced again and again, because argument `{name}` keeps "
                    "changing. Ints, bools and strings are static, as are shapes and shardings. "
                    "Pass a number that varies as a float, a NumPy scalar or a tensor.",
                    stacklevel=3,
                )


@overload
def jit(f: Callable[..., R]) -> Jitted[R]: ...
@overload
def jit(f: None = None) -> Callable[[Callable[..., R]], Jitted[R]]: ...
def jit(f: Callable[..., Any] | None = None) -> Any:
    """Traces `f` once per shapes, dtypes and shardings; each call is then one launch.

    Arguments and results are trees. Tensors, Python floats, NumPy scalars and arrays are run-time
    inputs; ints, bools, strings and other hashable objects are static. What `f` closes over is
    captured when it is traced. Also a decorator, with or without parentheses.
    """
    if f is None:
        return jit
    if not callable(f):
        raise DTypeError(f"jit: a {type(f).__name__} is not callable. Give a function.")
    return Jitted(f)
