"""All ranks' plans, run by an interpreter in NumPy, with limits so small that all is chunked."""

import collections
import types

import numpy as np
import pytest
from conformance import oracle
from conformance.problems import CALLS, FIXED, REDUCING, Problem

from pynccl import premul_sum
from pynccl._engines import host, mpi, nccl
from pynccl._plans.collectives import Plans
from pynccl._plans.dtypes import Type
from pynccl._plans.ops import Op
from pynccl._plans.steps import Capabilities, Copy, Fill, Fold, Native, Round, Strided

ENGINES = {
    "tiny scratch": Capabilities(frozenset(), scratch_bytes=200),
    "one element at a time": Capabilities(frozenset(), scratch_bytes=1),
    "no all-to-all": Capabilities(frozenset(), personal_collectives=False, scratch_bytes=500),
    "padded blocks": Capabilities(frozenset(), signs_messages=True, short_block_bytes=40),
    "small counts": Capabilities(frozenset(), compares_calls=True, largest_count=3),
}


def copies_of(step):
    """The boxes of these plans have no axes."""
    if isinstance(step, Strided):
        return [Copy(target, source, run) for target, source, run, () in step.boxes]
    return [step]


def rounds_of(plan):
    """With the counts that the runner gives them."""

    def scaled(steps):
        field = {Native: "elements", Fold: "elements", Copy: "nbytes", Fill: "repeats"}
        return [
            step._replace(**{field[type(step)]: getattr(step, field[type(step)]) * plan.repeats})
            for each in steps
            for step in copies_of(each)
        ]

    return [Round(scaled(r.before), scaled(r.natives), scaled(r.after)) for r in plan.steps.rounds]


class Rank:
    def __init__(self, plan, x, *, in_place):
        self.rounds = rounds_of(plan)
        source = np.frombuffer(x.tobytes(), np.uint8)  # read-only
        target = np.full(plan.out_bytes, 0xEE, np.uint8)
        if in_place and plan.out_bytes > plan.in_bytes:
            target[-plan.in_place :][: len(source)] = source
            source = target[-plan.in_place :][: len(source)]
        elif in_place:
            source = source.copy()
            target = source[plan.in_place :][: plan.out_bytes]
        self.memory = {"scratch": np.full(plan.steps.scratch_bytes, 0xEE, np.uint8)}
        self.memory |= {"x": source} if plan.reads else {}
        self.memory |= {"out": target} if plan.writes else {}
        self.result = np.ndarray(plan.out_shape, plan.dtype, target) if plan.writes else None

    def at(self, place, nbytes):
        if not nbytes:
            return np.empty(0, np.uint8)
        memory = self.memory[place.buffer]
        assert 0 <= place.offset <= len(memory) - nbytes, f"{nbytes} bytes at {place}"
        return memory[place.offset : place.offset + nbytes]

    def run(self, step):
        if isinstance(step, Copy):
            self.at(step.target, step.nbytes)[:] = self.at(step.source, step.nbytes)
        elif isinstance(step, Fill):
            self.at(step.target, len(step.pattern) * step.repeats)[:] = [
                *step.pattern
            ] * step.repeats
        else:
            nbytes, dtype = step.elements * step.type.size, step.type.dtype
            offsets = [row * step.stride for row in range(step.rows)]
            rows = [self.at(step.source.plus(at), nbytes).copy().view(dtype) for at in offsets]
            op = "premul_sum" if step.op is Op.SCALE else oracle.name_of(step.op)
            for last, at in enumerate(offsets) if step.prefixes else [(step.rows - 1, 0)]:
                total = oracle.fold(rows[: last + 1], op, [step.scale])
                self.at(step.target.plus(at), nbytes)[:] = total.view(np.uint8)


def as_transfers(rank, native, index, n):
    """A call of the engine as (peer, memory) pairs that it sends, and that it receives."""
    block, name = native.elements * native.type.size, native.function[4:]
    everyone = range(n) if native.peer in (None, index) else []
    root = range(n) if native.peer is None else [native.peer]

    def blocks(place, peers, *, apart):
        return [
            (peer, rank.at(place and place.plus(apart * peer * block), block)) for peer in peers
        ]

    destinations, origins = {
        "Send": ([native.peer], []),
        "Recv": ([], [native.peer]),
        "Broadcast": (everyone, root),
        "Scatter": (everyone, root),
    }.get(name, (root, everyone))
    sends = blocks(native.source, destinations, apart=name in ("Scatter", "AlltoAll"))
    recvs = blocks(native.target, origins, apart=name in ("AllGather", "Gather", "AlltoAll"))
    if name == "AlltoAll":  # NCCL has no in-place form of it
        assert not any(np.shares_memory(x, out) for _, x in sends for _, out in recvs)
    return sends, recvs


