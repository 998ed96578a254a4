"""CSV files that a spreadsheet opens as they were meant."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsseg.files import write_atomically

_FORMULA_STARTS = ("=", "+", "-", "@")


def csv_lines(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""
    table = io.StringIO()
    csv.writer(table).writerows(map(_as_text, row) for row in rows)
    return table.getvalue()


def write_csv(path: Path, header: Sequence[str], lines: str) -> None:
    """Write a table of `csv_lines` atomically."""
    text = csv_lines([header]) + lines
    # Excel needs a byte-order mark to see accents, and some programs trip over one.
    write_atomically(path, text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
