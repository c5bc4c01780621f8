"""The built-in schedules, as data."""

import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from teaching.cases import BUILT_IN, last_root

from pynccl import algorithms
from pynccl.algorithms import Recv, Send, check, double_binary_tree, schedule


def actions(step, kind):
    return [action for action in step if isinstance(action, kind)]


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_built_in_schedules_pass_the_checker(collective, algorithm):
    problems = {
        size: check(schedule(collective, algorithm, size, root=last_root(collective, size)))
        for size in [*range(1, 18), 33]
    }
    assert not any(problems.values()), problems


@pytest.mark.parametrize("size", [2, 3, 7])
@pytest.mark.parametrize(
    ("collective", "first_chunk", "laps", "reducing_laps"),
    [("all_reduce", -1, 2, 1), ("reduce_scatter", -1, 1, 1), ("all_gather", 0, 1, 0)],
)
def test_rings_follow_nccls_chunk_order(collective, first_chunk, laps, reducing_laps, size):
    steps = schedule(collective, "ring", size).steps
    assert len(steps) == laps * (size - 1)
    for s, step in enumerate(steps):
        reduce = s < reducing_laps * (size - 1)
        sends = [Send(i, (i + 1) % size, (i + first_chunk - s) % size) for i in range(size)]
        recvs = [
            Recv(i, (i - 1) % size, (i + first_chunk - 1 - s) % size, reduce=reduce)
            for i in range(size)
        ]
        assert Counter(step) == Counter(sends + recvs)


@pytest.mark.parametrize(
    ("collective", "chain"), [("broadcast", [2, 3, 0, 1]), ("reduce", [3, 0, 1, 2])]
)
def test_rooted_rings_are_pipelines_that_start_or_end_at_the_root(collective, chain):
    steps = schedule(collective, "ring", 4, root=2).steps
    for chunk in range(4):
        journey = [
            (number, send.rank, send.peer)
            for number, step in enumerate(steps)
            for send in actions(step, Send)
            if send.chunk == chunk
        ]
        assert journey == [(chunk + hop, chain[hop], chain[hop + 1]) for hop in range(3)]


def search_tree(nodes):
    """Parents by NCCL's rule, told from the top: of any run of positions, the one that can be
    halved most often is the parent of the runs to its left and right."""
    parents = {nodes[0]: -1}

    def hang(positions, parent):
        if positions:
            top = max(positions, key=lambda p: len(bin(p)) - len(bin(p).rstrip("0")))
            parents[nodes[top]] = parent
            hang(range(positions.start, top), nodes[top])
            hang(range(top + 1, positions.stop), nodes[top])

    hang(range(1, len(nodes)), nodes[0])
    return [parents[node] for node in range(len(nodes))]


def test_trees_are_nccls_for_any_node_count():
    for n in [*range(1, 70), 127, 128, 129, 1000, 1025]:
        nodes = list(range(n))
        second = [*nodes[1:], 0] if n % 2 else nodes[::-1]
        assert double_binary_tree(n) == (search_tree(nodes), search_tree(second)), n


@pytest.mark.parametrize("n", [2, 3, 12, 13, 64, 101])
def test_only_node_0_of_an_odd_count_has_children_in_both_trees(n):
    first, second = double_binary_tree(n)
    assert set(first) & set(second) == ({-1, 0} if n % 2 else {-1})


@pytest.mark.parametrize("size", [2, 5, 12, 13])
def test_the_tree_schedule_goes_up_and_down_the_trees(size):
    sends = [s for step in schedule("all_reduce", "tree", size).steps for s in actions(step, Send)]
    up = [
        Send(rank, parent, chunk)
        for chunk, parents in enumerate(double_binary_tree(size))
        for rank, parent in enumerate(parents)
        if parent != -1
    ]
    assert Counter(sends) == Counter(up + [Send(s.peer, s.rank, s.chunk) for s in up])


@pytest.mark.parametrize(
    ("size", "chunks_sent"), [(8, [4, 2, 1, 1, 2, 4]), (11, [0, 4, 2, 1, 1, 2, 4, 8])]
)
def test_halving_doubling_halves_and_doubles_what_a_rank_sends(size, chunks_sent):
    steps = schedule("all_reduce", "halving_doubling", size).steps
    assert [sum(s.rank == 0 for s in actions(step, Send)) for step in steps] == chunks_sent


