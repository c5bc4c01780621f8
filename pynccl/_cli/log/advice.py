"""What is worth a reader's attention: well-known warnings, and what several lines show together."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable, Iterator
from typing import Any

from . import watchdog
from .job import Job
from .known import CONCLUSIONS, Role
from .trouble import Event
from .wording import plural, spell_gaps, spell_ranks

HOW_TO_LOG = (
    "Run the job with NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,ENV,GRAPH,TUNING set on every "
    "rank. NCCL writes to standard output, or with NCCL_DEBUG_FILE=nccl.%h.%p.log to a file for "
    "each process."
)
_SLOW_BOOTSTRAP = 10.0  # seconds
_SLOW_PROVIDERS = ("tcp", "sockets", "udp")
_CUDA_FAILURES = ("cuda-failure", "cumem-failed", "driver-too-old", "no-kernel-image", "nccl-error")
_GIDS = re.compile(r"local ?G[iI][dD] (\S*:\S*?),? remote ?G[iI][dD]s? ?([\w.:]+)")
_LOCAL_INTERFACES = ("docker", "virbr", "veth", "br-")

Report = dict[str, Any]


def findings(job: Job, report: Report) -> list[Report]:
    """The first fatal cause, the other known messages (fatal ones first), and then conclusions."""
    cause, best = job.trouble.cause, job.trouble.best
    events = [cause] if cause else []
    for name, event in sorted(best.items(), key=lambda item: (-item[1].outcome, item[1].order)):
        words = event.topic.words if event.topic else {}
        told = (cause and cause.topic and cause.topic.name == name) or words["covered_by"] in best
        if words["advice"] and event.role < Role.ECHO and not told:
            events.append(event)
    found = [_explained(e, job, report) | {"outcome": e.outcome.name.lower()} for e in events]
    return [*found, *_network(job, report), *_start(job, report)]


def _finding(name: str, title: str, advice: str, evidence: Iterable[str]) -> Report:
    words = {"id": name, "title": title[0].upper() + title[1:], "evidence": list(evidence)}
    return {**words, "advice": advice, "outcome": "unknown", "ranks": []}


def _concluded(name: str, *values: object, evidence: Iterable[str] = ()) -> Report:
    topic = CONCLUSIONS[name]
    return _finding(name, topic.title.format(*values), topic.words["advice"], evidence)


def _explained(event: Event, job: Job, report: Report) -> Report:
    topic, record = event.topic, event.record
    if topic is None or not topic.words["advice"]:
        return _concluded("unexplained")
    seen, title, words = job.trouble.topics[topic.name], topic.title, topic.words
    evidence = [f"{plural(seen.count, 'line')}, first at {seen.position}", *event.details]
    evidence += [*record.evidence, *_gids(record.text)]
    advice = f"{words[f'if_{event.outcome.name.lower()}']} {words['advice']}".strip()
    fields = dict(record.fields)
    for match in topic.fields.finditer(record.text) if words["fields"] else ():
        fields = match.groupdict("") | fields
        evidence += [words["evidence"].format_map(match.groupdict(""))] * bool(words["evidence"])
    ranks = sorted({int(rank) for rank in re.findall("[0-9]{1,9}", fields.get("ranks", ""))})
    if words["full_title"] and (who := fields.get("who") or (ranks and spell_ranks(ranks))):
        title = words["full_title"].format_map({**fields, "who": who})
    better = None
    if topic.name == "watchdog-timeout":
        evidence += watchdog.evidence(report["timeouts"], report["ranks"]["count"])
        better = (verdict := watchdog.verdict(report["timeouts"])) and _concluded(*verdict)
    elif topic.name in _CUDA_FAILURES and (old := _old_driver(report)):
        # Within one major version, a newer build usually runs.
        if topic.name == "driver-too-old" or old[0][:2] != old[1][:2]:
            better = _concluded("driver-too-old", *old)
        else:
            evidence.append("the driver is for CUDA {}, older than NCCL's {}".format(*old))
    if better:
        title, advice = better["title"], better["advice"]
    return _finding(topic.name, title, advice, evidence) | {"ranks": ranks}


def _old_driver(report: Report) -> tuple[str, str] | None:
    """The CUDA versions of the driver and of NCCL's build, if the driver's is the older."""
    driver = min(report["versions"]["cuda_driver"], key=float, default="99")
    built = max(report["versions"]["built_for_cuda"], key=float, default="0")
    return (driver, built) if float(driver) < float(built) else None


def _gids(text: str) -> list[str]:
    """What the RoCE addresses of the two ends of a failed connection show."""
    try:
        both = [ipaddress.IPv6Address(gid) for gid in _GIDS.findall(text)[0]]
    except (IndexError, ValueError):  # the message has none, or they were edited out
        return []
    one, other = (gid.ipv4_mapped or gid for gid in both)
    wrong_index = "; choose another with NCCL_IB_GID_INDEX (see show_gids)"
    if one.is_unspecified or other.is_unspecified:
        verdict = "include an empty one" + wrong_index
    elif one.version != other.version:
        verdict = "mix IPv4 and IPv6" + wrong_index
    elif one.is_link_local or other.is_link_local:
        verdict = "include a link-local one, which no router forwards" + wrong_index
    elif (int(one) ^ int(other)) >> (bits := 8 if one.version == 4 else 64):
        verdict = (
            f"are in different /{one.max_prefixlen - bits} subnets, so probably on different "
            "rails; unless those are routed, set NCCL_CROSS_NIC=0 or NCCL_IB_HCA"
        )
    else:
        verdict = "look to be in one subnet, so routing is an unlikely cause"
    return [f"the GIDs {one} and {other} {verdict}"]


def _reasons(job: Job, *names: str) -> list[str]:
    """The titles of those topics that were seen, to be given as evidence for another finding."""
    topics = (job.trouble.best[name].topic for name in names if name in job.trouble.best)
    return [topic.title[0].lower() + topic.title[1:] for topic in topics if topic]


def _network(job: Job, report: Report) -> Iterator[Report]:
    used, networks = "NET/Socket" in job.transports, report["network"]["networks"]
    one_node = report["nodes"] == {"count": 1, "exact": True}
    if used or (not one_node and "Socket" in networks):
        asked = [
            f"{name}={value} was set"
            for name in ("NCCL_IB_DISABLE", "NCCL_NET")
            for value in report["settings"].get(name, ())
            if value.lower() in ("1", "socket")
        ]
        reasons = _reasons(job, "plugin-failed", "no-verbs", "adapter-unusable", "no-adapter")
        verb = "fell back to" if reasons and not asked else "chose"
        found = _concluded("sockets", verb, evidence=asked + reasons)
        unused = "No connection in this log uses them, and within one node none should. "
        yield found | {"advice": unused * (not used) + found["advice"]}
    slow = [name for name in report["network"]["ofi_providers"] if name.startswith(_SLOW_PROVIDERS)]
    if slow and not one_node:
        yield _concluded("slow-provider", slow[0])
    both_ends = [
        f"{ends['send']} logged both ends of {source}->{target} over {name}"
        for name, transport in job.transports.items()
        for (source, target), ends in transport.pairs.items()
        if ends.get("send") and ends["send"] == ends.get("receive")
    ]
    if both_ends and not has_several_communicators(report):
        yield _concluded("network-within-host", evidence=both_ends[:3])
    if staged := [
        f"none of {plural(transport.lines, 'line')} for {name} says GDRDMA"
        for name, transport in job.transports.items()
        if name.startswith("NET/") and name != "NET/Socket" and not transport.gpu_direct_lines
    ]:
        yield _concluded("no-gpu-direct", evidence=staged + _reasons(job, "ofi-no-gpu-direct"))
    if len(networks) > 1:
        yield _concluded("several-networks", ", ".join(networks))


def has_several_communicators(report: Report) -> bool:
    """If so, two lines with the same numbers need not be about the same ranks."""
    return sum(1 + each["several"] for each in report["communicators"] if each["size"]) > 1


def _start(job: Job, report: Report) -> Iterator[Report]:
    unfinished = []
    for each in report["communicators"]:
        if each["ranks_unfinished"]:
            line = f"communicator {each['number']}: {spell_ranks(each['ranks_unfinished'])} began"
            absent = spell_gaps(each["ranks_seen"], each["size"])
            unfinished.append(f"{line}; no line names {absent}" if absent else line)
    if unfinished:
        yield _concluded("init-unfinished", evidence=unfinished)
    versions = report["versions"]["nccl"] or report["versions"]["rccl"]
    if len(versions) > 1 and "version-mismatch" not in job.trouble.topics:
        yield _concluded("several-versions", ", ".join(versions))
    old = _old_driver(report)
    if old and old[0][:2] != old[1][:2] and job.trouble.best.keys().isdisjoint(_CUDA_FAILURES):
        yield _concluded("driver-too-old", *old)
    firsts = [names.split()[0] for names in report["network"]["bootstrap_interfaces"]]
    local = [name for name in firsts if name == "lo" or name.startswith(_LOCAL_INTERFACES)]
    if local and report["nodes"]["count"] > 1:
        yield _concluded("local-interface", ", ".join(local))
    init = job.slowest_init
    if init and (seconds := init.phases.get("bootstrap", 0)) >= _SLOW_BOOTSTRAP:
        yield _concluded("slow-bootstrap", init.rank, seconds)
