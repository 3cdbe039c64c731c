"""jit over trees. It splits a call into tensors and a static key, for the C++ trace cache."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar, cast, overload

from shardwise import _core
from shardwise._core import Mesh, Tensor
from shardwise._errors import DTypeError, MemoryLimitError, ShapeError, check_callable
from shardwise._leaves import FLOAT, TENSOR, encodable, input_paths, rebuild, sort_leaves
from shardwise._plan import Plan
from shardwise._program import Program, Traced
from shardwise._static import Caching, Static
from shardwise._trees import Structure, flatten, paths_of

R = TypeVar("R")
Donate = int | str | Iterable[int | str]

# What is static in a call: its structure, the roles of its leaves, and whether it has keywords.
Key = tuple[Structure, tuple[Any, ...], bool]


def _donated_arguments(donate: Donate) -> tuple[int | str, ...]:
    entries = (
        tuple(donate) if isinstance(donate, Iterable) and not isinstance(donate, str) else (donate,)
    )
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, (int, str)):
            raise DTypeError(
                f"jit: `donate` holds a {type(entry).__name__}. Give the positions or names of "
                "arguments, as in donate=(0, 1)."
            )
        if isinstance(entry, int) and entry < 0:
            raise ShapeError(f"jit: `donate` names argument {entry}. Count them from 0.")
    return entries


class Jitted(Caching, Generic[R]):
    """A function that is traced once per kind of call, and then costs one launch.

    With `inputs_only`, a search chooses just the arguments' layouts, and the rest is propagated.
    Without `may_recompute`, the limit is met by the order of the work alone.
    """

    def __init__(
        self,
        f: Callable[..., R],
        donate: Donate,
        memory_limit: float | str | None,
        auto: Mesh | None,
        microbatches: int | str | None = None,
        schedule: str | None = None,
        *,
        inputs_only: bool = False,
        may_recompute: bool = True,
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._name: str = getattr(f, "__name__", type(f).__name__)
        self._donate = _donated_arguments(donate)
        self._cache = _core.TraceCache(
            encodable(self._name),
            memory_limit,
            auto,
            microbatches,
            schedule,
            inputs_only,
            may_recompute,
        )

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., R]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> R:
        if not kwargs and (result := self._cache.call_again(args)) is not NotImplemented:
            return result  # type: ignore[no-any-return]
        structure, roles, tensors = sort_leaves((args, kwargs) if kwargs else args)
        key = (structure, roles, bool(kwargs))
        trace = functools.partial(self._trace, key, tensors, args, kwargs)
        traced = self._cache.for_call(tensors, key, trace)
        if traced is None:  # it is part of an enclosing transform, and must not change the tensors
            return self._call(key, [copy.copy(tensor) for tensor in tensors])
        try:
            return cast(R, traced.result_from(traced.trace.run(tensors)))
        except MemoryLimitError as error:
            traced.complete(error, tensors)
            raise

    def compile(self, /, *args: Any, **kwargs: Any) -> Program[R]:
        """The Program for these arguments, which may be placeholders or real tensors.

        It changes, runs and allocates nothing. Neither the Program nor this function will compile
        again for such arguments.
        """
        structure, roles, tensors = sort_leaves((args, kwargs) if kwargs else args)
        key = (structure, roles, bool(kwargs))
        traced = self._cache.for_compile(
            tensors, key, lambda: self._trace(key, tensors, args, kwargs)
        )
        try:
            return Program(traced, traced.trace.compile(tensors), tensors)
        except MemoryLimitError as error:
            traced.complete(error, tensors)
            raise

    def _call(self, key: Key, tensors: Sequence[Tensor]) -> R:
        structure, roles, has_keywords = key
        tree = rebuild(structure, roles, tensors)
        return self._f(*tree[0], **tree[1]) if has_keywords else self._f(*tree)

    def _trace(
        self, key: Key, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Traced:
        names = [*self._positional_names(len(args)), *kwargs]
        donated = self._donated_among(names, len(args))
        arguments: list[_core.JitArgument] = []
        paths: list[str] = []
        donors: list[int] = []
        batch: list[int] = []
        last = self._last_among(names, len(args))
        for name, argument in zip(names, [*args, *kwargs.values()], strict=True):
            structure, roles, own = sort_leaves(argument)
            self._check_static(name, structure, roles)
            arguments.append(_core.JitArgument(encodable(name), len(own), hash((structure, roles))))
            if name in donated:
                inputs = [role for role in roles if role is TENSOR or role is FLOAT]
                donors += [len(paths) + i for i, role in enumerate(inputs) if role is TENSOR]
            if name == last:
                batch = list(range(len(paths), len(paths) + len(own)))
            paths += input_paths(structure, roles, name)

        leaves: list[Any] = []
        result = None

        def flat(tracers: Sequence[Tensor]) -> list[Tensor]:
            nonlocal leaves, result
            leaves, result = flatten(self._call(key, tracers))
            return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        trace = _core.Trace(flat, tensors, donors, batch, paths, self._cache)
        roles = tuple(TENSOR if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves)
        trace.name_results(input_paths(result, roles, "result"))
        all_tensors = all(role is TENSOR for role in roles)
        return Traced(trace, arguments, *key, result, None if all_tensors else roles)

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            return list(inspect.signature(self._f).parameters.values())
        except (TypeError, ValueError):  # a built-in function
            return []

    def _positional_names(self, count: int) -> list[str]:
        names = [p.name for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return [names[i] if i < len(names) else f"#{i}" for i in range(count)]

    def _last_among(self, names: list[str], positional: int) -> str | None:
        """The argument that comes last in the signature, in whatever order keywords were given."""
        declared = [p.name for p in self._parameters]
        keywords = sorted(names[positional:], key=lambda name: [*declared, name].index(name))
        return next(reversed(names[:positional] + keywords), None)

    def _donated_among(self, names: list[str], positional: int) -> set[str]:
        """The names of the donated arguments. `donate` may name one that keeps its default."""
        declared = [p.name for p in self._parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        by_position = self._positional_names(max(positional, len(declared)))
        known = {*names, *(p.name for p in self._parameters)}
        for entry in self._donate:
            if entry >= len(by_position) if isinstance(entry, int) else entry not in known:
                raise ShapeError(
                    f"jit: `donate` names argument {entry!r}, but {self._name} was given "
                    f"({', '.join(names)}). Give their names, or their positions from 0."
                )
        return {by_position[entry] if isinstance(entry, int) else entry for entry in self._donate}

    def _check_static(self, name: str, structure: Structure, roles: tuple[Any, ...]) -> None:
        for path, role in zip(paths_of(structure, name), roles, strict=True):
            if not isinstance(role, Static):
                continue
            kind = type(role.value).__name__
            if role.hidden is not None:
                raise DTypeError(
                    f"jit: argument `{path}` of {self._name} is a {kind}, which is no tree, but "
                    f"holds the tensor `{path}{role.hidden}`. A trace would keep its first value. "
                    "Pass tensors in dicts, lists, tuples or dataclasses."
                )
            try:
                hash(role.value)
            except TypeError as error:
                raise DTypeError(
                    f"jit: argument `{path}` of {self._name} is neither a tensor nor a static "
                    f"value ({error}). Use dicts, lists, tuples and dataclasses, or a hashable "
                    "object."
                ) from None


def plan_or_leanest(jitted: Jitted[Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan for these arguments or, if none meets the limit, the leanest that was found."""
    try:
        return jitted.compile(*args, **kwargs).plan
    except MemoryLimitError as error:
        if error.plan is None:
            raise
        return error.plan


