"""One rank's watch over the others of a communicator. Its owner raises the faults it finds."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._errors import (
    CommTimeoutError,
    Error,
    MismatchError,
    Names,
    PeerLostError,
    name_ranks,
    side_by_side,
)
from .._plans.dtypes import NDArray
from .._stopwatch import Stopwatch, poll_until
from . import circles, words
from .comm_log import this_process
from .status import (
    ABORTED,
    ABSENT,
    CLOSED,
    COLLECTIVES,
    DEAD,
    FAILED,
    PRESENT,
    Query,
    Status,
    other_end,
    peer_of,
)
from .watch_file import WatchFile

if TYPE_CHECKING:
    from .remote import Remote

_FIRST_LOOK = 0.15  # seconds; a shorter wait costs nothing
_SHORTEST_INTERVAL = 0.1  # between looks
_REST_PER_RANK = 0.5e-3  # several times what it costs to read one rank's status
_FIRST_QUESTION = 1.0  # to other machines
_STRAGGLERS = 0.25  # how long a mismatch waits for the other ranks' calls, to show them too
_CATCHING_UP = 5.0  # how long a call goes on waiting for the kernels of a rank that has given up
_LAST_TO_CLOSE = 5.0  # how long a summary waits for the other ranks' parts
_LONGEST_VERDICT = 8000
_LEAVERS, _PRINTERS = range(2)  # the shared counters

_watchers: dict[Watcher, None] = {}  # an ordered set, which `list` copies at one instant


class Patience(NamedTuple):
    warn_after: float  # 0 for never
    timeout: float


class Pending(NamedTuple):
    """A rank's oldest unfinished launch."""

    after: int  # the sequence of the call before its first
    through: int  # and of its last
    issued: int  # and of the rank's latest
    needs_all: bool  # it cannot end without each of the ranks that it is with
    behind: list[str]  # the waits of other communicators that its stream has to pass first