def simulate(ranks):
    """Strict: a thread may drive several ranks, so every round must match by itself."""
    for rounds in zip(*(rank.rounds for rank in ranks), strict=True):
        wires, arrivals, collectives = collections.defaultdict(list), [], set()
        for index, (rank, step) in enumerate(zip(ranks, rounds, strict=True)):
            for local in step.before:
                rank.run(local)
            shared = [each for each in step.natives if each.function[4:] not in ("Send", "Recv")]
            collectives.add(tuple(each._replace(source=None, target=None) for each in shared))
            for native in step.natives:
                assert native.type <= Type.BFLOAT16
                sends, recvs = as_transfers(rank, native, index, len(ranks))
                for peer, memory in sends:
                    wires[index, peer].append(memory.copy())
                arrivals += [((peer, index), memory) for peer, memory in recvs]
        assert len(collectives) == 1
        for wire, memory in arrivals:
            message = wires[wire].pop(0)
            assert len(message) == len(memory)
            memory[:] = message
        assert not any(wires.values())
        for rank, step in zip(ranks, rounds, strict=True):
            for local in step.after:
                rank.run(local)


def plan_of(problem, can):
    comm, options, x = problem.comm, problem.options, problem.x
    plans, op = Plans(can, comm.rank, comm.size), options.get("op")
    if problem.call in FIXED:
        peer, variant = options.get("root"), "-" in problem.call
        return plans.fixed(problem.name, op, peer, variant, x.shape, x.dtype, deterministic=True)
    sent = problem.arguments[0] if problem.arguments else [len(x)] * comm.size
    received = [int(rows) for rows in problem.tell_counts().options.get("recv_counts", sent)]
    return plans.uneven(problem.name, op, options.get("root"), x.shape, x.dtype, sent, received)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("call", [c for c in CALLS if "tiled" not in c and c != "send_recv"])
def test_the_plans_of_all_ranks_give_the_result(call, engine):
    random = np.random.default_rng(CALLS.index(call))
    pairs = [("float32", "premul_sum"), ("bool", "sum"), ("complex128", "prod"), ("int16", "max")]
    for seed, n in enumerate([1, 2, 3, 5, 7] * (1 + (call in REDUCING))):
        dtype, op = pairs[seed % 4]
        shape = (int(random.choice([0, 1, n - 1, n + 1, 3 * n, 23])),)
        comms = [types.SimpleNamespace(rank=rank, size=n, backend="host") for rank in range(n)]
        problems = [Problem(comm, call, dtype, shape, op, seed=seed) for comm in comms]
        in_place = call in FIXED and call != "all_to_all" and seed % 3 > 0
        ranks = [Rank(plan_of(p, ENGINES[engine]), p.x, in_place=in_place) for p in problems]
        simulate(ranks)
        for problem, rank in zip(problems, ranks, strict=True):
            problem.check(rank.result)


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "reduce_scatter", "scan"])
@pytest.mark.parametrize(
    ("can", "most_mebibytes"),
    [(host.CAPABILITIES, 4), (mpi.CAPABILITIES, 8), (nccl.capabilities(22803, 90), 64)],
    ids=["host", "mpi", "nccl"],
)
def test_scratch_is_bounded_whatever_the_size(name, can, most_mebibytes):
    for n, count in [(2, 10**3), (2, 2**29 + 1), (3, 10**7), (300, 10**5)]:
        shape = (n, count // n) if name == "reduce_scatter" else (count,)
        plan = Plans(can, 0, n).fixed(
            name, premul_sum(2), 0, False, shape, np.dtype("f2"), deterministic=True
        )
        assert 0 < plan.steps.scratch_bytes <= most_mebibytes << 20


def test_the_ordered_reduction_moves_as_many_bytes_as_a_ring():
    n, count = 8, 1 << 24
    plan = Plans(nccl.capabilities(21803, 80), 0, n).fixed(
        "all_reduce", "xor", None, False, (count,), np.dtype("u1"), deterministic=False
    )
    natives = [native for step in plan.steps.rounds for native in step.natives]
    copies = {"ncclSend": 1, "ncclRecv": 0, "ncclAllGather": n - 1}
    assert (
        sum(copies[each.function] * each.elements for each in natives) == 2 * (n - 1) * count // n
    )
