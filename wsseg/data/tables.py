"""A table of tags: several in a cell, one on each of an image's rows, or a column of 0 and 1 for each."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from wsseg.config.data import Columns, FolderData
from wsseg.data.classes import class_key, is_class, negative_keys, require_class_count
from wsseg.data.columns import MISSING_MARKS, UNCERTAIN, Roles, flag, open_tags_sheet
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.files import is_system_name
from wsseg.data.names import FileIndex, in_other_folders
from wsseg.data.sheets import Sheet

_SEPARATORS = {"space": " ", "comma": ",", "semicolon": ";", "bar": "|"}
_SEPARATOR = re.compile("[,;|\n\r\uff0c\uff1b\uff5c\u3001\u060c\u061b]")  # also as CJK and Arabic write them
# How pandas writes a column of lists, tuples or sets, and one of arrays.
_PYTHON_LIST = re.compile(r"""\[[^\[\]]*\]|[({](['"].*['"],?)?[)}]""", re.DOTALL)
_QUOTED_WORDS = re.compile(r"\[('[^']*'\s+)+'[^']*'\]")
_TAG_KEY = re.compile(r"choices|taxonomy|\w*labels?|categor(y|ies)")  # Label Studio's, and Hugging Face's
_ONLY_CLASS = "object"  # of a table of masks that names no class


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
    rows: list[Row]
    names: set[str]  # every spelling of a tag, the negative ones too
    roles: Roles
    unused: list[str]  # in words, for the check
    unfilled: list[Row]  # Nobody has labelled them yet.

    def describe(self) -> str:
        roles = self.roles
        shown = [
            repr(roles.sheet.cells[c]) for c in (*roles.tags, roles.confidence, roles.runs) if c is not None
        ]
        return "a column of 0 and 1 for each class" if roles.flags else f"the column {some_of(shown)}"


class NoTags(ValueError):
    """A table of images that says nothing about their classes."""


def read_table(
    path: Path, images: FileIndex, settings: FolderData, is_listed: Callable[[str], bool], faults: Faults
) -> Table:
    """The rows that name one of `images`. `is_listed` tells the names that are known to be classes."""
    given = settings.columns or Columns()
    sheet, image = open_tags_sheet(path, given)
    found, lost = _find_images(sheet, image, images, settings.missing == "skip", faults)
    roles = Roles(sheet, image, [cells for _, _, cells in found], given, is_listed)
    plain, unknown = roles.passed_over()
    if not (roles.tags or roles.flags or roles.runs is not None):
        hint = (
            f" Beside the image it has {some_of(list(map(repr, unknown)))}: name one with data.columns.tags."
        )
        raise NoTags(
            f"{path} has neither a `tags` column nor a column of 0 and 1 for each "
            f"class.{hint * bool(unknown)}"
        )
    faults.warn(
        f"{path.name}: these columns are passed over: {{}}. If one holds tags, the split, or a patient, "
        "part or "
        "scene, name it with data.columns.tags, data.columns.split or data.columns.group.",
        list(map(repr, unknown)),
    )
    unused = [f"the column {name!r}" for name in plain] + [
        f"{lost:,} rows of missing images (data.missing)"
    ] * bool(lost)
    table = Table([], {sheet.cells[column] for column in roles.flags}, roles, unused, [])
    require_class_count(len(table.names), path)

    tags_in = _flag_reader(roles, faults) if roles.flags else _cell_reader(roles, settings, is_listed, faults)
    writes_zeros = any(flag(cell) == 0 for column in roles.flags for cell in roles.values[column])
    others = (
        roles.split,
        roles.group,
        roles.mask,
        roles.runs,
        roles.objects,
        roles.confidence,
        roles.annotation,
    )
    for number, name, cells in found:
        split, group, mask, runs, objects, confidence, annotation = (
            "" if c is None else cells[c] for c in others
        )
        if any(cells[sheet.width :]) and sheet.width - 1 not in roles.tags:
            advice = f"Put quotes around a cell that holds {sheet.delimiter!r}."
            faults.errors.append(f"{path.name}, row {number} has more cells than the header. {advice}")
        elif roles.split_in(split) is None:
            advice = "write train, val, test or nothing."
            faults.errors.append(
                f"{path.name}, row {number}: the split is {class_key(split)[:40]!r}; {advice}"
            )
        tags, runs = tags_in(number, cells), "" if runs == "-1" else runs
        table.names.update(tags)
        if (roles.runs is not None and not runs) or (confidence and _is_unlikely(confidence)):
            tags = ()  # The row says that its class is absent.
        # pandas makes floats of a column with gaps.
        group = "" if group in MISSING_MARKS else class_key(group).removesuffix(".0")
        row = Row(number, name, tags, roles.split_in(split) or "", group, mask, runs, objects)
        is_blank = writes_zeros and all(cells[c] in MISSING_MARKS or not cells[c] for c in roles.flags)
        if is_blank:
            table.unfilled.append(row)
        elif tags or annotation or roles.annotation is None:  # Label Studio lists open tasks too.
            table.rows.append(row)
    if "annotator" in sheet.headings:  # In other tables, an annotation is one object.
        opinions = Counter(image for image, _ in {(row.image, frozenset(row.tags)) for row in table.rows})
        text = "Annotations of one image differ, and it gets the tags of them all: {}. Keep the right one."
        faults.warn(text, sorted(image for image, count in opinions.items() if count > 1))
    return table


def _find_images(
    sheet: Sheet, column: int, images: FileIndex, skips_missing: bool, faults: Faults
) -> tuple[list[tuple[int, str, list[str]]], int]:
    """Each row's number, image and cells, and how many were skipped. Other rows are counted, not kept."""
    found, spellings, lost, wrong, example = [], defaultdict(set), 0, 0, ""
    reasons: list[str] = []
    for number, cells in sheet.rows():
        written = cells[column]
        try:
            if name := images.find(written):
                found.append((number, name, cells))
                spellings[name].add(written)
            # A table made from a listing of the folder has rows for system files.
            elif not is_system_name(written.replace("\\", "/").rpartition("/")[2]):
                lost, example = lost + bool(written), example or written
                if len(reasons) < LISTED and not (skips_missing and written):
                    reasons.append(
                        f"row {number}: {images.why_missing(written)}"
                        if written
                        else f"row {number} names no image."
                    )
                wrong += not (skips_missing and written)
        except ValueError as error:
            wrong += 1
            reasons += [f"row {number}: {error}"] if len(reasons) < LISTED else []
    if not found and (skips_missing or lost > LISTED) and lost:
        raise FileNotFoundError(
            f"None of the {lost:,} rows of {sheet.path} names an image in its folder. The first has "
            f"{example[:250]!r}, and the images have names like {min(images.names, default='')!r}. "
            "Name the column of file names with data.columns.image."
        )
    # A missing `1.jpg` or `/old/a/1.jpg` must not pass its tags to a namesake that has a row of its own.
    strays = {
        each
        for name, rivals in spellings.items()
        if len(rivals) > 1
        for each in in_other_folders(name, list(rivals))
    }
    errors = [f"{sheet.path.name}, {reason}" for reason in reasons] + [
        f"{sheet.path.name}, row {number}: the image {cells[column]!r} is missing; {name} has its own row."
        for number, name, cells in found
        if cells[column] in strays and not skips_missing
    ]
    if wrong > len(reasons):
        advice = "If you have only a part of the images, give data.missing=skip."
        errors.append(f"{wrong:,} rows of {sheet.path.name} in all name no one image. {advice}")
    if not found:
        Faults(errors or [f"{sheet.path} has a header but no rows."]).raise_for_errors()
    faults.errors += errors
    return [row for row in found if row[2][column] not in strays], lost if skips_missing else 0


def _is_unlikely(confidence: str) -> bool:
    try:
        return float(confidence.replace(",", ".")) < 0.5
    except ValueError:
        return flag(confidence) == 0


def _flag_reader(roles: Roles, faults: Faults) -> Callable[[int, list[str]], tuple[str, ...]]:
    names, path = {column: roles.sheet.cells[column] for column in roles.flags}, roles.sheet.path
    faults.warn(
        f"{path.name}: cells of -1 (uncertain) count as 0, in the columns {{}}. "
        "Write 1 where the class is there, or take those rows out.",
        [repr(name) for column, name in names.items() if UNCERTAIN in map(flag, roles.values[column])],
    )
    slips = {c: {cell for cell in roles.values[c] - MISSING_MARKS if flag(cell) is None} for c in names}

    def tags_in(number: int, cells: list[str]) -> tuple[str, ...]:
        for column, unnamed in slips.items():
            if cells[column] in unnamed and len(faults.errors) < 5 * LISTED:
                unnamed.remove(cells[column])
                faults.errors.append(
                    f"{path.name}, row {number}: the column {names[column]!r} holds {cells[column][:40]!r}; "
                    "write 0 or 1, or list the classes' columns in data.columns.tags."
                )
        return tuple(name for column, name in names.items() if flag(cells[column]) == 1)

    return tags_in


def _cell_reader(
    roles: Roles, settings: FolderData, is_listed: Callable[[str], bool], faults: Faults
) -> Callable[[int, list[str]], tuple[str, ...]]:
    path, width, negatives = roles.sheet.path, roles.sheet.width, negative_keys(settings.negative_tags)
    separator = _SEPARATORS.get(settings.tag_separator or "", settings.tag_separator)
    written, keys = {cell for column in roles.tags for cell in roles.values[column]}, set()
    marks = {cell for cell in written & MISSING_MARKS if not is_listed(cell)}
    text = (
        f"{path.name}: {{}} is read as an empty cell: the image has no tag. If it is a class, "
        "list it in classes.txt."
    )
    faults.warn(text, [repr(mark) for mark in sorted(marks) if class_key(mark) not in negatives])

    def is_one_tag(cell: str) -> bool:  # A listed name may hold a separator, as ImageNet's do.
        return is_listed(cell) or class_key(cell) in negatives

    if separator is None:
        separator = _spaces_if_plain(
            [cell for cell in written - marks if class_key(cell) not in negatives], is_listed, path, faults
        )

    @cache
    def parse(*cells: str) -> tuple[str, ...]:
        # Unquoted commas spill a list in brackets over several cells.
        parts = [",".join(cells)] if is_one_tag(",".join(cells)) or _is_spilt(cells) else cells
        tags = [
            tag
            for part in parts
            for tag in (
                [part] if is_one_tag(part) else part.split(separator) if separator else split_tags(part)
            )
            if is_class(tag) and (tag.strip() not in MISSING_MARKS or is_listed(tag))
        ]
        keys.update(set(map(class_key, tags)) - negatives)
        advice = " Name their column with data.columns.tags, and what separates them with data.tag_separator."
        require_class_count(len(keys), path, advice)
        return tuple(tags)

    def tags_in(_: int, cells: list[str]) -> tuple[str, ...]:
        own = [cells[column] for column in roles.tags] + (cells[width:] if width - 1 in roles.tags else [])
        return parse(*filter(None, own)) if roles.tags else (_ONLY_CLASS,)

    return tags_in


def _is_spilt(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and cells[0].startswith(("[", "(", "{")) and not cells[0].endswith(("]", ")", "}"))


def _spaces_if_plain(
    cells: list[str], is_listed: Callable[[str], bool], path: Path, faults: Faults
) -> str | None:
    """A space, if a cell is made of words that are listed, or that are tags by themselves in other cells."""
    if any(_SEPARATOR.search(cell) or cell.startswith(("[", "{")) for cell in cells):
        return None
    cut = {tuple(class_key(cell).split()) for cell in cells}
    phrases = sorted(words for words in cut if len(words) > 1 and not is_listed(" ".join(words)))
    if any(all(map(is_listed, words)) for words in phrases):
        return " "
    advice = (
        "For tags separated by spaces, set data.tag_separator=space; "
        "to keep them whole, data.tag_separator=comma."
    )
    joined = [
        words for words in phrases if all((word,) in cut for word in words) or all(map(str.isdecimal, words))
    ]
    if 2 * len(joined) > len(phrases):
        faults.warnings.append(f"{path.name}: {' '.join(joined[0])!r} is read as several tags. {advice}")
        return " "
    uses = Counter(word for words in cut for word in set(words))
    if phrases and (
        joined or len(cut) > len(uses) or any(len(words) > 2 and words[:-1] in cut for words in phrases)
    ):
        faults.warnings.append(f"{path.name}: {' '.join(phrases[0])!r} is read as one class. {advice}")
    return None


def split_tags(text: str) -> list[str]:
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            # pandas makes floats of class numbers.
            return list(_tags_in(json.loads(text, parse_int=str, parse_float=lambda n: n.removesuffix(".0"))))
    if _QUOTED_WORDS.fullmatch(text):
        return text.split("'")[1::2]
    if _PYTHON_LIST.fullmatch(text):
        return [tag.strip().strip("'\"") for tag in _SEPARATOR.split(text[1:-1])]
    return _SEPARATOR.split(text)


def _tags_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key in filter(_TAG_KEY.fullmatch, value):
            # A taxonomy gives the path to each tag.
            yield from _tags_in([path[-1:] for path in value[key] or ()] if key == "taxonomy" else value[key])
    elif isinstance(value, list):
        for item in value:
            yield from _tags_in(item)
    elif value is not None:
        yield str(value)
