"""Trees: each leaf is what it alone would have given, whatever the order of the keys."""

import collections
import re
import types

import numpy as np
import pytest
from faults.support import gpus, mpi, on
from shapes.support import (
    DTYPES,
    NUMBERS,
    assert_same,
    call_somehow,
    cases,
    given,
    nothing_sent,
    values,
)

import pynccl

Pair = collections.namedtuple("Pair", "weight bias")


def random_tree(random, leaf, level=0):
    kind = (
        random.choice(6, p=[0.2, 0.1, 0.1, 0.05, 0.05, 0.5]) if 0 < level < 3 else 5 * bool(level)
    )
    if kind >= 4:
        return leaf() if kind == 5 else None
    count = 2 if kind == 3 else random.integers(5) + 2 * (not level)
    items = [random_tree(random, leaf, level + 1) for _ in range(count)]
    keys = ["b", 3, "a", ("x", 1), None, "c"]
    return [
        lambda: dict(zip(keys, items, strict=False)),
        items.copy,
        lambda: tuple(items),
        lambda: Pair(*items),
    ][kind]()


def mapped(function, tree, shuffle=None):
    """A leaf of the model is an array with a row for each rank."""
    if tree is None or isinstance(tree, np.ndarray):
        return None if tree is None else function(tree)
    if isinstance(tree, dict):
        keys = list(tree)
        order = range(len(keys)) if shuffle is None else shuffle.permutation(len(keys))
        return {keys[at]: mapped(function, tree[keys[at]], shuffle) for at in order}
    items = [mapped(function, each, shuffle) for each in tree]
    return Pair(*items) if isinstance(tree, Pair) else type(tree)(items)


def assert_same_tree(got, expected):
    if isinstance(expected, np.ndarray):
        return assert_same(got, expected)
    assert type(got) is type(expected)
    if expected is not None:
        assert len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same_tree(got[key], expected[key])


def model(random, size, dtypes, widen=lambda shape: shape):
    def leaf():
        shape = random.choice([0, 1, 2, 5, 90], random.integers(3), p=[0.05, 0.3, 0.3, 0.2, 0.15])
        return values(random, (size, *widen([*shape])), dtypes[random.integers(len(dtypes))])

    return random_tree(random, leaf)


CALLS = ["all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter"]
CALLS += ["send_recv"]


def problem(comm, name, random):
    """Options, a model, and what NumPy makes of one of its leaves on this rank."""
    n, rank, root = comm.size, comm.rank, int(random.integers(comm.size))
    options = {"root": root} if name in ("reduce", "broadcast", "gather", "scatter") else {}
    axis, tiled = int(random.choice([0, 0, 1, -1])), bool(random.integers(2))
    cuts, joins = name.endswith("scatter"), name.endswith("gather")
    if cuts or joins:
        options |= {"axis": axis, "tiled": tiled}
    if name == "send_recv":
        options, root = {"dest": (rank + 1) % n, "source": (rank - 1) % n}, (rank - 1) % n

    def widen(shape):
        """So that it has the axis."""
        shape = [3] * (axis == 1 and not shape) + shape
        if cuts or (joins and tiled):
            length = int(random.integers(3)) if tiled else 1
            shape.insert(axis if axis >= 0 else len(shape), length * (n if cuts else 1))
        return shape

    def reference(xs):
        if joins:
            return (np.concatenate if tiled else np.stack)([xs[r, ...] for r in range(n)], axis)
        whole = np.array(xs.sum(0, xs.dtype) if "reduce" in name else xs[root, ...])
        if cuts:
            block = np.split(whole, n, axis)[rank]
            return block if tiled else block.squeeze(axis)
        return whole

    return options, model(random, n, NUMBERS if "reduce" in name else DTYPES, widen), reference


