"""NCCL's double binary tree (src/graph/trees.cc in NCCL)."""

from __future__ import annotations

from ._schedule import positive


def double_binary_tree(n: int) -> tuple[list[int], list[int]]:
    """NCCL's two trees over `n` nodes, each as the list of every node's parent, -1 for the root.

    The odd nodes are the leaves of the first tree, and the second tree makes them the inner
    nodes. With half of the data in each tree, every node has about the same amount to send.
    """
    n = positive("double_binary_tree", "n", n)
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


def rank_trees(size: int, nodes: int) -> list[list[int]]:
    """The two trees as the parent of every rank.

    The trees join the first ranks of the nodes, and a node's other ranks hang below its first in
    a chain. On a single node that would leave only a chain, so there each rank counts as a node.
    """
    per_node = size // nodes if nodes > 1 else 1

    def parent(rank: int, node_parents: list[int]) -> int:
        node, place = divmod(rank, per_node)
        if place > 0:
            return rank - 1
        return -1 if node_parents[node] == -1 else node_parents[node] * per_node

    node_trees = double_binary_tree(size // per_node)
    return [[parent(rank, tree) for rank in range(size)] for tree in node_trees]


def depths(parents: list[int]) -> list[int]:
    """How many links lie between each member of a tree and its root."""

    def depth(member: int) -> int:
        links = 0
        while (member := parents[member]) != -1:
            links += 1
        return links

    return [depth(member) for member in range(len(parents))]
