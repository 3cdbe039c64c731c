"""Mixtures of experts over trees."""

from collections.abc import Callable, Sequence
from typing import Any

from shardwise import _core
from shardwise._core import Tensor
from shardwise._errors import DTypeError, check_callable
from shardwise._specs import is_array
from shardwise._tensor_trees import Arrays, as_tensors


def experts(
    f: Callable[[Any, Tensor], Any], params: Any, x: Any, chosen: Any, weights: Any
) -> Tensor:
    """The sum over j of `weights[..., j, None] * f(params[chosen[..., j]], x)`.

    `params` is a tree with the experts on dimension 0, `x` is (..., width), and `chosen` and
    `weights` are (..., k). `f(p, rows)` is traced once, and must treat each of its (n, width) rows
    alone. No token is dropped, whatever the routing.
    """
    check_callable("experts", f)
    tree = Arrays(params)

    def flat(slices: Sequence[Tensor], rows: Tensor) -> Tensor:
        result = f(tree.replaced_by(slices), rows)
        if not is_array(result):
            raise DTypeError(
                f"experts: f returned a {type(result).__name__}. Return one tensor of rows."
            )
        return _core.asarray(result)

    return _core.experts(flat, as_tensors(tree.arrays), *as_tensors((x, chosen, weights)))
