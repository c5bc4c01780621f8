"""The report as plain data: `--json` prints it as it is, and `text` words it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from ... import nccl
from .advice import HOW_TO_LOG, Report, findings
from .communicators import Communicator
from .job import Job
from .limits import CAPS
from .reader import Source
from .topology import Ring, Tree
from .trouble import MAX_HOSTS_NAMED, Event, Sighting
from .wording import plural

_ERRORS = ("UnhandledCudaError", "SystemError", "InternalError", "InvalidArgument", "InvalidUsage")
_RESULTS = {getattr(nccl, f"nccl{n}"): f"nccl{n}" for n in (*_ERRORS, "RemoteError", "Timeout")}
# The topics of `facts.Detail`, with their labels
NETWORK = {
    "networks": "Network chosen",
    "ofi_providers": "OFI provider",
    "ofi_protocols": "OFI protocol",
    "bootstrap_interfaces": "Bootstrap interface",
    "socket_interfaces": "Socket interfaces found",
    "ib_devices": "RDMA adapters found",
    "gpu_direct_checks": "GPUDirect RDMA checks",
    "nvls": "NVLink SHARP (NVLS)",
}
VERSIONS = {
    "built_for_cuda": "NCCL built for CUDA",
    "cuda_driver": "Driver for CUDA",
    "rocm": "ROCm",
    "ofi_plugin": "OFI plugin (aws-ofi-nccl)",
    "libfabric": "libfabric",
}


def build_report(job: Job, sources: list[Source]) -> Report:
    job.finish()
    aliases = _host_aliases(job.processes)
    processes = {(aliases.get(host, host), pid) for host, pid in job.processes}
    hosts = sorted({host for host, _ in processes})
    ordered = sorted(job.directory.communicators.values(), key=lambda each: -(each.size or 0))
    numbers = {each: number for number, each in enumerate(ordered, 1)}
    communicators = [_communicator(each, numbers, aliases) for each in ordered]
    ranks, nodes = _extent(job, communicators, len(hosts), len(processes))
    details = _grouped(job.details)
    versions = {topic: details.get(topic, []) for topic in ("nccl", "rccl", *VERSIONS)}
    if not versions["nccl"] and not versions["rccl"]:
        versions["nccl"] = details.get("quoted_nccl", [])
    warnings = sorted(job.trouble.warnings.values(), key=lambda each: each.order)
    choices = sorted(job.choices.items(), key=lambda item: (item[0][0] or "", item[1].least))
    report = {
        "summary": _summary(ranks, nodes, versions),
        "ranks": ranks,
        "nodes": nodes,
        "versions": versions,
        "hosts_seen": hosts,
        "processes_seen": len(processes),
        "messages": dict(job.origins),
        "files": [
            {"name": source.name, "messages": source.messages, "problems": source.problems}
            for source in sources
        ],
        "communicators": communicators,
        "slowest_init": job.slowest_init._asdict() if job.slowest_init else None,
        "network": {topic: details.get(topic, []) for topic in NETWORK},
        "transports": [
            {"name": name, **vars(t), "devices": sorted(t.devices), "pairs": sorted(t.pairs)}
            for name, t in sorted(job.transports.items())
        ],
        "algorithms": [
            {"collective": name, "algorithm": algorithm, "protocol": protocol, **span.of("bytes")}
            for (name, algorithm, protocol), span in choices
        ],
        "calls": [{"name": name, **span.of("count")} for name, span in sorted(job.calls.items())],
        "settings": _grouped(job.settings),
        "warnings": [_warning(each, aliases) for each in warnings],
        "timeouts": job.watchdog.report(),
        "error_traces": [
            {"code": n, "name": _RESULTS.get(n), "lines": s.count, "first_place": s.record.place}
            for n, s in job.failures.items()
        ],
        "notes": _notes(job),
    }
    found = findings(job, report)
    cause = job.trouble.cause
    return {"cause": cause and _cause(cause, found[0], aliases), **report, "findings": found}


def _cause(event: Event, finding: Report, aliases: dict[str, str]) -> Report:
    record, thread = event.record, event.record.thread
    # Without PyTorch's prefix, the rank in the process group is the best that the line gives.
    member = re.match(r"\[(?:[^\]]*Rank |TC\]\[rank=)([0-9]{1,9})\]", record.text)
    printer = int(member[1]) if member and record.rank is None else record.rank
    return {
        "finding": finding["id"],
        "title": finding["title"],
        **_message(event),
        "host": aliases.get(thread.host, thread.host) if thread else None,
        "rank": finding["ranks"][0] if len(finding["ranks"]) == 1 else printer,
        "printed_by": printer,
    }


def _message(seen: Event | Sighting) -> Report:
    return {
        "message": seen.record.text,
        "origin": seen.record.origin,
        "place": None if seen.record.place in ("", "traceback") else seen.record.place,
        "file": seen.position.source.name,
        "line": seen.position.line,
    }


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, value in sorted(pairs):
        groups[name].append(value)
    return dict(groups)


def _host_aliases(processes: dict[tuple[str, int], int]) -> dict[str, str]:
    """Map damaged host names to the real ones, lest they count as nodes.

    A line cut at its start loses letters, and one that follows unfinished output gains some. Either
    way one name ends in the other, is much the rarer, and has the same pid or only a single line.
    """
    lines: dict[str, int] = defaultdict(int)
    for (host, _), count in processes.items():
        lines[host] += count
    aliases = {}
    for host, pid in processes:
        for start in range(1, len(host)):
            if (host[start:], pid) in processes or (lines[host] == 1 and host[start:] in lines):
                rare, common = sorted((host, host[start:]), key=lines.__getitem__)
                if 3 * lines[rare] <= lines[common]:
                    aliases[rare] = common
    return aliases


def _extent(
    job: Job, communicators: list[Report], hosts: int, processes: int
) -> tuple[Report, Report]:
    """The job's ranks and nodes: those of its largest communicator, unless more were seen."""
    size = job.largest_size
    stated = [each["nodes"] for each in communicators if each["size"] == size and each["nodes"]]
    nodes = max(stated, default=0)
    widest = max((each["nodes"] or 0 for each in communicators), default=0)
    covers_all = size > job.highest_rank and size >= processes and (not nodes or nodes >= hosts)
    ranks = max(size, job.highest_rank + 1)
    return (
        {"count": ranks, "exact": size > 0 and covers_all},
        {"count": max(widest, hosts), "exact": nodes > 0 and nodes >= widest and covers_all},
    )


