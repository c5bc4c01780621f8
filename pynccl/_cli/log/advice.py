"""What is worth a reader's attention: well-known warnings, and what several lines show together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from .job import Job
from .known import TOPICS
from .wording import plural, spell_ranks

HOW_TO_LOG = (
    "Run the job with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,TUNING set on every "
    "rank. NCCL writes to standard output, or with NCCL_DEBUG_FILE=nccl.%h.%p.log to a file for "
    "each process."
)
_SLOW_BOOTSTRAP = 10.0  # seconds
_LOCAL_INTERFACES = ("docker", "virbr", "veth", "br-")

Report = dict[str, Any]


def findings(job: Job, report: Report) -> list[Report]:
    """The findings for a report that is complete but for them."""
    found = [*_known_messages(job)]
    for check in (_unfinished, _sockets, _same_host, _gpu_direct, _differences, _start):
        found += check(job, report)
    return found


def _finding(name: str, title: str, advice: str, evidence: Iterable[str] = ()) -> Report:
    return {"id": name, "title": title, "evidence": list(evidence), "advice": advice}


def _known_messages(job: Job) -> Iterator[Report]:
    for name, seen in job.topics.items():
        topic = TOPICS[name]
        if topic.advice and not (name == "shm-failed" and "shm-full" in job.topics):
            where = f"{plural(seen.count, 'line')}, first at {seen.file}:{seen.line}"
            yield _finding(name, topic.title, topic.advice, [where])


def _unfinished(job: Job, report: Report) -> Iterator[Report]:
    evidence = []
    for each in report["communicators"]:
        if each["ranks_unfinished"]:
            line = f"communicator {each['number']}: {spell_ranks(each['ranks_unfinished'])} began"
            if (absent := each["size"] - len(each["ranks_seen"])) > 0:
                gaps = _gaps(each["ranks_seen"], each["size"])
                line += f"; no line names rank{'s' * (absent > 1)} {gaps}"
            evidence.append(line)
    if evidence:
        yield _finding(
            "init-unfinished",
            "The log does not show every init finishing",
            "Init waits for all ranks. If this is the whole log, look at the ranks that never "
            "appear or that warned: they did not start, failed, or could not reach rank 0.",
            evidence,
        )


def _gaps(seen: list[int], size: int) -> str:
    edges = zip([-1, *seen], [*seen, size], strict=True)
    gaps = [(low + 1, high - 1) for low, high in edges if high - low > 1]
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in gaps)


def _sockets(job: Job, report: Report) -> Iterator[Report]:
    used = "NET/Socket" in job.transports
    one_node = report["nodes"] == {"count": 1, "exact": True}
    if not used and (one_node or "Socket" not in report["network"]["networks"]):
        return
    settings = report["settings"]
    asked = [
        f"{name}={value} was set"
        for name in ("NCCL_IB_DISABLE", "NCCL_NET")
        for value in settings.get(name, ())
        if value.lower() in ("1", "socket")
    ]
    lacking = [name for name in ("plugin-failed", "no-verbs", "no-adapter") if name in job.topics]
    reasons = [TOPICS[name].title[0].lower() + TOPICS[name].title[1:] for name in lacking]
    verb = "fell back to" if reasons and not asked else "chose"
    advice = (
        "Sockets are far slower than InfiniBand, RoCE or EFA. If the machines have one of those, "
        "check that the job sees its devices (ibv_devinfo, fi_info) and libraries, and that "
        "NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET do not rule it out. If not, point "
        "NCCL_SOCKET_IFNAME at the fastest interface."
    )
    if not used:
        advice = f"No connection in this log uses them, and within one node none should. {advice}"
    yield _finding("sockets", f"NCCL {verb} TCP sockets as its network", advice, asked + reasons)


def _same_host(job: Job, report: Report) -> Iterator[Report]:
    # With several communicators, two lines with the same numbers need not be about the same ranks.
    communicators = [each for each in report["communicators"] if each["size"]]
    if len(communicators) > 1 or any(each["several"] for each in communicators):
        return
    evidence = [
        f"{ends['send']} logged both ends of {source}->{target} over {name}"
        for name, transport in job.transports.items()
        for (source, target), ends in transport.pairs.items()
        if ends.get("send") and ends["send"] == ends.get("receive")
    ]
    if evidence:
        yield _finding(
            "network-within-host",
            "Ranks with the same host name are connected through the network",
            "They would normally use P2P or shared memory. Check NCCL_P2P_DISABLE, "
            "NCCL_SHM_DISABLE and NCCL_HOSTID, and whether the ranks run in separate containers.",
            evidence[:3],
        )


def _gpu_direct(job: Job, report: Report) -> Iterator[Report]:
    staged = [
        f"none of {plural(transport.lines, 'line')} for {name} says GDRDMA"
        for name, transport in job.transports.items()
        if name.startswith("NET/") and name != "NET/Socket" and not transport.gpu_direct
    ]
    if staged:
        yield _finding(
            "no-gpu-direct",
            "The network connections seen do not use GPUDirect RDMA",
            "Their data passes through host memory. GPUDirect needs the nvidia-peermem module or "
            "DMA-BUF, and an adapter near the GPU: see `nvidia-smi topo -m` and "
            "NCCL_NET_GDR_LEVEL.",
            staged,
        )


def _differences(job: Job, report: Report) -> Iterator[Report]:
    versions, networks = report["versions"]["nccl"], report["network"]["networks"]
    if len(versions) > 1 and "version-mismatch" not in job.topics:
        yield _finding(
            "several-versions",
            f"The log has several versions of NCCL: {', '.join(versions)}",
            "If it is of one job, that is a fault: all ranks must run the same version.",
        )
    if len(networks) > 1:
        yield _finding(
            "several-networks",
            f"The log has several networks: {', '.join(networks)}",
            "All ranks of a communicator must choose the same. Look for a node whose adapter is "
            "down or hidden.",
        )


def _start(job: Job, report: Report) -> Iterator[Report]:
    firsts = [names.split()[0] for names in report["network"]["bootstrap_interfaces"]]
    local = [name for name in firsts if name == "lo" or name.startswith(_LOCAL_INTERFACES)]
    if local and report["nodes"]["count"] > 1:
        yield _finding(
            "local-interface",
            f"Ranks meet on {', '.join(local)}, which other nodes usually cannot reach",
            "Set NCCL_SOCKET_IFNAME to an interface that all nodes share.",
        )
    init = job.slowest_init
    if init and (seconds := init.phases.get("bootstrap", 0)) >= _SLOW_BOOTSTRAP:
        yield _finding(
            "slow-bootstrap",
            f"Rank {init.rank} spent {seconds:g} s of its init in bootstrap",
            "That is where ranks wait for each other. Usually one of them started late.",
        )
