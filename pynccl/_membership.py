"""A rank's place in a communicator: what it learns of the others, and how new ones are derived."""

from __future__ import annotations

import contextlib
import hashlib
import numbers
import os
import socket
import weakref
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import _trace
from ._caller import Caller
from ._device import Device, runtime_of
from ._dtypes import NDArray
from ._engine import host, nccl
from ._engine.base import Engine
from ._engine.rejoin import rejoin
from ._errors import MismatchError, side_by_side
from ._options import Options
from ._recipes import rank_argument
from ._request import Request
from ._runtime.base import Runtime
from ._runtime.cuda_driver import describe
from ._session import Session
from ._signature import Signature
from ._stream import Stream
from ._uneven import refuse_in_group

_BOOT_ID = "/proc/sys/kernel/random/boot_id"

FACTS = np.dtype(
    [(name, np.int64) for name in ("host", "reach", "gpu", "check", "deterministic", "job")]
)


def _number(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def _reach() -> object:
    """Equal on ranks that can meet in the host engine. Containers may share a name, and no more."""
    reach: list[object] = [socket.gethostname(), os.geteuid()]
    with contextlib.suppress(OSError):
        reach += [os.readlink("/proc/self/ns/net"), Path(_BOOT_ID).read_text()]
    return reach


def own_facts(runtime: Runtime, options: Options) -> NDArray:
    gpu = describe(runtime.index)["compute_capability"] if runtime.is_gpu else 0
    place, job = (_number(socket.gethostname()), _number(_reach())), int.from_bytes(os.urandom(7))
    return np.array((*place, gpu, options.check, options.deterministic, job), FACTS)


class Member:
    """Takes over an engine that has joined, and closes it if anything goes wrong."""

    def __init__(
        self,
        engine: Engine,
        runtime: Runtime,
        options: Options,
        *,
        facts: NDArray | None = None,
        local_rank: int | None = None,
        job_rank: int | None = None,
        lineage: tuple[object, ...] = (),
    ) -> None:
        """`facts` has an entry for each rank. If it is not given, the ranks exchange theirs."""
        self.options = options
        self.lineage = lineage  # the splits and shrinks that made it; unique within the job
        self._children: Counter[object] = Counter()
        self.job_rank = engine.rank if job_rank is None else job_rank  # names its trace
        try:
            self.stream = Stream(runtime.name, priority="high" if options.high_priority else 0)
        except BaseException:
            engine.close(clean=False)
            raise
        home = self.stream._line
        home.implicit = True
        self.session = session = Session(engine, runtime, home)
        self.caller = Caller(session)
        self.family = weakref.WeakSet([session])  # all that descend from one `init`
        try:
            self.facts = self._exchange(own_facts(runtime, options)) if facts is None else facts
            if isinstance(engine, nccl.NcclEngine):  # the oldest GPU decides for all
                oldest = int(self.facts["gpu"].min())
                engine.capabilities = nccl.capabilities(engine.library.version, oldest)
            session.configure(check=options.check, deterministic=options.deterministic)
            job = f"{self.facts['job'][0]:x}"
            session.tracer = _trace.tracer_from_environment(self.job_rank, job, home)
        except BaseException:
            session.abort()
            raise
        hosts = self.facts["host"]
        neighbours = int(np.count_nonzero(hosts[: engine.rank] == hosts[engine.rank]))
        self.local_rank = neighbours if local_rank is None else local_rank

    def _exchange(self, mine: NDArray) -> NDArray:
        session = self.session
        if session.size == 1:
            return mine[None]
        shown = Signature("init", internal=True)
        facts: NDArray = Caller(session).general(
            "all_gather", None, None, False, mine, None, None, shown
        )
        settings = [
            f"check={bool(f['check'])}, deterministic={bool(f['deterministic'])}" for f in facts
        ]
        if len(set(settings)) > 1:
            session.close()
            raise MismatchError(
                f"init on rank {session.rank}: the ranks were given different settings\n"
                + side_by_side(settings)
            )
        facts["job"] = facts["job"][0]
        return facts

    def _derived(self, engine: Engine, members: list[int], step: object) -> Member:
        lineage = self._lineage_after(step)
        self._children[step] += 1
        runtime, facts = self.session.runtime, self.facts[members]
        child = Member(
            engine, runtime, self.options, facts=facts, job_rank=self.job_rank, lineage=lineage
        )
        child.family = self.family
        self.family.add(child.session)
        return child

    def _lineage_after(self, step: object) -> tuple[object, ...]:
        """`step` names the new communicator's ranks, and only those count how often it came up."""
        return (*self.lineage, step, self._children[step])

    def split(self, color: Any, key: Any) -> Member | None:
        session = self.session
        with Request(session, "split", None):
            refuse_in_group("it must ask the other ranks before it can return")
            for name, value in (("color", color), ("key", key)):
                if value is not None and not isinstance(value, numbers.Integral | np.bool_):
                    raise TypeError(f"{name} is {value!r}; pass an integer or None")
                if value is not None and not (name == "key") * -(2**63) <= int(value) < 2**63:
                    raise ValueError(
                        f"{name} is {value}; pass a 64-bit integer, and no negative color"
                    )
        mine = np.array(
            [-1 if color is None else color, session.rank if key is None else key], np.int64
        )
        table = self.caller.general(
            "all_gather", None, None, False, mine, None, None, Signature("split")
        )
        colors, keys = table.T.tolist()
        members = [] if color is None else [r for r in range(session.size) if colors[r] == color]
        members.sort(key=lambda rank: keys[rank])
        with session.quiet("split"):
            # A color's first rank stands for it, since that fits any library's integer.
            engine = session.engine.split(min(members) if members else None, members)
        return None if engine is None else self._derived(engine, members, ("split", *members))

    def shrink(self, exclude: Iterable[int]) -> Member:
        session = self.session
        session.ensure_open("shrink")
        try:
            refuse_in_group("it must wait for the other ranks")
            if not isinstance(exclude, Iterable):
                raise TypeError(f"exclude is {exclude!r}; pass a list of ranks")
            gone = sorted(
                {rank_argument("an excluded rank", rank, session.size) for rank in exclude}
            )
            if not gone or session.rank in gone:
                raise ValueError(f"exclude is {gone}; name at least one rank, and not this one")
        except (TypeError, ValueError) as error:
            raise type(error)(f"shrink on rank {session.rank}: {error}") from None
        members = [rank for rank in range(session.size) if rank not in gone]
        step = ("shrink", *members)
        engine = self._shrunk(members, gone, step)
        session.poll()
        if session.error is not None:
            session.acknowledged = session.reported = True
        return self._derived(engine, members, step)

    def _shrunk(self, members: list[int], gone: list[int], step: object) -> Engine:
        session, engine = self.session, self.session.engine
        if engine.backend != "mpi":
            with session.lock:
                session.drain()
        if isinstance(engine, nccl.NcclEngine):
            engine.await_halt()
            # All must choose alike, so the choice cannot depend on how this rank has fared.
            if len(set(self.facts["reach"][members].tolist())) == 1:
                meeting_id = host.derived_id(int(self.facts["job"][0]), self._lineage_after(step))
                cpu = runtime_of(Device("cpu"))
                return rejoin(engine, members, meeting_id, cpu, self.options.config)
        with session.lock:
            session.ensure_open("shrink")
            return engine.shrink(gone, failed=session.error is not None)
