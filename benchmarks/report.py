"""The table and the JSON file."""

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import pynccl


@dataclasses.dataclass
class Row:
    key: str
    figure: float
    peers: dict[str, float]
    ratio: float | None
    target: float | None = None
    lower_is_better: bool = False  # the ratio is a cost, and not a speed
    unit: str = "s"
    note: str = ""
    nbytes: int | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)  # statements, every round

    @property
    def verdict(self) -> str:
        if self.target is None or self.ratio is None:
            return ""
        met = self.ratio <= self.target if self.lower_is_better else self.ratio >= self.target
        return "met" if met else "MISSED"


@dataclasses.dataclass
class Run:
    """What the parts share, and what they have found."""

    names: list[str]
    quick: bool
    rows: list[Row] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: list[str] = dataclasses.field(default_factory=list)

    @property
    def effort(self) -> str:
        return "QUICK" if self.quick else "THOROUGH"

    def wants(self, key: str) -> bool:
        return not self.names or any(matches(name, key) for name in self.names)

    def leave_out(self, what: str) -> None:
        if what not in self.left_out:
            self.left_out.append(what)


def matches(name: str, key: str) -> bool:
    """Whether the key has all the words of the name, or with a final /, is the name."""
    if name.endswith("/"):
        return name == key + "/"
    return set(name.split("/")) <= set(key.split("/"))


def figure_text(value: float, unit: str) -> str:
    if unit == "B":
        return f"{value / 2**20:.2f} MiB"
    scale, name = (1e6, "us") if value < 1e-3 else (1e3, "ms")
    return f"{value * scale:.{2 if value * scale < 10 else 1}f} {name}"


def table(rows: list[Row]) -> str:
    lines = [("row", "pynccl", "ratio", "target", "", "peers")]
    for row in rows:
        kind, bound = ("cost", "<=") if row.lower_is_better else ("speed", ">=")
        peers = [f"{name} {figure_text(value, row.unit)}" for name, value in row.peers.items()]
        lines.append(
            (
                row.key,
                figure_text(row.figure, row.unit),
                "" if row.ratio is None else f"{kind} {row.ratio:6.{2 if row.ratio > 0.3 else 3}f}",
                "" if row.target is None else f"{bound} {row.target:g}",
                row.verdict,
                ", ".join(peers) + (f"  ({row.note})" if row.note else ""),
            )
        )
    widths = [max(len(line[column]) for line in lines) for column in range(5)]
    layout = "{:<%d}  {:>%d}  {:>%d}  {:<%d}  {:<%d}  {}" % tuple(widths)  # noqa: UP031
    return "\n".join(layout.format(*line).rstrip() for line in lines)


def machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "processor": model[1] if model else platform.machine(),
        "architecture": platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "kernel": platform.release(),
    }


def publish(run: Run, path: Path) -> None:
    """Print the table, and write everything to `path`."""
    versions = {"pynccl": pynccl.__version__, "Python": platform.python_version()}
    versions |= {"numpy": importlib.metadata.version("numpy"), **run.versions}
    here = machine()
    print(f"{here['processor']}, {here['cpus']} CPUs")
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
    print(table(run.rows), end="\n\n")
    verdicts = [row.verdict for row in run.rows if row.verdict]
    if verdicts:
        print(f"{verdicts.count('met')} of {len(verdicts)} targets met.", end=" ")
    print("Ratios are medians over rounds" + ", and --quick makes them rough" * run.quick + ".")
    for what in run.left_out:
        print(f"Left out: {what}")
    rows = [{**dataclasses.asdict(row), "verdict": row.verdict.lower()} for row in run.rows]
    document = {"machine": here, "versions": versions, "quick": run.quick, "rows": rows}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**document, "left_out": run.left_out}, indent=1) + "\n")
    print(f"Every round is in {path}")
