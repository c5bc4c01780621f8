"""The well-known messages: how to recognize each, what it means and what to try.

They follow the source of NCCL 2.4 to 2.30, aws-ofi-nccl, libfabric and PyTorch. The first topic
that matches wins, so a special case stands before the general one.
"""

from __future__ import annotations

import re

from . import gpu, machine, ofi, programs, rdma, sockets, usage
from .topic import Ending, Role, Topic

__all__ = ["TOPICS", "Ending", "Role", "Topic", "topic_of_info", "topic_of_warning"]

TOPICS = (
    *programs.SPECIFIC,
    *ofi.TOPICS,
    *gpu.TOPICS,
    *machine.TOPICS,
    *usage.TOPICS,
    *rdma.TOPICS,
    *sockets.TOPICS,
    *programs.GENERAL,
)

_WARNINGS = [(topic, re.compile(topic.pattern), re.compile(topic.place)) for topic in TOPICS]
_INFOS = [(topic, pattern) for topic, pattern, _ in _WARNINGS if topic.at_info_level]


def topic_of_warning(text: str, place: str) -> Topic | None:
    for topic, pattern, places in _WARNINGS:
        if places.search(place) and pattern.search(text):
            return topic
    return None


def topic_of_info(text: str) -> Topic | None:
    return next((topic for topic, pattern in _INFOS if pattern.match(text)), None)
