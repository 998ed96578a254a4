"""What each column of a table of tags is for."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

from wsseg.config.data import Columns
from wsseg.data.classes import class_key, is_class
from wsseg.data.faults import some_of
from wsseg.data.files import texts
from wsseg.data.masks import MASK_SUFFIXES
from wsseg.data.names import SPLIT_NAMES
from wsseg.data.sheets import ANNOTATION_HEADING, IMAGE_HEADINGS, Sheet, heading, open_sheet

UNCERTAIN = -1
# How R, pandas, spreadsheets and databases write an empty cell.
MISSING_MARKS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_FLAG_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), 1),
    **dict.fromkeys(("false", "no", "n"), 0),
}

# Headings, as `heading` spells them. Each list is in order of preference.
_TAGS = (
    *("tags", "tag", "tag(s)", "labels", "label", "classes", "class", "categories", "category"),
    *("findinglabels", "labelname", "classname", "classid", "choice", "choices", "objects"),
)
_NUMBERED_TAGS = re.compile(r"(tags?|label)\d+")
_SPLITS = ("split", "subset")
_MAYBE_SPLITS = ("set", "dataset", "partition", "phase", "usage", "fold", "stage", "mode", "traintest")
_SPLIT_FLAG = re.compile(rf"(?:is|in)({'|'.join(SPLIT_NAMES)})")
_GROUPS_BY_NAME = (
    "group patient subject participant donor case specimen slide study part serial wafer scene video"
)
_GROUPS_BY_NUMBER = (
    "person animal plant tree lesion sample scan series exam well plot field tile source parent unit"
)
_GROUPS = [
    thing + number
    for thing in f"{_GROUPS_BY_NAME} {_GROUPS_BY_NUMBER}".split()
    for number in ("id", "uid", "no", "no.", "nr", "number", "#", "code", "name", "")
    if number not in ("name", "") or thing in _GROUPS_BY_NAME.split()  # `plant` alone may be its species.
]
_MASKS = re.compile(r"(mask|segmentation|annotation|label)(path|file|filename)|mask")
_PLAINLY_UNUSED = re.compile(
    r"|#|id|imageid|index|no\.?|row|unnamed:\d+|notes?|comments?|width|height"
    r"|annotator|annotationid|leadtime|createdat|updatedat"  # Label Studio's
)
_BOOKKEEPING = re.compile(
    r"(is|has|in|for)?((cv|k)?fold\d*|cv|holdout|heldout|test|val|valid|validation|training|batch|version|sex|gender"
    r"|reviewed|verified|checked|labell?ed|annotated|done|excluded?|included?|ignored?|skip|keep|used?|duplicate"
    r"|augmented)|(is|in|for)train|hasmask"
)


@lru_cache(maxsize=256)
def flag(cell: str) -> int | None:
    """0, 1 or UNCERTAIN; None for a cell that says none of them."""
    try:
        return {0.0: 0, 1.0: 1, -1.0: UNCERTAIN}.get(float(cell.replace(",", ".")))
    except ValueError:
        return _FLAG_WORDS.get(cell.lower())


def open_tags_sheet(path: Path, given: Columns) -> tuple[Sheet, int]:
    """The table, and its column of images."""
    images, tags = [heading(name) for name in texts(given.image)] or IMAGE_HEADINGS, texts(given.tags)

    def rank(sheet: Sheet) -> tuple[bool, bool, int] | None:
        if (image := sheet.column(images)) is None:
            return None
        return (
            sheet.column(list(map(heading, tags)) or _TAGS) is not None,
            sheet.headings[image] == "image",
            sheet.width,
        )

    needs = f"`{given.image or 'image'}` and `{tags[0] if tags else 'tags'}`"
    sheet = open_sheet(
        path, rank, needs, " Name other columns with data.columns.image and data.columns.tags."
    )
    sheet.require_once(image := sheet.column(images) or 0)
    return sheet, image


class Roles:
    """Column numbers by role. The tags are written out in `tags`, or else are the headings of `flags`.

    Args:
        sheet, image: From `open_tags_sheet`.
        rows: Its cells.
        given: The headings that the user named.
        is_listed: Whether a name is known to be a class.
    """

    def __init__(
        self,
        sheet: Sheet,
        image: int,
        rows: Sequence[list[str]],
        given: Columns,
        is_listed: Callable[[str], bool],
    ) -> None:
        self.sheet, self.image, self._is_listed = sheet, image, is_listed
        self.values = [{row[column] for row in rows} - {""} for column in range(sheet.width)]
        named = self._given("tags", given.tags)
        self._free = [
            c for c in range(sheet.width) if c not in (image, *named) and not is_listed(sheet.cells[c])
        ]

        self.split = next(iter(self._given("split", given.split) or self._splits()), None)
        self.runs = sheet.column(["encodedpixels"])
        self.mask = next(filter(self._names_masks, self._free), None)
        self.group = None if given.group is False else next(iter(self._given("group", given.group)), None)
        self.tags, self.flags = self._named(named) if named else self._tags_and_flags()
        if given.group is None and (self.tags or self.flags or self.runs is not None):
            unused = [
                c
                for c in self._free
                if c not in self.flags and self.values[c] and sheet.headings[c] in _GROUPS
            ]
            self.group = min(unused, key=lambda column: _GROUPS.index(sheet.headings[column]), default=None)
        self.confidence = sheet.column(["confidence"]) if self.tags else None
        self.objects = sheet.column(["objects"]) if self.tags else None
        self.annotation = sheet.column([ANNOTATION_HEADING])

    def split_in(self, cell: str) -> str | None:
        """The split that a cell of that column names: "" for none, and None if it is not understood."""
        if (match := _SPLIT_FLAG.fullmatch(self.sheet.headings[self.split or 0])) and flag(cell) in (0, 1):
            named = SPLIT_NAMES[match[1]]
            return named if flag(cell) else "val" if named == "train" else "train"
        return SPLIT_NAMES.get(class_key(cell)) if class_key(cell) else ""

    def describe(self) -> str:
        """Where the tags are, in words."""
        shown = [repr(self.sheet.cells[c]) for c in (*self.tags, self.confidence, self.runs) if c is not None]
        return "a column of 0 and 1 for each class" if self.flags else f"the column {some_of(shown)}"

    def passed_over(self) -> tuple[list[str], list[str]]:
        """The headings of the columns with no role: those that plainly have none, and the others."""
        used = {*self._fixed(), *self.tags, *self.flags, self.confidence, self.objects}
        names = [cell for column, cell in enumerate(self.sheet.cells) if cell and column not in used]
        plain = [name for name in names if _PLAINLY_UNUSED.fullmatch(heading(name)) or not is_class(name)]
        return plain, [name for name in names if name not in plain]

    def _fixed(self) -> tuple[int | None, ...]:
        return self.image, self.split, self.group, self.runs, self.mask

    def _given(self, role: str, names: object) -> list[int]:
        for name in texts(names):
            if heading(name) not in self.sheet.headings:
                found = some_of([repr(cell) for cell in self.sheet.cells if cell], 20)
                raise ValueError(
                    f"data.columns.{role}: {self.sheet.path} has no column {name!r}. It has {found}."
                )
        return [self.sheet.headings.index(heading(name)) for name in texts(names)]

    def _splits(self) -> list[int]:
        headings, words = self.sheet.headings, [set(map(class_key, cells)) for cells in self.values]
        return [
            *(c for c in self._free if headings[c] in _SPLITS),
            *(
                c
                for c in self._free
                if headings[c] in _MAYBE_SPLITS and words[c] and words[c] <= SPLIT_NAMES.keys()
            ),
            *(c for c in self._free if _SPLIT_FLAG.fullmatch(headings[c]) and self._holds_flags(c)),
        ]

    def _names_masks(self, column: int) -> bool:
        cells = self.values[column]
        is_named = _MASKS.fullmatch(self.sheet.headings[column])
        return bool(is_named and cells and all(cell.lower().endswith(MASK_SUFFIXES) for cell in cells))

    def _holds_flags(self, column: int, slips: int = 0) -> bool:
        cells = self.values[column] - MISSING_MARKS
        others = sum(flag(cell) is None for cell in cells)
        return others < len(cells) and others <= slips

    def _named(self, columns: list[int]) -> tuple[list[int], list[int]]:
        are_flags = all(self._holds_flags(column) or not self.values[column] for column in columns)
        is_tag_heading = len(columns) == 1 and self.sheet.headings[columns[0]] in _TAGS
        return ([], columns) if are_flags and not is_tag_heading else (columns, [])

    def _tags_and_flags(self) -> tuple[list[int], list[int]]:
        sheet = self.sheet
        columns = [column for column in range(sheet.width) if column not in self._fixed()]
        first = next((name for name in _TAGS if name in sheet.headings), None)
        written = [
            c for c in columns if sheet.headings[c] == first or _NUMBERED_TAGS.fullmatch(sheet.headings[c])
        ]
        flags = [column for column in columns if column not in written and self._is_class(column)]
        # Beside a column for each class, `category` tells the kind of thing that was photographed.
        is_kind = first in ("category", "categories") and sum(map(self._holds_flags, flags)) > 1
        is_kind = is_kind and not any(
            self._is_listed(cell) for column in written for cell in self.values[column]
        )
        return (written, []) if (written or self.runs is not None) and not is_kind else ([], flags)

    def _is_class(self, column: int) -> bool:
        """A class's column may hold a slip or two. An age, or a count, holds other numbers as a rule."""
        cell, name = self.sheet.cells[column], self.sheet.headings[column]
        if self._is_listed(cell):
            return True
        is_number = cell.lower().endswith(("#", " id", "_id"))
        if not is_class(cell) or is_number or _PLAINLY_UNUSED.fullmatch(name) or _BOOKKEEPING.fullmatch(name):
            return False
        return not self.values[column] or self._holds_flags(column, slips=0 if name in _GROUPS else 2)
