"""Mask files, and what their values and colours stand for."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsseg.data.faults import parsing, unless_faulty
from wsseg.data.files import read_file, sample_digest, spread
from wsseg.data.images import as_tensor
from wsseg.data.images.decoders import Raster, open_image
from wsseg.data.limits import MAX_CLASSES
from wsseg.data.masks import IGNORED, PALETTE, classes_in, distinct_values, require_fit
from wsseg.data.masks.legends import Legend, distinct_levels

if TYPE_CHECKING:
    from torch import Tensor

RENUMBERED = (
    "The numbering may change from mask to mask, as where a tool numbers the classes in the order drawn. "
    "Export the masks with one list of classes, and give its order in classes.txt."
)
_BINARY = "If all that is not 0 marks the image's tag, give data.binary_masks=true."
_VALUE_OF_COLOUR: dict[tuple[int, ...], int] = {colour: value for value, colour in enumerate(PALETTE)}
_BLACK, _WHITE = (0, 0, 0), (255, 255, 255)
_HALF = 128
_PROBED = 8
_Tags = Mapping[str, Sequence[int]]


def read_mask(
    path: str | Path,
    num_classes: int = MAX_CLASSES,
    size: tuple[int, ...] | None = None,
    *,
    white_is_class: bool = True,
) -> Tensor:
    """Read a palette, greyscale or VOC-coloured mask as uint8 (H, W).

    Args:
        path: The file.
        num_classes: A higher value, other than 255, is an error.
        size: The (H, W) that it must have.
        white_is_class: With one class, a mask of only black and white marks that class in white, and its
            soft edges are cut at half. If false, 255 means "ignored", as it does in all other masks.

    Example:
        >>> cat = read_mask("masks/cat.png", num_classes=2) == 1
    """
    mask = MaskFile(Path(path), num_classes, white=1 if num_classes == 1 and white_is_class else None).draw()
    require_fit(path, mask.shape, size or mask.shape)
    return as_tensor(mask)


@dataclass(frozen=True)
class MaskFile:
    """A mask that is not read yet.

    Attributes:
        white: The value that white stands for, in a mask of only black and white.
        legend: Names its values or colours, in place of wsseg's own numbering.
        content: Of a file in an archive.
        is_binary: All that is not 0 is white.
        one_is_white: The set's masks mark any class with 1.
        own_class: The value that white and 1 stand for, as the file lies in that class's folder.
        parts: Further files, with more of the image's objects.
    """

    path: Path
    num_classes: int
    white: int | None = None
    legend: Legend | None = None
    content: bytes | None = None
    is_binary: bool = False
    one_is_white: bool = False
    own_class: int | None = None
    parts: tuple[MaskFile, ...] = ()

    def read(self) -> Tensor:
        return as_tensor(self.draw())

    def draw(self, read_size: Callable[[], tuple[int, int]] | None = None) -> np.ndarray:
        """uint8 (H, W)."""
        pixels, no_data, palette, _ = _decode(self.path, self.content)
        if self.legend:
            with parsing(self.path):
                mask = self.legend.apply(pixels, palette)
        else:
            mask = self._values(pixels, palette)
        if no_data is not None:
            mask[no_data] = IGNORED
        for part in self.parts:
            more = part.draw()
            require_fit(part.path, more.shape, read_size() if read_size else mask.shape)
            require_fit(self.path, mask.shape, more.shape)
            mask = np.where((mask == 0) | (mask == IGNORED) & (more != 0), more, mask)
        return mask

    def digest(self) -> str:
        if self.content is not None:
            return hashlib.sha256(self.content).hexdigest()
        return sample_digest(self.path) + "".join(part.digest() for part in self.parts)

    def joined(self, *others: MaskFile) -> MaskFile:
        return replace(self, parts=(*self.parts, *others))

    def where_white_is(self, white: int | None, one_is_white: bool = False) -> MaskFile:
        parts = tuple(part.where_white_is(white, one_is_white) for part in self.parts)
        return replace(self, white=white, one_is_white=one_is_white, parts=parts)

    def _values(self, pixels: np.ndarray, palette: np.ndarray | None) -> np.ndarray:
        white, valid = self.own_class or self.white, {*range(self.num_classes + 1), IGNORED}
        if self.is_binary:
            levels = np.atleast_3d(pixels).max(2)
            return (levels >= (_HALF if _is_soft(levels) else 1)) * np.uint8(white or IGNORED)
        has_white = True  # 255 is drawn white, and not as VOC draws "ignored".
        if pixels.ndim == 3:
            pixels, has_white = _from_colours(pixels, valid, self.path)
        elif palette is not None:
            pixels, has_white = _from_palette(pixels, palette, valid, white is not None)
        present = set(distinct_values(pixels))
        if white and has_white and (present <= {0, 255} or (present - valid and _is_soft(pixels))):
            return (pixels >= _HALF) * np.uint8(white)
        if present - valid:
            raise ValueError(
                f"{self.path} holds the value {min(present - valid)}, but a mask has 0 (background), "
                f"1 to {self.num_classes} (the classes) and 255 (ignored). {_BINARY}"
            )
        if white and (self.one_is_white or self.own_class) and present <= {0, 1, IGNORED}:
            pixels = np.where(pixels == 1, white, pixels)
        elif white and self.one_is_white and not self.own_class:
            raise ValueError(f"{self.path} has class numbers, but others mark any class with 1. {RENUMBERED}")
        return np.ascontiguousarray(pixels, np.uint8)


def with_white(masks: Mapping[str, MaskFile], tags: _Tags, evidence: float = 1) -> dict[str, MaskFile]:
    """Masks in which white stands for an image's one tag, unless they hold class numbers.

    With several classes, white is ignored on an image with no tag or several. 1 stands for white too, if no
    other number is used, and at least `evidence` masks mark another class than the first with it.
    """
    numbered = [(tag, shown) for tag, mask in _probe(masks, tags) if (shown := classes_in(mask))]
    only_ones = all(shown == (0,) for _, shown in numbered)
    one_is_white = only_ones and sum(tag > 0 for tag, _ in numbered) >= evidence
    are_numbered = bool(numbered) and not one_is_white

    def white(mask: MaskFile, own: Sequence[int]) -> int | None:
        if mask.num_classes == 1:
            return 1 if own or not are_numbered else None
        return None if are_numbered or mask.legend else own[0] + 1 if len(own) == 1 else IGNORED

    return {name: mask.where_white_is(white(mask, tags[name]), one_is_white) for name, mask in masks.items()}


def with_white_unless_numbered(
    masks: Mapping[str, MaskFile], tags: _Tags, may_be_scribbles: bool
) -> dict[str, MaskFile]:
    """`with_white` for a model's masks, in which 1 is always the first class, or for a person's scribbles."""
    marked = with_white(masks, tags, evidence=2 if may_be_scribbles else np.inf)
    samples = [mask for _, mask in _probe(masks, tags)]
    is_mostly_white = 2 * sum(np.mean(mask == IGNORED) for mask in samples) >= len(samples)
    is_two_tone = samples and not any(map(classes_in, samples)) and not (may_be_scribbles and is_mostly_white)
    return marked if is_two_tone or any(mask.one_is_white for mask in marked.values()) else dict(masks)


def _probe(masks: Mapping[str, MaskFile], tags: _Tags) -> list[tuple[int, np.ndarray]]:
    """Some masks of images with one tag, each with that tag: of the first class, and of the others."""
    telling = sorted(name for name, mask in masks.items() if len(tags[name]) == 1 and not mask.legend)
    samples = []
    for is_first in (True, False):
        for name in spread([name for name in telling if (tags[name][0] == 0) == is_first], _PROBED):
            with unless_faulty():
                if not masks[name].own_class:
                    samples.append((tags[name][0], masks[name].where_white_is(IGNORED).draw()))
    return samples


def read_sbd(path: Path) -> tuple[np.ndarray, list[int]]:
    """The (H, W) values in one of SBD's MATLAB files and, if they are objects, each one's mask value."""
    from scipy.io import loadmat

    content = io.BytesIO(read_file(path, "a MATLAB file"))
    with parsing(f"{path} is not one of SBD's masks", Exception):  # SciPy raises whatever comes first.
        document = loadmat(content)
        truth = document["GTcls" if "GTcls" in document else "GTinst"][0, 0]
        values = truth["Categories"].ravel().astype(int).tolist() if "GTcls" not in document else []
        return np.ascontiguousarray(truth["Segmentation"], np.uint8), values


def _decode(path: Path, content: bytes | None) -> Raster:
    """Whole numbers (H, W), which are 0 where there is no data, or uint8 colours (H, W, 3)."""
    if path.suffix.lower() == ".mat":
        return Raster(read_sbd(path)[0])
    with open_image(path, content) as decoder:
        if decoder.header.pages > 1 or decoder.header.bands > 4:
            raise ValueError("it has several pages or bands, but a mask is one, with the numbers of classes")
        values, no_data, palette, _ = decoder.read()
    if values.shape[2] == 4:  # Transparent pixels are background, whatever colour lies under them.
        values = values[..., :3] * (values[..., 3:] > 0)
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Its noise would turn class numbers into other classes.
        levels = values.max(2)
        if np.ptp(values, axis=2).max() > 32 or (levels.any() and not _is_soft(levels)):
            raise ValueError(f"{path}: a mask must be a PNG file, unless it is black and white.")
        return Raster((levels >= _HALF) * np.uint8(255))
    if no_data is not None:
        no_data = no_data & values.any(axis=2)  # Tools declare the background, 0, as no-data too.
    if values.dtype.kind == "f":
        no_data = ~np.isfinite(values).all(axis=2) | (False if no_data is None else no_data)
    if no_data is not None:
        values = np.where(no_data[..., None], 0, values)
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError(f"{path} holds fractions, but a mask holds the numbers of classes.")
    if values.shape[2] == 3:
        colours = values if values.max() <= 255 else values // 256
        return Raster(colours.astype(np.uint8, copy=False), no_data)
    numbers = values[..., 0]
    if numbers.dtype != np.uint8:
        numbers = np.where(numbers.astype(np.int64) == 65535, IGNORED, numbers.astype(np.int64))
    return Raster(numbers, no_data, None if palette is None else palette[:, :3])


def _from_colours(pixels: np.ndarray, valid: set[int], path: Path) -> tuple[np.ndarray, bool]:
    """An RGB mask's values, and whether 255 is drawn white."""
    colours, greys, places = distinct_levels(pixels)
    unknown = [colour for colour in colours if _VALUE_OF_COLOUR.get(colour) not in valid]
    if unknown and not greys:
        raise ValueError(
            f"{path} is an RGB mask with the unknown colour {unknown[0]}. Save it as class numbers, or name "
            f"its colours in a labelmap.txt, with lines such as `crack:255,0,0::`. {_BINARY}"
        )
    values = greys if unknown else [_VALUE_OF_COLOUR[colour] for colour in colours]
    return np.array(values, np.uint8)[places], bool(unknown)


