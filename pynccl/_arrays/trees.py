"""Trees: mappings, lists and tuples that hold arrays. Taking them apart, and building them anew."""

from __future__ import annotations

import contextlib
import numbers
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from .._glue import Handle

MOST_LEVELS = 64
MOST_NODES = 1 << 18

T_co = TypeVar("T_co", covariant=True)

# A hashable outline: LEAF, None, or (kind, keys, children). Children of None are all leaves.
Structure: TypeAlias = Any
LEAF = "leaf"

_LEAF_TYPES: set[type] = {np.ndarray}  # and whatever else has turned out to be an array


class Tree(Generic[T_co]):
    """What `pynccl.tree` returns."""

    __slots__ = ("root",)

    def __init__(self, root: T_co) -> None:
        self.root = root

    def __repr__(self) -> str:
        return f"tree({self.root!r})"


def tree(x: T_co) -> Tree[T_co]:  # type: ignore[misc]
    """Mark a list or tuple as a tree of arrays, which would otherwise be converted to one array.

    A mapping needs no mark. Results are not marked:

        weights, bias = comm.all_reduce(pynccl.tree([weights, bias]))
    """
    return Tree(x)


tree.__module__ = "pynccl"


def _is_mapping(value: object) -> bool:
    return type(value) is dict or (isinstance(value, Mapping) and not hasattr(value, "__array__"))


def is_tree(value: object) -> bool:
    return type(value) is Tree or _is_mapping(value)


def unmarked(value: Any) -> Any:
    while type(value) is Tree:
        value = value.root
    return value


def flatten(root: object) -> tuple[Structure, list[Any]]:
    """The structure, and the leaves in the order in which they lie."""
    leaves: list[Any] = []
    return _walk(root, leaves, [0], 0), leaves


def _walk(node: Any, leaves: list[Any], nodes: list[int], level: int) -> Structure:
    node = unmarked(node)
    keys: Any
    if node is None:
        return None
    if isinstance(node, list | tuple):
        children, names = node, getattr(node, "_fields", None)
        kind, keys = ("sequence", range(len(node))) if names is None else ("fields", tuple(names))
    elif type(node) not in _LEAF_TYPES and _is_mapping(node):
        kind, keys, children = "mapping", tuple(node), list(node.values())
    else:
        if isinstance(node, Handle) or hasattr(node, "__dlpack__"):
            _LEAF_TYPES.add(type(node))
        leaves.append(node)
        return LEAF
    nodes[0] += len(children)
    if level == MOST_LEVELS:
        raise ValueError(f"the tree is nested more than {MOST_LEVELS} deep, or holds itself")
    if nodes[0] > MOST_NODES:
        raise ValueError(f"the tree has more than {MOST_NODES} items; stack them into arrays")
    if _LEAF_TYPES.issuperset(map(type, children)):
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
    steps = [f".{key}" if kind == "fields" else f"[{_spell(key)}]" for key in keys]
    if len(set(steps)) < len(steps):
        raise TypeError(f"x{path} has different keys with the same repr; use strings as keys")
    if not steps:
        yield path, f"an empty {kind}"
    for step, child in zip(steps, children or [LEAF] * len(steps), strict=True):
        yield from outline(child, path + step)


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


def rebuild(node: Any, structure: Structure, leaves: Iterator[Any]) -> Any:
    """A tree like `node`, with other leaves."""
    if structure is None or structure == LEAF:
        return structure and next(leaves)
    node, (kind, keys, inner) = unmarked(node), structure
    if inner is not None:
        children = node.values() if kind == "mapping" else node
        leaves = iter([rebuild(*pair, leaves) for pair in zip(children, inner, strict=True)])
    items = dict(zip(keys, leaves, strict=False))
    if kind == "fields":
        return type(node)(*items.values())
    if kind == "sequence":
        return (list if isinstance(node, list) else tuple)(items.values())
    if isinstance(node, defaultdict):
        return defaultdict(node.default_factory, items)
    if type(node) is not dict:
        with contextlib.suppress(Exception):  # a class that cannot be made from a dict becomes one
            if tuple(made := type(node)(items)) == keys:
                return made
    return items