def leaves_of(tree):
    found = []
    mapped(found.append, tree)
    return found


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.worlds(sizes=(2,))
def test_random_trees_give_what_their_leaves_give(comm, name, count=9):
    for shared, own in cases(comm, count):
        options, tree, reference = problem(comm, name, shared)
        expected, is_root = mapped(reference, tree), options.get("root", comm.rank) == comm.rank
        x = mapped(lambda x, own=own: given(comm, own, x[comm.rank, ...]), tree, own)
        where = own.choice(["new", "out", "only out" if "axis" in options else "in place"])
        if where != "new":
            other = mapped(lambda y, own=own: given(comm, own, np.zeros_like(y)), expected, own)
            options["out"] = x if where == "in place" else other
        if where == "only out" and name == "scatter" and not is_root:
            x = None
        got = call_somehow(comm, own, name, x, options)
        if name in ("reduce", "gather") and not is_root:
            assert got is None
        else:
            assert got is options.get("out", got)
            assert_same_tree(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.worlds(sizes=(1, 3, 4))
def test_the_same_with_other_numbers_of_ranks(comm, name):
    test_random_trees_give_what_their_leaves_give(comm, name)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.worlds(sizes=(2,))
def test_tied_leaves_count_once_even_if_another_rank_has_no_ties(comm, name):
    for shared, own in cases(comm, 4):
        options, tree, reference = problem(comm, name, shared)
        leaves = leaves_of(tree)
        expected = [reference(leaf) for leaf in leaves]
        in_place = "axis" not in options and own.integers(3)
        copies = []
        for _ in range(2):
            x = [given(comm, own, leaf[comm.rank, ...]) for leaf in leaves]
            copies.append(
                (x, x if in_place else [given(comm, own, np.zeros_like(y)) for y in expected])
            )
        (x, out), second = copies
        again = (
            second if own.integers(4) == 0 else [list(map(same_view, each)) for each in (x, out)]
        )
        x, out = {"embed": x, "head": again[0]}, {"embed": out, "head": again[1]}
        if call_somehow(comm, own, name, x, options | {"out": x if in_place else out}) is not None:
            assert_same_tree(x if in_place else out, {"embed": expected, "head": expected})


def same_view(x):
    return x[...] if isinstance(x, np.ndarray | pynccl.Array) else x


@pytest.mark.worlds(sizes=(2,))
def test_a_tied_tree_receives_from_one_that_is_not(comm):
    table = np.zeros(300_000, "f4")
    if comm.rank:
        assert comm.recv({"a": table, "b": table[:]}, 0)["b"].tolist() == [1] * len(table)
    else:
        comm.send({"b": table + 2, "a": table + 1}, 1)


@pytest.mark.worlds(sizes=(3,))
def test_send_recv_of_trees_at_the_ends_of_a_line_and_with_other_shapes(comm):
    rank = comm.rank
    peers = {"dest": rank + 1 if rank < 2 else None, "source": rank - 1 if rank else None}
    got = comm.send_recv({"n": rank, "x": np.ones(2)}, **peers)
    assert got is None if not rank else (type(got["n"]), got["n"]) == (int, rank - 1)
    x, out = ([np.full(length, 7), np.full(2 * length, 8)] for length in (rank + 1, rank))
    x, before = None if rank == 2 else pynccl.tree(x), comm.history()[-1].sequence
    zeros = [0 * y for y in out]
    assert comm.send_recv(x, **peers, out=pynccl.tree(zeros)) is zeros
    assert_same_tree(zeros, out)
    assert comm.history()[-1][:2] == (before + 1, "send_recv")
    assert comm.send_recv({"n": 1}, dest=None, source=None) is None


@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter", "gather", "scatter"])
@pytest.mark.worlds(sizes=(2,))
def test_small_leaves_are_fused_along_any_axis(comm, name):
    x, issued = {n: np.ones((3, 2), "f4") for n in range(200)}, comm._state.issued
    getattr(comm, name)(x, axis=1, tiled=True)
    assert comm._state.issued == issued + 1


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.worlds(sizes=(1, 3))
def test_trees_pass_round_a_ring(comm, check):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    comm._state.configure(check=check, deterministic=False)
    for seed in range(5):
        own = np.random.default_rng([seed, comm.rank])
        tree = model(np.random.default_rng(seed), comm.size, DTYPES)
        x = mapped(lambda x, own=own: given(comm, own, x[comm.rank, ...]), tree, own)
        out = mapped(lambda x, own=own: given(comm, own, np.zeros_like(x[0, ...])), tree, own)
        with pynccl.group():
            assert comm.recv(out, left) is out
            total = comm.all_reduce({"a": np.ones(2), "b": np.ones(1)})
            assert comm.send(x, right) is None
        assert_same_tree(out, mapped(lambda x: x[left, ...], tree))
        assert total["b"] == comm.size
    comm._state.configure(check=False, deterministic=False)


@pytest.mark.parametrize("op", ["avg", np.maximum, pynccl.premul_sum(0.3)], ids=str)
@pytest.mark.worlds(sizes=(3,))
def test_a_leaf_has_the_bits_that_it_would_have_alone(comm, op):
    random = np.random.default_rng(comm.rank)
    x = {n: random.normal(size=n).astype(["f2", "f4"][n % 2]) for n in (1, 2, 7, 100, 30_001)}
    with pynccl.deterministic():
        got = comm.all_reduce(x, op)
        assert_same_tree(got, {key: comm.all_reduce(leaf, op) for key, leaf in x.items()})


@pytest.mark.worlds(sizes=(2,))
def test_containers_and_scalars_keep_their_kind(comm):
    one = np.ones(2)
    got = comm.all_reduce(
        collections.OrderedDict(
            z=collections.defaultdict(list, loss=1.5),
            a=types.MappingProxyType({"k": [one, 2]}),
            empty={},
        )
    )
    assert (type(got), list(got), got["empty"]) == (
        collections.OrderedDict,
        ["z", "a", "empty"],
        {},
    )
    assert (got["z"]["loss"], type(got["z"]["loss"]), got["z"]["new"]) == (3, float, [])
    assert (type(got["a"]), got["a"]["k"][1]) == (types.MappingProxyType, 4)
    assert comm.all_reduce({}, "xor") == comm.broadcast({}) == {}

    assert comm.all_reduce([one, one]).shape == (2, 2)
    leaves = [one, np.ones(3, int)]
    assert [y.tolist() for y in comm.all_reduce(pynccl.tree(leaves))] == [[2, 2], [2, 2, 2]]
    assert comm.all_reduce(pynccl.tree(leaves), out=leaves) is leaves
    assert (
        comm.broadcast(None if comm.rank else pynccl.tree(leaves), out=pynccl.tree(leaves))
        is leaves
    )
    assert leaves[1].tolist() == [2, 2, 2]


@pytest.mark.worlds(sizes=(2,))
def test_many_small_leaves_are_one_call_in_history_and_few_of_the_engine(comm):
    x = {n: pynccl.ones(10, ["f4", "i8"][n % 2]) for n in range(3000)}
    comm.barrier()
    number, issued = comm.history()[-1].sequence, comm._state.issued
    comm.all_reduce(x, out=x)
    assert comm._state.issued == issued + 2
    assert comm.history()[-1][:2] == (number + 1, "all_reduce")
    assert x[0].tolist() == x[2999].tolist() == [2] * 10


@pytest.mark.worlds(sizes=(2,))
def test_a_prepared_call_follows_its_tree(comm):
    x = {"a": np.ones(2), "b": np.ones(3)}
    average = comm.prepare("all_reduce", x, out=x)
    assert average() is average() is x
    assert x["b"].tolist() == [4] * 3
    x["a"] = np.ones(4)
    average()
    assert (x["a"].tolist(), x["b"].tolist()) == ([2] * 4, [8] * 3)


@pytest.mark.worlds("host", sizes=(2,))
def test_bad_trees_are_refused_before_anything_is_sent(comm):
    x, loop, wide = {"a": np.zeros(2), "b": [np.zeros(3, int)]}, {}, [np.ones(1)] * 1000
    loop["self"] = [loop, loop]
    for _ in range(40):
        wide = {0: wide, 1: wide}
    tied, matrix = {"a": x["a"], "b": x["a"]}, np.zeros((3, 3))
    crossed = {0: matrix, 1: matrix.T}
    for error, words, arguments, out in [
        (TypeError, r"x\['b'\]\[0\]: op 'avg'", (x, "avg"), None),
        (TypeError, r"x\['p'\].bias: dtype object", ({"p": Pair(1, object())},), None),
        (TypeError, r"out\['n'\]: out is a int", ({"n": 1},), {"n": 1}),
        (ValueError, r"x\['b'\]\[0\] is an array, but out.* is missing", (x,), {"a": x["a"]}),
        (ValueError, r"x\['a'\]: out has shape \(3,\)", (x,), {**x, "a": np.zeros(3)}),
        (ValueError, "same structure", (x,), np.zeros(2)),
        (TypeError, "as both x and out", (x["a"],), x),
        (ValueError, "holds itself", (loop,), None),
        (ValueError, "more than 262144 items", (wide,), None),
        (TypeError, "means nothing to another process", ({object(): 1},), None),
        (ValueError, r"\['a'\] and \['b'\] share memory", ({"a": x["a"], "b": np.ones(2)},), tied),
        (ValueError, "share memory", (crossed,), crossed),
        (TypeError, "x is None", (None,), x),
        (ValueError, "share memory", ({0: matrix[0], 1: matrix[1]},), {0: matrix[1], 1: matrix[2]}),
    ]:
        with nothing_sent(comm), pytest.raises(error, match=f"all_reduce on rank .*{words}"):
            comm.all_reduce(*arguments, out=out)
    other = {"dest": 1 - comm.rank, "source": 1 - comm.rank}
    for error, words, attempt in [
        (TypeError, "all_to_all, .* take none", lambda: comm.all_to_all(x)),
        (ValueError, r"x\['b'\]\[0\]: .* do not divide", lambda: comm.reduce_scatter(x)),
        (ValueError, r"x\['a'\]: axis is 2", lambda: comm.all_gather(x, axis=2)),
        (TypeError, "x is None", lambda: comm.scatter(None, root=comm.rank, out=x)),
        (TypeError, "x is None", lambda: comm.send_recv(None, **other, out=x)),
        (
            TypeError,
            r"out\[0\] has dtype",
            lambda: comm.send_recv({0: 1}, **other, out={0: matrix}),
        ),
    ]:
        with nothing_sent(comm), pytest.raises(error, match=words):
            attempt()
    columns = {0: matrix[:, 0], 1: matrix[:, 1]}
    assert comm.all_reduce(columns, out=columns) is columns
    assert list(comm.all_reduce(tied)) == ["a", "b"]


DIFFERENCES = {
    "key": ("['b']", r"an array of shape \(3,\) and dtype float64", "nothing"),
    "shape": ("['a']", r"an array of shape \(2,\)", r"an array of shape \(3,\)"),
    "extra": ("['c']", "nothing", "an array .* int8"),
    "none": ("['b']", "an array", "None"),
    "deeper": ("['b']", "an array", "a container"),
}


def differing(comm, difference):
    """In most of these, the ranks send equally many bytes."""
    x = {f"layer {n}": np.zeros((1, 1) if comm.rank else ()) for n in range(40)}
    x |= {"a": np.zeros(2), "b": np.zeros(3)}
    if comm.rank == 1 and difference == "shape":
        x["a"], x["b"] = x["b"], x["a"]
    elif comm.rank == 1 and difference in ("none", "deeper"):
        x["b"] = None if difference == "none" else [x["b"]]
    elif comm.rank == 1:
        x["c"] = np.zeros(1, "i1") if difference == "extra" else x.pop("b")
    path, first, second = DIFFERENCES[difference]
    words = rf"first differ at x{re.escape(path)}:\n  rank.? 0.*: {first}.*\n  rank 1: {second}"
    return x, pytest.raises(pynccl.MismatchError, match=rf"tree of 42 arrays(?s:.*){words}")


@pytest.mark.parametrize(
    "difference",
    [
        "key",
        "shape",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("extra", "none", "deeper")),
    ],
)
@pytest.mark.worlds(sizes=(2,))
def test_a_mismatch_names_the_first_leaf_that_differs(comm, difference):
    x, raises = differing(comm, difference)
    with raises:
        comm.all_reduce(x)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["send", "send_recv", "all_gather", "checked"])
