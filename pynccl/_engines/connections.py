"""Which launches can block inside NCCL, where neither a deadline nor Ctrl-C reaches.

NCCL connects when it first uses an algorithm, or a peer, and then waits for the other ranks. It
picks algorithms by a call's kind, type, op and size. So a launch is known to be safe only if one
like it came before, or if its count lies between two that did, in the same power of two.

Some repeats block as well. `Connections.may_block` has them, each with its reason.
"""

from __future__ import annotations

import collections
import os
from typing import Any, NamedTuple

from .. import _glue
from .._plans.steps import Native, Steps

_MOST_REMEMBERED = 4096

# A few operations travel in their kernel's arguments. More go through a FIFO of 1 MiB, at about
# 100 bytes each, and NCCL waits for room in it. Half is left for the launches that are not counted.
_FEW_OPERATIONS = 16
_FIFO_OPERATIONS = 4096
_FOR_EACH_RANK = ("ncclAlltoAll", "ncclGather", "ncclScatter")  # these become sends and recvs

_MULTICAST = ("ncclAllReduce", "ncclReduceScatter", "ncclAllGather")  # these may use NVLS
_LAUNCHES_UNTIL_RECLAIM = 12  # NCCL looks for destroyed graphs once in 11 launches


class Need(NamedTuple):
    """An NCCL group."""

    kind: object
    count: int  # type: ignore[assignment]  # elements, if it is one collective; else 0


class Profile(NamedTuple):
    """What matters about a task. All but `placement` is the same for all of its `kind`."""

    needs: list[Need]
    fifo_operations: int
    multicast: bool
    is_launch: bool  # NCCL drops collectives of no elements, and then counts no launch
    steps: Steps | None  # if it is one collective, whose count may vary
    placement: object = None  # its kind and its addresses, if it uses registered memory


