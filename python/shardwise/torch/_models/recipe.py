"""How a model is set up and stepped: done to a model, or written as the Python that does it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
import transformers

import shardwise as sw
from shardwise import _core
from shardwise.torch._models.layouts import shard_module
from shardwise.torch._models.staging import MAX_NORM, Step

ENABLE_CHECKPOINTS = next(  # transformers has renamed it
    name
    for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    if hasattr(transformers.PreTrainedModel, name)
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    mesh: sw.Mesh
    layout: str | Mapping[str, Any]
    memory_limit: int | None
    dtype: torch.dtype  # of the weights that the model is built with
    compute_dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    microbatches: int | str = "auto"
    schedule: str | None = None  # of a pipeline; by default the fastest
    recompute: str = "auto"  # or "none", or "full"
    lora: int | None = None  # the rank
    trains: bool = True

    @property
    def checkpoints(self) -> bool:
        return self.trains and self.recompute == "full"

    def adapt(self, model: Any) -> Any:
        """The transformers model, with all that comes before `shard_module`."""
        if self.checkpoints:
            getattr(model, ENABLE_CHECKPOINTS)()
        if self.lora:
            import peft

            adapters = peft.LoraConfig(r=self.lora, target_modules="all-linear")
            with torch.device("meta"):
                model = peft.get_peft_model(model, adapters)
        return model.train(self.trains)

    def shard(self, model: Any) -> None:
        shard_module(model, self.mesh, self.layout, **self._options())

    def step(self, model: Any, batch: Mapping[str, Any]) -> Step:
        return Step(model, batch, self.trains, self.autocast, clips=True)

    def _options(self) -> dict[str, Any]:
        options = {
            "memory_limit": self.memory_limit,
            "microbatches": self.microbatches,
            "compute_dtype": self.compute_dtype,
            "schedule": self.schedule,
        }
        return {name: value for name, value in options.items() if value is not None}

    def in_words(self) -> list[str]:
        precision = _name_of(self.dtype)
        if self.autocast is not None:
            precision += " with autocast"
        elif self.compute_dtype not in (None, self.dtype):
            precision += f" weights and {_name_of(self.compute_dtype)} work"
        return [
            precision,
            *[f"with LoRA of rank {self.lora}"] * bool(self.lora),
            *["with checkpointing"] * self.checkpoints,
            *[f"in {self.microbatches} microbatches"] * (self.microbatches not in (1, "auto")),
            *[f"with the {self.schedule} schedule"] * bool(self.schedule),
        ]

    def as_python(self, name: str, batch: Mapping[str, Any]) -> str:
        """A script that does what `adapt`, `shard` and `step` do, to `model` and `batches`."""
        tensors = {k: tuple(v.shape) for k, v in batch.items() if isinstance(v, torch.Tensor)}
        has_patterns = not isinstance(self.layout, str)
        lines = [
            f"# To run this plan, let `model` be the {name} in {_name_of(self.dtype)}, and let",
            f"# `batches` give {', '.join(f'{key} {shape}' for key, shape in tensors.items())}.",
            *["import json"] * has_patterns,
            *["import peft"] * bool(self.lora),
            "import torch",
            "import shardwise as sw",
            "import shardwise.torch as swt",
            "",
            *self._setup_lines(),
            *self._loop_lines(batch),
        ]
        return "\n".join(lines)

    def _setup_lines(self) -> list[str]:
        lines = [f"model.{ENABLE_CHECKPOINTS}()"] * self.checkpoints
        if self.lora:
            adapters = f'peft.LoraConfig(r={self.lora}, target_modules="all-linear")'
            lines.append(f"model = peft.get_peft_model(model, {adapters})")
        backend = "" if self.mesh.backend is None else ', backend=sw.PjrtBackend("cuda")'
        stages = f", stages={json.dumps(self.mesh.stages)}" * bool(self.mesh.stages)
        lines.append(f"mesh = sw.Mesh({json.dumps(dict(self.mesh.shape))}{backend}{stages})")
        layout = json.dumps(self.layout)
        if not isinstance(self.layout, str):
            entries = [f"  {json.dumps(p)}: {json.dumps(spec)}" for p, spec in self.layout.items()]
            text = ",\n".join(entries).replace("'", "\\u0027")
            lines.append(f"layout = json.loads(r'''\n{{\n{text}\n}}\n''')")
            layout = "layout"
        options = [f"{key}={_literal(key, value)}" for key, value in self._options().items()]
        mode = "train" if self.trains else "eval"
        return [
            *lines,
            f"swt.shard_module({', '.join(['model', 'mesh', layout, *options])}).{mode}()",
        ]

    def _loop_lines(self, batch: Mapping[str, Any]) -> list[str]:
        settings = [f"{k}={v!r}" for k, v in batch.items() if not isinstance(v, torch.Tensor)]
        forward = f"model({', '.join(['**batch', *settings])})"
        if not self.trains:
            forward = f"output = {forward}"
        elif "labels" in batch:
            forward = f"loss = {forward}.loss"
        else:
            forward = f"loss = {forward}[0].mean()  # or a loss of your own"
        contexts = ["torch.no_grad()"] * (not self.trains)
        contexts += [f'torch.autocast("mesh", {self.autocast})'] * (self.autocast is not None)
        body = [f"with {', '.join(contexts)}:", f"    {forward}"] if contexts else [forward]
        if not self.trains:
            return ["for batch in batches:", *(f"    {line}" for line in [*body, "swt.sync()"])]
        body += [
            "loss.backward()",
            f"torch.nn.utils.clip_grad_norm_(model.parameters(), {MAX_NORM})",
            "optimizer.step()",
            "optimizer.zero_grad()",
            "swt.sync()",
        ]
        return [
            "optimizer = torch.optim.AdamW(model.parameters())",
            "for batch in batches:",
            *(f"    {line}" for line in body),
        ]


def _name_of(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def _literal(option: str, value: Any) -> str:
    if option == "memory_limit":
        text = _core.format_byte_count(value)
        return json.dumps(text) if _core.parse_byte_count(text) == value else f"{value:_}"
    return json.dumps(value) if isinstance(value, str) else str(value)
