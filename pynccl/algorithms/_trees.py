"""NCCL's double binary tree (src/graph/trees.cc in NCCL)."""

from __future__ import annotations

from ._schedule import rank_count


def double_binary_tree(n: int) -> tuple[list[int], list[int]]:
    """NCCL's two trees over `n` nodes, each as the list of every node's parent, -1 for the root.

    The odd nodes are the leaves of the first tree, and the second tree makes them the inner
    nodes. With half of the data in each tree, every node has about the same amount to send.
    """
    n = rank_count("double_binary_tree", "n", n)
    first = [_parent(node, n) for node in range(n)]

    # The second tree is the first with its nodes renamed: mirrored, or for odd n shifted by one.
    renamed = [(node + 1) % n if n % 2 else n - 1 - node for node in range(n)]
    second = [-1] * n
    for node in range(1, n):
        second[renamed[node]] = renamed[first[node]]
    return first, second


def _parent(node: int, n: int) -> int:
    """A node's lowest set bit is its level, and its parent is the nearest node one level up."""
    if node == 0:
        return -1
    level = node & -node
    parent = (node - level) | (2 * level)
    return parent if parent < n else node - level


def depths(parents: list[int]) -> list[int]:
    """How many links lie between each node and the root."""

    def depth(node: int) -> int:
        return 0 if parents[node] == -1 else 1 + depth(parents[node])

    return [depth(node) for node in range(len(parents))]
