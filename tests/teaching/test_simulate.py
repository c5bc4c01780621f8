"""The simulator, against the textbook's formulas and a count made link by link."""

import math
from collections import Counter

import numpy as np
import pytest
from teaching.cases import BUILT_IN

from pynccl.algorithms import Link, Recv, Schedule, Send, schedule, simulate

FAST, SLOW = Link(1.0, 100.0), Link(10.0, 4.0)


def copies(*pairs):
    return [action for a, b in pairs for action in (Send(a, b, 0), Recv(b, a, 0))]


def timed(*steps, nodes=1):
    """Steps that move a buffer of 100 bytes: 1 s through FAST, and 25 s through SLOW."""
    steps = Schedule("broadcast", 4, 1, list(steps))
    return simulate(steps, 100, nodes=nodes, inside=FAST, between=SLOW)


@pytest.mark.parametrize(
    ("pairs", "nodes", "seconds"),
    [
        ([], 1, 0),
        ([(0, 1)], 1, 2),
        ([(0, 1), (1, 0)], 1, 2),  # full duplex
        ([(0, 1), (2, 3)], 1, 2),  # other links
        ([(0, 1), (0, 2), (0, 3)], 1, 4),  # out of one link
        ([(1, 0), (2, 0)], 1, 3),  # into one link
        ([(0, 1), (2, 3)], 2, 2),  # ranks fill the nodes in order
        ([(1, 2)], 2, 35),
        ([(0, 2), (3, 1)], 2, 35),  # full duplex between nodes
        ([(0, 2), (1, 3)], 2, 60),  # a node's ranks share its link
        ([(0, 2), (1, 3)], 4, 35),
        ([(0, 1), (0, 2)], 2, 35),  # the slowest link, not the sum
    ],
)
def test_a_step_takes_as_long_as_its_slowest_link(pairs, nodes, seconds):
    assert timed(copies(*pairs), nodes=nodes).step_seconds == (seconds,)


def test_steps_and_bytes_add_up():
    result = timed(copies((0, 2)), [], copies((0, 1), (2, 3)), nodes=2)
    assert (result.seconds, result.step_seconds) == (37, (35, 0, 2))
    assert (result.bytes_inside, result.bytes_between) == (200, 100)


def test_a_transfer_is_timed_when_its_two_ends_meet():
    assert timed([Send(0, 1, 0)], [], [Recv(1, 0, 0)]).step_seconds == (0, 0, 2)
    # Rank 1 waits in step 0 for a send of step 1, so its own send of step 1 comes later still.
    late = timed([Recv(1, 0, 0)], [Send(0, 1, 0), *copies((1, 2))])
    assert late.step_seconds == (0, 2, 2)


@pytest.mark.parametrize("n", [1, 2, 8, 32])
@pytest.mark.parametrize(
    ("collective", "algorithm", "steps", "buffers"),
    [
        ("all_reduce", "ring", lambda n: 2 * (n - 1), lambda n: 2 * (n - 1) / n),
        ("all_reduce", "halving_doubling", lambda n: 2 * math.log2(n), lambda n: 2 * (n - 1) / n),
        ("all_gather", "ring", lambda n: n - 1, lambda n: (n - 1) / n),
        ("broadcast", "ring", lambda n: 2 * (n - 1), lambda n: 2 * (n - 1) / n),
        ("all_to_all", "pairwise", lambda n: n - 1, lambda n: (n - 1) / n),
        ("all_to_all", "bruck", math.log2, lambda n: math.log2(n) / 2),
    ],
)
def test_times_are_the_textbooks(collective, algorithm, steps, buffers, n):
    result = simulate(schedule(collective, algorithm, n), 1000, inside=SLOW)
    assert result.seconds == pytest.approx(steps(n) * 10 + buffers(n) * 1000 / 4)


