"""nccl-tests' table, column for column. Every line that is not one of its rows starts with #."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .settings import Settings

Row = dict[str, Any]

_LEFT = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>7}  {:>6}  {:>6}  {:>6}"
_DEVICE = (
    "#  Rank {rank:2} Group {group:2} Pid {pid:6} on {hostname:>10} "
    "device {index:2} [{device}] {name}"
)
_PAIRED = "# {:>10}  {:>12}  {:<8}  {:<14}  {:>7}  {:>7}  {:>6}  {:>6}  {:>6}"


def number(value: float | None, width: int) -> str:
    """With as many of two decimals as fit."""
    if value is None:
        return "N/A"
    for decimals in (2, 1, 0):
        if len(text := f"{value:.{decimals}f}") <= width:
            return text
    return f"{value:.{1 if width >= 7 else 0}e}"


def header(settings: Settings, about: dict[str, Any], *, reduced: bool) -> Iterator[str]:
    step = f"{settings.stepfactor}(factor)"
    if settings.stepfactor <= 1:
        step = f"{settings.stepbytes}(bytes)"
    buffers = "Arrays timed by events" if about["buffers"] == "array" else "NumPy arrays"
    yield f"# Collective test starting: {settings.collective}"
    yield (
        f"# pynccl {about['version']}, {about['backend']} backend, {buffers}"
        + ", prepared" * settings.prepared
    )
    yield (
        f"# nThread {settings.nthreads} nGpus {settings.ngpus} "
        f"minBytes {settings.minbytes} maxBytes {settings.maxbytes} step: {step} "
        f"warmup iters: {settings.warmup_iters} iters: {settings.iters} "
        f"agg iters: {settings.agg_iters} validation: {settings.check} graph: {settings.cudagraph}"
    )
    yield "#"
    yield "# Using devices"
    for each in about["devices"]:
        yield "".join(c if c.isprintable() else "?" for c in _DEVICE.format(**each)).rstrip()
    if len(about["devices"]) == 1:
        yield "# One rank has nobody to talk to: pass --ranks N or -g N, or use a launcher."
    if reduced:
        yield "#"
        yield f"# Reducing maxBytes to {settings.maxbytes} due to memory limitation"
    yield "#"
    yield f"#{'':62}out-of-place{'':23}in-place"
    for left, half in (
        (("size", "count", "type", "redop", "root"), ("time", "algbw", "busbw", "#wrong")),
        (("(B)", "(elements)", "", "", ""), ("(us)", "(GB/s)", "(GB/s)", "")),
    ):
        yield "#" + (_LEFT.format(*left) + _HALF.format(*half) * 2)[1:].rstrip()


def lines(settings: Settings, row: Row) -> Iterator[str]:
    text = _LEFT.format(*(row[name] for name in ("size", "count", "type", "redop", "root")))
    for half in (row["out_of_place"], row["in_place"]):
        text += _HALF.format(number(half["time"], 7), *_rates(half))
    yield text
    for half in ("out_of_place", "in_place"):
        if reason := row[half].get("not_captured"):
            yield f"# Timed without a graph, {half.replace('_', ' ')}: {reason}"
    if "pair" not in row:
        return
    titles = ("size", "count", "runs", "what", "p50", "p95", "algbw", "busbw", "#wrong")
    yield _PAIRED.format(*titles)
    for how in ("alone", "together"):
        for prefix, name in (("", settings.collective), ("pair_", row["pair"])):
            part, size, count = (row[prefix + field] for field in (how, "size", "count"))
            times = number(part["p50"], 7), number(part["p95"], 7)
            yield _PAIRED.format(size, count, how, name, *times, *_rates(part))
    times = number(row["both"]["p50"], 7), number(row["both"]["p95"], 7)
    both = _PAIRED.format("", "", "together", "both", *times, "", "", "").rstrip()
    yield f"{both}  overlap {row['overlap']:.0%}"
    yield "#"


def _rates(part: Row) -> tuple[str, str, str]:
    wrong = "N/A" if part["nwrong"] is None else str(part["nwrong"])
    return number(part["alg_bw"], 6), number(part["bus_bw"], 6), wrong


def footer(
    settings: Settings, failures: int, bandwidth: float, fast_enough: bool | None
) -> Iterator[str]:
    verdict = {None: "", True: " OK", False: " FAILED"}[fast_enough]
    yield f"# Out of bounds values : {failures} {'FAILED' if failures else 'OK'}"
    yield f"# Avg bus bandwidth    : {bandwidth:g}{verdict}"
    yield "#"
    yield f"# Collective test concluded: {settings.collective}"
