"""Where the ranks of a job meet before they have a communicator. No user data passes here."""

from __future__ import annotations

import collections
import hashlib
import importlib.util
import os
import threading
from typing import Any

from ..._errors import Error
from .. import mpi_world
from ..launchers import LOOPBACK, Job
from . import secret
from .endpoints import LocalEndpoint, SlurmEndpoint, TcpEndpoint
from .protocol import Participant, Rendezvous, SingleRank
from .sockets import SocketRendezvous

_PORTS_TO_TRY = 8  # when we pick the port, another program may hold it

# Each init of a job has a name of its own, so that an early rank's second cannot join a late
# rank's first. Counted per rank, because the threads of one process may be several ranks.
_inits: collections.Counter[tuple[str, int, int]] = collections.Counter()
_inits_lock = threading.Lock()


def open_rendezvous(job: Job, mpi_comm: Any, timeout: float) -> Rendezvous:
    """Pick the way to meet, from facts that are the same on every rank."""
    if job.size == 1:
        return SingleRank()
    if mpi_comm is not None:
        return _through_mpi(job, mpi_comm, timeout)
    if address := job.rendezvous or os.environ.get("PYNCCL_RENDEZVOUS"):
        endpoint = parse_address(address)
        if isinstance(endpoint, TcpEndpoint):
            return _over_tcp(job, timeout, endpoint)
        from .files import FileRendezvous

        return FileRendezvous(_make_participant(job, timeout), endpoint)
    if job.one_machine:
        return SocketRendezvous(_make_participant(job, timeout), LocalEndpoint(job))
    if job.speaks_mpi and importlib.util.find_spec("mpi4py"):
        return _through_mpi(job, mpi_world.world(job, timeout), timeout)
    if job.master is not None:
        host, port, is_first_task = job.master
        ports = range(port, min(port + _PORTS_TO_TRY, 65536))
        if is_first_task is not None:
            return _over_tcp(job, timeout, SlurmEndpoint(host, ports, is_first_task))
        # Agents on other machines know rank 0's by another name than localhost.
        everywhere = host in LOOPBACK and not job.speaks_mpi
        return _over_tcp(job, timeout, TcpEndpoint(host, ports, everywhere=everywhere))
    remedy = "set PYNCCL_RENDEZVOUS to tcp://HOST:PORT (rank 0's host) or file:///SHARED/FOLDER"
    if job.launcher is None:
        raise ValueError(
            f"init: rank={job.rank} and size={job.size} do not say where the other ranks are: "
            f"pass unique_id=, rendezvous= or mpi_comm= as well, or {remedy}"
        )
    raise Error(
        f"init: this is rank {job.rank} of {job.size} (launcher: {job.launcher}), and the others "
        f"may be on other machines, with no way to meet: "
        f"{'install mpi4py, or ' if job.speaks_mpi else ''}{remedy}"
    )


def parse_address(address: str, source: str = "PYNCCL_RENDEZVOUS") -> TcpEndpoint | str:
    """Read where to meet: a TCP endpoint, or the path of a folder."""
    scheme, _, rest = address.partition("://")
    if scheme == "file" and rest:
        return os.path.abspath(rest)
    host, _, port = rest.removesuffix("/").rpartition(":")
    if scheme == "tcp" and host.strip("[]") and port.isdecimal() and 0 < float(port) < 65536:
        return TcpEndpoint(host.strip("[]"), range(int(port), int(port) + 1))
    raise ValueError(
        f"{source}={address!r} must be tcp://HOST:PORT, with rank 0's host and a port "
        "from 1 to 65535, or file:///FOLDER, with a folder that all ranks can write to"
    )


def _make_participant(job: Job, timeout: float) -> Participant:
    if job.rendezvous is not None:  # the name alone decides, however often it has been used
        title = f"job={job.key!r}" if job.key else "rendezvous= and no job="
        return Participant(job.rank, job.size, timeout, f"{job.key}\nnamed", title)
    with _inits_lock:
        _inits[job.key, job.rank, job.size] += 1
        number = _inits[job.key, job.rank, job.size]
    title = "no job name"
    if job.key:  # which may admit a rank to the job, so only a digest is shown
        digest = hashlib.sha256(ascii(job.key).encode()).hexdigest()[:6]
        title = f"a job name from {job.launcher or 'PYNCCL_JOB'} (digest {digest})"
    return Participant(
        job.rank, job.size, timeout, f"{job.key}\n{number}", f"{title}, in init {number}"
    )


def _over_tcp(job: Job, timeout: float, endpoint: TcpEndpoint) -> Rendezvous:
    try:
        known = secret.load()
    except Error as error:
        raise Error(f"init: {error}") from None
    participant = _make_participant(job, timeout)
    participant.secret = known
    return SocketRendezvous(participant, endpoint)


def _through_mpi(job: Job, mpi_comm: Any, timeout: float) -> Rendezvous:
    from .mpi import MpiRendezvous

    return MpiRendezvous(Participant(job.rank, job.size, timeout), mpi_comm)
