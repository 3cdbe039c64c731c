"""Trees: any nesting of dicts, lists and tuples. None is a tree with no leaves."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardwise._core import Tensor
from shardwise._errors import ShapeError

MAX_DEPTH = 128

# Hashable. A leaf is LEAF and None is None. A container is (kind, keys, children): `keys` is None
# unless it is a dict, and `kind` makes one from a list of children, or of (key, child) pairs.
Structure = Any
LEAF = "leaf"


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and what `unflatten` needs to put it together again."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, 0)


def _flatten(node: Any, leaves: list[Any], depth: int) -> Structure:
    kind: Any = type(node)
    keys = None
    if kind is tuple or kind is list:
        children = node
    elif isinstance(node, dict):
        keys, children = tuple(node), node.values()
        if isinstance(node, defaultdict):
            kind = _DefaultDictMaker((node.default_factory,))
        elif kind is not OrderedDict:
            kind = dict
    elif isinstance(node, (list, tuple)):
        children = node
        kind = kind._make if hasattr(kind, "_make") else list if isinstance(node, list) else tuple
    elif node is None:
        return None
    else:
        leaves.append(node)
        return LEAF

    if depth == MAX_DEPTH:
        raise ShapeError(
            f"a tree is nested more than {MAX_DEPTH} deep, or contains itself. Make it flatter."
        )
    structures = []
    for child in children:
        if type(child) is Tensor:  # the common case, which a jitted call pays for
            leaves.append(child)
            structures.append(LEAF)
        else:
            structures.append(_flatten(child, leaves, depth + 1))
    return kind, keys, tuple(structures)


class _DefaultDictMaker(tuple[Any]):
    """Holds a default factory, and compares by it."""

    def __call__(self, items: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        return defaultdict(self[0], items)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, structures = structure
    children = [next(leaves) if s is LEAF else _unflatten(s, leaves) for s in structures]
    return kind(children if keys is None else zip(keys, children, strict=True))


def paths_of(structure: Structure, root: str) -> list[str]:
    """How one would write each leaf, in order, as in "params['w'][0]"."""
    if structure is LEAF:
        return [root]
    if structure is None:
        return []
    _, keys, structures = structure
    return [
        path
        for key, child in zip(keys or range(len(structures)), structures, strict=True)
        for path in paths_of(child, f"{root}[{key!r}]")
    ]


def flatten_like(structure: Structure, tree: Any, op: str, path: str = "") -> list[Any]:
    """What `tree` has where `structure` has leaves. Dicts match by key, in any order."""
    if structure is LEAF:
        return [tree]
    if structure is None:
        expected, matches, pairs = "None", tree is None, []
    else:
        _, keys, structures = structure
        if keys is None:
            keys = range(len(structures))
            expected = f"a list or tuple of {len(keys)}"
            matches = isinstance(tree, (list, tuple)) and len(tree) == len(keys)
        else:
            expected = f"a dict of {len(keys)}"
            matches = isinstance(tree, dict) and tree.keys() == set(keys)
            if isinstance(tree, dict) and not matches:
                odd = next(key for key in (*keys, *tree) if (key in keys) != (key in tree))
                raise ShapeError(f"{op}: only one tree has {path}[{odd!r}]. Give them equal keys.")
        pairs = list(zip(keys, structures, strict=True))
    if not matches:
        length = f" of {len(tree)}" if isinstance(tree, (dict, list, tuple)) else ""
        raise ShapeError(
            f"{op}: at {path or 'the top'}, the first tree has {expected}, but another has a "
            f"{type(tree).__name__}{length}. Give trees of one structure."
        )
    return [
        leaf
        for key, child in pairs
        for leaf in flatten_like(child, tree[key], op, f"{path}[{key!r}]")
    ]


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """A tree like `tree`, of `f(leaf, *others_at_that_place)` for each of its leaves.

    The other trees need match only down to the leaves of the first, so they may hold specs.
    """
    leaves, structure = flatten(tree)
    columns = [flatten_like(structure, other, "tree_map") for other in others]
    return unflatten(structure, [f(*row) for row in zip(leaves, *columns, strict=True)])
