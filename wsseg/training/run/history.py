"""metrics.csv: one row for each logged step, however often the run was killed and resumed."""

import csv
import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from wsseg.files import write_atomically


def read_history(path: Path, last_step: float = math.inf) -> list[dict[str, str]]:
    """The rows up to `last_step`. Later ones, and a line cut short by a kill, will be logged again."""
    if not path.exists():
        return []
    content = path.read_bytes()
    whole_lines = content[: content.rfind(b"\n") + 1].decode()
    try:
        rows = csv.DictReader(io.StringIO(whole_lines, newline=""))
        return [row for row in rows if int(row["step"]) <= last_step]
    except (KeyError, ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} has been changed since the run wrote it. Move it away to resume."
        ) from error


class HistoryLogger(Logger):
    """Lightning's CSVLogger holds rows back, and on resume deletes the file; this one does neither."""

    def __init__(self, path: Path, earlier_rows: list[dict[str, str]]) -> None:
        super().__init__()
        self._path = path
        self._rows: list[dict[str, Any]] = list(earlier_rows)
        self._columns = dict.fromkeys(earlier_rows[0] if earlier_rows else ["step"])
        self._rewrite()

    @property
    def name(self) -> str:
        return "csv"

    @property
    def version(self) -> int:
        return 0

    @property
    def save_dir(self) -> str:
        return str(self._path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The config lies beside the table, as config.yaml."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        same_step = bool(self._rows) and int(self._rows[-1]["step"]) >= (step or 0)
        step = int(self._rows[-1]["step"]) if same_step else step  # Lightning's own callbacks count from 0.
        new_columns = not metrics.keys() <= self._columns.keys()
        self._rows.append({**(self._rows.pop() if same_step else {}), **metrics, "step": step})
        if same_step or new_columns:
            self._columns.update(dict.fromkeys(metrics))
            self._rewrite()
            return
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self._columns).writerow(self._rows[-1])
        except OSError as error:
            raise OSError(f"Could not write {self._path}: {error.strerror}.") from error

    def _rewrite(self) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(self._rows)
        write_atomically(self._path, text.getvalue().encode())
