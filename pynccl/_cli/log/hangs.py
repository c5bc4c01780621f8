"""Reading the reports that people make of a job that hangs: `ncclras`'s and `torchfrtrace`'s.

A report lists problems, each a heading with rows below it. Rows are known by their words, so a
prefix or other output between them does no harm.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .facts import Detail, Fact, Layout, Version
from .limits import Limits
from .reader import Position
from .records import MAX_MESSAGE, Record
from .wording import plural, spell_ranks

_PATIENCE = 40  # lines within which the next row must come
_MAX_ROWS = 32
_MAX_NAMED = 256  # ranks in a row; more are only counted
_N = r"(\d{1,9})"

_RAS = re.compile(
    r"Missing communicator data from \d|\b\d{1,9} job process(?:es are| is) considered dead"
    r"|(?:Initialization|Asynchronous) errors? on \d+ rank|Communicator ranks have different "
)
_RECORDER = re.compile(
    r"Not all ranks joining collective|Input/output mismatch in the collective"
    r"|Collective (?:sequence number: \d+ has|\d+ at entry \d+) error"
)
_VERSION = re.compile(r"NCCL version ([\d.]{5,12}) compiled with CUDA (\d\d\.\d)")
_DRIVER = re.compile(r"CUDA runtime version \d+, driver version (\d\d)0(\d)0")
_GROUP = re.compile(rf"\b{_N} {_N} [\d-]+ (?!0){_N} {_N} (?:INIT|RUNNING|FINALIZE|ABORT|NOCOMM)")
_TOTALS = re.compile(rf"\d {_N} {_N}$")  # the last is of GPUs
_COMMUNICATOR = re.compile(r"#\d+-\d+ \((\w{1,16})\) [A-Z]")
_RANKS = re.compile(rf"\b{_N} ranks (?:have |(?=reported))(.{{1,60}})")
_RANK = re.compile(rf"Rank {_N} (?:has )?(.{{0,60}}?) ?-- (?:.{{0,80}} on node (\S{{1,64}}))?")
_NOTE = re.compile(r"(?:Process \d+ on node|group info:|collective:|input sizes:|error msg:) .*")
_MISSING = re.compile(r"(?:[mM]issing ranks(?::| are) \{|(The) missing ranks?: )([\d, ]+)")
_WORLD = re.compile(rf"(?:world size|expected ranks): {_N}")
_FRAME = re.compile(r"(?<!\S)\S{1,99} at (?!\S{0,300}\btorch/)\S{1,300}\.py:\d+$")
_JSON_PAIR = re.compile(r'"(\w{1,30})": ?"?([\w.:]{1,64})')
_JSON_ERRORS = {"init_state": "Initialization", "async_error": "Asynchronous"}


@dataclass
class _Problem:
    record: Record
    position: Position
    report: int  # how many reports of RAS's had begun
    notes: list[str]
    # For each thing that is said of ranks, such as "has status INIT": how many, which, and where
    counts: Counter[str] = field(default_factory=Counter)
    ranks: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    hosts: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    earlier: set[str] | None = None  # what the report before said

    def add(self, state: str, rank: int | None, host: str = "", count: int = 1) -> None:
        if state in self.counts or len(self.counts) < _MAX_ROWS:
            self.counts[state] += count
            if rank is not None and len(self.ranks[state]) < _MAX_NAMED:
                self.ranks[state].append(rank)
                self.hosts[state].add(host)

    def who(self, *states: str) -> str:
        count = sum(self.counts[state] for state in states)
        named = [rank for state in states for rank in self.ranks[state]]
        return spell_ranks(named) if len(named) == count else plural(count, "rank")

    def summary(self) -> Record:
        """The heading, with the rows as its evidence and the fields of its title."""
        states, fields, rows = list(self.counts), {}, []
        if "operation counts" in self.record.text:
            states.sort(key=lambda state: int("0" + "".join(re.findall("[0-9]", state))))
            if len(states) > 1:
                fields = {"who": self.who(states[0]), "ahead": self.who(*states[1:])}
        elif states and "status" not in self.record.text:
            fields = {"who": self.who(*states)}
        if fields.get("who", "").startswith("rank"):
            blamed = states[:1] if "ahead" in fields else states
            fields["ranks"] = repr([rank for state in blamed for rank in self.ranks[state]])
        for state in states:
            hosts = sorted(self.hosts[state] - {""})
            where = f" (on {', '.join(hosts)})" if 0 < len(hosts) <= 4 else ""
            rows.append(f"{self.who(state)}{where}: {state}")
        if self.earlier == set(states):
            rows.append("the report before says the same")
        return self.record._replace(fields=fields, evidence=(*rows, *self.notes))


class Hangs:
    """Collects the problems of all reports. Of RAS's, the last report is the one that counts."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.highest_rank = -1
        self.origin = "RAS"  # of the last line taken
        self._problems: dict[tuple[str, str], _Problem] = {}
        self._reports, self._after_totals = 0, False
        self._scope = self._state = ""
        self._problem: _Problem | None = None
        self.patience = 0  # while above 0, any line may be a row
        self._json: dict[str, str] = {}  # the latest value of each key
        self._json_problems: dict[str, _Problem] = {}

    def add(self, position: Position, line: str) -> list[Fact] | None:
        """The facts about the job in a line, or None if it is no line of a report."""
        self.patience = max(self.patience - 1, 0)
        self.origin = "RAS"
        if match := _VERSION.search(line):
            self._reports += 1
            return [Version("nccl", match[1], match[2])]
        if match := _DRIVER.search(line):
            return [Detail("cuda_driver", f"{match[1]}.{match[2]}")]
        if match := _GROUP.search(line):  # nodes that did not answer are not counted
            count, nodes, size, answered = map(int, match.groups())
            return [Layout(None, None, size, nodes if answered == count * size else None)]
        totals, self._after_totals = self._after_totals and _TOTALS.search(line), "(total)" in line
        if totals or self._after_totals:
            self.highest_rank = max(self.highest_rank, int(totals[2]) - 1 if totals else -1)
            self.patience = _PATIENCE
            return []
        if match := _COMMUNICATOR.search(line):
            self._scope = match[1]
        elif match := _RAS.search(line) or _RECORDER.search(line):
            text = line[match.start() :][:MAX_MESSAGE]
            origin = "RAS" if match.re is _RAS else "PyTorch"
            if origin != "RAS" or "job process" in text:
                self._scope = ""
            self._state, self._problem = "", self._new(position, text, origin)
            self._keep(self._problem)
            self._add_row(self._problem, line[match.end() :])
        elif not (self.patience and self._problem and self._add_row(self._problem, line)):
            return None
        self.patience = _PATIENCE
        self.origin = self._problem.record.origin if self._problem else "RAS"
        return []

    def _add_row(self, problem: _Problem, line: str) -> bool:
        note = ""
        if match := _RANKS.search(line):
            self._state = match[2]
            problem.add(self._state, None, count=int(match[1]))
        elif match := _RANK.search(line):
            listed = bool(self._state and not match[2])  # under a row that has counted it
            state = self._state if listed else match[2] or "no answer"
            problem.add(state, int(match[1]), match[3] or "", count=not listed)
            self.highest_rank = max(self.highest_rank, int(match[1]))
        elif match := _MISSING.search(line):
            for rank in map(int, re.findall(_N, match[2])):
                problem.add("no answer" if match[1] else "did not make the call", rank)
                self.highest_rank = max(self.highest_rank, rank)
        elif match := _WORLD.search(line):
            self.highest_rank = max(self.highest_rank, int(match[1]) - 1)
        elif match := _NOTE.search(line):
            note = match[0]
        elif (match := _FRAME.search(line)) and "called from" not in "".join(problem.notes):
            note = f"called from {match[0]}"
        if note and len(problem.notes) < _MAX_ROWS:
            problem.notes.append(note[:MAX_MESSAGE])
        return match is not None

    def _new(self, position: Position, text: str, origin: str = "RAS") -> _Problem:
        notes = [f"in communicator {self._scope}"] if self._scope else []
        return _Problem(Record(None, "ERROR", text, origin=origin), position, self._reports, notes)

    def _keep(self, problem: _Problem) -> None:
        key = self._scope, problem.record.text
        if earlier := self._problems.get(key):
            problem.earlier = set(earlier.counts)
        if earlier or self._limits.take("problems in reports"):
            self._problems[key] = problem

    def add_json(self, position: Position, line: str) -> Iterator[Fact]:
        """Read a line of `ncclras -f json`, which has each rank's state but no conclusion."""
        if not self._json and '"nccl_version"' not in line:
            return
        for key, value in _JSON_PAIR.findall(line):
            number, found = int(value) if value.isdecimal() else 0, None
            if key in ("nccl_version", "communicators_count", "rank", "host"):
                self._json[key] = value
            if key == "communicators_count":  # other JSON has an "nccl_version" too
                self._reports += 1
                yield Version("nccl", self._json.get("nccl_version", ""), None)
            elif "communicators_count" not in self._json:
                continue
            elif key in ("hash", "timeouts_count"):
                for each in self._json_problems.values():
                    if len(each.counts) > 1 or "counts" not in each.record.text:
                        self._keep(each)
                self._scope, self._json_problems = value, {}
                self._json = self._json if key == "hash" else {}
            elif key == "size":
                yield Layout(None, None, number, None)
            elif key in _JSON_ERRORS and number not in (0, 7):  # success, and still in progress
                found = f"{_JSON_ERRORS[key]} errors on ranks", f"reported error {number}"
            elif key == "considered_dead":
                found = "Missing communicator data", "dead" if value == "true" else "no answer"
            elif key.istitle() or key.startswith(("All", "Reduce")):
                heading = f"Communicator ranks have different {key} operation counts"
                found = heading, f"launched up to operation {value}"
            rank, host = self._json.get("rank", ""), self._json.get("host", "")
            if found and rank.isdecimal() and len(self._json_problems) < _MAX_ROWS:
                problem = self._json_problems.setdefault(found[0], self._new(position, found[0]))
                problem.add(found[1], int(rank), host)

    def problems(self) -> Iterator[tuple[Record, Position, bool]]:
        """Each problem, and whether a later report shows that it passed."""
        # RAS names a lost process first by its pid, and then by its rank, which tells more.
        for each in sorted(self._problems.values(), key=lambda p: "no answer" not in p.counts):
            moved = each.earlier not in (None, set(each.counts)) and "counts" in each.record.text
            passed = each.record.origin == "RAS" and (moved or each.report < self._reports)
            yield each.summary(), each.position, passed
