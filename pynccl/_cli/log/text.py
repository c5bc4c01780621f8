"""The report in words, for a terminal."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeVar

from .advice import Report, has_several_communicators
from .report import NETWORK, VERSIONS
from .wording import plural, printable, spell_bytes, spell_numbers, spell_ranks

T = TypeVar("T")

_WIDTH = 100
_TRANSPORTS = {  # the first that a name starts with
    "P2P/MNNVL": "NVLink between nodes",
    "P2P/indirect": "NVLink, through a third GPU",
    "P2P": "GPU to GPU, over NVLink or PCIe",
    "SHM": "through CPU memory",
    "NET/Socket": "TCP",
    "NET/IB": "InfiniBand or RoCE",
    "NET": "a network plugin",
    "COLLNET": "reduction in the network's switches",
}
_OUTCOMES = {"fatal": " (fatal)", "survived": " (not fatal)", "stuck": "", "unknown": ""}
_SHAPE = ("size", "nodes", "rings", "trees", "channels", "ranks_unfinished", "ranks_aborted")
_DISPUTED = "the lines disagree; they are damaged, or of different communicators"


def render(report: Report, *, everything: bool) -> str:
    """The whole text. Unless `everything` is asked for, long lists are shortened."""
    page = _Page(everything)
    findings = report["findings"]
    if report["cause"]:
        _cause(page, report["cause"], findings[0])
        findings = findings[1:]
    _opening(page, report, len(findings))
    _communicators(page, report["communicators"])
    if "NCCL" in report["messages"]:
        _transports(page, report)
        _algorithms(page, report)
    _settings(page, report["settings"])
    _warnings(page, report)
    _findings(page, findings)
    if notes := report["notes"] + ["Lists were shortened; --all shows more."] * page.shortened:
        page.heading("Notes")
    for note in notes:
        page.add(note)
    return "\n".join(page.lines)


class _Page:
    """Lines of output. All text comes in through `add`, which makes it safe to print."""

    def __init__(self, everything: bool) -> None:
        self.everything = everything
        self.lines: list[str] = []
        self.shortened = False

    def heading(self, title: str) -> None:
        self.lines.append("")
        self.add(title, depth=0)

    def add(self, text: str, *, depth: int = 1, hang: int = 2) -> None:
        indent = "  " * depth
        wrapper = textwrap.TextWrapper(_WIDTH, indent, indent + " " * hang)
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        lines = wrapper.wrap(printable(text))
        if len(lines) > 6 and not self.everything:
            lines, self.shortened = [*lines[:5], f"{indent}{' ' * hang}(and more)"], True
        self.lines += lines

    def some(self, items: list[T], most: int, noun: str, *, depth: int = 1) -> Iterator[T]:
        """The first items, and after them a line that counts the rest."""
        shown = items if self.everything or len(items) <= most + 1 else items[:most]
        yield from shown
        if len(shown) < len(items):
            self.shortened = True
            self.add(f"and {plural(len(items) - len(shown), 'more ' + noun)}", depth=depth)

    def join(self, words: Iterable[str], most: int) -> str:
        items = list(words)
        if self.everything or len(items) <= most + 1:
            return ", ".join(items)
        self.shortened = True
        return f"{', '.join(items[:most])} and {len(items) - most} more"


def _cause(page: _Page, cause: Report, finding: Report) -> None:
    label = "Likely cause of the hang" if finding["outcome"] == "stuck" else "First fatal error"
    page.add(f"{label}: {cause['title']}", depth=0)
    page.add(cause["message"] or "(cut off)")
    where = _where(cause)
    if cause["host"]:
        where += f", on {cause['host']}"
    if cause["rank"] != cause["printed_by"]:
        where += f", about rank {cause['rank']}"
    elif cause["rank"] is not None:
        where += f", on rank {cause['rank']}"
    page.add(f"at {where}", depth=3)
    for evidence in page.some(finding["evidence"][1:], 8, "case"):  # the first only counts lines
        page.add(f"- {evidence}")
    page.add(finding["advice"], hang=0)
    page.lines.append("")


def _where(message: Report) -> str:
    where = f"{message['file']}:{message['line']}"
    return where if message["origin"] == "NCCL" else f"{where}, from {message['origin']}"


def _opening(page: _Page, report: Report, findings: int) -> None:
    page.add(report["summary"], depth=0)
    counts = dict(report["messages"])
    seen = plural(counts.pop("NCCL", 0), "NCCL line")
    if hosts := report["hosts_seen"]:
        seen += f" from {plural(report['processes_seen'], 'process')} on {page.join(hosts, 6)}"
    others = (f"{plural(count, 'line')} from {origin}" for origin, count in counts.items())
    page.add(f"Seen: {'; '.join([seen, *others])}")
    for key, label in VERSIONS.items():
        if values := report["versions"][key]:
            page.add(f"{label} {', '.join(values)}")
    if init := report["slowest_init"]:
        text = f"Slowest init: {init['seconds']:g} s on rank {init['rank']}"
        if phases := init["phases"]:
            longest = max(phases, key=phases.get)
            text += f" ({longest} {phases[longest]:g} s)"
        page.add(text)
    if findings:
        noun = "more finding" if report["cause"] else "finding"
        page.add(f"{plural(findings, noun)}, at the end")


def _communicators(page: _Page, communicators: list[Report]) -> None:
    alike = defaultdict(list)
    for index, each in enumerate(communicators):
        alike[index if page.everything else repr([each[key] for key in _SHAPE])].append(each)
    for first, *others in page.some(list(alike.values()), 5, "communicator shape", depth=0):
        _communicator(page, first)
        if others:
            page.shortened = True
            numbers = spell_numbers("communicator", [each["number"] for each in others])
            page.add(f"The same size, rings and trees: {numbers}")


def _title(communicator: Report) -> str:
    if communicator["size"] is None:
        return "Lines that name no communicator (they may be of several)"
    title = f"Communicator {communicator['number']}: {plural(communicator['size'], 'rank')}"
    if communicator["nodes"]:
        title += f" on {plural(communicator['nodes'], 'node')}"
    if communicator["id"]:
        title += f", id {communicator['id']}"
    if communicator["split"]:
        parent = communicator["parent"]
        origin = f"communicator {parent}" if parent else "one not seen"
        title += f", split from {origin} ({communicator['split']})"
    return title


def _communicator(page: _Page, communicator: Report) -> None:
    page.heading(_title(communicator))
    if communicator["several"]:
        page.add("These are several communicators that the log does not tell apart.")
    elif communicator["size"] and not communicator["identified"]:
        page.add("The log gives no id, so any others of this size are counted in.")
    if hosts := communicator["hosts"]:
        places = (f"{spell_ranks(ranks)} on {host}" for host, ranks in hosts.items())
        page.add(f"Seen: {page.join(places, 4)}")
    elif communicator["ranks_seen"]:
        page.add(f"Seen: {spell_ranks(communicator['ranks_seen'])}")
    if communicator["ranks_aborted"]:
        page.add(f"Aborted on {spell_ranks(communicator['ranks_aborted'])}")
    for key, label in (("channels", "Channels"), ("ring_search", "Ring search")):
        for value in page.some(communicator[key], 2, "line"):
            page.add(f"{label}: {value}")
    shapes = ("rings", "Rings", _ring), ("trees", "Trees (parent->children)", _tree)
    for key, label, spell in shapes:
        if communicator[key]:
            page.add(label)
        for shape in page.some(communicator[key], 4, key[:-1], depth=2):
            text = _DISPUTED if shape["disputed"] else spell(shape)
            page.add(f"{spell_numbers('channel', shape['channels'])}: {text}", depth=2)
    if communicator["model"]:
        page.add("NCCL's own estimates (latency, bandwidth), by which it chooses")
        rows = defaultdict(list)
        for cell in communicator["model"]:
            cost = f"{cell['latency_us']:g} us, {cell['gb_per_s']:g} GB/s"
            rows[cell["collective"]].append(f"{cell['choice']} {cost}")
        for collective, cells in rows.items():
            page.add(f"{collective}: {'; '.join(cells)}", depth=2)


def _ring(ring: Report) -> str:
    text = " ... ".join(" ".join(map(str, piece)) for piece in ring["pieces"])
    return text + {True: "", False: " ... (partly seen)", None: " (may go on)"}[ring["complete"]]


def _tree(tree: Report) -> str:
    """From the root down, with chains run together: "0->1->2,4; 2->3"."""
    parents = dict(tree["parents"])
    children = defaultdict(list)
    for rank, parent in parents.items():
        children[parent].append(rank)
    roots = children.pop(-1, [])
    queue = roots + sorted(rank for rank in children if rank not in parents)
    parts = []
    for rank in queue:
        chain = [rank]
        while len(children.get(chain[-1], ())) == 1:
            chain += children[chain[-1]]
        fork = children.get(chain[-1], [])
        parts.append("->".join(map(str, chain)) + ("->" + ",".join(map(str, fork)) if fork else ""))
        queue += [child for child in fork if child in children]
    text = "; ".join([f"root {root}" for root in roots] + parts)
    return text if tree["complete"] else f"{text} (as far as seen)"


def _transports(page: _Page, report: Report) -> None:
    page.heading("Transports")
    for key, label in NETWORK.items():
        if values := report["network"][key]:
            page.add(f"{label}: {page.join(values, 4)}")
    if not report["transports"]:
        page.add("No connections are shown. From 2.22, NCCL connects only at a first call.")
    for transport in report["transports"]:
        name, lines = transport["name"], transport["lines"]
        meaning = next(text for start, text in _TRANSPORTS.items() if name.startswith(start))
        text = f"{name} ({meaning}): {plural(lines, 'connection line')}"
        if transport["devices"]:
            direct = transport["gpu_direct_lines"]
            share = "all" if direct == lines else direct or "none"
            text += f", {spell_numbers('device', transport['devices'])}, GPUDirect RDMA on {share}"
        if transport["pxn_lines"]:
            text += f", {transport['pxn_lines']} through another GPU's adapter (PXN)"
        page.add(text)
        if pairs := transport["pairs"]:
            page.add(page.join((f"{source}->{target}" for source, target in pairs), 8), depth=2)
    if report["transports"] and has_several_communicators(report):
        page.add("These are of all communicators, and each numbers its ranks from 0.")


def _algorithms(page: _Page, report: Report) -> None:
    page.heading("Algorithms")
    if not report["algorithms"]:
        page.add("None are shown. From 2.20, rank 0 logs them if NCCL_DEBUG_SUBSYS has TUNING.")
    for row in page.some(report["algorithms"], 30, "choice"):
        choice = "/".join(filter(None, (row["algorithm"], row["protocol"])))
        sizes = " to ".join(map(spell_bytes, sorted({row["min_bytes"], row["max_bytes"]})))
        name = row["collective"] or "Collective not named"
        page.add(f"{name}: {choice} for {sizes} ({plural(row['lines'], 'line')})")
    if report["calls"]:
        page.heading("Calls, summed over the ranks seen")
    for row in page.some(report["calls"], 12, "kind"):
        counts = " to ".join(map(str, sorted({row["min_count"], row["max_count"]})))
        page.add(f"{row['name']}: {plural(row['lines'], 'call')}, count {counts}")


def _settings(page: _Page, settings: dict[str, list[str]]) -> None:
    if settings:
        page.heading("Set in the environment")
    for name, values in page.some(list(settings.items()), 30, "variable"):
        differ = f" (also seen: {page.join(values[1:], 3)})" if len(values) > 1 else ""
        page.add(f"{name}={values[0]}{differ}")


def _warnings(page: _Page, report: Report) -> None:
    page.heading("Warnings")
    if not report["warnings"]:
        page.add("None seen.")
    for warning in page.some(report["warnings"], 10, "kind"):
        page.add(warning["message"] or "(cut off)")
        where = _where(warning)
        if warning["lines"] > 1:
            where += f", and {warning['lines'] - 1} more like it"
        if warning["more_hosts"]:
            where += f", on more than {len(warning['hosts'])} machines"
        elif warning["hosts"]:
            where += f", on {page.join(warning['hosts'], 3)}"
        page.add(f"at {where}{_OUTCOMES[warning['outcome']]}", depth=3)
    for trace in report["error_traces"]:
        code, lines = f"{trace['name'] or 'code'} ({trace['code']})", plural(trace["lines"], "line")
        page.add(f"Error trace: {code} in {lines}, first from {trace['first_place']}")


def _findings(page: _Page, findings: list[Report]) -> None:
    if findings:
        page.heading("Findings")
    for finding in findings:
        page.add(finding["title"] + _OUTCOMES[finding["outcome"]])
        for evidence in page.some(finding["evidence"], 4, "case", depth=2):
            page.add(f"- {evidence}", depth=2)
        page.add(finding["advice"], depth=2, hang=0)
