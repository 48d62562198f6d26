"""Draws a sweep: speed-up over M for each layer, beside the most that the hardware allows."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from aiter_go._bench.report import Row


def draw(rows: Sequence[Row], title: str, file: Path) -> None:
    layers: dict[tuple[int, ...], dict[str, list[Row]]] = {}
    for row in sorted(rows, key=lambda row: row["shape"][0]):
        if row.get("read_us") and not row["failure"]:
            layers.setdefault(tuple(row["shape"][1:]), {}).setdefault(row["op"], []).append(row)
    if not layers:
        raise ValueError("there is nothing to plot: the run has no good row of the set `sweep`")

    figure = Figure(figsize=(max(4.2 * len(layers), 7), 4), layout="constrained")
    panels = figure.subplots(1, len(layers), sharey=True, squeeze=False)[0]
    for panel, ((n, k), ops) in zip(panels, layers.items(), strict=True):
        for op, curve in ops.items():
            ms = [row["shape"][0] for row in curve]
            (line,) = panel.plot(ms, [row["speedup"] for row in curve], marker=".", label=op)
            panel.plot(ms, limits(curve), linestyle="--", linewidth=1, color=line.get_color(), label=f"{op}: limit")
        panel.axhline(1, color="gray", linewidth=0.8)
        panel.set_xscale("log", base=4)
        panel.xaxis.set_major_formatter(ScalarFormatter())
        panel.set(title=f"N = {n}, K = {k}", xlabel="M")
        panel.grid(alpha=0.3)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("speed-up over torch")
    panels[-1].legend()
    figure.suptitle(title)
    with rc_context({"svg.fonttype": "none"}):  # text as text keeps an SVG small
        figure.savefig(file, dpi=150)


def limits(curve: Sequence[Row]) -> list[float]:
    """The speed-ups of a kernel bound only by reading the weights, or by torch's best rate of arithmetic."""
    points = [(row["shape"][0], min(row["yardstick_us"].values()), row["read_us"]) for row in curve]
    best_us_per_row = min(torch_us / m for m, torch_us, _ in points)
    return [torch_us / max(read_us, m * best_us_per_row) for m, torch_us, read_us in points]
