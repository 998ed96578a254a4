"""What each column of a table of tags is for."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from wsseg.config.data import Columns
from wsseg.data.classes import class_key, is_class
from wsseg.data.faults import some_of
from wsseg.data.files import texts
from wsseg.data.masks import MASK_SUFFIXES
from wsseg.data.names import SPLIT_NAMES
from wsseg.data.tables import Sheet, heading

UNCERTAIN = -1
_YES, _NO = ("true", "yes", "y", "x", "✓", "✔"), ("false", "no", "n")

# Headings, as `heading` spells them. Each list is in order of preference.
TAG_HEADINGS = ["tags", "tag", "tag(s)", "labels", "label", "classes", "class", "categories", "category"]
TAG_HEADINGS += ["findinglabels", "labelname", "classname", "classid", "choice", "choices", "objects"]
_MAYBE_SPLITS = ("set", "dataset", "partition", "phase", "usage", "fold", "stage", "mode", "traintest")
_PLAIN_FLAGS = {start + name: split for start in ("is", "in", "for") for name, split in SPLIT_NAMES.items()}
_SPLIT_FLAGS = _PLAIN_FLAGS | SPLIT_NAMES  # `train` alone may be a vehicle, and `valid` mean usable.
_MASKS = [kind + end for kind in ("mask", "segmentation", "annotation", "label") for end in ("path", "file")]
_MASKS += ["mask", "maskfilename", "segmentationfilename", "annotationfilename", "labelfilename"]
# The wider unit comes first, as it keeps the narrower ones together too.
_UNITS = "group patient subject participant donor case scene video wafer specimen slide study part serial"
_KINDS = "person animal plant tree lesion sample scan series sequence exam well plot field tile"
_KINDS += " source parent unit"
_NUMBERS = ("id", "uid", "instanceuid", "no", "no.", "nr", "nbr", "num", "number", "#", "code")
_GROUPS = [unit + end for unit in _UNITS.split() for end in (*_NUMBERS, "name", "")]
_GROUPS += [kind + end for kind in _KINDS.split() for end in _NUMBERS]  # `plant` alone may be its species.
PLAINLY_UNUSED = re.compile(
    r"|#|id|imageid|index|no\.?|row|unnamed:\d+|notes?|comments?|width|height|background"
    r"|annotator|annotationid|leadtime|createdat|updatedat"  # Label Studio's
)
_BOOKKEEPING = re.compile(
    r"(is|has|in|for)?((cv|k)?fold\d*|cv|holdout|heldout|test|val|valid|validation|training|batch|version|sex"
    r"|gender|reviewed|verified|checked|labell?ed|annotated|done|excluded?|included?|ignored?|skip|keep|used?"
    r"|duplicate|augmented|(train|val|test)set|split(id|idx|index)?)|(is|in|for)train|hasmask"
)


class Roles(NamedTuple):
    """Columns by their role; "" for none. Tags are written out in `tags`, or are the headings of `flags`."""

    tags: list[str]
    flags: list[str]
    splits: list[str]  # one that names them, or columns of 0 and 1
    group: str
    mask: str
    runs: str
    confidence: str
    objects: str
    others: list[str]


@lru_cache(maxsize=256)
def flag(cell: str) -> int | None:
    """0, 1 or UNCERTAIN; None for a cell that says none of them."""
    try:
        return {0.0: 0, 1.0: 1, -1.0: UNCERTAIN}.get(float(cell.replace(",", ".")))
    except ValueError:
        return 1 if cell.lower() in _YES else 0 if cell.lower() in _NO else None


def split_in(column: str, cell: str) -> str | None:
    """The split that a cell of that column names: "" for none, and None if it is not understood."""
    if flag(cell) in (0, 1) and (split := _SPLIT_FLAGS.get(heading(column))):
        return split if flag(cell) else "val" if split == "train" else "train"
    return SPLIT_NAMES.get(class_key(cell)) if class_key(cell) else ""


def find_roles(
    sheet: Sheet, values: Mapping[str, set[str]], given: Columns, is_listed: Callable[[str], bool]
) -> Roles:
    """`values` has the distinct cells of each column but the images'. A listed class has no other role."""
    free = dict(values)

    def take(headings: Sequence[str], fits: Callable[[set[str]], object] = lambda _: True) -> str:
        fitting = [one for one in free if heading(one) in headings and fits(free[one]) and not is_listed(one)]
        column = min(fitting, key=lambda one: headings.index(heading(one)), default="")
        free.pop(column, None)
        return column

    def take_given(role: str, name: object) -> str:
        if not (column := sheet.column([heading(str(name))])):
            found = some_of([repr(cell) for cell in sheet.columns if cell], 20)
            raise ValueError(f"data.columns.{role}: {sheet.path} has no column {name!r}. It has {found}.")
        free.pop(column, None)
        return column

    named = [take_given("tags", name) for name in texts(given.tags)]
    group = "" if given.group is None or given.group is False else take_given("group", given.group)
    if given.split is not None:
        splits = [take_given("split", name) for name in texts(given.split)]
    elif split := take(("split", "subset")) or take(_MAYBE_SPLITS, _are_splits):
        splits = [split]
    else:
        splits = [column for name in _PLAIN_FLAGS if (column := take([name], _are_flags))]
    splits.sort(key=lambda one: _SPLIT_FLAGS.get(heading(one)) != "train")  # It decides a row with no 1.
    mask = take(_MASKS, lambda cells: cells and all(cell.lower().endswith(MASK_SUFFIXES) for cell in cells))
    runs = take(["encodedpixels"])
    if named:
        is_tag_heading = len(named) == 1 and heading(named[0]) in TAG_HEADINGS
        are_flags = not is_tag_heading and all(_are_flags(values[one]) or not values[one] for one in named)
        tags, flags = ([], named) if are_flags else (named, [])
    else:
        tags, flags = _tags_and_flags(sheet, free, is_listed)
    flags = [] if runs else flags
    free = {column: cells for column, cells in free.items() if column not in (*tags, *flags)}
    if given.group is None and (tags or flags or runs):
        group = take(_GROUPS, bool)
    confidence = take(["confidence"]) if tags else ""
    objects = take(["objects"]) or sheet.column(["objects"]) if tags else ""
    return Roles(tags, flags, splits, group, mask, runs, confidence, objects, list(free))


