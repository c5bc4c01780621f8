"""Building a tree like another, with new leaves.

Nothing says how to make an object of a user's class. So each likely way is tried on the children
that the object has now, and is used only if that gives the same object again.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from .trees import LEAF, Structure, jax_level, open_node, step_to, unmarked

Builder: TypeAlias = Callable[[Iterator[Any]], Any]  # takes as many leaves as it needs
Maker: TypeAlias = Callable[[Sequence[Any]], Any]  # makes one container from its children


def builder(node: Any, structure: Structure, path: tuple[Any, ...] = ()) -> Builder:
    """Raises TypeError for a class that it could not rebuild, so call it before sending."""
    if structure is None:
        return lambda leaves: None
    if structure == LEAF:
        return next
    node, (kind, keys, inner) = unmarked(node), structure
    if type(node) is dict and inner is None:
        return lambda leaves: dict(zip(keys, leaves, strict=False))
    opened = open_node(node)
    assert opened is not None
    make = _maker(node, *opened)
    if make is None:
        where = "".join(step_to(*step) for step in path)
        raise TypeError(
            f"x{where} is a {type(node).__name__}, which cannot be rebuilt from its items alone; "
            "pass out=, convert it to a dict, or register the class with JAX"
        )
    if inner is None:
        return lambda leaves: make(list(itertools.islice(leaves, len(keys))))
    parts = [
        builder(child, its, (*path, (kind, key)))
        for key, child, its in zip(keys, opened[2], inner, strict=True)
    ]
    return lambda leaves: make([part(leaves) for part in parts])


def _maker(node: Any, kind: str, keys: Sequence[Any], children: Sequence[Any]) -> Maker | None:
    if type(node) in (list, tuple):
        return type(node)
    for make in _ways(node, kind, keys):
        if type(node) in (dict, OrderedDict, defaultdict):
            return make
        with contextlib.suppress(Exception):
            made = make(children)
            # A registered class has said itself what else belongs to it.
            if _same(made, node, with_state=kind != "registered"):
                return make
    return None


def _ways(node: Any, kind: str, keys: Sequence[Any]) -> Iterator[Maker]:
    cls = type(node)

    def named(children: Sequence[Any]) -> dict[Any, Any]:
        return dict(zip(keys, children, strict=True))

    def filled(made: Any, children: Sequence[Any]) -> Any:
        setter: Any = cls.__setitem__ if kind == "mapping" else object.__setattr__
        for key, child in zip(keys, children, strict=True):
            setter(made, key, child)
        return made

    def with_attributes(children: Sequence[Any]) -> Any:
        made = OrderedDict(named(children))
        vars(made).update(vars(node))  # PyTorch keeps the versions of a state_dict there
        return made

    def by_constructor(children: Sequence[Any]) -> Any:
        taken = {field.name for field in dataclasses.fields(cls) if field.init}
        return filled(cls(**{k: v for k, v in named(children).items() if k in taken}), children)

    if kind == "registered":
        yield jax_level(node)[1].unflatten
    elif kind == "sequence":
        yield cls
    elif isinstance(node, tuple):
        yield lambda children: tuple.__new__(cls, children)
    elif kind == "fields":
        yield lambda children: filled(object.__new__(cls), children)
        yield by_constructor  # which works out anew what __post_init__ adds to the fields
    elif cls is OrderedDict:
        yield with_attributes
    elif isinstance(node, defaultdict):
        yield lambda children: cls(node.default_factory, named(children))
    else:
        yield lambda children: cls(named(children))
        yield lambda children: cls(**named(children))
        yield lambda children: filled(cls(), children)


def _state(value: Any) -> Any:
    """Its attributes, but for the note that `Class[T](...)` leaves on an object."""
    state = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {}), "__orig_class__": None}


def _same(first: Any, second: Any, *, with_state: bool = True) -> bool:
    """Arrays must be the very same: a copy that is made in a group would miss the result."""
    if first is second or type(first) is not type(second):
        return first is second
    if with_state and type(first) not in (dict, list, tuple):
        ours, theirs = _state(first), _state(second)
        if ours.keys() != theirs.keys() or not all(_same(ours[k], theirs[k]) for k in ours):
            return False
    one, other = open_node(first), open_node(second)
    if one is None or other is None:
        return not getattr(first, "ndim", 0) and bool(first == second)
    return one[1] == other[1] and all(
        _same(*pair, with_state=with_state) for pair in zip(one[2], other[2], strict=True)
    )