class Connections:
    def __init__(self, version: int, compute_capability: int, size: int) -> None:
        self.tasks: set[int] = set()  # the `kind` of each that src/glue/launch.c may run unasked
        # For one collective: the counts, in each power of two, that are as safe as one such kind.
        self.brackets: dict[object, dict[object, tuple[int, int, int, int]]] = {}
        self.registered: dict[object, _glue.Buffer] = {}
        self._size = size
        self._profiles: dict[int, Profile] = {}  # of those that have connected
        self._counts: dict[object, tuple[int, int]] = {}  # the least and the most of each kind
        self._placements: set[object] = set()  # of the tasks that have run on registered memory
        self._in_fifo: collections.deque[tuple[_glue.Task, int]] = collections.deque()
        self._reclaim_within = 0
        self._of_ended_graphs: list[object] = []  # their memory, while NCCL has it registered
        self._nvls = size > 1 and compute_capability >= 90 and not _is("NCCL_NVLS_ENABLE", "0")
        self._always_compares = (
            self._nvls and 21900 <= version < 22400 and not _is("NCCL_LOCAL_REGISTER", "0")
        )
        self._debugging = (
            not _is("CUDA_LAUNCH_BLOCKING", "0", "")
            or _is("NCCL_CHECK_MODE", "DEBUG_GLOBAL")
            or _is("NCCL_LAUNCH_MODE", "GROUP")
        )

    def profile(self, task: _glue.Task) -> Profile:
        profile = self._profiles.get(task.kind) or self._new_profile(task)
        return profile._replace(placement=self._placement(task)) if self.registered else profile

    def _new_profile(self, task: _glue.Task) -> Profile:
        plans = [call.plan for call in task.calls]
        groups = [[(n, p.repeats) for n in each.natives] for p in plans for each in p.steps.rounds]
        if len(plans) > 1:
            # NCCL adds up the sizes of a group's calls before it chooses, so only the whole counts.
            groups = [[call for group in groups for call in group]]
        operations = [
            sum(self._size if native.function in _FOR_EACH_RANK else 1 for native, _ in group)
            for group in groups
        ]
        sums: list[Need] = []
        if task.signature_room:  # a word goes before each transfer, and a sum before collectives
            operations = [2 * count for count in operations]
            if not all(plan.transfer or plan.steps.among_neighbours for plan in plans):
                sums.append(Need("signatures", 0))
        natives = [native for group in groups for native, _ in group]
        return Profile(
            [*map(_need, groups), *sums],
            sum(count for count in operations if count > _FEW_OPERATIONS),
            bool(sums) or any(native.function in _MULTICAST for native in natives),
            any(native.elements * repeats for group in groups for native, repeats in group),
            plans[0].steps if len(plans) == 1 and plans[0].steps.fusable else None,
        )

    def may_block(self, task: _glue.Task, profile: Profile) -> bool:
        if self._debugging:  # those settings make every call wait for the other ranks
            return True
        if task.capturing:  # NCCL registers the buffers, together with the other ranks
            return True
        if self._reclaim_within:  # it frees a graph's memory, which waits for the whole GPU
            return True
        if profile.fifo_operations > _FIFO_OPERATIONS:  # the end has to wait for the beginning
            return True
        if profile.multicast and self._always_compares:
            return True
        if placement := profile.placement:
            # With NVLS the ranks compare their registrations in every call. And a call on a window
            # connects other things than the same call elsewhere.
            return (profile.multicast and self._nvls) or placement not in self._placements
        return self.may_connect(task, profile)

    def may_connect(self, task: _glue.Task, profile: Profile) -> bool:
        return task.kind not in self._profiles and not all(map(self._has, profile.needs))

    def make_room(self, task: _glue.Task, profile: Profile) -> None:
        """Wait, under the deadline, until NCCL would not have to wait for room in its FIFO."""
        if not profile.fifo_operations or task.capturing:
            return
        ahead = self._in_fifo
        while ahead and ahead[0][0].poll():
            ahead.popleft()
        if ahead and profile.fifo_operations + sum(count for _, count in ahead) > _FIFO_OPERATIONS:
            task.queue.catch_up(task)
            ahead.clear()
        ahead.append((task, profile.fifo_operations))

    def add(self, task: _glue.Task, profile: Profile) -> bool:
        """The task has been launched. Returns whether all of its kind can now run unasked."""
        for known in self._tables():
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
        if profile.placement:
            self._placements.add(profile.placement)
        if profile.placement or task.capturing:
            return False
        if task.kind not in self._profiles:
            for kind, count in profile.needs:
                least, most = self._counts.get(kind, (count, count))
                self._counts[kind] = min(least, count), max(most, count)
            self._profiles[task.kind] = profile
            self._bracket(task, profile)
        return not (self.registered or profile.fifo_operations or self.may_block(task, profile))

    def _bracket(self, task: _glue.Task, profile: Profile) -> None:
        if (steps := profile.steps) is not None and (need := profile.needs[0]).count:
            unit, (least, most) = steps.rounds[0].natives[0].elements, self._counts[need.kind]
            bracket = -(-least // unit), most // unit, task.kind, task.thread
            self.brackets.setdefault(steps, {})[need.kind] = bracket

    def _tables(self) -> tuple[set[Any] | dict[Any, Any], ...]:
        return self.tasks, self.brackets, self._profiles, self._counts, self._placements

    def graph_has_ended(self, memory: object) -> None:
        """NCCL registered its buffers with the peers, and undoes that only some launches later.
        Until then a new buffer at the same address would take over the old mapping."""
        self._reclaim_within = _LAUNCHES_UNTIL_RECLAIM
        self._of_ended_graphs += [memory] * (self._size > 1)
        self.tasks.clear()

    def count_launch(self, profile: Profile) -> None:
        if self._reclaim_within and profile.is_launch:
            self._reclaim_within -= 1
            if not self._reclaim_within:
                self._of_ended_graphs = []

    def release_memory(self) -> None:
        """NCCL has freed the communicator."""
        self.registered.clear()
        self._of_ended_graphs = []

    def clear(self) -> None:
        for known in self._tables():
            known.clear()

    def _has(self, need: Need) -> bool:
        known = self._counts.get(need.kind)
        return known is not None and known[0] <= need.count <= known[1]

    def _placement(self, task: _glue.Task) -> object:
        ends = (end for call in task.calls for end in (call.source, call.target))
        spans = tuple((end.address, end.nbytes) for end in ends if isinstance(end, _glue.Buffer))
        for registered in list(self.registered.values()):
            start, stop = registered.address, registered.address + registered.nbytes
            if any(address < stop and start < address + nbytes for address, nbytes in spans):
                return task.kind, spans
        return None


def _is(variable: str, *values: str) -> bool:
    return os.environ.get(variable, "").upper() in values


def _need(calls: list[tuple[Native, int]]) -> Need:
    parts = []
    for native, repeats in calls:
        count = native.elements * repeats
        power = (count * native.type.size).bit_length()
        if native.function in ("ncclSend", "ncclRecv"):
            parts.append(((native.function, native.peer, power), 0))
        else:
            how = native.function, native.type, native.op, native.peer, native.scale is None, power
            parts.append((how, count))  # type: ignore[arg-type]
    return Need(*parts[0]) if len(parts) == 1 else Need(tuple(parts), 0)