@pytest.mark.worlds(sizes=(2,))
def test_the_same_in_other_calls(comm, name):
    (x, raises), other = differing(comm, "key"), 1 - comm.rank
    comm._state.configure(check=name == "checked", deterministic=False)
    with raises:
        if name == "send":
            (comm.recv if comm.rank else comm.send)(x, other)
        elif name == "send_recv":
            comm.send_recv(x, dest=other, source=other)
        else:
            comm.all_gather(x)
        comm.barrier()


@pytest.mark.thorough
@pytest.mark.worlds("host", sizes=(3,))
def test_a_difference_is_found_near_the_start_of_a_tree_that_is_too_long_to_tell(comm):
    x, _ = differing(comm, "shape")
    names = np.random.default_rng(0).integers(1 << 62, size=3000)
    with pytest.raises(pynccl.MismatchError, match=r"first differ at x\['a'\]"):
        comm.all_reduce(x | {f"z{name}": np.zeros(1) for name in names})


@pytest.mark.slow
@on(gpus(3), mpi(2))
def test_the_leaf_is_named_across_machines(job):
    job.move_to(int(job.rank == 1))
    comm = job.init()
    x, raises = differing(comm, "none")
    with raises:
        comm.all_reduce(x)
        comm.barrier()
    job.meet()