def _from_palette(
    indices: np.ndarray, palette: np.ndarray, valid: set[int], white_is_class: bool
) -> tuple[np.ndarray, bool]:
    """A palette mask's values, and whether 255 is drawn white."""
    used = distinct_values(indices)
    colours = [tuple(colour) for colour in palette[used].tolist()]
    # PNG optimisers drop unused colours and renumber the rest. The colours then still tell the classes.
    if used == list(range(len(used))) and not palette[len(used) :].any():
        values = [_VALUE_OF_COLOUR.get(colour) for colour in colours]
        if len(valid.intersection(values)) == len(used):
            return np.array(values, np.uint8)[indices], False
    # Paint programs put black and white anywhere in their palette. But white at index 0 of a palette
    # with colours in it is how the background is shown.
    is_index = colours[0] == _WHITE and used[0] == 0 and palette[1:].any()
    if white_is_class and sorted(colours) in ([_WHITE], [_BLACK, _WHITE]) and not is_index:
        return palette[indices, 0], True
    is_grey_ramp = used[-1] >= _HALF and colours == [(index,) * 3 for index in used]
    return indices, colours[-1] == _WHITE or is_grey_ramp


def _is_soft(levels: np.ndarray) -> bool:
    """Whether the greys are only the edges of something white. Greys that stand for classes lie flat."""
    inner = levels[1:-1, 1:-1]
    neighbours = (levels[:-2, 1:-1], levels[2:, 1:-1], levels[1:-1, :-2], levels[1:-1, 2:])
    is_grey = (inner > 0) & (inner < 224)
    is_flat = np.logical_and.reduce([is_grey, *(inner == other for other in neighbours)])
    return bool(_HALF <= levels.max() <= 255 and 4 * is_flat.sum() <= is_grey.sum())
