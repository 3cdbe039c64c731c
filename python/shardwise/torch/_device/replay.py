"""Runs a function of mesh tensors once for each kind of arguments, and then replays its nodes.

The function runs on stand-ins, and C++ keeps the nodes that it records (`transforms/capture.h`). It
must depend on its arguments alone. Whatever cannot be captured is simply called.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch import _internals
from shardwise.torch._device import generator
from shardwise.torch._device.storage import MarkedView, Storage
from shardwise.torch._device.tensor import MeshTensor, view_of

Form = _core.Subgraph.Form
Values = list[sw.Tensor]
Trace = Callable[[Callable[[Sequence[sw.Tensor]], Values], Values], _core.Subgraph]

# A recording takes a few KiB, and more if it has many arguments, as its key then shows.
MAX_BYTES, BYTES_EACH, BYTES_PER_KEY_BYTE = 64 << 20, 4 << 10, 16
MAX_VARIANTS = 8  # for one key, which differ in their arguments' meshes and annotations
MAX_NUMBERED = 4096

_CONSTANTS = (str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class CaptureError(sw.StateError):
    """The function does something that its nodes alone would not do again."""


# ---- Keys

_numbers: dict[Any, int] = {}
_count = itertools.count()


def describe_other(argument: Any) -> int | None:
    """A number for an argument that is no mesh tensor, number or list. None if it has none."""
    if isinstance(argument, MarkedView):
        argument = argument.geometry, argument.sharding, argument.fitting
    elif type(argument) is torch.Tensor:
        if not argument.is_cpu or argument.ndim > 0 or argument.requires_grad:
            return None
        argument = argument.dtype, repr(argument.item())
    elif type(argument) not in _CONSTANTS:
        return None
    if (number := _numbers.get(argument)) is None:
        if len(_numbers) >= MAX_NUMBERED:
            _numbers.clear()
        number = _numbers[argument] = next(_count)
    return number


# ---- Capturing


class StandIns:
    """Arguments that have a key, with tensors that lie alike but have these values."""

    def __init__(self, arguments: Sequence[Any], values: Iterable[sw.Tensor]) -> None:
        self.tensors: list[MeshTensor] = []
        self._on_host: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.arguments: list[Any] = self._like(list(arguments), iter(values))
        self._places = self._places_now()

    def _like(self, argument: Any, values: Iterator[sw.Tensor]) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)([self._like(element, values) for element in argument])
        if not isinstance(argument, torch.Tensor):
            return argument
        if not isinstance(argument, MeshTensor):
            self._on_host.append((argument.clone(), argument))
            return self._on_host[-1][0]
        given = argument._mesh_storage
        storage: Any = Storage(next(values), given.root.geometry)
        if isinstance(given, MarkedView):
            storage = MarkedView(storage, given.geometry, given.sharding, given.fitting)
        self.tensors.append(view_of(storage, argument._geometry))
        return self.tensors[-1]

    def _places_now(self) -> list[Any]:
        return [(x._mesh_storage, x._geometry, x._mesh_storage.root.geometry) for x in self.tensors]

    def written(self) -> list[int]:
        """The positions in `tensors` of those that have been given another value."""
        if self._places_now() != self._places or any(a != b for a, b in self._on_host):
            raise CaptureError("an argument has been resized, or written on the host")
        return [i for i, x in enumerate(self.tensors) if x._mesh_storage.root.version]


class Recording(NamedTuple):
    replay: _core.Replay
    subgraph: _core.Subgraph
    written: list[int]  # positions among the arguments' tensors


def _listed(outputs: Any) -> tuple[Any, Sequence[Any]]:
    return (type(outputs), outputs) if type(outputs) in (list, tuple) else (None, [outputs])


def _entry_for(output: Any, taken: set[Storage]) -> tuple[Any, ...]:
    if output is None or output is NotImplemented or type(output) in (int, float, bool):
        return (output,)
    if type(output) is not MeshTensor or output.is_neg() or output.is_complex():
        raise CaptureError("a result is no plain tensor of the device")
    storage = output._mesh_storage
    if type(storage) is not Storage or storage in taken:
        raise CaptureError("a result shares its memory")
    taken.add(storage)
    return storage.geometry, output._geometry


def record(
    trace: Trace, function: Callable[..., Any], arguments: Sequence[Any], values: Values
) -> Recording:
    """Captures `function(StandIns, *extra)`. `values` are those of the arguments, and then `extra`.

    The function returns a tensor, or a list or tuple of tensors and numbers.
    """
    found: list[Any] = []

    def traced(stand_ins: Sequence[sw.Tensor]) -> Values:
        given = StandIns(arguments, stand_ins)
        if any(x.is_complex() for x in given.tensors):
            raise CaptureError("a complex argument may have a conjugate bit")
        container, outputs = _listed(function(given, *stand_ins[len(given.tensors) :]))
        roots = [x._mesh_storage.root for x in given.tensors]
        taken, written = set(roots), given.written()
        found.extend((tuple(_entry_for(x, taken) for x in outputs), container, written))
        made = [x._mesh_storage.root for x in outputs if isinstance(x, MeshTensor)]
        return [storage.value for storage in (*made, *(roots[i] for i in written))]

    subgraph = trace(traced, values)
    return Recording(_core.Replay(subgraph, *found), subgraph, found[-1])


def _capture(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], values: Values, form: Form
) -> _core.Replay:
    def call(given: StandIns) -> Any:
        if form is Form.NODES and any(type(x._mesh_storage) is MarkedView for x in given.tensors):
            raise CaptureError("a marked view may have been uploaded in its layout")
        options = dict(zip(kwargs, given.arguments[len(args) :], strict=True))
        with generator.drawing_from([]):
            return function(*given.arguments[: len(args)], **options)

    trace = functools.partial(_core.Capture(form).trace, will_resume=False)
    recording = record(trace, call, [*args, *kwargs.values()], values)
    if form is Form.NODES and recording.subgraph.places_arguments():
        raise CaptureError("the nodes depend on where an argument lies")
    return recording.replay


# ---- Replaying

# By key. None stands for a call that cannot be captured.
RECORDINGS: dict[bytes, list[_core.Replay] | None] = {}
_kept_bytes = 0
_MISSING = object()


def _keep(key: bytes, variants: list[_core.Replay] | None) -> None:
    global _kept_bytes
    if _kept_bytes > MAX_BYTES:
        RECORDINGS.clear()
        _kept_bytes = 0
    _kept_bytes += BYTES_EACH + BYTES_PER_KEY_BYTE * len(key)
    RECORDINGS[key] = variants


def _try_to_capture(
    name: object, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], form: Form
) -> bool:
    if not _core.can_capture([]) or _internals.recomputation() is not None:
        return False
    arguments = _core.Arguments(name, args, kwargs)
    key, values = arguments.key, arguments.values
    variants = None if key is None else RECORDINGS.get(key, [])
    if key is None or variants is None or not _core.can_capture(values):
        return False
    try:
        replay = _capture(function, args, kwargs, values, form)
    except Exception:  # if the call itself is wrong, it raises again when it is made
        _keep(key, None)
        return False
    if replay.accepts(arguments, []):  # as it does, unless it would write to an alias
        _keep(key, [replay, *variants][:MAX_VARIANTS])
    return True


def replayed(
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    form: Form = Form.NODES,
    op: _internals.Op = None,
) -> Any:
    """`function(*args, **kwargs)`. It is known by its identity, or by that of the op that it is."""
    name = function if op is None else op
    outputs = _core.replay_kept(name, args, kwargs, _MISSING)
    if outputs is _MISSING and _try_to_capture(name, function, args, kwargs, form):
        outputs = _core.replay_kept(name, args, kwargs, _MISSING)
    return function(*args, **kwargs) if outputs is _MISSING else outputs


def keep_view(op: _internals.Op, args: Any, kwargs: dict[str, Any], geometries: Any) -> None:
    """Has later calls like this one give views of their first argument with these geometries."""
    container, listed = _listed(geometries)
    key = _core.Arguments(op, args, kwargs).key
    if key is not None and key not in RECORDINGS and not args[0].is_complex():
        _keep(key, [_core.Replay(None, tuple((None, each) for each in listed), container, [])])
