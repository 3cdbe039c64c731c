"""Searches for the layouts of a model and its batch.

A PyTorch step is recorded anew each time, so its activations have no lasting identity to mark. The
search therefore chooses only the layouts of parameters, buffers and the batch, and judges them by
what propagation then gives the rest.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise._jit import Jitted
from shardwise.torch._api import unwrap
from shardwise.torch._models import members as _members
from shardwise.torch._models.staging import Step, Tensors, on_device


class Choice(NamedTuple):
    plan: sw.Plan
    members: dict[str, sw.Sharding]  # of parameters and buffers, by name
    arguments: dict[str, sw.Sharding]  # of forward


def search(
    model: torch.nn.Module,
    mesh: sw.Mesh,
    example: Mapping[str, Any],
    memory_limit: float | str | None,
    trains: bool,
    autocast: torch.dtype | None,
) -> Choice:
    """Moves the model to the mesh device, and otherwise leaves it as it was."""
    _members.move_to_mesh(model)
    batch = sw.tree_map(on_device, dict(example))
    tensors = {name: unwrap(v) for name, v in batch.items() if isinstance(v, torch.Tensor)}
    step = Step(model, batch, trains, autocast)

    def function(
        parameters: Tensors, optimizer: dict[str, Tensors], buffers: Tensors
    ) -> tuple[Any, Tensors]:
        # PyTorch makes a parameter's moments in its layout.
        optimizer = {
            name: {key: sw.shard_like(moment, parameters[name]) for key, moment in moments.items()}
            for name, moments in optimizer.items()
        }
        return step.function(parameters, optimizer, buffers), tensors

    jitted = Jitted(function, step.donated, memory_limit, mesh, inputs_only=True)
    with torch.random.fork_rng([0], device_type="mesh"):
        plan = jitted.compile(*step.arguments()).plan
    parameters, _, buffers = plan.input_shardings
    return Choice(plan, parameters | buffers, plan.output_shardings[1])
