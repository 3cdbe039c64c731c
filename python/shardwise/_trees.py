"""Trees: any nesting of Mappings, lists, tuples and dataclasses. None is a tree with no leaves.

`flatten` alone decides what is a container, and gives a tree's structure. Code that needs paths, or
matches one tree with another, goes through that structure with `walk`.
"""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from shardwise import _core
from shardwise._errors import ShapeError
from shardwise._static import ATOMS, Static, attributes_of

MAX_DEPTH = _core.MAX_TREE_DEPTH

# A structure is hashable. That of a leaf is LEAF, that of None is None, and that of a container is
# (kind, keys, children). `keys` is None for a list or tuple. `kind` makes the container from a list
# of children, or from (key, child) pairs.
Structure = Any
LEAF = _core.LEAF
MISSING: Any = object()  # what `walk` finds where a tree has nothing

Items = Iterable[tuple[Any, Any]]
IsLeaf = Callable[[Any], bool] | None


def unpacked(node: Any) -> Any:
    """A dataclass or a Mapping as a dict of its children, and anything else as it is."""
    if isinstance(node, (dict, list, tuple)):
        return node
    if _is_dataclass(node):
        return _members_of(node)
    return dict(node.items()) if isinstance(node, Mapping) else node


def children_of(node: Any) -> dict[Any, Any]:
    """The children of a container by key or position. Anything else has none."""
    node = unpacked(node)
    if isinstance(node, dict):
        return node
    return dict(enumerate(node)) if isinstance(node, (list, tuple)) else {}


def _is_dataclass(node: Any) -> bool:
    return hasattr(type(node), "__dataclass_fields__")


