"""Latency and bandwidth of a two-rank all-reduce, from the rows of the curve."""

from pathlib import Path

from .cases import size_text
from .report import Row, machine

COLORS = {"pynccl": "#0072b2", "Open MPI": "#d55e00", "MPICH": "#009e73", "Gloo": "#777777"}


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    for (name, color), marker in zip(COLORS.items(), "os^d", strict=True):
        points = [(row.nbytes, {"pynccl": row.figure, **row.peers}.get(name)) for row in rows]
        if points := [(size, seconds) for size, seconds in points if seconds]:
            style = {"color": color, "marker": marker, "markersize": 4}
            style["label"] = "Gloo (in place)" if name == "Gloo" else name
            sizes = [size for size, _ in points]
            latency.plot(sizes, [seconds * 1e6 for _, seconds in points], **style)
            bandwidth.plot(sizes, [size / seconds / 1e9 for size, seconds in points], **style)
    latency.set(yscale="log", ylabel="time per call (µs), lower is better")
    bandwidth.set(ylim=(0, None), ylabel="bus bandwidth (GB/s), higher is better")
    ticks = [row.nbytes for row in rows][::2]
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [size_text(size) for size in ticks])
        axes.set_xlabel("message size")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    latency.legend(frameon=False)
    title = f"All-reduce of NumPy float32 on two ranks: {machine()['processor']}"
    figure.suptitle(title, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
