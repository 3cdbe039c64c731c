"""The layouts that a model gives to the arguments of its forward pass."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise.torch._api import as_batch, with_default_layout
from shardwise.torch._device import steps
from shardwise.torch._device.storage import Fitting
from shardwise.torch._device.tensor import DEVICE_TYPE
from shardwise.torch._models import batches

Specs = dict[str, tuple[sw.Mesh, tuple[Any, ...]]]  # by the argument's name


class BatchAxes(NamedTuple):
    """The axes that split the arguments which have no spec of their own."""

    mesh: sw.Mesh
    rows: Any
    sequence: str | None = None


def as_patterns(specs: Mapping[str, Any]) -> dict[str, Any]:
    return {f"forward({name})": spec for name, spec in specs.items()}


def name_in(pattern: object) -> str | None:
    match = re.fullmatch(r"forward\((\w+)\)", pattern) if isinstance(pattern, str) else None
    return match[1] if match else None


def _has_rows_of(value: Any, main: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.shape[0] == main.shape[0]


def _sequence_dim(value: torch.Tensor, main: torch.Tensor) -> int | None:
    """The dimension that counts tokens: the second, or that of the queries in a mask of four.

    An image has none. One token, as in `generate`, is better kept on every device.
    """
    if value.ndim < 2 or value.shape[0] not in (1, main.shape[0]):
        return None
    length = main.shape[1] if main.ndim in (2, 3) else None
    if length == 1:
        return None
    if value.ndim == 2 and not value.is_floating_point():  # a decoder's tokens have their own count
        return 1 if value.shape[1] > 1 else None
    dim = 2 if value.ndim == 4 else 1
    return dim if value.shape[dim] == length else None


def _first_with_rows(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if value.ndim > 0 else None
    if isinstance(value, MutableMapping):
        value = list(value.values())
    for each in value if isinstance(value, (list, tuple)) else ():
        if (found := _first_with_rows(each)) is not None:
            return found
    return None


class Marker:
    """A forward pre-hook that ends the step before it, and marks arguments with no annotation."""

    def __init__(self, model: torch.nn.Module) -> None:
        accepted = inspect.signature(model.forward).parameters.values()
        self.positional = [p.name for p in accepted if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.main_input: str | None = getattr(model, "main_input_name", None)  # from transformers
        self.key = batches.watch(model)
        self.specs: Specs = {}
        self.axes: BatchAxes | None = None
        self.fitting: Fitting | None = None
        self.fitted: int | None = None  # the key of the model that was given the fitting

    def __deepcopy__(self, memo: dict[int, Any]) -> "Marker":
        """A copy of the model has steps of its own. A key is an id, so `memo` has that copy."""
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if isinstance(model := memo.get(self.key), torch.nn.Module):
            twin.key = batches.watch(model)
            if self.fitted is not None:
                twin.fitted = id(memo.get(self.fitted, model))
        return twin

    def __call__(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = [*self.positional, *[""] * len(args)][: len(args)] + list(kwargs)
        values = [*args, *kwargs.values()]
        main = self._main_among(names, values)
        # Containers are copied to be marked, so only a fitted model's are looked into.
        is_nested = main is None and self.fitting is not None
        if is_nested:
            main = _first_with_rows(values)
        weight = next(model.parameters(), None)
        if main is None or (weight is not None and weight.device.type != DEVICE_TYPE):
            return args, kwargs
        # A collator or a tokenizer gives tensors on the host.
        if self.main_input is not None and main.is_cpu and not is_nested:
            values = [v.to(DEVICE_TYPE) if isinstance(v, torch.Tensor) else v for v in values]
            main = self._main_among(names, values)
            assert main is not None
        batches.before_forward(main, self.key, None if self.fitting is None else self.fitted)
        marked = self._marked_inside if is_nested else self._marked
        values = [marked(name, values[i], main, weight) for i, name in enumerate(names)]
        return tuple(values[: len(args)]), {n: values[len(args) + i] for i, n in enumerate(kwargs)}

    def _main_among(self, names: list[str], values: list[Any]) -> torch.Tensor | None:
        """The argument whose rows are the batch's: the model's main input, or else the first."""
        places = [i for i, v in enumerate(values) if isinstance(v, torch.Tensor) and v.ndim > 0]
        for name in (self.main_input, "inputs_embeds", *self.positional):
            for place in places:
                if names[place] == name:
                    return values[place]  # type: ignore[no-any-return]
        return values[places[0]] if places else None

    def _marked_inside(self, name: str, value: Any, main: torch.Tensor, weight: Any) -> Any:
        """A container without a tensor of the batch stays itself, since forward may write to it."""
        if isinstance(value, torch.Tensor) or _first_with_rows(value) is None:
            return self._marked("", value, main, weight)
        if isinstance(value, MutableMapping):
            like = dict(value) if type(value) is dict else copy.copy(value)
            for key in value:
                like[key] = self._marked_inside(name, value[key], main, weight)
            return like
        own = [self._marked_inside(name, each, main, weight) for each in value]
        return value._make(own) if hasattr(value, "_make") else type(value)(own)

    def _marked(self, name: str, value: Any, main: torch.Tensor, weight: Any) -> Any:
        value = self._laid_out(name, value, main, weight)
        if self.fitting is None or not _has_rows_of(value, main):
            return value
        return as_batch(value, *self.fitting)

    def _laid_out(self, name: str, value: Any, main: torch.Tensor, weight: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if name in self.specs:
            mesh, spec = self.specs[name]
            return with_default_layout(value, mesh, spec) if len(spec) in (0, value.ndim) else value
        if self.axes is None:
            return value
        mesh, rows, sequence = self.axes
        rows = rows if _has_rows_of(value, main) else None
        along = None if sequence is None else _sequence_dim(value, main)
        if rows is None and along is None:
            return value
        later = [sequence if dim == along else None for dim in range(1, value.ndim)]
        return with_default_layout(value, mesh, (rows, *later), weight)


def _marker_of(model: torch.nn.Module) -> Marker | None:
    return next((h for h in model._forward_pre_hooks.values() if isinstance(h, Marker)), None)


def specs_of(model: torch.nn.Module) -> Specs:
    marker = _marker_of(model)
    return {} if marker is None else marker.specs


def by_patterns(model: torch.nn.Module, mesh: sw.Mesh, patterns: Mapping[str, Any]) -> Specs:
    """The checked specs of the patterns that name arguments. Other patterns are skipped."""
    specs: Specs = {}
    for pattern, spec in patterns.items():
        if (name := name_in(pattern)) is None:
            continue
        accepted = inspect.signature(model.forward).parameters
        if name not in accepted and all(p.kind != p.VAR_KEYWORD for p in accepted.values()):
            raise sw.ShardingError(
                f"shard_module: the pattern {pattern!r} names no argument. forward takes "
                f"({', '.join(accepted)})."
            )
        try:
            rank = len(spec) if isinstance(spec, (tuple, list)) else 0
            specs[name] = mesh, sw.Sharding(mesh, spec, (1,) * rank).spec
        except sw.ShardingError as error:
            cause = str(error).partition(": ")[2]
            raise sw.ShardingError(f"shard_module: {pattern!r}: {cause}") from None
    return specs


def _markers_for(model: torch.nn.Module) -> list[Marker]:
    """The model's own marker, and then those of transformers' models inside it.

    PEFT and `generate` pass by the outer model's hooks, so the inner ones need theirs.
    """
    inner = [m for m in model.modules() if m is not model and hasattr(m, "main_input_name")]
    markers = []
    for module in (model, *inner):
        marker = _marker_of(module)
        if marker is None:
            marker = Marker(module)
            module.register_forward_pre_hook(marker, with_kwargs=True)
        elif steps.models.get(marker.key) is not module:  # it has been pickled
            marker.key = batches.watch(module)
            marker.fitted = marker.fitted and id(model)
        markers.append(marker)
    return markers


def mark(model: torch.nn.Module, specs: Specs, axes: BatchAxes | None = None) -> None:
    """Has the model give `specs` to those arguments, and split the others over `axes`."""
    markers = _markers_for(model)
    markers[0].specs = markers[0].specs | specs
    for marker in markers:
        marker.axes = axes or marker.axes


@contextlib.contextmanager
def fitting(model: torch.nn.Module, asked: Fitting, default: Fitting) -> Iterator[None]:
    """Holds the model's steps to what is asked from now on, unless the block fails.

    What is None stays as it was, or if it was never asked, takes the default.
    """
    markers = [] if asked == default == Fitting() else _markers_for(model)
    before = [marker.fitting for marker in markers]
    for marker in markers:
        marker.fitted = markers[0].key
        choices = zip(asked, marker.fitting or Fitting(), default, strict=True)
        marker.fitting = Fitting._make(next((x for x in c if x is not None), None) for c in choices)
    try:
        yield
    except BaseException:
        for marker, old in zip(markers, before, strict=True):
            marker.fitting = old
        raise
    if markers:
        steps.never_marked.add(model)