def _members_of(node: Any) -> dict[str, Any]:
    """A dataclass's fields, and then its other attributes, such as `__post_init__` sets."""
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    members = {name: getattr(node, name) for name in names}
    for name, value in attributes_of(node).items():
        is_cache = isinstance(getattr(type(node), name, None), functools.cached_property)
        if not is_cache and not name.startswith("__"):
            members.setdefault(name, value)
    return members


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` in order, and what `unflatten` needs to put it together again.

    `is_leaf` is asked about dataclasses, and Mappings that are no dicts.
    """
    return _core.flatten(tree, _take_apart, is_leaf)


def _take_apart(node: Any, is_leaf: IsLeaf) -> tuple[Any, Any, Iterable[Any]] | None:
    """The kind, keys and children of a container, or None for a leaf. The walk itself knows
    tensors, None, and plain tuples, lists and dicts."""
    kind: Any = type(node)
    if kind in ATOMS:
        return None
    if isinstance(node, dict):
        if isinstance(node, defaultdict):
            kind = _Maker((_new_defaultdict, node.default_factory))
        elif kind is not OrderedDict:
            kind = dict
        return kind, _keys_of(node), node.values()
    if isinstance(node, (list, tuple)):
        kind = kind._make if hasattr(kind, "_make") else list if isinstance(node, list) else tuple
        return kind, None, node
    if (members := unpacked(node)) is node or (is_leaf and is_leaf(node)):
        return None
    if _is_dataclass(node):
        kind = _Maker((_new_dataclass, kind))
    else:
        kind = _Maker((_new_mapping, kind)) if _is_made_from(node, members) else dict
    return kind, _keys_of(members), members.values()


class _TypedKeys(tuple[Any, ...]):
    """Keys that equal others only if their types do too."""

    def __init__(self, keys: Iterable[Any]) -> None:
        self._static = Static(tuple(keys))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TypedKeys) and self._static == other._static

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _keys_of(members: dict[Any, Any]) -> tuple[Any, ...]:
    for key in members:
        if type(key) is not str and type(key) is not int:
            return _TypedKeys(members)
    return tuple(members)


class _Maker(tuple[Callable[[Any, Items], Any], Any]):
    """A function that makes a container, and its first argument. It compares by them."""

    def __call__(self, items: Items) -> Any:
        return self[0](self[1], items)


def _new_defaultdict(factory: Any, items: Items) -> Any:
    return defaultdict(factory, items)


def _new_dataclass(kind: Any, items: Items) -> Any:
    """Skips `__init__`, whose checks and arithmetic are not meant for gradients or specs."""
    node = object.__new__(kind)
    for name, child in items:
        object.__setattr__(node, name, child)
    return node


def _new_mapping(kind: Any, items: Items) -> Any:
    return kind(dict(items))


def _is_made_from(node: Any, members: dict[Any, Any]) -> bool:
    """Whether the Mapping's class, given only a dict, makes one with the same state."""
    try:
        twin = type(node)(dict(members))
        (own, own_tree), (other, other_tree) = (
            flatten([unpacked(x), attributes_of(x)], lambda _: True) for x in (node, twin)
        )
    except Exception:  # its constructor takes something else
        return False
    return own_tree == other_tree and all(a is b for a, b in zip(own, other, strict=True))


def is_builtin(kind: Any) -> bool:
    """Whether the container that `kind` makes has no fields or methods of the user's."""
    if isinstance(kind, _Maker):
        return kind[0] is _new_defaultdict
    return isinstance(kind, type)


def step_to(kind: Any, key: Any) -> str:
    """How Python names the child of a container of this kind: ".field" or "[key]"."""
    return f".{key}" if isinstance(kind, _Maker) and kind[0] is _new_dataclass else f"[{key!r}]"


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree of this structure with these leaves."""
    return _core.unflatten(structure, leaves)


@dataclasses.dataclass(slots=True)
class Place:
    """A node of a structure, and what each of the trees given to `walk` has there."""

    structure: Structure
    nodes: Sequence[Any]
    parent: "Place | None" = None
    key: Any = None  # in the parent
    descend: bool = True  # clear it to have `walk` skip the children
    _steps: str | None = None  # the path without its root, once it is known

    @property
    def keys(self) -> tuple[Any, ...]:
        """The keys and positions that lead here from the root."""
        return () if self.parent is None else (*self.parent.keys, self.key)

    def path(self, root: str) -> str:
        """How Python names this node, as in "params['w'][0]"."""
        if self._steps is None and (parent := self.parent) is not None:
            self._steps = (parent._steps or parent.path("")) + step_to(
                parent.structure[0], self.key
            )
        return root + (self._steps or "")


def walk(structure: Structure, *trees: Any) -> Iterator[Place]:
    """Every node of `structure`, parents first, with the leaves in the order of `flatten`.

    The trees are followed by key and position, and need not match: one that lacks a node has
    MISSING there.
    """
    stack: list[Iterator[Place]] = [iter([Place(structure, trees)])]
    while stack:
        for place in stack[-1]:
            yield place
            if type(place.structure) is tuple and place.descend:
                _, keys, structures = place.structure
                keys = keys or range(len(structures))
                columns = [map(children_of(n).get, keys, repeat(MISSING)) for n in place.nodes]
                rows = zip(*columns, strict=False) if trees else repeat(())
                stack.append(map(Place, structures, rows, repeat(place), keys))
                break
        else:
            stack.pop()


def leaf_places(structure: Structure, *trees: Any) -> list[Place]:
    """The places of `walk` that are leaves of `structure`."""
    return [place for place in walk(structure, *trees) if place.structure is LEAF]


def paths_of(structure: Structure, root: str) -> list[str]:
    """The path of each leaf, in order."""
    return [place.path(root) for place in leaf_places(structure)]


def describe(node: Any) -> str:
    """A node as a message names it, such as "a list of 3"."""
    length = f" of {len(node)}" if isinstance(node, (dict, list, tuple)) else ""
    return "None" if node is None else f"a {type(node).__name__}{length}"


def unmet_by(structure: Structure, node: Any) -> str | None:
    """What the root of `structure`, which is no leaf, asks for, unless `node` is of that sort."""
    if structure is None:
        return None if node is None else "None"
    _, keys, structures = structure
    if keys is not None:
        return None if isinstance(unpacked(node), dict) else f"a dict of {len(keys)}"
    matches = isinstance(node, (list, tuple)) and len(node) == len(structures)
    return None if matches else f"a list or tuple of {len(structures)}"


def flatten_like(structure: Structure, tree: Any, op: str, path: str = "") -> list[Any]:
    """What `tree` has where `structure` has leaves. Keys and fields match in any order."""
    leaves = []
    for place in walk(structure, tree):
        node = place.nodes[0]
        if place.structure is LEAF:
            leaves.append(node)
        elif expected := unmet_by(place.structure, node):
            raise ShapeError(
                f"{op}: at {place.path(path) or 'the top'}, the first tree has {expected}, but "
                f"another has {describe(node)}. Give trees of one structure."
            )
        elif place.structure is not None and place.structure[1] is not None:
            kind, keys, _ = place.structure
            if odd := (given := unpacked(node)).keys() ^ keys:
                step = step_to(kind, next(key for key in (*keys, *given) if key in odd))
                raise ShapeError(
                    f"{op}: only one tree has {place.path(path)}{step}. Give them equal keys."
                )
    return leaves


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves of `tree`, in the order in which `tree_map` visits them."""
    return flatten(tree)[0]


def tree_map(f: Callable[..., Any], tree: Any, /, *others: Any) -> Any:
    """A tree like `tree`, of `f(leaf, *others_at_that_place)` for each of its leaves.

    The other trees need match only down to the leaves of the first, so they may hold specs.
    """
    leaves, structure = flatten(tree)
    columns = [flatten_like(structure, other, "tree_map") for other in others]
    return unflatten(structure, [f(*row) for row in zip(leaves, *columns, strict=True)])
