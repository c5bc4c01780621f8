"""What is known about one kind of message."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Ending(enum.Enum):
    """What the code that prints a message does next."""

    FAILS = enum.auto()
    GOES_ON = enum.auto()
    EITHER = enum.auto()  # the lines that follow have to tell


class Role(enum.IntEnum):
    """How much a fatal message tells. Of several, the report leads with the lowest."""

    CAUSE = 0
    EFFECT = 1  # of a failure on another rank
    ECHO = 2  # says only that something failed, and is a finding only if nothing says more
    EXIT = 3  # the same, from a launcher


class Topic(NamedTuple):
    name: str  # the finding's id. Topics that are cases of one trouble share it.
    pattern: str  # searched for in the message
    title: str
    advice: str  # without any, the topic is no finding of its own
    ending: Ending = Ending.FAILS
    role: Role = Role.CAUSE
    place: str = ""  # searched for in the source file or function that printed the message
    at_info_level: bool = False  # also printed as INFO, where the pattern must match at the start
    waits: bool = False  # comes after a wait for another rank, which may have failed meanwhile
    fatal_with: tuple[str, ...] = ()  # it was fatal if one of these was
    if_fatal: str = ""  # said before the advice
    if_survived: str = ""


# NCCL tries its networks in turn, so one that fails is fatal only if none is left.
NO_NETWORK = ("plugin-failed", "network-not-found")
