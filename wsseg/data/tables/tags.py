"""A table of tags: several in a cell, one on each of an image's rows, or a column of 0 and 1 for each."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from posixpath import dirname, join, normpath
from typing import Any

from wsseg.config.data import Columns
from wsseg.data.classes import ClassList, class_key, is_class, require_class_count
from wsseg.data.faults import LISTED, Faults, some_of
from wsseg.data.files import fold, is_system_name, texts
from wsseg.data.names import OUTSIDE_ROOT, FileIndex, split_of
from wsseg.data.source import Source
from wsseg.data.tables import IMAGE_HEADINGS, MISSING_MARKS, Row, heading, open_sheet
from wsseg.data.tables.columns import (
    PLAINLY_UNUSED,
    TAG_HEADINGS,
    UNCERTAIN,
    find_roles,
    flag,
    may_mark_split,
)

_SEPARATORS = {"space": " ", "comma": ",", "semicolon": ";", "bar": "|"}
_SEPARATOR = re.compile("[,;|\n\r\uff0c\uff1b\uff5c\u3001\u060c\u061b]")  # also as CJK and Arabic write them
# How pandas writes a column of lists, tuples or sets, and one of arrays.
_PYTHON_LIST = re.compile(r"""\[[^\[\]]*\]|[({](['"].*['"],?)?[)}]""", re.DOTALL)
_QUOTED_WORDS = re.compile(r"\[('[^']*'\s+)+'[^']*'\]")
_SHARE = re.compile(r"\d*\.?\d+(e-\d+)?")
_TAG_KEY = re.compile(r"choices|taxonomy|\w*labels?|categor(y|ies)")  # Label Studio's, and Hugging Face's
_Rows = list[tuple[str, Row]]


class NoTags(ValueError):
    """A table of images that says nothing about their classes."""


class Table:
    """The rows that name one of the source's images. Their names start from `folder`.

    Attributes:
        rows: Each with its image's name in the source.
        roles: What the columns are for.
        names: Every spelling of a tag, the negative ones too.
    """

    def __init__(self, source: Source, path: Path, folder: str = "") -> None:
        self.source, self.path, self.folder, self.faults = source, path, folder, source.faults
        keys, given = source.settings, source.settings.columns or Columns()
        wanted = [list(map(heading, texts(given.image))) or IMAGE_HEADINGS]
        wanted.append(list(map(heading, texts(given.tags))) or TAG_HEADINGS)
        self.sheet = open_sheet(path, wanted, " Name others with data.columns.image and data.columns.tags.")
        image = self.sheet.column(wanted[0])
        self.rows = self._find_images(image)
        others = [column for column in self.sheet.columns if column and column != image]
        self.values = {column: {row.cell(column) for _, row in self.rows} - {""} for column in others}
        self.roles = find_roles(self.sheet, self.values, given, source.is_listed)
        self._account_for_columns()
        if not split_of(folder):
            self._refuse_unclear_splits(given)

        separator = _SEPARATORS.get(keys.tag_separator or "", keys.tag_separator)
        for _, row in self.rows:
            if row.surplus and (last := self.sheet.columns[-1]) in self.roles.tags:
                row.cells[last] = (separator or ",").join([row.cells[last], *row.surplus])
            elif row.surplus:
                self.fault(row, " has more cells than the header. Put its cells in quotes.")
        self._tags_in = self._parse_cells(separator)
        self.names = {*self.roles.flags, *(tag for tags in self._tags_in.values() for tag in tags)}
        if self.roles.runs and not self.roles.tags:  # A table of masks may name no class.
            self.names.add("object")
        advice = " Name their column with data.columns.tags, and what separates them with data.tag_separator."
        require_class_count(len(set(map(class_key, self.names)) - source.negatives), path, advice)

    def tags(self, row: Row) -> list[str]:
        roles, confidence = self.roles, row.cell(self.roles.confidence).replace(",", ".")
        if roles.flags:
            return [column for column in roles.flags if flag(row.cells[column]) == 1]
        is_unlikely = flag(confidence) == 0 or (_SHARE.fullmatch(confidence) and float(confidence) < 0.5)
        if is_unlikely or (roles.runs and row.cell(roles.runs) in ("", "-1")):
            return []  # The row says that its class is absent.
        written = [tag for column in roles.tags for tag in self._tags_in[row.cells[column]]]
        return written if roles.tags else list(self.names)

    def filled_rows(self) -> _Rows:
        """Without Label Studio's open tasks, and without blank rows where others write their 0s."""
        rows, flags = self.rows, self.roles.flags
        self._check_flags()
        has_zeros = any(flag(cell) == 0 for column in flags for cell in self.values[column])
        if has_zeros and not self.source.is_old_run:
            rows = [(name, row) for name, row in rows if any(map(row.cell, flags))]
        if annotation := self.sheet.column(["annotationid"]):
            rows = [(name, row) for name, row in rows if row.cells[annotation] or self.tags(row)]
        if self.sheet.column(["annotator"]):  # In other tables, an annotation is one object.
            opinions = Counter(name for name, _ in {(name, frozenset(self.tags(row))) for name, row in rows})
            text = "Annotations of one image differ, and it gets the tags of them all: {}. Keep one."
            self.faults.warn(text, sorted(name for name, count in opinions.items() if count > 1))
        return rows

    def name_unknown_tags(self, classes: ClassList, unknown: set[str]) -> None:
        for tag in sorted(unknown):
            first, *others = [str(row.number) for _, row in self.rows if tag in self.tags(row)] or ["?"]
            place = ": the column" if self.roles.flags else f", row {first}: the tag"
            also = f" It is also in row {some_of(others)}." if others and self.roles.tags else ""
            text = f"{self.path.name}{place} {classes.describe_unknown(tag)}{also}"
            self.faults.errors.append(f"{text} If it means no class, give it in data.negative_tags.")

    def fault(self, row: Row, text: str) -> None:
        self.faults.errors.append(f"{self.path.name}, row {row.number}{text}")

    def _find_images(self, column: str) -> _Rows:
        source, start, may_skip = self.source, join(self.folder, ""), self.source.settings.missing == "skip"
        names = [name.removeprefix(start) for name in source.images if name.startswith(start)]
        images = FileIndex(source.root / self.folder, names)
        # A file that only looks like a mask is an image if a row names it exactly.
        lookalikes = {key for key, file in source.masks.items() if file == source.root / key}
        found, errors, first, lost, skipped = [], list[str](), "", 0, 0
        for row in self.sheet.rows:
            written = row.cells[column]
            first = first or written
            matches = [written] if start + written in lookalikes else images.find(written)
            if len(matches) == 1:
                found.append((start + matches[0], row))
            elif may_skip and written and not matches:
                skipped += 1
            elif not is_system_name(written.replace("\\", "/").rpartition("/")[2]):  # A listing has those.
                lost += 1
                if lost <= LISTED:  # There may be millions.
                    cause = f": {images.why_not(written)}" if written else " names no image."
                    errors.append(f"{self.path.name}, row {row.number}{cause}")
        if not names and not found:
            raise FileNotFoundError(f"{images.root} holds {self.path.name} but no images for {lost:,} rows.")
        if not found and (skipped or lost > LISTED):
            raise FileNotFoundError(
                f"None of the {skipped + lost:,} rows of {self.path} names an image. The first has "
                f"{first[:250]!r}, and the images have names like {min(names)!r}. See data.columns.image."
            )
        if not found:
            Faults(errors or [f"{self.path} has a header but no rows."]).raise_for_errors()
        if lost > LISTED:
            advice = "If you have only a part of the images, give data.missing=skip."
            errors.append(f"{lost:,} rows of {self.path.name} name no one image. {advice}")
        self.faults.errors += errors
        if skipped:
            source.unused.append(f"{skipped:,} rows of missing images (data.missing)")
        source.take_as_images(lookalikes.intersection(name for name, _ in found))
        strays = _namesakes([(name, row.cells[column]) for name, row in found])
        for name, row in found:
            if row.cells[column] in strays and not may_skip:
                self.fault(row, f": the image {row.cells[column]!r} is missing; {name} has its own row.")
        return [(name, row) for name, row in found if row.cells[column] not in strays]

    def _account_for_columns(self) -> None:
        roles = self.roles
        unknown = [repr(column) for column in roles.others if not PLAINLY_UNUSED.fullmatch(heading(column))]
        if not (roles.tags or roles.flags or roles.runs):
            text = f"{self.path} has neither a `tags` column nor a column of 0 and 1 for each class."
            hint = f" Beside the image it has {some_of(unknown)}: name one with data.columns.tags."
            raise NoTags(text + hint if unknown else text)
        self.faults.warn(
            f"{self.path.name}: these columns are passed over: {{}}. If one holds tags, the split, or a "
            "patient, part or scene, name it with data.columns.tags, data.columns.split or "
            "data.columns.group.",
            unknown,
        )
        self.source.unused += [f"the column {one!r}" for one in roles.others if repr(one) not in unknown]

    def _refuse_unclear_splits(self, given: Columns) -> None:
        """A column of 0 and 1 named `train` or `test` is neither a class nor passed over by a guess."""
        roles, source = self.roles, self.source
        has_split = roles.splits or given.split is not None or source.run
        guessed = [*(() if given.tags else roles.flags), *(() if has_split else roles.others)]
        unclear = [one for one in guessed if may_mark_split(one, self.values[one])]
        if names := ",".join(one for one in unclear if not source.is_listed(one)):
            raise ValueError(
                f"{self.path}: the 0 and 1 under {names} may mark the split. If they do, give "
                f"data.columns.split=[{names}]. For a class, list the classes in classes.txt or "
                "data.columns.tags. For neither, delete the column."
            )

    def _check_flags(self) -> None:
        for column in self.roles.flags:
            if slips := {cell for cell in self.values[column] if flag(cell) is None}:
                row = next(row for _, row in self.rows if row.cells[column] in slips)
                advice = "write 0 or 1, or list the classes' columns in data.columns.tags"
                self.fault(row, f": the column {column!r} holds {row.cells[column][:40]!r}; {advice}.")
        self.faults.warn(
            f"{self.path.name}: cells of -1 (uncertain) count as 0, in the columns {{}}. "
            "Write 1 where the class is there, or take those rows out.",
            [repr(column) for column in self.roles.flags if UNCERTAIN in map(flag, self.values[column])],
        )

    def _parse_cells(self, separator: str | None) -> dict[str, list[str]]:
        """The tags in each distinct cell."""

        def is_one_tag(cell: str) -> bool:  # A listed name may hold a separator, as ImageNet's do.
            return self.source.is_listed(cell) or class_key(cell) in self.source.negatives

        def parse(cell: str) -> list[str]:
            tags = [cell] if is_one_tag(cell) else cell.split(separator) if separator else split_tags(cell)
            return [tag for tag in tags if is_class(tag) and tag.strip() not in marks]

        cells = {row.cells[column] for _, row in self.rows for column in self.roles.tags}
        marks = {mark for mark in MISSING_MARKS if not is_one_tag(mark)}
        text = f"{self.path.name}: {{}} is read as an empty cell. If it is a class, list it in classes.txt."
        self.faults.warn(text, sorted(map(repr, cells & marks)))
        separator = separator or self._spaces_if_plain([one for one in cells if one and not is_one_tag(one)])
        return {cell: parse(cell) for cell in cells}

    def _spaces_if_plain(self, cells: Collection[str]) -> str | None:
        """A space, if most cells of several words consist of numbers, or of words that are tags elsewhere."""
        if any(_SEPARATOR.search(cell) or cell.startswith(("[", "{")) for cell in cells):
            return None
        cut = {tuple(class_key(cell).split()) for cell in cells}
        phrases = sorted(words for words in cut if len(words) > 1)
        if any(all(map(self.source.is_listed, words)) for words in phrases):
            return " "
        joined = [one for one in phrases if all((word,) in cut for word in one) or "".join(one).isdecimal()]
        are_joined = 2 * len(joined) > len(phrases)
        # Words recur in many combinations, or one cell goes on from another.
        recur = len(cut) > len({word for one in cut for word in one})
        is_doubtful = phrases and (recur or any(len(one) > 2 and one[:-1] in cut for one in phrases))
        if joined or is_doubtful:
            self.faults.warnings.append(
                f"{self.path.name}: {' '.join((joined or phrases)[0])!r} is read as "
                f"{'several tags' if are_joined else 'one class'}. For tags separated by spaces, set "
                "data.tag_separator=space; to keep them whole, data.tag_separator=comma."
            )
        return " " if are_joined else None


def _namesakes(found: list[tuple[str, str]]) -> set[str]:
    """A missing `1.jpg` or `/old/a/1.jpg` must not pass its tags to a namesake that has a row of its own."""
    repeated = {name for name, count in Counter(name for name, _ in found).items() if count > 1}
    folders: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)  # by how the image is written
    for name, written in (pair for pair in found if pair[0] in repeated):
        path = normpath(fold(written).replace("\\", "/"))
        folders[name, bool(OUTSIDE_ROOT.match(path))][written] = dirname(path)
    strays = set()
    for (name, _), own in folders.items():
        nearest = min(own.values(), key=lambda folder: abs(len(folder) - len(dirname(name))))
        strays |= {written for written, folder in own.items() if folder != nearest}
    return strays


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
