"""Latency and bandwidth against size, and the overlap of a pair."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

from .table import Row

FORMATS = (".png", ".svg", ".pdf")
_MOST_LABELS = 12


def why_not(path: str) -> str | None:
    if os.path.splitext(path)[1].lower() not in FORMATS:
        return f"--plot is {path!r}; end the name in one of {', '.join(FORMATS)}"
    if importlib.util.find_spec("matplotlib") is None:
        return "--plot needs matplotlib; install it, or pynccl's `plot` extra"
    return None


def size_text(nbytes: float, position: object = None) -> str:
    for unit, name in ((1 << 30, "G"), (1 << 20, "M"), (1 << 10, "K")):
        if nbytes >= unit:
            return f"{nbytes / unit:.4g}{name}"
    return f"{nbytes:.4g}"


def draw(rows: list[Row], title: str, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, NullFormatter

    paired = any("pair" in row for row in rows)
    figure = Figure(figsize=(13 if paired else 10, 4.4), layout="constrained")
    panels = figure.subplots(1, 3 if paired else 2)
    series: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["size"]):  # -N repeats the sizes
        if row["size"]:  # 0 has no place on a logarithmic axis
            words = [row["type"], row["redop"], f"root {row['root']}"]
            name = " ".join(word for word in words if word not in ("none", "root -1"))
            series.setdefault(name, []).append(row)
    for index, (name, points) in enumerate(series.items()):
        sizes = [row["size"] for row in points]
        for place, (field, label, time, dashes) in enumerate(_curves(points[0])):
            style: dict[str, Any] = {"linestyle": dashes, "marker": "o", "markersize": 3}
            style["color"] = f"C{place if len(series) == 1 else index}"
            parts = [row[field] for row in points]
            panels[0].plot(sizes, [part[time] for part in parts], label=f"{name}: {label}", **style)
            if parts[0].get("bus_bw") is not None:
                panels[1].plot(sizes, [part["bus_bw"] for part in parts], **style)
        if paired:
            color = "black" if len(series) == 1 else f"C{index}"
            panels[2].plot(sizes, [100 * row["overlap"] for row in points], ".-", color=color)
    panels[0].set(yscale="log", ylabel="median time (µs)" if paired else "time per call (µs)")
    panels[1].set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    if paired:
        panels[2].set_ylabel("overlap (%)")
        for level in (0, 100):
            panels[2].axhline(level, color="gray", linewidth=0.6)
    for panel in panels:
        panel.set_xscale("log", base=2)
        panel.set_xlabel("size (bytes)")
        panel.xaxis.set_major_formatter(FuncFormatter(size_text))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.grid(alpha=0.25)
    if 0 < len(panels[0].lines) <= _MOST_LABELS:
        figure.legend(loc="outside lower center", ncols=min(4, len(panels[0].lines)), frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def _curves(row: Row) -> list[tuple[str, str, str, str]]:
    """Each curve's field in a row, its label, which of its times to draw, and its dashes."""
    if "pair" not in row:
        return [
            ("out_of_place", "out of place", "time", "-"),
            ("in_place", "in place", "time", "--"),
        ]
    return [
        ("alone", "alone", "p50", "-"),
        ("together", f"beside {row['pair']}", "p50", "--"),
        ("pair_alone", f"{row['pair']} alone", "p50", ":"),
        ("both", "both", "p50", "-."),
    ]
