"""One line of results, and the table of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

_HEADINGS = ("Work", "Unit", "Ours", "Eager", "Compiled", "Floor", "Other checkout", "Notes")


@dataclass
class Row:
    name: str
    unit: str  # Less is better, except in a unit that ends in "/s".
    ours: float
    eager: float | None = None
    compiled: float | None = None
    floor: float | None = None
    notes: dict[str, float | str] = field(default_factory=dict)
    other: float | None = None  # the same work in another checkout


def format_table(rows: Sequence[Row]) -> str:
    """Markdown. A peer's cell also says how many times better ours is, so below 1 the peer is ahead."""
    columns = [column for column in zip(_HEADINGS, *map(_cells, rows), strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    lines = [list(line) for line in zip(*columns, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cells(row: Row) -> list[str]:
    def peer(value: float | None) -> str:
        if not value or not row.ours:
            return ""
        gain = row.ours / value if row.unit.endswith("/s") else value / row.ours
        return f"{_number(value)} ({gain:.2f}x)"

    notes = ", ".join(f"{key} {_number(value)}" for key, value in row.notes.items())
    peers = map(peer, (row.eager, row.compiled, row.floor, row.other))
    return [row.name, row.unit, _number(row.ours), *peers, notes]


def _number(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
