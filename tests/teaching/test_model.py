"""The model of NCCL's choices."""

import pytest

from pynccl.algorithms._explain import model
from pynccl.algorithms._explain.model import Choice, Cluster


# The times are what ncclTopoGetAlgoTime of NCCL 2.30.7 returns for Hopper GPUs on Intel hosts,
# given NVLink inside nodes and channels of 24 GB/s.
@pytest.mark.parametrize(
    ("collective", "choice", "cluster", "size", "microseconds"),
    [
        ("all_reduce", "tree LL", (4, 4, 24), 8, 26.8028),
        ("all_reduce", "tree LL", (16, 2, 192), 1 << 18, 58.8082),
        ("all_reduce", "tree LL128", (8, 1, 240), 1 << 20, 51.8528),
        ("all_reduce", "tree Simple", (256, 32, 192), 1 << 24, 475.7706),
        ("all_reduce", "ring LL", (8, 1, 240), 1 << 22, 76.1669),
        ("all_reduce", "ring LL128", (16, 2, 192), 1 << 22, 119.7217),
        ("all_reduce", "ring Simple", (13, 13, 24), 64, 344.4049),
        ("all_reduce", "ring Simple", (13, 13, 24), 1 << 20, 562.8197),
        ("all_gather", "ring Simple", (16, 2, 192), 1 << 24, 151.9200),
        ("reduce_scatter", "ring LL", (12, 3, 96), 1 << 16, 23.9448),
        ("broadcast", "ring LL128", (4, 4, 24), 1 << 20, 65.4899),
        ("reduce", "ring Simple", (8, 1, 240), 1 << 26, 291.4203),
    ],
)
def test_times_are_those_of_nccls_tuner(collective, choice, cluster, size, microseconds):
    time = model.microseconds(collective, Choice(*choice.split()), Cluster(*cluster), size)
    assert time == pytest.approx(microseconds, rel=1e-5)


def test_tree_gives_way_to_ring_later_with_more_ranks():
    def first_ring_size(ranks):
        runs = model.winners("all_reduce", Cluster(ranks, ranks, 24))
        assert runs[0][2] == ("tree", "LL") and runs[-1][2] == ("ring", "Simple")
        return min(first for first, _, choice in runs if choice.algorithm == "ring")

    assert first_ring_size(4) < first_ring_size(32) < first_ring_size(256)


def test_ll_gives_way_to_ll128_and_that_to_simple():
    runs = model.winners("all_gather", Cluster(8, 1, 240))
    assert [choice.protocol for _, _, choice in runs] == ["LL", "LL128", "Simple"]
    assert [first for first, _, _ in runs] == [8, *(2 * last for _, last, _ in runs[:-1])]
