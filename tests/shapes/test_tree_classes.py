"""A tree comes back with the same classes, or is refused before anything is sent."""

import collections
import dataclasses
import functools
import types
from typing import Generic, TypeVar

import numpy as np
import pytest
from shapes.support import nothing_sent

import pynccl

T = TypeVar("T")
Stats = collections.namedtuple("Stats", "loss tokens")


@dataclasses.dataclass(frozen=True, slots=True)
class State:
    weights: np.ndarray
    stats: Stats | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass
class Scaled(Generic[T]):
    """Its constructor must not run again."""

    weights: T

    def __post_init__(self):
        self.weights = self.weights / 2


@dataclasses.dataclass
class Derived:
    weights: np.ndarray

    def __post_init__(self):
        self.total = float(self.weights.sum())

    @functools.cached_property
    def norm(self):
        return np.linalg.norm(self.weights)


class Output(collections.OrderedDict):
    def __init__(self, weights):
        super().__init__(weights=weights)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Blank(collections.UserDict):
    def __init__(self):
        super().__init__()


class Named(dict):
    def __init__(self, items, name="model"):
        super().__init__(items)
        self.name = name


class Copying(dict):
    def __init__(self, items):
        super().__init__({key: value.copy() for key, value in items.items()})


class Layers(list):
    pass


@dataclasses.dataclass
class Wrapper:
    values: np.ndarray

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.worlds(sizes=(2,))
def test_dataclasses_and_named_tuples_are_trees(comm):
    x = State(np.ones(3), stats=Stats(np.float32(0.5), np.int64(2**53 + 1)))
    got = comm.all_reduce(x)
    assert (type(got), type(got.stats), got.weights.tolist()) == (State, Stats, [2] * 3)
    assert got.stats == comm.all_reduce(x.stats) == Stats(1, 2**54 + 2)
    assert (comm.reduce(x) is None) == bool(comm.rank)
    assert comm.broadcast(Stats(comm.rank, 0.5), root=1) == Stats(1, 0.5)
    state = State(np.full(2, comm.rank + 1.0))
    assert comm.prepare("all_reduce", state, out=state)() is state
    if comm.rank:
        assert comm.recv(State(np.zeros(2)), 0).weights.tolist() == [3, 3]
    else:
        comm.send(state, 1)
    with nothing_sent(comm), pytest.raises(TypeError, match=r"Stats is a tree.*np\.array\(x\)"):
        comm.all_to_all(x.stats)
    assert type(comm.all_reduce(Wrapper(np.ones(2)))) is np.ndarray


@pytest.mark.worlds("host", sizes=(2,))
def test_other_classes_are_rebuilt_as_they_were(comm):
    one, blank = np.ones(2), Blank()
    blank["weights"], versioned = one, collections.OrderedDict(weights=one)
    versioned._metadata = {"": {"version": 1}}
    mappings = [Output(one), Attributes(weights=one), blank, Named(blank), versioned]
    mappings += [types.MappingProxyType(blank), collections.defaultdict(list, blank)]
    others = [Scaled[np.ndarray](2 * one), Derived(one), Layers([one])]
    got = comm.all_reduce(pynccl.tree((mappings, others)))
    assert list(map(type, got[0] + got[1])) == list(map(type, mappings + others))
    assert [each["weights"].tolist() for each in got[0]] == [[2, 2]] * len(mappings)
    assert all(each["weights"] is one for each in mappings)
    scaled, derived, layers = got[1]
    assert (got[0][1].weights[0], scaled.weights[0], derived.total, layers[0][0]) == (2, 2, 4, 2)
    assert got[0][4]._metadata == versioned._metadata


@pytest.mark.worlds("host", sizes=(2,))
def test_a_class_that_would_come_back_changed_is_refused(comm):
    stale = Derived(np.ones(1))
    assert stale.norm == 1
    for x in (Named({"w": np.ones(2)}, name="critic"), Copying({"w": np.ones(2)}), stale):
        words = rf"x\['a'\]\[0\] is a {type(x).__name__}, which cannot be rebuilt"
        with nothing_sent(comm), pytest.raises(TypeError, match=words):
            comm.reduce({"a": [x]})
        assert comm.all_reduce(x, out=x) is x
