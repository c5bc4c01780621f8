"""What each kind of message says, in all its spellings from NCCL 2.4 to 2.32.

Messages arrive short and with single spaces. Every repetition in a pattern is bounded, so no line
can make one slow. Where it can, a pattern asks for what follows a number, in case the line was cut.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TypeAlias

from . import facts
from .facts import Fact

_Match: TypeAlias = re.Match[str]
_Maker: TypeAlias = Callable[[_Match], Fact | None]

_RULES: list[tuple[str, re.Pattern[str], _Maker]] = []
_SHORTHAND = {
    "<n>": r"(\d{1,9})",
    "<rank>": r"(-1|\d{1,9})",
    "<channel>": r"(\d{1,3})",
    "<real>": r"(\d{1,12}\.\d{1,9})",
    "<ranks>": r"((?:-1|\d{1,9})(?:/(?:-1|\d{1,9})){2})",
    "<pointer>": r"(0x\w{1,16})",
}


def parse(text: str) -> Fact | None:
    """The fact in the text of an INFO or TRACE message, if it has one that we use."""
    for hint, pattern, make in _RULES:
        if hint in text and (match := pattern.search(text)):
            return make(match)
    return None


def _compile(pattern: str) -> re.Pattern[str]:
    for short, long in _SHORTHAND.items():
        pattern = pattern.replace(short, long)
    return re.compile(pattern, re.ASCII)


def _rule(hint: str, pattern: str) -> Callable[[_Maker], _Maker]:
    """Register a spelling. `hint` is a substring that is quicker to look for than the pattern."""

    def register(make: _Maker) -> _Maker:
        _RULES.append((hint, _compile(pattern), make))
        return make

    return register


# Calls and choices come first: a huge log is made of them.


@_rule(": opCount ", r"^(\w{1,30}): opCount .{0,80}? count (\d{1,20}) .{0,100}?\[nranks=<n>\]")
def _call(match: _Match) -> Fact:
    return facts.Call(match[1], int(match[2]), int(match[3]))


# Number 2 has been called both CollNet and CollNetDirect; the others have kept their meaning.
_NAMES = ("TREE", "RING", "COLLNET", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT")
_ALGORITHMS = {str(number): name for number, name in enumerate(_NAMES)}
_PROTOCOLS = {"0": "LL", "1": "LL128", "2": "SIMPLE"}


@_rule("-> Algo ", r"^(?:(\w{1,30}): )?(\d{1,20}) Bytes -> Algo (\w{1,30}) proto (\w{1,30}) ")
def _choice(match: _Match) -> Fact:
    algorithm, protocol = _ALGORITHMS.get(match[3], match[3]), _PROTOCOLS.get(match[4], match[4])
    return facts.Choice(match[1], algorithm, protocol, int(match[2]))


@_rule(" Bytes -> ", r"^(\w{1,30}) \[([\w ]{1,30})\]: (\d{1,20}) Bytes -> (?:Kernel (\w{1,60}) )?")
def _special_choice(match: _Match) -> Fact:
    return facts.Choice(match[1], " ".join(filter(None, match.group(2, 4))), None, int(match[3]))


# Connections. Up to 2.6 they say "Ring" for every channel, even one of a tree.

_PEERS = r"^(?:Channel|Ring) \d{1,3}(?:/\d{1,2})? : <n>(?:\[\w{1,16}\])? -> <n>(?:\[\w{1,16}\])? "
_NETWORK = r"\[(send|receive)\] via ((?:COLL)?NET/[^/]{1,40})/<n>(\(\d{1,9}\))?(\S{0,60})"
_P2P_KINDS = "direct pointer|common device|indirect|IPC|CUMEM|MNNVL"


@_rule(" via NET/", _PEERS + _NETWORK)
@_rule(" via COLLNET/", r"^Coll(?:Net)? \d{1,3}(?:/\d{1,2})? : <n>() " + _NETWORK)
def _network_connection(match: _Match) -> Fact | None:
    one, other, end, transport, device, proxy, flags = match.groups()
    gpu_direct = flags.startswith("/GDRDMA")
    if flags and not gpu_direct and "/GDRDMA".startswith(flags):
        return None  # cut where it matters
    source, target = (int(one), int(other)) if other else (None, None)
    return facts.Connection(transport, source, target, end, int(device), gpu_direct, bool(proxy))


@_rule(" via ", _PEERS + rf"via (P2P/(?:{_P2P_KINDS})|SHM/|direct shared memory)")
def _local_connection(match: _Match) -> Fact:
    transport = match[3] if match[3].startswith("P2P") else "SHM"
    return facts.Connection(transport, int(match[1]), int(match[2]), None, None, False, False)


# Rings and trees


@_rule("Channel ", r"^Channel <channel>(?:/\d{2,3})? :((?: \d{1,9}+(?![\w\[])){1,128}+)( ?\.\.\.)?")
def _ring_order(match: _Match) -> Fact | None:
    rest = match.string[match.end() :]
    ranks = tuple(map(int, match[2].split()))
    # Rank 0 prints its rings starting with itself. Anything else is the start of a connection.
    if ranks[0] != 0 or rest.startswith(" -") or (len(ranks) == 1 and "/" not in match[0]):
        return None
    if match[3] == "..." or ranks[-1] in ranks[:-1]:  # the last number has lost digits, or may have
        return facts.RingOrder(int(match[1]), ranks[:-1], True)
    return facts.RingOrder(int(match[1]), ranks, bool(match[3]))


@_rule("Ring ", r"^Ring <channel> : <n> -> <n> -> <n>(?!\w)")
def _ring_link(match: _Match) -> Fact:
    return facts.RingLink(*map(int, match.groups()))


def _tree_link(channel: str, parent: str, rank: str, children: str) -> facts.TreeLink:
    below = tuple(int(child) for child in children.split("/") if child != "-1")
    return facts.TreeLink(int(channel), int(parent), int(rank), below)


# 2.4 printed parent->rank->children, and 2.8 on prints the reverse. In between both were printed,
# for the tree that reduces and the one that broadcasts; we take the first.
_UPWARDS = _compile(r"\[<channel>\] <ranks>-><n>-><rank>")
_DOWNWARDS = _compile(r"\[<channel>\] <rank>-><n>-><ranks>")
_FULL_BUFFER = 900  # of 1024 characters, which the header shares


@_rule("Trees [", r"^Trees \[")
def _trees(match: _Match) -> Fact | None:
    text = match.string
    if len(text) > _FULL_BUFFER:  # NCCL stops at its buffer's end, even within a number
        text = text.rpartition(" [")[0]
    links = [_tree_link(c, up, rank, down) for c, down, rank, up in _UPWARDS.findall(text)]
    links = links or [_tree_link(*entry) for entry in _DOWNWARDS.findall(text)]
    return facts.TreeLinks(tuple(links)) if links else None


@_rule("Tree ", r"^Tree <channel> : <rank> -> <n> -> <ranks>")
def _tree(match: _Match) -> Fact:
    return facts.TreeLinks((_tree_link(*match.groups()),))


# Communicators

_COMM = "comm <pointer> rank <n> n[rR]anks <n> "


@_rule(" cudaDev ", _COMM + r"(.{0,200}?)- (\w{1,20} (?:START|COMPLETE))")
def _lifecycle(match: _Match) -> Fact:
    words = match[4].split()
    fields = dict(zip(words[::2], words[1::2], strict=False))
    count = fields.get("splitCount") or fields.get("childCount")
    split = f"color {fields['color']}" if "color" in fields else None
    if split and count:
        split = f"number {count}, {split}"
    identity = fields.get("commId"), fields.get("parent"), split
    return facts.Lifecycle(match[1], int(match[2]), int(match[3]), match[5], *identity)


@_rule(" nNodes ", r"^comm <pointer> rank <n> nRanks <n> nNodes <n> (.{0,60} MNNVL 1)?")
def _layout(match: _Match) -> Fact:
    # With multi-node NVLink, NCCL counts a whole NVLink domain as one node.
    return facts.Layout(match[1], int(match[2]), int(match[3]), None if match[5] else int(match[4]))


# 2.4.2's way to start, or any later line that was cut before its event
@_rule(" cudaDev", _COMM + "cudaDev")
def _bare_layout(match: _Match) -> Fact:
    return facts.Layout(match[1], int(match[2]), int(match[3]), None)


@_rule("nranks ", r"^nranks <n>$")  # 2.4's ncclCommInitAll
def _size(match: _Match) -> Fact:
    return facts.Layout(None, None, int(match[1]), None)


@_rule(" coll channels", r"^\d{1,3} coll channels, .{0,80}?p2p channels(?=,)")
def _channels(match: _Match) -> Fact:
    return facts.Property("channels", match[0].replace(" channels", ""))


@_rule(
    "Pattern 4,",  # the search for rings
    r"^Pattern 4, crossNic \d, nChannels <n>, (?:bw|speed) <real>/<real>, type (\w{3})/(\w{3}),",
)
def _ring_search(match: _Match) -> Fact:
    inside = f"{match[1]} x {float(match[2]):g} GB/s over {match[4]} within a node"
    outside = f"{float(match[3]):g} GB/s over {match[5]} to the network"
    return facts.Property("ring_search", f"{inside}, {outside}")


@_rule(" |", r"^(Latency/AlgBw|Algorithm|Protocol|Broadcast|Reduce\w{0,7}|All\w{6}) \|")
def _table_row(match: _Match) -> Fact:
    cells = match.string.replace(" ", "").split("|")[1:-1]  # only whole cells
    return facts.TableRow(match[1], tuple(cell[:30] for cell in cells[:24]))


_PHASE = _compile(r"([a-z]{1,20}) <real>[,)]")


@_rule("Init timings", r"^Init timings.{0,40}?: rank <n> nranks \d{1,9} total <real> \(")
def _init_time(match: _Match) -> Fact:
    phases = {name: float(seconds) for name, seconds in _PHASE.findall(match.string)}
    return facts.InitTime(int(match[1]), float(match[2]), phases)


# The job as a whole


@_rule("NCCL version ", r"^NCCL version (\d\.\d{1,2}\.\d{1,2}[\w.-]{0,20})\+(?:cuda(\d\d?\.\d))?")
def _version(match: _Match) -> Fact:
    return facts.Version("rccl" if "+hip" in match.string else "nccl", match[1], match[2])


def _detail(topic: str, match: _Match) -> Fact:
    return facts.Detail(topic, ".".join(match.groups()))


# A detail's topic, a hint, and a pattern whose groups are the value, with full stops between them
for _topic, _hint, _pattern in (
    ("rccl", "RCCL version", r"^RCCL version (?:: )?(\d\.\d{1,2}\.\d{1,2})[+-]"),
    ("rocm", "ROCm version", r"^ROCm version : (\d{1,2}\.\d{1,2}\.\d{1,2})[.-]"),
    ("ofi_plugin", "NET/OFI ", r"^NET/OFI (?:Initializing|Using) aws-ofi-nccl (\S{1,40})"),
    ("libfabric", "NET/OFI ", r"^NET/OFI Using Libfabric version (\d{1,2}\.\d{1,2})"),
    ("ofi_providers", "NET/OFI ", r"^NET/OFI Selected [pP]rovider is ([\w;]{1,40})"),
    ("ofi_protocols", "NET/OFI ", r"^NET/OFI Using transport protocol (RDMA|SENDRECV)"),
    ("cuda_driver", "cudaDriverVersion", r"^cudaDriverVersion (\d\d)0(\d)0\b"),
    ("networks", "Using network ", r"^Using network ([\w-]{1,30}(?: \w{1,20}){0,3})"),
    ("nvls", "NVLS multicast", r"^NVLS multicast support is ((?:not )?available) "),
):
    _rule(_hint, _pattern)(functools.partial(_detail, _topic))


@_rule(" set by env", r"^(?:NET/IB: )?([A-Z_0-9]{1,60}) set by environment to (.{1,300})")
def _setting(match: _Match) -> Fact:
    number = re.fullmatch(r"(-?\d+)\.", match[2])  # numbers get a full stop, and text gets none
    return facts.Setting(match[1], number[1] if number else match[2])


_INTERFACE = re.compile(r" (?:\[\d{1,3}\])?([\w.@-]{1,30}):[\w.:%-]{1,60}<")
_ADAPTER = re.compile(r"\[\d{1,3}\]([\w.-]{1,40}:[\d:]{1,12}/(?:IB|RoCE|UNSPECIFIED))")


@_rule(": Using ", r"^(Bootstrap|NET/Socket|NET/IB) ?: Using ")
def _interfaces(match: _Match) -> Fact | None:
    kind = match[1].removeprefix("NET/").lower()
    topic = "ib_devices" if kind == "ib" else f"{kind}_interfaces"
    names = (_ADAPTER if kind == "ib" else _INTERFACE).findall(match.string)
    return facts.Detail(topic, " ".join(names)) if names else None


@_rule("GPU Direct RDMA ", r"GPU Direct RDMA (Enabled|Disabled) for (.*)")
def _gpu_direct(match: _Match) -> Fact:
    verdict = match[1].lower()
    if verdict == "disabled" and "distance" in match[2]:
        verdict += " (GPU and adapter too far apart)"
    elif "no module" in match[2]:
        verdict += " (no kernel module)"
    return facts.Detail("gpu_direct_checks", verdict)


@_rule(" -> ", r"^@?([\w./-]{1,100}\.(?:cc|cu|h):\d{1,6})(?: \(\S{1,80}\))? -> (\d)\b")
def _failure(match: _Match) -> Fact:
    return facts.Failure(match[1], int(match[2]))
