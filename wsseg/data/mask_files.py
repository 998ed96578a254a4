"""A record's mask file, and what its values and colours stand for."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsseg.data.classes import ClassList
from wsseg.data.decoders import open_image
from wsseg.data.faults import parsing
from wsseg.data.files import sample_digest, spread
from wsseg.data.images import as_tensor
from wsseg.data.masks import (
    IGNORED,
    NO_DATA,
    black_and_white,
    classes_in,
    decode_mask,
    distinct_colours,
    distinct_values,
    mask_values,
    require_fit,
)

if TYPE_CHECKING:
    from torch import Tensor

ANY_VALUE = 2**32
RENUMBERED = (
    "The numbering may change from mask to mask, "
    "as where a tool numbers the classes in the order drawn. Export "
    "the masks with one list of classes, and give its order in classes.txt."
)
_PROBED = 8
_Tags = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Legend:
    """Another tool's class name for each value, and for each colour, of its masks."""

    source: str
    classes: ClassList
    values: Mapping[int, str]
    colours: Mapping[tuple[int, ...], str]

    def apply(self, pixels: np.ndarray, palette: np.ndarray | None, path: Path) -> np.ndarray:
        """(H, W) indices or (H, W, 3) colours -> uint8 (H, W) in wsseg's numbering."""
        keys: list[object]
        if pixels.ndim == 3:
            colours, pixels = distinct_colours(pixels)
            keys, names = list(colours), [self.colours.get(colour) for colour in colours]
            if None in names and all(red == green == blue for red, green, blue in colours):
                names = [self._of_value(colour[0]) for colour in colours]
        else:
            used = distinct_values(pixels)
            keys, pixels = list(used), np.searchsorted(used, pixels)
            shown = [] if palette is None or used[0] < 0 else palette[used].tolist()
            names = [self.colours.get(tuple(colour)) for colour in shown]
            if not names or None in names:
                names = [self._of_value(index) or self.colours.get((index,) * 3) for index in used]
        if None in names:
            raise ValueError(f"{path} holds {keys[names.index(None)]}, which {self.source} does not list.")
        with parsing(path):
            return np.array([self.classes.mask_value(str(name)) for name in names], np.uint8)[pixels]

    def _of_value(self, value: int) -> str | None:
        return self.values.get(
            value, {0: "background", IGNORED: "__ignore__", NO_DATA: "__ignore__"}.get(value)
        )


@dataclass(frozen=True)
class MaskFile:
    path: Path
    num_classes: int
    white: int | None = None  # the value that white stands for, in a mask of only black and white
    legend: Legend | None = None
    content: bytes | None = None  # of a file in an archive
    white_up_to: int = 0  # In a mask with no higher value, all that is not 0 is white.
    own_class: int | None = (
        None  # the value that white and 1 stand for, as the file lies in that class's folder
    )
    parts: tuple[MaskFile, ...] = ()  # further files, with more of the image's objects

    def read(self) -> Tensor:
        return as_tensor(self.draw())

    def draw(self, read_size: Callable[[], tuple[int, int]] | None = None) -> np.ndarray:
        """uint8 (H, W)."""
        mask = self._draw_own_file()
        for part in self.parts:
            more = part.draw()
            require_fit(part.path, more.shape, read_size() if read_size else mask.shape)
            require_fit(self.path, mask.shape, more.shape)
            mask = np.where((mask == 0) | (mask == IGNORED) & (more != 0), more, mask)
        return mask

    def _draw_own_file(self) -> np.ndarray:
        pixels, palette = decode_mask(self.path, self.content)
        if self.legend:
            return self.legend.apply(pixels, palette, self.path)
        if 0 < pixels.max() <= max(self.white_up_to, bool(self.own_class)):
            pixels, palette = black_and_white(pixels), None
        mask = mask_values(pixels, palette, self.path, self.num_classes, self.own_class or self.white)
        if self.white_up_to == 1 and pixels.max() < 128 and any(classes_in(mask)):
            raise ValueError(
                f"{self.path} holds class numbers, but other masks mark any class with 1. {RENUMBERED}"
            )
        return mask

    def digest(self) -> str:
        if self.content is not None:
            return hashlib.sha256(self.content).hexdigest()
        return sample_digest(self.path) + "".join(part.digest() for part in self.parts)

    def where_white_is(self, white: int | None, up_to: int = 0) -> MaskFile:
        parts = tuple(part.where_white_is(white, up_to) for part in self.parts)
        return replace(self, white=white, white_up_to=self.white_up_to or up_to, parts=parts)