class Watcher:
    def __init__(
        self,
        watch_file: WatchFile,
        key: int,
        rank: int,
        machines: NDArray,
        names: Names,
        patience: Patience,
    ) -> None:
        """`key` is the same on all ranks, and `machines` has a number for each rank's."""
        here = machines == machines[rank]
        self.watch_file, self.key, self.rank, self.size = watch_file, key, rank, len(machines)
        self.names, (self._warn_after, self._timeout) = names, patience
        self.comm_log = watch_file.enter(key, rank, np.where(here, here.cumsum() - 1, -1))
        self.name = self._wait_of(rank)
        self._interval = _SHORTEST_INTERVAL
        self._clock, self._waiting_for, self._looked, self._round = Stopwatch(), 0, 0.0, 0
        self._warned, self._suspicion = False, circles.Graph()
        self._entangled: list[str] = []  # the keys of the communicators that are in its circle
        self.remote: Remote | None = None
        self._stop_asking: Callable[[], object] = lambda: None
        if watch_file.relay is not None and not here.all():
            from .remote import Remote

            contacts = [watch_file.contacts[each] for each in names.job_ranks]
            self.remote = Remote(watch_file.relay, self.comm_log, key, machines, contacts)
            self._stop_asking = watch_file.relay.start(self._keep_asking(self.remote))
        _watchers[self] = None

    def _wait_of(self, rank: int) -> str:
        return f"{self.key:x}.{rank}"

    # What is known of the others

    def statuses(self, ranks: Iterable[int], query: Query | None = None) -> dict[int, Status]:
        """Of other machines' ranks, this gives what the latest round of questions found."""
        comm_log, known = self.comm_log, self.remote.known if self.remote else {}
        return {
            rank: comm_log.status(rank, query)
            if comm_log.local_ranks[rank] >= 0
            else known.get(rank, Status())
            for rank in ranks
        }

    def ask_around(self) -> None:
        """Bring that up to date."""
        if self.remote is not None:
            self.remote.known = self.remote.relay.run(self.remote.survey(), {})

    def reach_all(self) -> None:
        """Raise OSError unless every other machine answers."""
        if self.remote is not None:
            trouble = self.remote.relay.run(self.remote.reaches_all(), "no answer in time")
            if trouble:
                raise OSError(trouble)

    def keep_to_this_machine(self) -> None:
        """Some other machine cannot be reached, so none will be asked."""
        self._stop_asking()
        self.remote = None
        self.watch_file.stop_listening()

    @property
    def is_on_one_machine(self) -> bool:
        return len(self.comm_log.local) == self.size

    @property
    def sees_all(self) -> bool:
        return self.remote is not None or self.is_on_one_machine

    def deliver(self, notice: Status, *, spoils_all: bool) -> dict[int, Status]:
        """Send this rank's halt notice to the other machines. Returns the statuses of the ranks
        that now have it, or have left."""
        far: dict[int, Status] = {}
        if (remote := self.remote) is not None:
            question = {"from": self.rank, "notice": notice.to_json(), "spoils_all": spoils_all}
            far = remote.relay.run(remote.survey(question), {})
        return far | self.statuses(rank for rank in self.comm_log.local if rank != self.rank)

    def site_of(self, rank: int, sequence: int) -> str:
        entry = (
            self.comm_log.entry(rank, sequence) if self.comm_log.local_ranks[rank] >= 0 else None
        )
        return f" at {entry.site}" if entry and entry.site else ""

    # Calls that differ

    def _parties(self, lane: int, number: int) -> tuple[list[int], Query]:
        """The other ranks that have a call in this one's lane, and how to ask them for it."""
        others = range(self.size) if lane == COLLECTIVES else [peer_of(lane)]
        return [r for r in others if r != self.rank], Query(other_end(lane, self.rank), number)

    def sequence_of(self, lane: int, number: int) -> int:
        """Of this rank's call with that number, or else of its latest."""
        status = self.comm_log.status(self.rank, Query(lane, number))
        return status.entries[0].sequence if status.entries else status.issued

    def dispute(self, lane: int, number: int) -> MismatchError:
        """This rank's call differs from that of a rank which came before it."""
        others, query = self._parties(lane, number)
        poll_until(
            lambda: all(self.comm_log.status(rank).count(query.lane) >= number for rank in others),
            _STRAGGLERS,
            longest_pause=0.005,
        )
        found = self.statuses(others, query) | self.statuses([self.rank], Query(lane, number))
        return MismatchError(words.mismatch(self.names, lane, dict(sorted(found.items()))))

    def compare(self, first: int, last: int, sender: int = -1) -> tuple[MismatchError, int] | None:
        """One of this rank's calls with those sequences differs from another rank's, or from that
        of `sender`. Returns the error and the call's sequence, if the others can be asked."""
        spans = self.comm_log.spans(first - 1, last)
        lane = next((lane for lane in spans if lane and peer_of(lane) == sender), COLLECTIVES)
        if lane not in spans:
            return None
        start, stop = spans[lane]
        others, query = self._parties(lane, stop)
        query = query._replace(most=stop - start + 1)
        found = self.statuses(others, query)
        if self.remote is not None:
            far = self.remote.relay.run(self.remote.survey({"query": query}), {})
            found |= {rank: far[rank] for rank in others if rank in far}
            self._adopt_verdict(far)
        found |= self.statuses([self.rank], query._replace(lane=lane))
        for mine in found[self.rank].entries:
            table = {rank: found[rank].with_only(mine.number) for rank in sorted(found)}
            digests = {entry.digest for status in table.values() for entry in status.entries}
            # The counts of a _v call are not in its entry, which may thus be the same everywhere.
            if len(digests) > 1 or (sender >= 0 and table[sender].entries):
                text = words.mismatch(self.names, lane, table, in_pairs=len(digests) == 1)
                return MismatchError(text), mine.sequence
        alarm = self.alarm()
        return (alarm, first) if isinstance(alarm, MismatchError) else None

    def _differs_from(self, statuses: dict[int, Status]) -> bool:
        """Across machines a signature shows that only once all ranks have come, and some may be
        late. A rank can compare with those that are level with it or behind."""
        latest = {each.lanes.get(COLLECTIVES, (0, 0)) for each in statuses.values()}
        return not self.is_on_one_machine and any(
            mine.digest != digest
            for number, digest in latest
            if digest
            for mine in self.comm_log.entries(self.rank, Query(COLLECTIVES, number))
        )

    def _adopt_verdict(self, statuses: dict[int, Status]) -> None:
        """Raises the alarm if a rank on another machine has found calls that differ."""
        for status in statuses.values():
            if (verdict := status.verdict).get(
                "kind"
            ) == "mismatch" and self.comm_log.alarm is None:
                self._entangled = verdict["entangled"]
                self._post_verdict(MismatchError(verdict["text"]))

    async def _keep_asking(self, remote: Remote) -> None:
        while True:
            self._adopt_verdict(await remote.next_round())

    def alarm(self) -> Error | None:
        """The fault that some rank has found, and that concerns all."""
        rank = self.comm_log.alarm
        if rank is None:
            return None
        status = (
            self.comm_log.status(rank)
            if rank in self.comm_log.local
            else self.comm_log.farewell(rank)
        )
        verdict = (status or Status()).verdict
        text, self._entangled = verdict.get("text"), verdict.get("entangled", [])
        if verdict.get("kind", "mismatch") != "mismatch":
            return Error(f"{self.names([rank])} gave up, because {text}.")
        return MismatchError(text or f"{self.names([rank])} has found calls that differ.")

    # Waiting

    def is_time_to_look(self, pending_sequence: int) -> bool:
        if pending_sequence != self._waiting_for:
            self._clock, self._waiting_for = Stopwatch(), pending_sequence
            self._looked, self._warned = 0.0, False
        waited = self._clock.read()
        if self.remote is not None and waited > _FIRST_QUESTION:
            self.remote.wanted_until = time.monotonic() + _FIRST_QUESTION
        if waited < max(_FIRST_LOOK, self._looked + self._interval):
            return False
        self._interval = self._choose_interval()  # again, since threads may have joined or left
        if waited < self._looked + self._interval:
            return False
        self._looked = waited
        return True

    def _choose_interval(self) -> float:
        """A look reads every rank of the machine, and all that wait are looking. Where many share
        a processor, or the GIL as threads, frequent looks would starve the rank they wait for."""
        near = len(self.comm_log.local)
        threads = sum(each.key == self.key for each in list(_watchers))
        crowd = max(1, threads, near / (os.cpu_count() or 1))
        return max(_SHORTEST_INTERVAL, _REST_PER_RANK * near * crowd)

    def _survey(self, pending: Pending) -> tuple[dict[int, Status], dict[int, str]]:
        """The ranks that the launch is with, and what each of those that hold it up needs first."""
        needed: dict[int, list[tuple[int, int]]] = {}
        for lane, (_, last) in self.comm_log.spans(pending.after, pending.through).items():
            others, query = self._parties(lane, last)
            for rank in others:
                needed.setdefault(rank, []).append((query.lane, last))
        statuses, late, own = self.statuses(needed), {}, _own_graph()
        for rank, status in statuses.items():
            noted = status.note.get("waits", {}).get("graph", {})
            wait = (own if status.process == this_process() else noted).get(self._wait_of(rank))
            wait = wait if status.presence < CLOSED else None  # its last note has outlived it
            unstarted = dict(wait["unstarted"]) if wait and wait["sequence"] > status.good else None
            for lane, number in needed[rank]:
                made = status.count(lane) >= number
                if unstarted is not None and (
                    not made or unstarted.get(lane, number + 1) <= number
                ):
                    late[rank] = self._wait_of(rank)  # its calls here run in order
                elif not made:
                    late[rank] = f"process {status.process:x}"
        return statuses, late

    def look(self, pending: Pending, *, finds_losses: bool, has_kernels: bool) -> Error | None:
        """Say what this rank waits for, and return the fault if that can never come."""
        statuses, late = self._survey(pending)
        calls = pending.after + 1, pending.issued
        if self._differs_from(statuses) and (mismatch := self.compare(*calls)):
            return mismatch[0]
        is_patient = has_kernels and self._looked < _CATCHING_UP
        running = self._still_running(statuses, late) if is_patient else ()
        others = {rank: status for rank, status in statuses.items() if rank not in running}
        if finds_losses and (lost := self._loss(others, late, self._looked)):
            return lost
        self._note_wait(pending, late)
        if 0 < self._warn_after <= self._looked and not self._warned:
            self._warned = True
            text = (
                f"{self.comm_log.entry(self.rank, pending.through)} on {self.names.own(self.rank)} "
                f"has waited for {self._warn_after:g} s, and goes on waiting.\n"
                f"{self.awaited(pending)}\nPYNCCL_WARN_AFTER sets this time; 0 is never."
            )
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        found = circles.knot(self._graph(statuses), self.name)
        if found and circles.confirms(self._suspicion, found):
            return self._circle(found)
        if not circles.same(self._suspicion, found):
            self._suspicion = found
        return None

    def _still_running(self, statuses: dict[int, Status], late: Collection[int]) -> set[int]:
        """The ranks that have given up, but whose kernels for this call have not been halted.

        Such a rank may have a thread stuck inside NCCL, which only this rank's calls can let go.
        """
        if not self.is_on_one_machine:
            return set()
        notices = self.comm_log.halt_notices()
        return {
            rank
            for rank, status in statuses.items()
            if status.presence in (ABORTED, FAILED)
            and not (rank in late or rank in notices)
            and self.comm_log.is_alive(rank)
        }

    def _circle(self, knot: circles.Graph) -> MismatchError:
        self._entangled = sorted({name.partition(".")[0] for name in knot if "." in name})
        return MismatchError(words.circle(knot, self.name))

    def _loss(
        self, statuses: dict[int, Status], late: Collection[int], waited: float = 0.0
    ) -> PeerLostError | None:
        # One that has left harms nobody if it had finished its part.
        gone = {
            rank: status
            for rank, status in statuses.items()
            if status.presence >= CLOSED
            and (rank in late or (status.presence != CLOSED and status.good < status.issued))
        }
        lost = {rank: status for rank, status in gone.items() if status.presence != FAILED}
        for status in () if lost else gone.values():
            if (verdict := status.verdict).get("kind") == "lost":
                return PeerLostError(verdict["text"], set(verdict["ranks"]) - {self.rank})
        # Ranks that wait for the same third give up one after another, and it is the one to blame.
        soon_too = waited > self._timeout - min(1, self._timeout / 2)
        if not lost and set(late) <= gone.keys() and not soon_too:
            lost = gone
        return PeerLostError(words.loss(self.names, lost), lost) if lost else None

    def explain_halt(self, notices: dict[int, Status], pending: Pending | None) -> Error:
        """The error for a call that those halt notices declare bad. It keeps the first cause."""
        verdicts = {rank: notice.verdict for rank, notice in notices.items()}
        for verdict in verdicts.values():
            if verdict.get("kind") == "mismatch":
                self._entangled = verdict["entangled"]
                return MismatchError(verdict["text"])
        statuses, late = self._survey(pending) if pending else ({}, {})
        waited = self._looked if pending and pending.through == self._waiting_for else 0.0
        if lost := self._loss(statuses | notices, {*late, *notices}, waited):
            return lost
        if any(verdict.get("kind") != "timeout" for verdict in verdicts.values()):
            return PeerLostError(words.loss(self.names, notices), notices)
        # This rank is waiting for the same ones as they were, so their deadline is also its own.
        first = min(verdicts, key=lambda rank: len(verdicts[rank]["text"]))
        text = verdicts[first]["text"].removeprefix("it ")
        return CommTimeoutError(f"{text} on {self.names([first])}.")

    def who_is_lost(self, pending: Pending | None) -> Error | None:
        """The library has lost a rank, and does not say which."""
        deadline = time.monotonic() + (_STRAGGLERS if self.remote is None else 3 * _FIRST_QUESTION)
        while True:  # a process closes its sockets a moment before it ends
            self.ask_around()
            statuses = self.statuses(rank for rank in range(self.size) if rank != self.rank)
            late, out_of_time = (
                self._survey(pending)[1] if pending else {},
                time.monotonic() > deadline,
            )
            # One that has closed is to blame if it had not done its part, or if nobody else is.
            gone = [
                rank
                for rank, status in statuses.items()
                if status.presence > CLOSED
                or (status.presence == CLOSED and (rank in late or out_of_time))
            ]
            if gone or out_of_time:
                return self.alarm() or self._loss(statuses, gone)
            time.sleep(0.02 if self.remote is None else 0.2)

    def _note_wait(self, pending: Pending, late: dict[int, str]) -> None:
        before, rounds = circles.waits.get(self.name), self.remote.rounds if self.remote else -1
        beat = before["beat"] if before and before["sequence"] == pending.through else 0
        far = any(self.comm_log.local_ranks[rank] < 0 for rank in late)
        beat += not far or rounds != self._round  # old news confirms nothing
        self._round = rounds
        later = self.comm_log.spans(
            pending.after if pending.behind else pending.through, pending.issued
        )
        on = f" on {self.names.title}" if self.names.title else ""
        circles.waits[self.name] = {
            "sequence": pending.through,
            "beat": beat,
            "time": time.monotonic(),
            "rank": self.names.job_ranks[self.rank],
            "call": f"{self.comm_log.entry(self.rank, pending.through)}{on}",
            "awaited": name_ranks(self.names.job_ranks[rank] for rank in late) if late else "",
            "needs": pending.behind or sorted(set(late.values()))[:256],
            "needs_all": bool(pending.behind) or (pending.needs_all and len(late) > 0),
            "unstarted": [(lane, first) for lane, (first, _) in later.items()],
        }
        note = {"time": time.monotonic(), "graph": _own_graph()}
        for watcher in list(_watchers):
            if watcher.remote is not None or watcher.comm_log.other_processes():
                watcher.comm_log.post("waits", note)

    def _graph(self, statuses: dict[int, Status], *, everyone: bool = False) -> circles.Graph:
        """The waits that this one depends on, as far as they can be seen."""
        graph: circles.Graph = {}
        for status in statuses.values():
            graph |= status.note.get("waits", {}).get("graph", {})
        graph |= _own_graph()
        # Only a wait that leads to another can be in a circle, so most need no more reading.
        if everyone or any(name in graph for name in circles.reachable(graph, self.name)[1:]):
            for watcher in list(_watchers):
                far = watcher.remote.known if watcher.remote else {}
                # The ranks of one process all post the same note.
                for status in watcher.statuses(
                    [*watcher.comm_log.other_processes(), *far]
                ).values():
                    graph = status.note.get("waits", {}).get("graph", {}) | graph
        return graph

    def awaited(self, pending: Pending) -> str:
        """Who is holding this rank up, and where they were last."""
        statuses, late = self._survey(pending)
        if not statuses:
            return "So many calls have been made since that it is not known who is missing."
        if not late:
            return (
                "Every rank has made this call, so it is held up by earlier work on a stream, or "
                "in the library or the network."
            )
        table = side_by_side({rank: words.whereabouts(statuses[rank]) for rank in late}, self.names)
        text = f"Not arrived: {self.names(late)}. Last call:\n{table}"
        graph = circles.at_face_value(self._graph(statuses, everyone=True))
        if sum("." in name and name in graph for name in circles.reachable(graph, self.name)) > 1:
            text += f"\nWho waits for whom, by rank in the job:\n{words.waits(graph, self.name)}"
        return text

    def at_deadline(self, pending: Pending) -> str:
        """`awaited`, with the latest news. A circle in it is not confirmed, so it is only shown."""
        for watcher in list(_watchers):
            watcher.ask_around()
        self._note_wait(pending, self._survey(pending)[1])
        return self.awaited(pending)

    # Leaving

    def _post_verdict(self, error: Error) -> None:
        text, kind = str(error), "own"
        if isinstance(error, MismatchError | PeerLostError):
            kind = "mismatch" if isinstance(error, MismatchError) else "lost"
        else:  # it is to follow "gave up, because"
            text = text.partition("\n")[0].rstrip(".")
            if isinstance(error, TimeoutError):
                text, kind = f"it {text}", "timeout"
        verdict = {"kind": kind, "text": text[:_LONGEST_VERDICT], "entangled": self._entangled}
        verdict["ranks"] = getattr(error, "ranks", [])[:1024]
        # The others in a circle must hear of it, and not just find this rank gone.
        entangled = [each for each in list(_watchers) if f"{each.key:x}" in self._entangled]
        for watcher in {self, *entangled}:
            watcher.comm_log.post("verdict", verdict)
            if kind == "mismatch" and watcher.comm_log.alarm is None:
                watcher.comm_log.raise_alarm(watcher.rank)

    def announce(self, error: Error, *, aborted: bool, sends_garbage: bool) -> None:
        """This rank has stopped. A mismatch stops the others too, and so does garbage."""
        self._post_verdict(error)
        if sends_garbage and self.comm_log.alarm is None:
            self.comm_log.raise_alarm(self.rank)
        self.comm_log.set_presence(ABORTED if aborted else FAILED)
        circles.waits.pop(self.name, None)

    def say_farewell(self) -> Error | None:
        """Tell the other machines, and hear of a mismatch that only they have seen."""
        self.comm_log.set_presence(CLOSED)
        self._stop_asking()
        if (remote := self.remote) is None:
            return self.alarm()
        status = self.comm_log.status(self.rank, Query(COLLECTIVES, 0, 32))
        status.note.pop("waits", None)

        async def farewell() -> None:
            remote.known = await remote.survey({"from": self.rank, "farewell": status.to_json()})
            self._adopt_verdict(remote.known)

        remote.relay.run(farewell(), None)
        return self.alarm()

    def collect(self, topic: str) -> dict[int, Any] | None:
        """What each rank has posted on leaving. Only one gets it: the last in rank 0's process."""
        near = self.statuses(self.comm_log.local)
        mates = [rank for rank, status in near.items() if status.process == this_process()]
        if 0 not in mates or self.comm_log.count_up(_PRINTERS) < len(mates):
            return None
        deadline = time.monotonic() + _LAST_TO_CLOSE
        while True:
            statuses = self.statuses(range(self.size))
            if all(each.presence > PRESENT for each in statuses.values()):
                break
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
            self.ask_around()
        return {rank: each.note[topic] for rank, each in statuses.items() if each.note.get(topic)}

    def leave(self, *, warn_of_groups: bool) -> None:
        _watchers.pop(self, None)
        self._stop_asking()
        circles.waits.pop(self.name, None)
        self.watch_file.leave(self.key)
        if self.comm_log.count_up(_LEAVERS) < len(self.comm_log.local):
            return
        text = self._unequal_groups() if warn_of_groups else ""
        self.comm_log.clear()
        if text:
            warnings.warn(text, RuntimeWarning, stacklevel=2)

    def _unequal_groups(self) -> str:
        statuses = self.statuses(range(self.size))
        mine = statuses[self.rank]
        level = [
            rank
            for rank, status in statuses.items()
            if status.presence not in (ABSENT, DEAD)
            and status.lanes.get(COLLECTIVES) == mine.lanes.get(COLLECTIVES)
        ]
        other = next((rank for rank in level if statuses[rank].grouping != mine.grouping), None)
        if other is None:
            return ""
        found = self.statuses(sorted([self.rank, other]), Query(COLLECTIVES, 0, 4096))
        first, second = (status.entries[::-1] for status in found.values())
        pairs = [
            pair for pair in zip(first, second, strict=False) if pair[0].fused != pair[1].fused
        ]
        rows = dict(zip(found, map(words.grouped, pairs[-1]), strict=True)) if pairs else {}
        return (
            f"{self.names(found)} grouped their calls differently, which works here but is a "
            f"MismatchError on the nccl backend. {words.SAME_GROUPS}"
        ) + (f"\n{side_by_side(rows, self.names)}" if rows else "")


def _own_graph() -> circles.Graph:
    return circles.own_graph(f"process {this_process():x}")


def _disown() -> None:
    for watcher in list(_watchers):
        if watcher.watch_file.relay is not None:
            watcher.watch_file.relay.disown()
    _watchers.clear()


os.register_at_fork(after_in_child=_disown)