@overload
def jit(
    f: Callable[..., R],
    donate: Donate = (),
    memory_limit: float | str | None = None,
    auto: Mesh | None = None,
    microbatches: int | str | None = None,
    schedule: str | None = None,
) -> Jitted[R]: ...
@overload
def jit(
    f: None = None,
    donate: Donate = (),
    memory_limit: float | str | None = None,
    auto: Mesh | None = None,
    microbatches: int | str | None = None,
    schedule: str | None = None,
) -> Callable[[Callable[..., R]], Jitted[R]]: ...
def jit(
    f: Callable[..., Any] | None = None,
    donate: Donate = (),
    memory_limit: float | str | None = None,
    auto: Mesh | None = None,
    microbatches: int | str | None = None,
    schedule: str | None = None,
) -> Any:
    """Traces `f` once per shapes, dtypes and shardings; each call is then one launch.

    Arguments and results are trees. Tensors, Python floats, NumPy scalars and arrays are run-time
    inputs. Ints, bools, strings and other hashable objects are static, with all that they hold,
    and must hold no tensor. What `f` closes over is captured when it is traced. Also a decorator,
    with or without options.

    `donate` gives the positions or names of arguments whose memory the results may take. Their
    tensors pair, in order, with results of equal shape and dtype, which also take their layout and
    annotation; they are then "donated". `memory_limit` is per device, in bytes or as text such as
    "16GiB". The compiler recomputes as little as it must to meet it. What cannot meet it raises
    MemoryLimitError before anything runs.

    With a mesh for `auto`, the compiler searches for the fastest layout on it, within the limit, of
    everything that is not annotated. The first call brings the arguments there.

    With `microbatches`, the last argument is the batch, and each device works through its rows in
    that many parts. The answer is still the whole batch's. "auto" takes the fastest count that
    meets the limit.

    On a mesh with `stages`, the microbatches flow through them by a `schedule`: "gpipe", "1f1b",
    "interleaved" or "zero-bubble". By default it is the fastest that meets the limit.
    """
    if f is None:
        return functools.partial(
            jit,
            donate=_donated_arguments(donate),
            memory_limit=memory_limit,
            auto=auto,
            microbatches=microbatches,
            schedule=schedule,
        )
    check_callable("jit", f)
    return Jitted(f, donate, memory_limit, auto, microbatches, schedule)