def _tags_and_flags(
    sheet: Sheet, free: Mapping[str, set[str]], is_listed: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    first = sheet.column(TAG_HEADINGS)
    tags = [one for one in free if one == first or re.fullmatch(r"(tags?|label)\d+", heading(one))]
    flags = [one for one in free if one not in tags and (is_listed(one) or _may_be_class(one, free[one]))]
    # Beside a column for each class, `category` tells the kind of thing that was photographed.
    is_kind = heading(first) in ("category", "categories") and sum(_are_flags(free[one]) for one in flags) > 1
    is_kind = is_kind and not any(map(is_listed, free.get(first, ())))
    return (tags, []) if tags and not is_kind else ([], flags)


def _may_be_class(column: str, cells: set[str]) -> bool:
    """A class's column may hold a slip or two. An age, or a count, holds other numbers as a rule."""
    name, is_number = heading(column), column.lower().endswith(("#", " id", "_id"))
    if is_number or not is_class(column) or PLAINLY_UNUSED.fullmatch(name) or _BOOKKEEPING.fullmatch(name):
        return False
    return not cells or _are_flags(cells, slips=0 if name in _GROUPS else 2)


def may_mark_split(column: str, cells: set[str]) -> bool:
    return heading(column) in SPLIT_NAMES and _are_flags(cells)


def _are_splits(cells: set[str]) -> bool:
    return bool(cells) and set(map(class_key, cells)) <= SPLIT_NAMES.keys()


def _are_flags(cells: set[str], slips: int = 0) -> bool:
    others = sum(flag(cell) is None for cell in cells)
    return others < len(cells) and others <= slips
