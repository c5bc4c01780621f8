"""A rank's place in a communicator: what it learns of the others, and how new ones are derived."""

from __future__ import annotations

import contextlib
import hashlib
import numbers
import os
import socket
from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import _glue
from .._devices.base import Runtime
from .._devices.cuda_driver import describe
from .._devices.device import Device, runtime_of
from .._engines import host, nccl
from .._engines.base import Engine
from .._engines.rejoin import rejoin
from .._errors import MismatchError, Names, describe_mismatch
from .._plans.arguments import rank_argument
from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .._system import machine_id
from . import trace, watching
from .call import blaming, gather_own
from .group import refuse_in_group
from .options import Options, read_name
from .state import CommState

# Ranks with the same "reach" can meet in the host engine. With the same "space" they can also see
# each other's processes.
_FIELDS = "host", "reach", "space", "gpu", "check", "deterministic", "watch", "job"
FACTS = np.dtype([(name, np.int64) for name in _FIELDS])


def _number(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())


def own_facts(runtime: Runtime, options: Options) -> NDArray:
    gpu = describe(runtime.index)["compute_capability"] if runtime.is_gpu else 0
    reach, processes = (socket.gethostname(), os.geteuid(), machine_id()), None
    with contextlib.suppress(OSError):
        processes = os.readlink("/proc/self/ns/pid")
    place = map(_number, (socket.gethostname(), reach, (reach, processes)))
    settings = options.check, options.deterministic, options.watch
    return np.array((*place, gpu, *settings, int.from_bytes(os.urandom(7))), FACTS)


def introduce(
    state: CommState, facts: NDArray | None = None, local_rank: int | None = None
) -> CommState:
    """Set up a new communicator, or abort it. Without the ranks' `facts`, they exchange them."""
    engine, options = state.engine, state.options
    try:
        if facts is None:
            state.facts = facts = _exchange_facts(state)
            watching.watch_job(state)
        state.facts = facts
        if isinstance(engine, nccl.NcclEngine):  # the oldest GPU decides for all
            engine.capabilities = nccl.capabilities(engine.library.version, int(facts["gpu"].min()))
            engine.spans_machines = len(set(facts["host"].tolist())) > 1
        state.configure(check=options.check, deterministic=options.deterministic)
        job = f"{facts['job'][0]:x}"
        state.tracer = trace.tracer_from_environment(state, job)
    except BaseException:
        state.abort()
        raise
    hosts = facts["host"]
    neighbours = int(np.count_nonzero(hosts[: state.rank] == hosts[state.rank]))
    state.local_rank = neighbours if local_rank is None else local_rank
    return state


def _exchange_facts(state: CommState) -> NDArray:
    mine = own_facts(state.runtime, state.options)
    if state.size == 1:
        return mine[None]
    if not state.options.handshake:  # nobody can be asked, so each is taken to be far away
        assumed = np.repeat(mine, state.size)
        for field in ("host", "reach"):
            assumed[field] += np.arange(state.size) - state.rank
        return assumed
    facts: NDArray = gather_own(state, mine, Signature("init", internal=True))
    settings = [
        f"check={bool(f['check'])}, deterministic={bool(f['deterministic'])}" for f in facts
    ]
    if len(set(settings)) > 1:
        state.close()
        what = f"init on rank {state.rank}: the ranks were given different settings"
        raise MismatchError(describe_mismatch(settings, what=what))
    facts["job"] = facts["job"][0]
    return facts


def _lineage_after(parent: CommState, step: object) -> tuple[object, ...]:
    """`step` names the new communicator's ranks, and only those count how often it came up."""
    return (*parent.lineage, step, parent.children[step])


def _derive(
    parent: CommState, engine: Engine, ranks: list[int], step: object, name: str | None
) -> CommState:
    names = Names([parent.names.job_ranks[rank] for rank in ranks], name, derived=True)
    child = CommState(engine, parent.runtime, parent.options, names)
    child.lineage = _lineage_after(parent, step)
    parent.children[step] += 1
    child.family = parent.family
    parent.family[child] = None
    watching.watch_part(introduce(child, parent.facts[ranks]), parent)
    return child


def split(state: CommState, color: Any, key: Any, title: Any = None) -> CommState | None:
    state.ensure_ready("split")
    title = read_name(f"split on rank {state.rank}", "name", title)
    with blaming(state, "split"):
        refuse_in_group("it must ask the other ranks before it can return")
        for name, value in (("color", color), ("key", key)):
            if value is not None and not isinstance(value, numbers.Integral | np.bool_):
                raise TypeError(f"{name} is {value!r}; pass an integer or None")
            if value is not None and not (name == "key") * -(2**63) <= int(value) < 2**63:
                raise ValueError(f"{name} is {value}; pass a 64-bit integer, and no negative color")
        mine = [-1 if color is None else color, state.rank if key is None else key]
        colors, keys = gather_own(state, np.array(mine, np.int64), Signature("split")).T.tolist()
    ranks = [] if color is None else [r for r in range(state.size) if colors[r] == color]
    ranks.sort(key=lambda rank: keys[rank])
    made: list[Engine | None] = []
    # A color's first rank stands for it, since that fits any library's integer.
    state.alone("split", lambda: made.append(state.engine.split(min(ranks, default=None), ranks)))
    return None if made[0] is None else _derive(state, made[0], ranks, ("split", *ranks), title)


def shrink(state: CommState, exclude: Iterable[int]) -> CommState:
    state.ensure_open("shrink")
    if state.suspended and state.ready:
        state.ensure_ready("shrink")
    with blaming(state, "shrink"):
        refuse_in_group("it must wait for the other ranks")
        if not isinstance(exclude, Iterable):
            raise TypeError(f"exclude is {exclude!r}; pass a list of ranks")
        gone = sorted({rank_argument("an excluded rank", rank, state.size) for rank in exclude})
        if not gone or state.rank in gone:
            raise ValueError(f"exclude is {gone}; name at least one rank, and not this one")
    ranks = [rank for rank in range(state.size) if rank not in gone]
    step = ("shrink", *ranks)
    engine = _shrunk(state, ranks, gone, step)
    state.poll()
    if state.failure is not None:
        state.failure.acknowledge()
        state.failure.reported = True
    return _derive(state, engine, ranks, step, state.names.name)


def _shrunk(state: CommState, ranks: list[int], gone: list[int], step: object) -> Engine:
    engine, made = state.engine, []
    if engine.backend != "mpi":
        state.drain()
    if isinstance(engine, nccl.NcclEngine):
        state.await_halt()
        engine.await_halt()
        # All must choose alike, so the choice cannot depend on how this rank has fared.
        if len(set(state.facts["reach"][ranks].tolist())) == 1:
            meeting_id = host.derived_id(int(state.facts["job"][0]), _lineage_after(state, step))
            return rejoin(
                engine, ranks, meeting_id, runtime_of(Device("cpu")), state.options.config
            )

    def job() -> None:
        state.ensure_open("shrink")
        made.append(engine.shrink(gone, failed=state.failure is not None))

    if state.failure is not None and state.holder is not None and state.holder.launching:
        job()  # a launch is stuck inside the library, which the engine will explain
    else:
        _glue.exclusively(state, state.queue, job)
    return made[0]
