"""The words that go with the model of what NCCL would choose."""

from __future__ import annotations

from .._words import count, name_size
from . import model
from .subject import Subject

PROTOCOL_NOTE = (
    "LL sends a flag with every 4 bytes of data, so the receiver sees at once that they have come, "
    "but half of the bandwidth goes to flags. LL128 carries 120 bytes of data in 128. Simple sends "
    "only data, and pays for a memory fence and a separate signal."
)


def why_none(subject: Subject) -> str | None:
    """Why NCCL has nothing to choose from, if that is so."""
    if subject.ranks.size == 1:
        return "Nothing: one rank only copies."
    if subject.collective == "all_to_all":
        return "Nothing: NCCL makes all_to_all a group of direct sends and receives."
    return None


def assumptions(cluster: model.Cluster) -> str:
    """What the model's figures rest on."""
    return (
        f"NCCL picks the least latency + bytes / bandwidth. These are its tuning formulas for "
        f"{count(cluster.nodes, 'node')} with {count(cluster.per_node, 'Hopper GPU')}"
        f"{' each' if cluster.nodes > 1 else ''} and a bus of {cluster.bandwidth:g} GB/s (change "
        "them with --nodes and --bandwidth). Real NCCL has more algorithms and knows the real "
        "links; `pynccl log` shows what it chose."
    )


def name_sizes(first: int, last: int) -> str:
    """A run of the model's sizes."""
    if last == model.SIZES[-1]:
        return "any size" if first == model.SIZES[0] else f"from {name_size(first)}"
    if first == model.SIZES[0]:
        return f"up to {name_size(last)}"
    return name_size(first) if first == last else f"{name_size(first)} to {name_size(last)}"
