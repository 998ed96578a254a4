"""A table of tags: several in a cell, one on each of an image's rows, or a column of 0 and 1 for each."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from wsseg.config.data import Columns, FolderData
from wsseg.data.classes import class_key, require_class_count
from wsseg.data.columns import MISSING_MARKS, Roles, flag, open_tags_sheet
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.files import is_system_name
from wsseg.data.names import FileIndex, in_other_folders
from wsseg.data.sheets import Sheet
from wsseg.data.tag_cells import cell_reader, flag_reader

_Found = list[tuple[int, str, list[str]]]  # each row's number, image and cells


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    image: str  # as the index names it
    tags: tuple[str, ...]
    split: str  # empty where none is given, as are the others
    group: str
    mask: str
    runs: str
    objects: str


@dataclass
class Table:
    roles: Roles
    names: set[str]  # every spelling of a tag, the negative ones too
    unused: list[str]  # in words, for the check
    rows: list[Row] = field(default_factory=list)
    unfilled: list[Row] = field(default_factory=list)  # blank, where other rows write their 0s


class NoTags(ValueError):
    """A table of images that says nothing about their classes."""


def read_table(
    path: Path, images: FileIndex, settings: FolderData, is_listed: Callable[[str], bool], faults: Faults
) -> Table:
    """The rows that name one of `images`. `is_listed` tells the names that are known to be classes."""
    given = settings.columns or Columns()
    sheet, image = open_tags_sheet(path, given)
    found, skipped = _find_images(sheet, image, images, settings.missing == "skip", faults)
    roles = Roles(sheet, image, [cells for _, _, cells in found], given, is_listed)
    table = Table(roles, {sheet.cells[column] for column in roles.flags}, _unused_columns(roles, faults))
    if skipped:
        table.unused.append(f"{skipped:,} rows of missing images (data.missing)")
    require_class_count(len(table.names), path)

    tags_in = flag_reader(roles, faults) if roles.flags else cell_reader(roles, settings, is_listed, faults)
    writes_zeros = any(flag(cell) == 0 for column in roles.flags for cell in roles.values[column])
    for number, name, cells in found:
        tags = tags_in(number, cells)
        table.names.update(tags)
        row = _row(roles, number, name, cells, tags, faults)
        if writes_zeros and all(
            cells[column] in MISSING_MARKS or not cells[column] for column in roles.flags
        ):
            table.unfilled.append(row)
        elif tags or roles.annotation is None or cells[roles.annotation]:  # Label Studio lists open tasks.
            table.rows.append(row)
    if "annotator" in sheet.headings:  # In other tables, an annotation is one object.
        opinions = Counter(image for image, _ in {(row.image, frozenset(row.tags)) for row in table.rows})
        text = "Annotations of one image differ, and it gets the tags of them all: {}. Keep the right one."
        faults.warn(text, sorted(image for image, count in opinions.items() if count > 1))
    return table


def _unused_columns(roles: Roles, faults: Faults) -> list[str]:
    path, (plain, unknown) = roles.sheet.path, roles.passed_over()
    names = list(map(repr, unknown))
    if not (roles.tags or roles.flags or roles.runs is not None):
        hint = f" Beside the image it has {some_of(names)}: name one with data.columns.tags." if names else ""
        raise NoTags(f"{path} has neither a `tags` column nor a column of 0 and 1 for each class.{hint}")
    faults.warn(
        f"{path.name}: these columns are passed over: {{}}. If one holds tags, the split, or a patient, part "
        "or scene, name it with data.columns.tags, data.columns.split or data.columns.group.",
        names,
    )
    return [f"the column {name!r}" for name in plain]


def _row(
    roles: Roles, number: int, image: str, cells: list[str], tags: tuple[str, ...], faults: Faults
) -> Row:
    def cell(column: int | None) -> str:
        return "" if column is None or cells[column] in MISSING_MARKS else cells[column]

    sheet, split = roles.sheet, roles.split_in(cell(roles.split))
    if any(cells[sheet.width :]) and sheet.width - 1 not in roles.tags:
        faults.errors.append(
            f"{sheet.path.name}, row {number} has more cells than the header. "
            f"Put quotes around a cell that holds {sheet.delimiter!r}."
        )
    elif split is None:
        faults.errors.append(
            f"{sheet.path.name}, row {number}: the split is {cell(roles.split)[:40]!r}; "
            "write train, val, test or nothing."
        )
    runs = "" if cell(roles.runs) == "-1" else cell(roles.runs)
    if (roles.runs is not None and not runs) or _is_unlikely(cell(roles.confidence)):
        tags = ()  # The row says that its class is absent.
    group = class_key(cell(roles.group)).removesuffix(".0")  # pandas makes floats of a column with gaps.
    return Row(number, image, tags, split or "", group, cell(roles.mask), runs, cell(roles.objects))


def _is_unlikely(confidence: str) -> bool:
    try:
        return bool(confidence) and float(confidence.replace(",", ".")) < 0.5
    except ValueError:
        return flag(confidence) == 0


def _find_images(
    sheet: Sheet, column: int, images: FileIndex, may_skip: bool, faults: Faults
) -> tuple[_Found, int]:
    """The rows that have an image, and how many were skipped. The others are counted, and only a few kept."""
    found: _Found = []
    errors: list[str] = []
    missing, faulty, example = 0, 0, ""
    for number, cells in sheet.rows():
        written, reason = cells[column], ""
        try:
            if name := images.find(written):
                found.append((number, name, cells))
                continue
        except ValueError as error:
            reason = f": {error}"
        if not written:
            reason = " names no image."
        elif not reason:
            if is_system_name(written.replace("\\", "/").rpartition("/")[2]):  # A folder's listing has them.
                continue
            missing, example = missing + 1, example or written
            if may_skip:
                continue
        faulty += 1
        if faulty <= LISTED:
            errors.append(f"{sheet.path.name}, row {number}{reason or f': {images.why_missing(written)}'}")

    if not found and missing > (0 if may_skip else LISTED):
        raise FileNotFoundError(
            f"None of the {missing:,} rows of {sheet.path} names an image in its folder. The first has "
            f"{example[:250]!r}, and the images have names like {min(images.names, default='')!r}. "
            "Name the column of file names with data.columns.image."
        )
    if not found:
        Faults(errors or [f"{sheet.path} has a header but no rows."]).raise_for_errors()
    if faulty > LISTED:
        errors.append(
            f"{faulty:,} rows of {sheet.path.name} in all name no one image. "
            "If you have only a part of the images, give data.missing=skip."
        )
    faults.errors += errors
    return _without_namesakes(
        sheet, column, found, Faults() if may_skip else faults
    ), missing if may_skip else 0


def _without_namesakes(sheet: Sheet, column: int, found: _Found, faults: Faults) -> _Found:
    """A missing `1.jpg` or `/old/a/1.jpg` must not pass its tags to a namesake that has a row of its own."""
    spellings = defaultdict(set)
    for _, name, cells in found:
        spellings[name].add(cells[column])
    rivals = {name: list(own) for name, own in spellings.items() if len(own) > 1}
    strays = {written for name in rivals for written in in_other_folders(name, rivals[name])}
    faults.errors += [
        f"{sheet.path.name}, row {number}: the image {cells[column]!r} is missing; {name} has its own row."
        for number, name, cells in found
        if cells[column] in strays
    ]
    return [row for row in found if row[2][column] not in strays]
