"""The well-known messages, read from `known.ini`, which says what each of its keys means."""

from __future__ import annotations

import configparser
import enum
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources

Ending = enum.Enum("Ending", "FAILS GOES_ON EITHER HANGS")
Role = enum.IntEnum("Role", "CAUSE EFFECT ECHO EXIT")


@dataclass(eq=False, frozen=True)
class Topic:
    """One section of the table."""

    name: str
    title: str
    match: re.Pattern[str]
    place: re.Pattern[str]
    fields: re.Pattern[str]
    ending: Ending
    role: Role
    words: dict[str, str]  # all its keys, and "" for those that it lacks

    def has(self, kind: str) -> bool:
        return kind in self.words["kind"].split()


def _topics() -> Iterator[Topic]:
    words: dict[str, str] = {}
    for heading in _TABLE.sections()[1:]:  # the first is "printers"
        words = defaultdict(str, words if "like" in _TABLE[heading] else {})
        words |= {k: v.replace("\n|", "|").replace("\n", " ") for k, v in _TABLE[heading].items()}
        name, _, title = heading.partition(" #")[0].partition(": ")
        match, place, fields = (re.compile(words[key]) for key in ("match", "place", "fields"))
        kinds = words["kind"].upper().split()
        ending = next((each for each in Ending if each.name in kinds), Ending.FAILS)
        role = next((each for each in Role if each.name in kinds), Role.CAUSE)
        yield Topic(name, title, match, place, fields, ending, role, words)


_TABLE = configparser.ConfigParser(default_section="shared")
_TABLE.read_string(resources.files(__package__).joinpath("known.ini").read_text("utf-8"))
_NAMES = ("pynccl", "libfabric", "PyTorch", "NCCL", "nccl-tests", "XLA", "Slurm")
PRINTERS = {name: re.compile(_TABLE["printers"][name].replace("\n", "")) for name in _NAMES}
_ALL = [*_topics()]
TOPICS = [topic for topic in _ALL if topic.match.pattern]
CONCLUSIONS = {topic.name: topic for topic in _ALL if not topic.match.pattern}
_INFOS = [topic for topic in TOPICS if topic.has("info")]


def topic_of_warning(text: str, place: str = "") -> Topic | None:
    return next((t for t in TOPICS if t.match.search(text) and t.place.search(place)), None)


def topic_of_info(text: str) -> Topic | None:
    return next((topic for topic in _INFOS if topic.match.match(text)), None)
