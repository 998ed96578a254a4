"""The tags in a table's cells: written out, or as a column of 0 and 1 for each class."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from wsseg.config.data import FolderData
from wsseg.data.classes import class_key, is_class, negative_keys, require_class_count
from wsseg.data.columns import MISSING_MARKS, UNCERTAIN, Roles, flag
from wsseg.data.faults import LISTED, Faults

_SEPARATORS = {"space": " ", "comma": ",", "semicolon": ";", "bar": "|"}
_SEPARATOR = re.compile("[,;|\n\r\uff0c\uff1b\uff5c\u3001\u060c\u061b]")  # also as CJK and Arabic write them
# How pandas writes a column of lists, tuples or sets, and one of arrays.
_PYTHON_LIST = re.compile(r"""\[[^\[\]]*\]|[({](['"].*['"],?)?[)}]""", re.DOTALL)
_QUOTED_WORDS = re.compile(r"\[('[^']*'\s+)+'[^']*'\]")
_TAG_KEY = re.compile(r"choices|taxonomy|\w*labels?|categor(y|ies)")  # Label Studio's, and Hugging Face's
_ONLY_CLASS = "object"  # of a table of masks that names no class

TagReader = Callable[[int, list[str]], tuple[str, ...]]  # from a row's number and cells


def flag_reader(roles: Roles, faults: Faults) -> TagReader:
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


def cell_reader(
    roles: Roles, settings: FolderData, is_listed: Callable[[str], bool], faults: Faults
) -> TagReader:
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
