"""The cells of a table, as spreadsheets and tools save it and as people type it."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from wsseg.data.classes import class_key
from wsseg.data.faults import parsing
from wsseg.data.files import parse_json, read_file, read_lines
from wsseg.data.limits import MAX_LINE

# In order of preference, as `heading` spells them.
IMAGE_HEADINGS = (
    *("image", "images", "imagepath", "imagefile", "imagename", "filename", "filepath", "file", "path"),
    *("photo", "img", "imageid", "imageindex", "imagefilename", "imgpath", "imgname", "fname", "url"),
)
WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
# How R, pandas, spreadsheets and databases write an empty cell.
MISSING_MARKS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_TITLE_ROWS = 100


def heading(cell: str) -> str:
    """Headings are compared without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", class_key(cell.removeprefix("# "))).removesuffix(":")


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    cells: dict[str, str]  # by the header's cells
    surplus: list[str]  # those past the last heading, as unquoted delimiters make them

    def cell(self, column: str) -> str:
        """Empty for a mark such as NA, and for the column ""."""
        text = self.cells.get(column, "")
        return "" if text in MISSING_MARKS else text


class Sheet(NamedTuple):
    path: Path
    columns: list[str]
    rows: Iterable[Row]  # those that hold anything. They can be read once.
    delimiter: str = ","

    def column(self, headings: Sequence[str]) -> str:
        """The column with the first of these headings that the table has, or ""."""
        columns = {heading(column): column for column in reversed(self.columns)}
        return next((columns[name] for name in headings if name in columns), "")


def open_sheet(path: Path, wanted: Sequence[Sequence[str]], advice: str = "") -> Sheet:
    """The header is the row near the top that has the first of the `wanted` columns, and most of the others.

    Each column is given by the headings that it may have.
    """
    if path.suffix.lower() in WORKBOOKS:
        raise ValueError(f'{path} is a workbook. Save its table as "CSV UTF-8".')
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        sheets = [sheet_of(_read_objects(path), path)]
    else:
        sheets = [
            Sheet(path, columns, _rows(path, number, columns, delimiter), delimiter)
            for number, line in enumerate(islice(read_lines(path), _TITLE_ROWS), 1)
            for delimiter in ",;\t|"
            if (columns := _split_header(line, delimiter))
        ]
    if not (candidates := [sheet for sheet in sheets if sheet.columns[1:] and sheet.column(wanted[0])]):
        needs = " and ".join(f"`{headings[0]}`" for headings in wanted)
        found = f"it starts with {','.join(sheets[0].columns)[:160]!r}" if sheets else "it is empty"
        raise ValueError(f"{path} needs a header row with the columns {needs}, but {found}.{advice}")

    def rank(sheet: Sheet) -> tuple[int, bool, int]:
        found = [sheet.column(headings) for headings in wanted]
        return sum(map(bool, found)), heading(found[0]) == wanted[0][0], len(sheet.columns)

    sheet = max(candidates, key=rank)
    names = sorted(filter(None, map(class_key, sheet.columns)))
    if twice := [name for name, following in pairwise(names) if name == following]:
        raise ValueError(f"{path} has two columns named {twice[0]!r}. Rename or delete one.")
    return sheet


def _split_header(line: str, delimiter: str) -> list[str]:
    """Spreadsheets pad every row to the longest, so empty cells at the end do not count.

    A `tag` that is repeated gets a number.
    """
    cells = csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    columns = [cell.strip() for cell in next(cells, [])]
    while columns and not columns[-1]:
        columns.pop()
    repeats = [cell.lower() in ("tag", "label") and cell in columns[:at] for at, cell in enumerate(columns)]
    return [f"{cell} {at}" if repeats[at] else cell for at, cell in enumerate(columns)]


def _rows(path: Path, number: int, columns: list[str], delimiter: str) -> Iterator[Row]:
    """Those below the header, which is the line with this `number`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = (line.rstrip(" \r\n") + "\n" for line in islice(read_lines(path), number, None))
    width, header = len(columns), list(map(class_key, columns))
    try:
        # Strict, or an unclosed quote would swallow the rows below it.
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
            number, texts = number + 1, list(map(str.strip, row))
            cells = dict(zip_longest(columns, texts[:width], fillvalue=""))
            cells.pop("", None)
            may_be_header = class_key(cells[columns[-1]]) == header[-1]  # Joined files repeat it.
            if any(texts) and not (may_be_header and list(map(class_key, texts[:width])) == header):
                yield Row(number, cells, [text for text in texts[width:] if text])
    except csv.Error as error:
        raise ValueError(
            f"{path}, row {number + 1} cannot be read ({error}). "
            "Look for a quotation mark that is not closed, or for text after a closing one."
        ) from None


def sheet_of(objects: Any, path: Path) -> Sheet:
    """A list of JSON objects as rows. Label Studio's full export becomes what its CSV export is."""
    if not isinstance(objects, list) or not all(isinstance(entry, dict) for entry in objects):
        raise ValueError(f"{path} is not a table: it must hold one JSON object for each row.")
    if objects and all(isinstance(task.get("data"), dict) and "annotations" in task for task in objects):
        with parsing(path):
            objects = [
                task["data"] | {"annotation_id": number, "annotator": "", "tags": _regions(annotation)}
                for task in objects
                for number, annotation in enumerate(task["annotations"])  # A model's `predictions` are not.
                if not annotation.get("was_cancelled")
            ]
    columns = list(dict.fromkeys(key for entry in objects for key in entry))
    cells = ({key: _as_cell(entry.get(key)) for key in columns} for entry in objects)
    return Sheet(path, columns, (Row(number, own, []) for number, own in enumerate(cells, 1)))


def _regions(annotation: dict[str, Any]) -> list[dict[str, Any]]:
    sizes = ("original_width", "original_height")
    results = [result for result in annotation["result"] if "value" in result]
    return [result["value"] | {key: result[key] for key in sizes if key in result} for result in results]


def _read_objects(path: Path) -> Any:
    if path.suffix.lower() == ".jsonl":
        lines = enumerate(read_lines(path), 1)
        return [parse_json(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    content = read_file(path)
    if path.suffix.lower() == ".json":
        return parse_json(content, path)
    try:
        from pyarrow import BufferReader, parquet
    except ImportError:
        raise ImportError(f'{path} needs pyarrow: pip install "wsseg[parquet]". Or save it as CSV.') from None
    with parsing(f"{path} is not a Parquet table"):
        return parquet.read_table(BufferReader(content)).to_pylist()


def _as_cell(value: Any) -> str:
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, default=str)
