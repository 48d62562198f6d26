"""The benchmark's table. It is printed from the rows that the JSON holds, so a saved run reads the same."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Row = dict[str, Any]

_MODEL_AXES = ("batch,in,out", "tokens")  # the second in runs that 0.1.0 saved
_RANGES = {
    "M,N,K": {"M <= 32": range(1, 33), "M <= 64": range(1, 65), "M >= 128": range(128, 2**31)},
    "M,E,T,H,I": {"M <= 128": range(1, 129), "M >= 1024": range(1024, 2**31)},
}
_LINE = "{:<20}{:>11}{:>10}{:>9}{:>9}{:>10}  {:<18}  {}"


def table(rows: Iterable[Row]) -> Iterator[str]:
    """Lines, each as soon as its row has come."""
    for title, group in itertools.groupby(rows, key=lambda row: f"{row['set']}: {row['op']}, {row['dtype']}"):
        section: list[Row] = []
        for row in group:
            if not section:
                yield f"\n{title}"
                yield _LINE.format(row["axes"], "us", "speed-up", "GB/s", "TFLOP/s", "error", "against (us)", "plan")
            section.append(row)
            yield _line(row)
        yield from _summary(section)


def _line(row: Row) -> str:
    shape = ",".join(map(str, row["shape"]))
    if "us" not in row:
        return f"{shape:<20}FAILED: {row['failure']}"
    formats = {"us": "{:.2f}", "speedup": "{:.2f}x", "gb_per_s": "{:.1f}", "tflop_per_s": "{:.3g}", "error": "{:.1e}"}
    figures = ["-" if row[key] is None else text.format(row[key]) for key, text in formats.items()]
    against = ", ".join(f"{name} {us:.2f}" for name, us in row["yardstick_us"].items())
    # Where the yardstick is a floor, targets are stated as multiples of its time.
    floor = row["speedup"] and not row["tflop_per_s"] and row["axes"] not in _MODEL_AXES
    multiple = f"{1 / row['speedup']:.2f}x the time" if floor else None
    notes = "; ".join(filter(None, [row["failure"], multiple, row["plan"], _reading(row)]))
    return _LINE.format(shape, *figures, against, notes).rstrip()


def _reading(row: Row) -> str | None:
    if not row.get("read_us"):
        return None
    share = row["read_us"] / row["us"]
    return f"{share:.0%} of the speed of reading, {row['gb_per_s'] / share:.1f} GB/s"


def _summary(section: Sequence[Row]) -> Iterator[str]:
    """Geometric means over the section and over ranges of M. A failed row voids every mean that it belongs to."""
    if section[0]["axes"] in _MODEL_AXES:  # decoding and prefill have no useful mean
        return
    parts = {"all": list(section)}
    for name, ms in _RANGES.get(section[0]["axes"], {}).items():
        if (part := [row for row in section if row["shape"][0] in ms]) not in parts.values():
            parts[name] = part
    for name, part in parts.items():
        if len(part) > 1 and all(not row["failure"] and row["speedup"] for row in part):
            speedups = [row["speedup"] for row in part]
            yield f"geometric mean, {name}: {statistics.geometric_mean(speedups):.3f}x (lowest {min(speedups):.2f}x)"
