"""The cells of a table, as spreadsheets and tools save it and as people type it."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from wsseg.data.classes import class_key
from wsseg.data.faults import parsing
from wsseg.data.files import parse_json, read_lines
from wsseg.data.limits import MAX_LINE, MAX_TABLE_BYTES, require_size

# In order of preference, as `heading` spells them.
IMAGE_HEADINGS = (
    *("image", "images", "imagepath", "imagefile", "imagename", "filename", "filepath", "file", "path"),
    *("photo", "img", "imageid", "imageindex", "imagefilename", "imgpath", "imgname", "fname"),
)
ANNOTATION_HEADING = "annotationid"  # Label Studio's
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_TITLE_ROWS = 100
_DELIMITERS = ",;\t|"


def heading(cell: str) -> str:
    """Headings are compared without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", class_key(cell.removeprefix("# "))).removesuffix(":")


@dataclass(frozen=True)
class Sheet:
    """A header row, and the way to the rows below it."""

    path: Path
    cells: list[str]
    number: int = 0
    delimiter: str = ","
    objects: Sequence[Mapping[str, Any]] | None = None  # the rows of a JSON or Parquet table

    @cached_property
    def headings(self) -> list[str]:
        return [heading(cell) for cell in self.cells]

    @cached_property
    def width(self) -> int:
        """Spreadsheets pad every row to the longest, so empty headings at the end do not count."""
        return max((column for column, cell in enumerate(self.cells) if cell), default=-1) + 1

    def column(self, names: Sequence[str]) -> int | None:
        """The column of the first of these headings that the table has."""
        return next((self.headings.index(name) for name in names if name in self.headings), None)

    def require_once(self, column: int) -> None:
        if self.headings.count(self.headings[column]) > 1:
            raise ValueError(f"{self.path} has two columns named {self.cells[column]!r}. Keep one.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that holds anything, padded to the header, with its number as a spreadsheet shows it."""
        if self.objects is not None:
            for number, entry in enumerate(self.objects, 1):
                yield number, [_as_cell(entry.get(key)) for key in self.cells]
            return
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        lines = (line.rstrip(" \r\n") + "\n" for line in islice(read_lines(self.path), self.number, None))
        number, keys, last = self.number, list(map(class_key, self.cells)), self.width - 1
        try:
            # Strict, or an unclosed quote would swallow the rows below it.
            for row in csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True):
                number += 1
                cells = [*map(str.strip, row), *[""] * (len(keys) - len(row))]
                # Joined files repeat their header.
                is_header = (
                    cells[last].lower() == self.cells[last].lower()
                    and list(map(class_key, cells[: len(keys)])) == keys
                )
                if any(cells) and not is_header:
                    yield number, cells
        except csv.Error as error:
            raise ValueError(
                f"{self.path}, row {number + 1} cannot be read ({error}). "
                "Look for a quotation mark that is not closed, or for text after a closing one."
            ) from None


def open_sheet(path: Path, rank: Callable[[Sheet], Any], needs: str, advice: str = "") -> Sheet:
    """The row near the top, and the delimiter, that `rank` puts highest. It gives None for no header."""
    if path.suffix.lower() in WORKBOOKS:
        raise ValueError(f'{path} is a workbook. Save its table as "CSV UTF-8".')
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        sheets = [sheet_of(_read_objects(path), path)]
        first = ",".join(sheets[0].cells)
    else:
        lines = list(islice(read_lines(path), _TITLE_ROWS))
        first = next((line.strip() for line in lines if line.strip()), "")
        sheets = [
            Sheet(path, [cell.strip() for cell in cells], number, delimiter)
            for number, line in enumerate(lines, 1)
            for delimiter in _DELIMITERS
            for cells in csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
        ]
    candidates = [sheet for sheet in sheets if sum(map(bool, sheet.cells)) > 1 and rank(sheet) is not None]
    if not candidates:
        found = f"it starts with {first[:160]!r}" if first else "it is empty"
        raise ValueError(f"{path} needs a header row with the columns {needs}, but {found}.{advice}")
    return max(candidates, key=rank)


def sheet_of(objects: Any, path: Path) -> Sheet:
    """A list of JSON objects as rows. Label Studio's full export gives a row for each annotation."""
    if not isinstance(objects, list) or not all(isinstance(entry, dict) for entry in objects):
        raise ValueError(f"{path} is not a table: it must hold one JSON object for each row.")
    if objects and all(isinstance(task.get("data"), dict) and "annotations" in task for task in objects):
        with parsing(path):
            objects = [
                task["data"] | _label_studio_row(annotation)
                for task in objects
                for annotation in task["annotations"]  # A model's `predictions` are not labels.
                if not annotation.get("was_cancelled")
            ]
    return Sheet(path, list(dict.fromkeys(key for entry in objects for key in entry)), objects=objects)


def _label_studio_row(annotation: dict[str, Any]) -> dict[str, Any]:
    """As its CSV export has it."""
    regions = [
        result["value"] | {key: result[key] for key in ("original_width", "original_height") if key in result}
        for result in annotation["result"]
        if "value" in result
    ]
    return {
        "annotation_id": annotation.get("id", 0),
        "annotator": annotation.get("completed_by"),
        "tags": regions,
    }


def _read_objects(path: Path) -> Any:
    require_size(path, MAX_TABLE_BYTES, "a table or list")
    if path.suffix.lower() == ".json":
        return parse_json(path.read_bytes(), path)
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(read_lines(path), 1)
        return [parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    try:
        from pyarrow import parquet
    except ImportError:
        raise ImportError(f'{path} needs pyarrow: pip install "wsseg[parquet]". Or save it as CSV.') from None
    with parsing(f"{path} is not a Parquet table"):
        return parquet.read_table(path).to_pylist()


def _as_cell(value: Any) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, default=str)
