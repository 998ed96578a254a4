"""Class names: when two spellings are one class, their order, and what to say about an unknown one."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from wsseg.data.faults import UNPRINTABLE
from wsseg.data.files import fold, texts
from wsseg.data.limits import MAX_CLASS_NAME, MAX_CLASSES
from wsseg.data.masks import IGNORED

# Pasted text brings these along, and no editor shows them.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u00ad"))
_POINT_ZERO = re.compile(r"^(-?\d+)\.0$")
# What labelling tools call the mask values 0 and 255.
_NOT_CLASSES = {"", "background", "_background_", "__background__", "__ignore__"}
_IGNORED_NAMES = {"__ignore__", "ignored", "ignore", "ignore*", "void", "unlabeled", "unlabelled"}


def tidy(text: str) -> str:
    return " ".join(text.translate(_INVISIBLE).split())


@lru_cache(maxsize=4096)
def class_key(name: str) -> str:
    """Equal for spellings that differ only in case, spacing or encoding, or as pandas turns 2 into 2.0."""
    return _POINT_ZERO.sub(r"\1", fold(tidy(name)))


def is_class(name: str) -> bool:
    return class_key(name) not in _NOT_CLASSES


def is_object_name(name: str) -> bool:
    """Whether a name in a labelling tool's list is a class, and not background or "ignored"."""
    return is_class(name) and class_key(name) not in _IGNORED_NAMES


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """`Train_Images2017` and `TrainImages` give train and images."""
    return tuple(re.findall(r"[^\W\d_]+", class_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def negative_keys(given: object) -> frozenset[str]:
    """From the value of `data.negative_tags`."""
    return frozenset(map(class_key, texts(given)))


def in_natural_order(tags: Iterable[str], first: Sequence[str] = ()) -> list[str]:
    """One spelling of each tag, alphabetically, but with numbers by their value: 2 comes before 10.

    If all of `first` are among the tags, they lead, in their own order.
    """
    # Of several spellings, the one in lower case is kept.
    by_preference = sorted(map(tidy, filter(is_class, tags)), key=lambda tag: (tag.isascii(), tag))
    spellings = {class_key(tag): tag for tag in by_preference}
    leading = list(map(class_key, first)) if spellings.keys() >= set(map(class_key, first)) else []
    return [spellings[key] for key in dict.fromkeys([*leading, *sorted(spellings, key=_natural)])]


def _natural(key: str) -> tuple[float, str, str]:
    number = float(key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else math.inf
    return number, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key


class ClassList:
    """Ordered class names, looked up by any of their spellings.

    `source` names their origin in errors, and `negatives` are the keys of the tags that mean no class.
    """

    def __init__(self, names: Iterable[str], source: str, negatives: frozenset[str] = frozenset()) -> None:
        self.source, self.negatives = source, negatives
        self.names = tuple(tidy(one) for one in names if is_class(one) and class_key(one) not in negatives)
        require_class_count(len(self.names), source)
        if not self.names:
            raise ValueError(f"{source} names no class.")
        self._indices: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if len(name) > MAX_CLASS_NAME:
                raise ValueError(f"{source}: {name[:40]!r} is past the limit of {MAX_CLASS_NAME} characters.")
            if UNPRINTABLE.search(name):
                raise ValueError(f"{source}: {name!r} holds a character that is not text. Rename that class.")
            if self._indices.setdefault(class_key(name), index) != index:
                raise ValueError(f"{source} lists the class {name!r} twice.")

    def index(self, name: str) -> int | None:
        return self._indices.get(class_key(name))

    def knows(self, name: str) -> bool:
        """Whether the name is a class, or means no class."""
        return class_key(name) in self._indices or class_key(name) in self.negatives or not is_class(name)

    def mask_value(self, name: str) -> int:
        """What a labelling tool's class name stands for in a mask."""
        if (label := self.index(name)) is not None:
            return label + 1
        if class_key(name) in _IGNORED_NAMES:
            return IGNORED
        if not self.knows(name):
            raise ValueError(f"the class {self.describe_unknown(name).removesuffix('.')}")
        return 0

    def describe_unknown(self, name: str) -> str:
        nearest = difflib.get_close_matches(class_key(name)[:MAX_CLASS_NAME], self._indices, n=1, cutoff=0)[0]
        return (
            f"{tidy(name)[:MAX_CLASS_NAME]!r} is not in {self.source}; "
            f"the nearest class is {self.names[self._indices[nearest]]!r}."
        )


def require_class_count(count: int, source: object, advice: str = "") -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"{source} has more than {MAX_CLASSES} classes, the most that a mask holds.{advice}")
