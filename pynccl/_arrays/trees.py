"""Trees: containers that hold arrays. This takes them apart, and rebuilding.py makes new ones."""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

MOST_LEVELS = 64
MOST_NODES = 1 << 18

T_co = TypeVar("T_co", covariant=True)

# A hashable outline: LEAF, None, or (kind, keys, children). Children of None are all leaves.
Structure: TypeAlias = Any
LEAF = "leaf"

# One level of a tree: its kind, and the keys and values of its children. The kinds are "mapping",
# "sequence", "fields" and "registered", whose keys are the steps of a path as text.
Node: TypeAlias = tuple[str, Sequence[Any], Sequence[Any]]

LEAF_TYPES: set[type] = {np.ndarray, bool, int, float}  # and what else turns out to be an array
_PROTOCOLS = "__dlpack__", "__cuda_array_interface__", "__array_interface__", "__array__"


class Tree(Generic[T_co]):
    """What `pynccl.tree` returns."""

    __slots__ = ("root",)

    def __init__(self, root: T_co) -> None:
        self.root = root

    def __repr__(self) -> str:
        return f"tree({self.root!r})"


def tree(x: T_co) -> Tree[T_co]:  # type: ignore[misc]
    """Mark a list or tuple as a tree of arrays, which would otherwise be converted to one array.

    Mappings, dataclasses, named tuples and classes registered with JAX need no mark.
    Results are not marked:

        weights, bias = comm.all_reduce(pynccl.tree([weights, bias]))
    """
    return Tree(x)


tree.__module__ = "pynccl"


def open_node(node: Any) -> Node | None:
    """None for a leaf."""
    kind = type(node)
    if kind in (dict, OrderedDict, defaultdict):
        return "mapping", tuple(node), list(node.values())
    if kind in LEAF_TYPES:
        return None
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return "fields", tuple(node._fields), node
    if kind not in (list, tuple) and (registered := _open_registered(node)):
        return registered
    if isinstance(node, list | tuple):
        return "sequence", range(len(node)), node
    if any(hasattr(kind, name) or name in getattr(node, "__dict__", ()) for name in _PROTOCOLS):
        LEAF_TYPES.add(kind)
    elif isinstance(node, Mapping):
        return "mapping", tuple(node), list(node.values())
    elif dataclasses.is_dataclass(kind):
        names = tuple([field.name for field in dataclasses.fields(kind)])
        return "fields", names, [getattr(node, name, None) for name in names]
    return None


def jax_level(node: Any) -> tuple[list[Any], Any]:
    """JAX's (path, child) for each child of a class that is registered with it, and its outline."""
    flatten = sys.modules["jax"].tree_util.tree_flatten_with_path
    return flatten(node, is_leaf=lambda child: child is not node)  # type: ignore[no-any-return]


def _open_registered(node: Any) -> Node | None:
    jax = getattr(sys.modules.get("jax"), "tree_util", None)
    if jax is None or jax.all_leaves([node]):
        return None
    steps, children = [], []
    for (key,), child in jax_level(node)[0]:
        if isinstance(node, Mapping) and isinstance(key, jax.FlattenedIndexKey):
            return None  # JAX does not know its keys, and their order may differ between ranks
        steps.append(f"[{_spell(key.key)}]" if isinstance(key, jax.DictKey) else str(key))
        children.append(child)
    return "registered", tuple(steps), children


def is_tree(value: object) -> bool:
    """A bare list or tuple is none: it becomes one array."""
    if type(value) in (Tree, dict):
        return True
    node = open_node(value)
    return node is not None and node[0] != "sequence"


def unmarked(value: Any) -> Any:
    while type(value) is Tree:
        value = value.root
    return value


def flatten(root: Any) -> tuple[Structure, list[Any]]:
    """The structure, and the leaves in the order in which they lie."""
    is_small_dict = type(root) is dict and len(root) <= MOST_NODES
    if is_small_dict and LEAF_TYPES.issuperset(map(type, leaves := list(root.values()))):
        return ("mapping", tuple(root), None), leaves
    leaves = []
    return _walk(root, leaves, [0], 0), leaves


def _walk(node: Any, leaves: list[Any], nodes: list[int], level: int) -> Structure:
    node = unmarked(node)
    if node is None:
        return None
    opened = open_node(node)
    if opened is None:
        leaves.append(node)
        return LEAF
    kind, keys, children = opened
    nodes[0] += len(children)
    if level == MOST_LEVELS:
        raise ValueError(f"the tree is nested more than {MOST_LEVELS} deep, or holds itself")
    if nodes[0] > MOST_NODES:
        raise ValueError(f"the tree has more than {MOST_NODES} items; stack them into arrays")
    if LEAF_TYPES.issuperset(map(type, children)):
        leaves += children
        return kind, keys, None
    inner = tuple([_walk(child, leaves, nodes, level + 1) for child in children])
    return kind, keys, None if inner.count(LEAF) == len(inner) else inner


def outline(structure: Structure, path: str = "") -> Iterator[tuple[str, str]]:
    """The path of each leaf, None and empty container, and which of these it is."""
    if structure is None or structure == LEAF:
        yield path, str(structure)
        return
    kind, keys, children = structure
    steps = [step_to(kind, key) for key in keys]
    if len(set(steps)) < len(steps):
        raise TypeError(f"x{path} has different keys with the same repr; use strings as keys")
    if not steps:
        yield path, f"an empty {kind}"
    for step, child in zip(steps, children or [LEAF] * len(steps), strict=True):
        yield from outline(child, path + step)


def step_to(kind: str, key: Any) -> str:
    """What a child adds to the path of its parent."""
    if kind == "registered":
        return str(key)
    return f".{key}" if kind == "fields" else f"[{_spell(key)}]"


def leaf_paths(structure: Structure) -> list[str]:
    return [path for path, what in outline(structure) if what == LEAF]


def _spell(key: Any) -> str:
    """The same in every process, and for keys that are equal."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, numbers.Real | np.bool_):
        whole = isinstance(key, numbers.Integral) or float(key).is_integer()
        return repr(int(key) if whole else float(key))  # type: ignore[arg-type]
    if isinstance(key, tuple):
        return f"({', '.join(map(_spell, key))}{',' * (len(key) == 1)})"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(_spell, key)))}}}"
    if " at 0x" in repr(key):
        raise TypeError(f"the key {key!r} means nothing to another process; use strings as keys")
    return repr(key)


def leaves_like(structure: Structure, out: object) -> list[Any]:
    """The leaves of `out`, in the order of those of a tree with this structure."""
    its_structure, leaves = flatten(out)
    if its_structure == structure:
        return leaves
    ours, theirs = dict(outline(structure)), dict(outline(its_structure))
    for path in {**ours, **theirs}:
        if ours.get(path) != theirs.get(path):
            words = {LEAF: "an array", None: "missing or a container"}
            mine, other = (words.get(each.get(path), each.get(path)) for each in (ours, theirs))
            raise ValueError(
                f"x{path} is {mine}, but out{path} is {other}; pass an out of the same structure"
            )
    by_path = dict(zip(leaf_paths(its_structure), leaves, strict=True))
    return [by_path[path] for path in leaf_paths(structure)]
