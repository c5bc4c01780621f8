"""Breadth-first search of an undirected graph whose edges are spread over the ranks.

    python breadth_first_search.py
    pynccl run -n 4 breadth_first_search.py        (or mpirun, srun, torchrun)

The frontier is one bool for each vertex. Each rank follows its own edges out of it, and an
all-reduce with "or" joins what they found. At the end, rank 0 searches the whole graph by itself,
with a queue, and compares.
"""

import argparse
import collections
import sys

import numpy as np

import pynccl


def breadth_first_search(comm, edges, vertices, start):
    """Each vertex's distance from `start`, or -1. `edges` are this rank's, as rows of two ends."""
    tails, heads = np.concatenate([edges, edges[:, ::-1]]).T
    distances = np.full(vertices, -1)
    frontier, distance = np.arange(vertices) == start, 0
    while frontier.any():  # all ranks have the same frontier, so they stop together
        distances[frontier] = distance
        reached = np.zeros(vertices, bool)
        reached[heads[frontier[tails]]] = True
        frontier = comm.all_reduce(reached, "or") & (distances < 0)
        distance += 1
    return distances


def serial_search(edges, vertices, start):
    neighbours = collections.defaultdict(list)
    for one, other in edges.tolist():
        neighbours[one].append(other)
        neighbours[other].append(one)
    distances, queue = [-1] * vertices, collections.deque([start])
    distances[start] = 0
    while queue:
        vertex = queue.popleft()
        for neighbour in neighbours[vertex]:
            if distances[neighbour] < 0:
                distances[neighbour] = distances[vertex] + 1
                queue.append(neighbour)
    return distances


def make_edges(rank, size, vertices):
    """This rank's share of a random graph with about twice as many edges as vertices."""
    return np.random.default_rng(rank).integers(vertices, size=(2 * vertices // size, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--vertices", type=int, default=20_000, help="vertices in the graph")
    vertices = parser.parse_args().vertices
    if vertices < 1:
        parser.error("--vertices must be at least 1")

    with pynccl.init() as comm:
        mine = make_edges(comm.rank, comm.size, vertices)
        distances = breadth_first_search(comm, mine, vertices, start=0)
        edges, _ = comm.gather_v(mine)
        if comm.rank != 0:
            return

    print(f"vertices at each distance: {np.bincount(distances[distances >= 0]).tolist()}")
    print(f"out of reach: {np.count_nonzero(distances < 0)}")
    if distances.tolist() != serial_search(edges, vertices, start=0):
        sys.exit("the result differs from the serial search")
    print("the result agrees with the serial search")


if __name__ == "__main__":
    main()