def with_white(masks: Mapping[str, MaskFile], tags: _Tags, evidence: int = 1) -> dict[str, MaskFile]:
    """Masks in which white stands for an image's one tag, unless they hold class numbers.

    With several classes, white is ignored on an image with no tag or several. 1 stands for white too, if no
    other number is used, and at least `evidence` masks mark another class than the first with it.
    """
    telling = [name for name in sorted(masks) if len(tags[name]) == 1 and _is_open(masks[name])]
    first, others = (
        [
            shown
            for mask in _readable(masks[name] for name in spread(names, _PROBED))
            if (shown := classes_in(mask))
        ]
        for names in (
            [name for name in telling if not tags[name][0]],
            [name for name in telling if tags[name][0]],
        )
    )
    one_is_white = len(others) >= evidence and set(first + others) == {(0,)}
    is_numbered = bool(first or others) and not one_is_white

    def white(mask: MaskFile, shown: tuple[int, ...]) -> int | None:
        if mask.num_classes == 1:
            return 1 if shown or not is_numbered else None
        return None if is_numbered or mask.legend else shown[0] + 1 if len(shown) == 1 else IGNORED

    return {name: mask.where_white_is(white(mask, tags[name]), one_is_white) for name, mask in masks.items()}


def with_white_unless_numbered(
    masks: Mapping[str, MaskFile], tags: _Tags, may_be_scribbles: bool
) -> dict[str, MaskFile]:
    """`with_white` for a model's masks, in which 1 is always the first class, or for a person's scribbles."""
    telling = [mask for name, mask in masks.items() if len(tags[name]) == 1 and _is_open(mask)]
    samples = list(_readable(spread(telling, 2 * _PROBED)))
    numbers = {label for mask in samples for label in classes_in(mask)}
    if may_be_scribbles and numbers == {0}:
        marked = with_white(masks, tags, evidence=2)
        return marked if any(mask.white_up_to for mask in marked.values()) else dict(masks)
    is_mostly_unlabelled = 2 * sum((mask == IGNORED).mean() for mask in samples) >= len(samples)
    if numbers or not samples or (may_be_scribbles and is_mostly_unlabelled):
        return dict(masks)
    return with_white(masks, tags, evidence=len(masks) + 1)


def _is_open(mask: MaskFile) -> bool:
    return not (mask.legend or mask.own_class)


def _readable(masks: Iterable[MaskFile]) -> Iterable[np.ndarray]:
    for mask in masks:
        with contextlib.suppress(ValueError, OSError):  # The check names a bad mask.
            yield mask.where_white_is(IGNORED).draw()


def looks_like_mask(path: Path) -> bool:
    """Whether a file holds a few flat colours, or black and white with soft edges, as no photograph does."""
    if path.suffix.lower() == ".mat":
        return True
    try:
        with open_image(path) as decoder:
            values = decoder.read().values
    except (ValueError, OSError):
        return False
    small = np.nan_to_num(values[:: len(values) // 128 + 1, :: values.shape[1] // 128 + 1])
    levels = small[..., :3].max(2) if small.shape[2] > 2 else small[..., 0]
    if small.shape[2] > 2 and np.ptp(small[..., :3], axis=2).max() > 16:
        return small.dtype == np.uint8 and 1 < len(distinct_colours(small)[0]) <= min(32, levels.size // 8)
    is_two_tone = small.dtype == np.uint8 and np.mean((levels < 8) | (levels > 247)) > 0.75
    return bool(is_two_tone) or len(np.unique(levels)) <= min(12, levels.size // 8)