def test_hierarchical_beats_the_flat_ring_between_nodes():
    flat, two_levels = (
        simulate(
            schedule("all_reduce", name, 32, nodes=4), 3200, nodes=4, inside=FAST, between=SLOW
        )
        for name in ("ring", "hierarchical")
    )
    assert (flat.seconds, flat.bytes_between) == (62 * (10 + 100 / 4), 62 * 4 * 100)
    assert two_levels.seconds == 14 * (1 + 400 / 100) + 6 * (10 + 800 / 4)
    assert two_levels.bytes_between == 6 * 3200


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_every_step_agrees_with_a_count_of_each_link(collective, algorithm):
    rng = np.random.default_rng(17)
    for nodes, per_node, channels in rng.integers(1, 5, (5, 3)):
        size = nodes * per_node
        built = schedule(collective, algorithm, size, nodes=nodes, channels=channels)
        chunk_bytes = 999 / built.chunks * (size if collective == "all_to_all" else 1)
        expected, totals = [], Counter()
        for step in built.steps:
            load = Counter()
            for send in (action for action in step if isinstance(action, Send)):
                a, b = send.rank // per_node, send.peer // per_node
                link, out, into = (FAST, send.rank, send.peer) if a == b else (SLOW, a, b)
                load.update({(link, "out", out): chunk_bytes, (link, "in", into): chunk_bytes})
                totals[link] += chunk_bytes
            expected.append(max(k[0].latency + n / k[0].bandwidth for k, n in load.items()))
        result = simulate(built, 999, nodes=nodes, inside=FAST, between=SLOW)
        assert list(result.step_seconds) == pytest.approx(expected)
        assert [result.bytes_inside, result.bytes_between] == pytest.approx(
            [totals[FAST], totals[SLOW]]
        )


def test_the_default_links_are_the_documented_ones():
    swap = schedule("all_gather", "ring", 2)
    assert simulate(swap, 48e9).seconds == pytest.approx(3.4e-6 + 0.1, rel=1e-9)
    assert simulate(swap, 48e9, nodes=2).seconds == pytest.approx(14e-6 + 1, rel=1e-9)


def test_an_empty_buffer_or_endless_bandwidth_leaves_the_latency():
    ring = schedule("all_reduce", "ring", 3)
    assert simulate(ring, 0, inside=SLOW).seconds == 40
    assert simulate(ring, np.int64(1000), inside=Link(10, math.inf)).seconds == 40


RING = schedule("all_reduce", "ring", 4)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Link(-1, 1), ValueError, "latency must be finite and not negative, not -1"),
        (lambda: Link(math.inf, 1), ValueError, "latency must be finite"),
        (lambda: Link(0, 0), ValueError, "bandwidth must be above 0, not 0"),
        (lambda: Link(0, math.nan), ValueError, "bandwidth must be above 0, not nan"),
        (lambda: Link("1us", 1), TypeError, "latency must be a number, not '1us'"),
        (lambda: simulate(RING.steps, 1), TypeError, "must be a Schedule, not list"),
        (lambda: simulate(RING, "1M"), TypeError, "nbytes must be a number"),
        (lambda: simulate(RING, -1), ValueError, "nbytes must be from 0"),
        (lambda: simulate(RING, math.nan), ValueError, "nbytes must be from 0"),
        (lambda: simulate(RING, 10**400), ValueError, "nbytes must be from 0"),
        (lambda: simulate(RING, 1, nodes=3), ValueError, "divide the 4 ranks evenly; 3 does not"),
        (lambda: simulate(RING, 1, nodes=8), ValueError, "divide the 4 ranks evenly; 8 does not"),
        (lambda: simulate(RING, 1, nodes=None), TypeError, "nodes must be an integer"),
        (lambda: simulate(RING, 1, between=(1, 1)), TypeError, "between must be a Link"),
        (lambda: timed([Send(0, 4, 0)]), ValueError, r"cannot run:\s+malformed"),
        (lambda: timed([Send(0, 1, 0)]), ValueError, r"cannot run:\s+unmatched send"),
        (
            lambda: timed([Send(0, 1, 0), Send(1, 0, 0)], [Recv(0, 1, 0), Recv(1, 0, 0)]),
            ValueError,
            r"cannot run:\s+deadlock",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