def _summary(ranks: Report, nodes: Report, versions: dict[str, list[str]]) -> str:
    def spell(number: Report, noun: str) -> str:
        return f"{'' if number['exact'] else 'at least '}{plural(number['count'], noun)}"

    text = spell(ranks, "rank") if ranks["count"] else "an unknown number of ranks"
    if nodes["count"]:
        text += f" on {spell(nodes, 'node')}"
    names = (name for name in ("nccl", "rccl") if versions[name])
    libraries = [f"{name.upper()} {' and '.join(versions[name])}" for name in names]
    text += f", {', '.join(libraries) or 'NCCL version not shown'}"
    return text[0].upper() + text[1:]


def _communicator(
    communicator: Communicator, numbers: dict[Communicator, int], aliases: dict[str, str]
) -> Report:
    size, members = communicator.size, sorted(communicator.members.items())
    several = any(member.repeated for _, member in members)
    hosts = defaultdict(list)
    for rank, member in members:
        if member.host and not several:
            hosts[aliases.get(member.host, member.host)].append(rank)
    nodes = None
    if len(communicator.nodes) == 1:
        (nodes,) = communicator.nodes
    elif not communicator.nodes and sum(map(len, hosts.values())) == size:
        nodes = len(hosts)
    properties = _grouped(communicator.properties)
    return {
        "number": numbers[communicator],
        "size": size,
        "nodes": nodes,
        "id": communicator.id,
        "parent": numbers[communicator.parent] if communicator.parent else None,
        "split": communicator.split,
        "identified": communicator.identified,
        "several": several,
        "ranks_seen": [rank for rank, _ in members],
        "ranks_unfinished": [rank for rank, m in members if m.started and not m.completed],
        "ranks_aborted": [rank for rank, member in members if member.aborted],
        "hosts": dict(hosts),
        "channels": properties.get("channels", []),
        "ring_search": properties.get("ring_search", []),
        "rings": _by_channels({n: _ring(each, size) for n, each in communicator.rings.items()}),
        "trees": _by_channels({n: _tree(each, size) for n, each in communicator.trees.items()}),
        "model": [
            {"collective": name, "choice": choice, "latency_us": cost[0], "gb_per_s": cost[1]}
            for (name, choice), cost in communicator.model.items()
        ],
    }


def _ring(ring: Ring, size: int | None) -> Report:
    pieces, complete = ring.pieces(size)
    return {"pieces": pieces, "complete": complete, "disputed": ring.disputed}


def _tree(tree: Tree, size: int | None) -> Report:
    links = sorted(tree.parents.items()) if (sound := tree.is_sound()) else []
    return {"parents": links, "complete": len(links) == size, "disputed": not sound}


def _by_channels(shapes: dict[int, Report]) -> list[Report]:
    """List each distinct shape once, with the channels that have it."""
    distinct: dict[str, Report] = {}
    for channel, shape in sorted(shapes.items()):
        distinct.setdefault(repr(shape), {"channels": [], **shape})["channels"].append(channel)
    return list(distinct.values())


def _warning(seen: Sighting, aliases: dict[str, str]) -> Report:
    hosts = sorted({aliases.get(host, host) for host in seen.hosts})
    return {
        "level": "HINT" if seen.record.level == "INFO" else seen.record.level,
        **_message(seen),
        "lines": seen.count,
        "outcome": seen.outcome.name.lower(),
        "hosts": hosts[:MAX_HOSTS_NAMED],
        "more_hosts": len(seen.hosts) > MAX_HOSTS_NAMED,
    }


def _notes(job: Job) -> list[str]:
    notes = []
    if "INFO" not in job.levels and set(job.origins) != {"pynccl"}:  # which may run without NCCL
        notes.append(f"The log has no INFO lines of NCCL's. {HOW_TO_LOG}")
    if job.folded:
        notes.append("Ray has folded similar lines into one. RAY_DEDUP_LOGS=0 keeps them all.")
    if job.garbled:
        notes.append(
            f"{plural(job.garbled, 'message')} ran into the next, and may be left out. "
            "NCCL_DEBUG_FILE=nccl.%h.%p.log gives each process its own file."
        )
    notes += [
        f"The log has more {what} than the {CAPS[what]} that are kept; the rest are left out."
        for what in sorted(job.limits.reached)
    ]
    return notes
