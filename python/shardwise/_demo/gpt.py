"""GPT-2, with Hugging Face's parameter names.

The model is written for one device. Only `SPECS` and the cache's spec know about a mesh.
"""

from dataclasses import dataclass

import numpy as np

import shardwise as sw

Params = dict[str, sw.Tensor]
Cache = dict[str, sw.Tensor]

# Tensor parallelism, by the end of a parameter's name. The rest is replicated.
SPECS: dict[str, tuple[str | None, ...]] = {
    "wte.weight": ("model", None),
    "c_attn.weight": (None, "model"),
    "c_attn.bias": ("model",),
    "c_fc.weight": (None, "model"),
    "c_fc.bias": ("model",),
    "c_proj.weight": ("model", None),
}
CACHE_SPEC = (None, "model", None, None)  # batch, heads, positions, width


def spec_of(name: str) -> tuple[str | None, ...]:
    return next((spec for end, spec in SPECS.items() if name.endswith(end)), ())


@dataclass(frozen=True)
class GPT:
    layers: int
    heads: int
    width: int
    vocabulary: int
    positions: int
    eps: float = 1e-5

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        block = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }
        modules = {f"h.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        shapes: dict[str, tuple[int, ...]] = {
            "wte.weight": (self.vocabulary, width),
            "wpe.weight": (self.positions, width),
        }
        for name, shape in (modules | {"ln_f": (width,)}).items():
            shapes[f"{name}.weight"], shapes[f"{name}.bias"] = shape, shape[-1:]
        return shapes

    def random_params(self, mesh: sw.Mesh, seed: int) -> Params:
        """Each device draws only its own box, and the values are the same on every mesh."""
        params = {}
        for number, (name, shape) in enumerate(self.shapes().items()):
            if len(shape) == 2:
                value = sw.random.normal((seed, number), shape) * (0.5 / self.width**0.5)
            else:
                value = sw.zeros(shape) if name.endswith("bias") else sw.ones(shape)
            params[name] = sw.mark_sharding(value, mesh, spec_of(name))
        return params

    def empty_cache(self, mesh: sw.Mesh, length: int) -> Cache:
        zeros = np.zeros((1, self.heads, length, self.width // self.heads), np.float32)
        names = [f"h.{i}.{part}" for i in range(self.layers) for part in ("keys", "values")]
        return {name: sw.shard(zeros, mesh, CACHE_SPEC) for name in names}

    def loss(self, params: Params, tokens: sw.Tensor) -> sw.Tensor:
        """The mean cross-entropy of each token, given those before it in its row."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        x = params["wte.weight"][inputs] + params["wpe.weight"][: inputs.shape[1]]
        for i in range(self.layers):
            q, k, v = self._project(params, f"h.{i}", x)
            x = self._finish_block(params, f"h.{i}", x, sw.nn.attention(q, k, v, causal=True))
        return sw.nn.cross_entropy(self._logits(params, x), targets)

    def extend(
        self, params: Params, cache: Cache, tokens: sw.Tensor, position: sw.Tensor
    ) -> tuple[sw.Tensor, Cache]:
        """The logits of what follows `tokens`, which start at `position`, and the new cache.

        No shape depends on the position, so one Program serves every step.
        """
        places = position + sw.arange(tokens.shape[1])
        visible = sw.arange(cache["h.0.keys"].shape[2]) <= places[:, None]
        x = params["wte.weight"][tokens] + params["wpe.weight"][places]
        updated = {}
        for i in range(self.layers):
            q, k, v = self._project(params, f"h.{i}", x)
            keys, values = f"h.{i}.keys", f"h.{i}.values"
            updated[keys] = sw.dynamic_update_slice(cache[keys], k, position, axis=2)
            updated[values] = sw.dynamic_update_slice(cache[values], v, position, axis=2)
            mixed = sw.nn.attention(q, updated[keys], updated[values], mask=visible)
            x = self._finish_block(params, f"h.{i}", x, mixed)
        return self._logits(params, x[:, -1]), updated

    def _project(self, params: Params, block: str, x: sw.Tensor) -> list[sw.Tensor]:
        """Queries, keys and values, each (batch, heads, positions, width)."""
        qkv = _linear(params, f"{block}.attn.c_attn", self._norm(params, f"{block}.ln_1", x))
        parts = (qkv[..., i * self.width : (i + 1) * self.width] for i in range(3))
        by_head = (*x.shape[:2], self.heads, -1)
        return [sw.permute_dims(sw.reshape(part, by_head), (0, 2, 1, 3)) for part in parts]

    def _finish_block(
        self, params: Params, block: str, x: sw.Tensor, mixed: sw.Tensor
    ) -> sw.Tensor:
        merged = sw.reshape(sw.permute_dims(mixed, (0, 2, 1, 3)), x.shape)
        x = x + _linear(params, f"{block}.attn.c_proj", merged)
        hidden = _linear(params, f"{block}.mlp.c_fc", self._norm(params, f"{block}.ln_2", x))
        return x + _linear(params, f"{block}.mlp.c_proj", sw.nn.gelu(hidden, approximate=True))

    def _logits(self, params: Params, x: sw.Tensor) -> sw.Tensor:
        return self._norm(params, "ln_f", x) @ params["wte.weight"].T

    def _norm(self, params: Params, name: str, x: sw.Tensor) -> sw.Tensor:
        return sw.nn.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"], eps=self.eps)


def _linear(params: Params, name: str, x: sw.Tensor) -> sw.Tensor:
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]