def hops(steps):
    return [(send.rank, send.peer) for step in steps for send in actions(step, Send)]


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_any_nodes_and_channels_pass_the_checker(collective, algorithm):
    for size, nodes, channels in [
        (4, 2, 2),
        (6, 2, 4),
        (6, 3, 1),
        (5, 5, 3),
        (15, 5, 2),
        (1, 1, 64),
    ]:
        root = last_root(collective, size)
        built = schedule(collective, algorithm, size, root=root, nodes=nodes, channels=channels)
        assert (check(built), built.nodes, built.root) == ([], nodes, root)


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_each_channel_is_the_whole_algorithm_on_its_own_chunks(collective, algorithm):
    one, three = (schedule(collective, algorithm, 5, channels=channels) for channels in (1, 3))
    assert three.chunks == 3 * one.chunks
    for channel in range(3):
        own = [
            [replace(each, chunk=each.chunk // 3) for each in step if each.chunk % 3 == channel]
            for step in three.steps
        ]
        assert own == one.steps


def test_the_rings_of_different_channels_cross_between_different_ranks():
    step = schedule("all_gather", "ring", 6, nodes=2, channels=3).steps[0]
    crossing = {(s.chunk % 3, s.rank, s.peer) for s in actions(step, Send) if s.rank < 3 <= s.peer}
    assert crossing == {(0, 2, 3), (1, 0, 4), (2, 1, 5)}


def test_on_several_nodes_the_trees_join_nodes_and_chain_their_ranks():
    steps = schedule("all_reduce", "tree", 12, nodes=4).steps
    chains = {(rank, rank - 1) for rank in range(12) if rank % 3}
    for chunk, parents in enumerate(double_binary_tree(4)):
        ups = [r for step in steps for r in actions(step, Recv) if r.reduce and r.chunk == chunk]
        between = {(3 * node, 3 * parent) for node, parent in enumerate(parents) if parent != -1}
        assert Counter((recv.peer, recv.rank) for recv in ups) == Counter(chains | between)


def test_hierarchical_crosses_nodes_only_in_the_middle_and_between_like_places():
    steps = schedule("all_reduce", "hierarchical", 12, nodes=3).steps
    assert len(steps) == 3 + 4 + 3
    assert all(source // 4 == dest // 4 for source, dest in hops(steps[:3] + steps[7:]))
    assert all(dest == (source + 4) % 12 for source, dest in hops(steps[3:7]))


@pytest.mark.parametrize("nodes", [1, 6])
def test_hierarchical_with_only_one_level_is_the_ring(nodes):
    ring = schedule("all_reduce", "ring", 6, nodes=nodes)
    assert schedule("all_reduce", "hierarchical", 6, nodes=nodes) == ring


@pytest.mark.parametrize("size", [2, 5, 8, 13])
def test_pairwise_sends_a_chunk_once_and_bruck_once_for_each_bit_of_its_distance(size):
    pairwise, bruck = (schedule("all_to_all", name, size).steps for name in ("pairwise", "bruck"))
    assert (len(pairwise), len(bruck)) == (size - 1, (size - 1).bit_length())
    assert sorted(hops(pairwise)) == [(s, d) for s in range(size) for d in range(size) if s != d]
    journeys = Counter(send.chunk for step in bruck for send in actions(step, Send))
    for chunk in range(size * size):
        source, dest = divmod(chunk, size)
        assert journeys[chunk] == ((dest - source) % size).bit_count()


def test_a_schedule_is_plain_data_that_belongs_to_its_caller():
    ring = schedule("all_reduce", "ring", np.int64(3))
    assert pickle.loads(pickle.dumps(ring)) == ring == eval(repr(ring), vars(algorithms).copy())
    ring.steps[0].clear()
    assert schedule("all_reduce", "ring", 3).steps[0]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: schedule("allreduce", "ring", 2), ValueError, "'allreduce'; use all_reduce"),
        (lambda: schedule("broadcast", "tree", 2), ValueError, "no algorithm 'tree'; use ring"),
        (lambda: schedule("all_reduce", "ring", 0), ValueError, "size must be at least 1, not 0"),
        (lambda: schedule("all_reduce", "ring", 2.0), TypeError, "size must be an integer"),
        (lambda: schedule("reduce", "ring", 2, root=2), ValueError, "from 0 to 1, not 2"),
        (lambda: schedule("reduce", "ring", 2, root="0"), TypeError, "root must be an integer"),
        (lambda: schedule("all_gather", "ring", 2, root=1), ValueError, "has no root"),
        (lambda: schedule("all_to_all", "ring", 2), ValueError, "use pairwise, bruck"),
        (lambda: schedule("reduce", "ring", 4, nodes=3), ValueError, "divide the 4 ranks evenly"),
        (lambda: schedule("reduce", "ring", 4, nodes=0), ValueError, "nodes must be at least 1"),
        (lambda: schedule("reduce", "ring", 4, nodes=2.0), TypeError, "nodes must be an integer"),
        (lambda: schedule("reduce", "ring", 4, channels=0), ValueError, "at least 1, not 0"),
        (lambda: schedule("reduce", "ring", 4, channels=65), ValueError, "at most 64, not 65"),
        (lambda: schedule("reduce", "ring", 4, channels=None), TypeError, "must be an integer"),
        (lambda: double_binary_tree(-1), ValueError, "n must be at least 1"),
        (lambda: double_binary_tree(True), TypeError, "n must be an integer"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
