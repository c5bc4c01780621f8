"""What is worth a reader's attention: well-known warnings, and what several lines show together."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from . import watchdog
from .job import Job
from .known import Role
from .trouble import Event, Outcome
from .wording import plural, spell_gaps, spell_ranks

HOW_TO_LOG = (
    "Run the job with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,TUNING set on every "
    "rank. NCCL writes to standard output, or with NCCL_DEBUG_FILE=nccl.%h.%p.log to a file for "
    "each process."
)
_SLOW_BOOTSTRAP = 10.0  # seconds
_SLOW_PROVIDERS = ("tcp", "sockets", "udp")
# The first of each pair is only another line about the second.
_COVERED_BY = {"shm-failed": "shm-full", "no-provider": "plugin-failed"}
_LOCAL_INTERFACES = ("docker", "virbr", "veth", "br-")

Report = dict[str, Any]


def findings(job: Job, report: Report) -> list[Report]:
    """The findings for a report that is complete but for them."""
    found = [*_known_messages(job, report)]
    checks = (_unfinished, _sockets, _provider, _same_host, _gpu_direct, _differences, _start)
    for check in checks:
        found += check(job, report)
    return found


def _finding(
    name: str, title: str, advice: str, evidence: Iterable[str] = (), outcome: str = "unknown"
) -> Report:
    return {
        "id": name,
        "title": title,
        "evidence": list(evidence),
        "advice": advice,
        "outcome": outcome,
    }


def _known_messages(job: Job, report: Report) -> Iterator[Report]:
    """The first fatal cause, if there is one, and then the other topics, fatal ones first."""
    cause, best = job.trouble.cause, job.trouble.best
    if cause:
        yield _explained(cause, job, report)
    for name, event in sorted(best.items(), key=lambda item: (-item[1].outcome, item[1].order)):
        told = cause and cause.topic and cause.topic.name == name
        covered = _COVERED_BY.get(name) in best
        if event.topic and event.topic.advice and event.role < Role.ECHO and not (told or covered):
            yield _explained(event, job, report)


def _explained(event: Event, job: Job, report: Report) -> Report:
    topic, outcome = event.topic, event.outcome.name.lower()
    if topic is None or not topic.advice:
        advice = (
            "There is no advice for this message. Search for it in the issues of NCCL or of its "
            "network plugin, and read the lines before it."
        )
        return _finding(
            "unexplained", "An NCCL call failed after this warning", advice, (), outcome
        )
    seen = job.trouble.topics[topic.name]
    evidence = [f"{plural(seen.count, 'line')}, first at {seen.position}", *event.details]
    opening = {Outcome.FATAL: topic.if_fatal, Outcome.SURVIVED: topic.if_survived}
    title, advice = topic.title, f"{opening.get(event.outcome, '')} {topic.advice}".strip()
    if topic.name == "watchdog-timeout":
        evidence += watchdog.evidence(report["timeouts"], report["ranks"]["count"])
        title, advice = watchdog.verdict(report["timeouts"]) or (title, advice)
    return _finding(topic.name, title, advice, evidence, outcome)


def _reasons(job: Job, *names: str) -> list[str]:
    """The titles of those topics that were seen, to be given as evidence for another finding."""
    events = (job.trouble.best[name] for name in names if name in job.trouble.best)
    titles = (event.topic.title for event in events if event.topic)
    return [title[0].lower() + title[1:] for title in titles]


def _unfinished(job: Job, report: Report) -> Iterator[Report]:
    evidence = []
    for each in report["communicators"]:
        if each["ranks_unfinished"]:
            line = f"communicator {each['number']}: {spell_ranks(each['ranks_unfinished'])} began"
            if absent := spell_gaps(each["ranks_seen"], each["size"]):
                line += f"; no line names {absent}"
            evidence.append(line)
    if evidence:
        yield _finding(
            "init-unfinished",
            "The log does not show every init finishing",
            "Init waits for all ranks. If this is the whole log, look at the ranks that never "
            "appear or that warned: they did not start, failed, or could not reach rank 0.",
            evidence,
        )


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
    reasons = _reasons(job, "plugin-failed", "no-verbs", "adapter-unusable", "no-adapter")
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


def _provider(job: Job, report: Report) -> Iterator[Report]:
    slow = [name for name in report["network"]["ofi_providers"] if name.startswith(_SLOW_PROVIDERS)]
    if slow and report["nodes"] != {"count": 1, "exact": True}:
        yield _finding(
            "slow-provider",
            f"The OFI plugin chose libfabric's {slow[0]} provider, which has no RDMA",
            "If the machines have EFA or Slingshot, check that `fi_info` lists it inside the job, "
            "and check FI_PROVIDER.",
        )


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
            "Their data passes through CPU memory. GPUDirect needs the nvidia-peermem module or "
            "DMA-BUF, and an adapter near the GPU: see `nvidia-smi topo -m` and "
            "NCCL_NET_GDR_LEVEL.",
            staged + _reasons(job, "ofi-no-gpu-direct"),
        )


def _differences(job: Job, report: Report) -> Iterator[Report]:
    versions = report["versions"]["nccl"] or report["versions"]["rccl"]
    networks = report["network"]["networks"]
    if len(versions) > 1 and "version-mismatch" not in job.trouble.topics:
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
