"""A model's step as a function of Shardwise tensors, to compile without running it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import shardwise as sw
from shardwise.torch._api import placeholder, unwrap, wrap
from shardwise.torch._models import members
from shardwise.torch._models.model_flops import FlopCounter

Tensors = dict[str, sw.Tensor]

MAX_NORM = 1.0  # of the gradient, where it is clipped


class Step:
    """One AdamW step, or one forward pass, of a model that is on the mesh device.

        sw.jit(step.function, donate=step.donated).compile(*step.arguments())

    The batch is forward's keyword arguments. The function closes over it, so that the model may
    read values from it while it is traced. The model is left as it was. Once it has been traced,
    `model_flops` has the step's flops as MFU counts them.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        batch: Mapping[str, Any],
        trains: bool = True,
        autocast: torch.dtype | None = None,
        clips: bool = False,
    ) -> None:
        self._model, self._batch, self._autocast, self._clips = model, batch, autocast, clips
        self._parameters = dict(model.named_parameters())
        self._buffers = dict(model.named_buffers())
        self._trained = [n for n, p in self._parameters.items() if trains and p.requires_grad]
        self.function = self.train if trains else self.infer
        self.donated = (0, 1, 2) if trains else ()
        self.model_flops = 0.0

    def arguments(self) -> tuple[Tensors, dict[str, Tensors], Tensors]:
        """The parameters, placeholders for the optimizer's state, and the buffers."""
        parameters = {name: unwrap(p) for name, p in self._parameters.items()}
        moments = {
            name: {key: _absent_state(self._parameters[name]) for key in ("exp_avg", "exp_avg_sq")}
            for name in self._trained
        }
        return parameters, moments, {name: unwrap(b) for name, b in self._buffers.items()}

    def train(
        self, parameters: Tensors, optimizer: dict[str, Tensors], buffers: Tensors
    ) -> tuple[Tensors, dict[str, Tensors], Tensors, sw.Tensor]:
        with self._holding(parameters, buffers) as held, torch.enable_grad():
            adamw = torch.optim.AdamW([held[name] for name in self._trained])
            for name, moments in optimizer.items():
                adamw.state[held[name]] = {key: wrap(copy.copy(m)) for key, m in moments.items()}
                adamw.state[held[name]]["step"] = torch.tensor(1.0, device="cpu")
            counter = FlopCounter(self._model)
            loss = _loss_of(self._forward(counter))
            self.model_flops = counter.flops_of([loss])
            loss.backward()
            if self._clips:
                torch.nn.utils.clip_grad_norm_(self._model.parameters(), MAX_NORM)
            adamw.step()
            now = members.members(self._model)
        return (
            {name: unwrap(now[name]) for name in parameters},
            {
                n: {key: unwrap(adamw.state[held[n]][key]) for key in m}
                for n, m in optimizer.items()
            },
            {name: unwrap(now[name]) for name in buffers},
            unwrap(loss),
        )

    def infer(
        self, parameters: Tensors, optimizer: dict[str, Tensors], buffers: Tensors
    ) -> list[sw.Tensor]:
        with self._holding(parameters, buffers), torch.no_grad():
            counter = FlopCounter(self._model)
            results = list(_tensors_in(self._forward(counter)))
            self.model_flops = counter.flops_of(results)
            return [unwrap(tensor) for tensor in results]

    @contextlib.contextmanager
    def _holding(self, parameters: Tensors, buffers: Tensors) -> Iterator[dict[str, torch.Tensor]]:
        own: dict[str, torch.Tensor] = {**self._parameters, **self._buffers}
        held = {
            name: members.of_same_kind(own[name], wrap(copy.copy(value)))
            for name, value in (parameters | buffers).items()
        }
        for name, weight in self._parameters.items():
            vars(held[name])["_update_layouts"] = _update_layouts(weight)
        with members.substituted(self._model, {own[name]: t for name, t in held.items()}):
            yield held

    def _forward(self, counter: FlopCounter) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(counter.watching())
            if self._autocast is not None:
                stack.enter_context(torch.autocast("mesh", self._autocast))
            return self._model(**self._batch)


def on_device(value: Any) -> Any:
    """A leaf of a batch, for a Step. A tensor on the meta device becomes a placeholder."""
    if not isinstance(value, torch.Tensor):
        return value
    return placeholder(value.shape, value.dtype) if value.is_meta else value.detach().to("mesh")


def _update_layouts(weight: torch.Tensor) -> tuple[sw.Sharding, sw.Sharding] | None:
    return getattr(weight, "_update_layouts", None)


def _absent_state(weight: torch.Tensor) -> sw.Tensor:
    """A placeholder for one of the weight's moments, where the optimizer would have made it."""
    value, layouts = unwrap(weight), _update_layouts(weight)
    return sw.placeholder(value.shape, value.dtype, layouts[1] if layouts else value.annotation)


def _tensors_in(output: Any) -> Iterator[torch.Tensor]:
    """The mesh tensors that a forward pass returns, with those inside a transformers cache."""
    for leaf in sw.tree_leaves(output):
        if isinstance(leaf, torch.Tensor) and members.is_on_mesh(leaf):
            yield leaf
        elif type(leaf).__module__ == "transformers.cache_utils":
            yield from _tensors_in(vars(leaf))


def _loss_of(output: Any) -> torch.Tensor:
    """The model's own loss, or else one that takes a gradient through all that it returns."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss.mean()
    terms = [tensor.mean() for tensor in _tensors_in(output) if tensor.requires_grad]
    if not terms:
        raise sw.ShapeError(
            "step: nothing that the model returns depends on a trainable parameter. Return a loss "
            "or a prediction from forward."
        )
    return sum(terms[1:], terms[0])
