"""cuDNN's attention calls in a module: their fields, JAX's own, and a stand-in that can run."""

import json
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax._src.interpreters import mlir
from jax._src.lib.mlir import ir

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}


@dataclass
class Call:
    target: str
    api_version: int
    config: dict
    operands: list
    results: list
    operand_layouts: str
    result_layouts: str


def calls_in(module):
    calls = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and "cudnn" in str(op.attributes["call_target_name"]):
            fields = op.attributes
            call = Call(
                fields["call_target_name"].value,
                fields["api_version"].value,
                json.loads(fields["backend_config"].value),
                [str(x.type) for x in op.operands],
                [str(x.type) for x in op.results],
                str(fields["operand_layouts"]),
                str(fields["result_layouts"]),
            )
            calls.append(call)
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        parsed = ir.Module.parse(module)
        parsed.operation.walk(visit)
    return calls


def calls_of_jax(q, k, v, bias, scale, causal, window=None):
    """Forward and backward, for operands of (batch, sequence, heads, width).

    JAX's public function first asks the machine for cuDNN, so this goes to its primitives.
    """
    options = {
        "scale": scale,
        "seed": 42,
        "dropout_rate": 0.0,
        "variadic_args": (bias is not None, False),
        "mask_type": cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": window,
    }

    def both(q, k, v, bias):
        absent = jnp.zeros(0, q.dtype)
        operands = q, k, v, absent if bias is None else bias, *[absent] * 6
        out, sums = cudnn._dot_product_attention_fwd_p.bind(*operands, **options, is_training=True)
        return cudnn._dot_product_attention_bwd_p.bind(*operands, sums, out, out, **options)

    return calls_in(
        jax.jit(both).trace(q, k, v, bias).lower(lowering_platforms=("cuda",)).as_text()
    )


def meaning_of(call):
    """The documented function of a call's operands, as far as the call's own fields say it."""
    config = call.config["cudnn_fmha_backend_config"]
    assert config["mask_type"] in ("CAUSAL", "NO_MASK") and config["dropout_rate"] == 0
    has_bias, is_backward = "ScaleBias" in call.target, call.target.endswith("Backward")

    def function(*operands):
        dtype, (q, k, v, *rest) = operands[0].dtype, (x.astype(jnp.float32) for x in operands)
        group = q.shape[2] // k.shape[2]
        k, v = jnp.repeat(k, group, 2), jnp.repeat(v, group, 2)
        scores = jnp.einsum("btnh,bsnh->bnts", q, k) * config["fmha_scale"]
        assert list(map(str, scores.shape)) == config["intermediate_tensor_shape"]["dimensions"]
        assert q.shape[3] % 8 == 0 and q.shape[3] == v.shape[3]
        if has_bias:
            assert scores.shape[2] % 2 == scores.shape[3] % 2 == 0
            scores += rest[2 if is_backward else 0]
        if config["mask_type"] == "CAUSAL":
            scores = jnp.where(jnp.tri(*scores.shape[2:], dtype=bool), scores, -jnp.inf)
        if window := config["sliding_window_length"]:
            assert config["mask_type"] == "CAUSAL" and scores.shape[2] == scores.shape[3]
            scores = jnp.where(jnp.tri(*scores.shape[2:], -window, dtype=bool), -jnp.inf, scores)
        workspace = jnp.zeros(0, jnp.uint8)
        if not is_backward:
            out = jnp.einsum("bnts,bsnh->bnth", jax.nn.softmax(scores), v)
            return out.astype(dtype), jax.nn.logsumexp(scores, -1), workspace

        def for_key_heads(x):
            return x.reshape(len(x), -1, group, *x.shape[2:]).sum(2).astype(dtype)

        statistics, dout, out = rest[0], rest[1], rest[-1]
        weights = jnp.exp(scores - statistics[..., None])
        expected = jnp.einsum("btnh,btnh->bnt", dout, out)[..., None]
        dscores = weights * (jnp.einsum("btnh,bsnh->bnts", dout, v) - expected)
        dscores *= config["fmha_scale"]
        dq = jnp.einsum("bnts,bsnh->bnth", dscores, k).astype(dtype)
        dk = for_key_heads(jnp.einsum("bnts,btnh->bnsh", dscores, q))
        return dq, dk, for_key_heads(jnp.einsum("bnts,btnh->bnsh", weights, dout)), workspace

    return function


def with_stand_ins(module):
    """The module, with a plain function in the place of each call."""
    functions = []
    for number, call in enumerate(calls_in(module)):
        types = [re.fullmatch(r"tensor<(.*)>", text)[1].split("x") for text in call.operands]
        operands = [jax.ShapeDtypeStruct([*map(int, t[:-1])], DTYPES[t[-1]]) for t in types]
        text = jax.jit(meaning_of(call), keep_unused=True).lower(*operands).as_text()
        body = text[text.index("\n") : text.rindex("}")].replace("func public", "func private")
        functions.append(re.sub(r"@(\w+)", rf"@\1_{number}", body))
        module = re.sub(
            r'"stablehlo.custom_call"(\([^)]*\)) .*cudnn.* : (\(tensor.*)',
            rf"func.call @main_{number}\1 : \2",
            module,
            count=1,
        )
    return module[: module.rindex("}")] + "".join(functions) + "}"
