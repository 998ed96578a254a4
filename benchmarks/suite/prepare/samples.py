"""What a set's reader gives, and what the readers share."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

IGNORED = 255

Mask = NDArray[np.uint8]  # (H, W): 0 is background, and k is the k-th class
Split = Literal["train", "val"]
Colour = tuple[int, int, int]

_VAL_SHARE = 0.33


class Sample(NamedTuple):
    name: str
    split: Split
    image: Image.Image
    mask: Mask

    def reduced(self, longest: int) -> "Sample":
        """With no side over `longest`."""
        factor = min(1, longest / max(self.image.size))
        size = round(self.image.width * factor), round(self.image.height * factor)
        mask = Image.fromarray(self.mask).resize(size, Image.Resampling.NEAREST)
        return self._replace(image=self.image.resize(size, Image.Resampling.LANCZOS), mask=np.array(mask))


def lot(key: str) -> float:
    """From 0 to 1, as if drawn at random. It depends on `key` alone, so on no library and no other image."""
    return int.from_bytes(hashlib.md5(key.encode(), usedforsecurity=False).digest()) % 1000 / 1000


def split_of(group: str) -> Split:
    """`group` names what must stay on one side, such as a patient."""
    return "val" if lot(group) < _VAL_SHARE else "train"


def read_image(path: Path, mode: str = "RGB") -> Image.Image:
    with Image.open(path) as image:
        return image.convert(mode)


def read_indices(path: Path) -> Mask:
    with Image.open(path) as image:
        return np.array(image)


def read_binary(path: Path, above: int = 127) -> Mask:
    return (np.array(read_image(path, "L")) > above).astype(np.uint8)


def read_colours(path: Path, colours: Sequence[Colour]) -> Mask:
    """`colours` has one for each class. Any other is ignored."""
    pixels = np.array(read_image(path))
    matches = [(pixels == colour).all(axis=2) for colour in colours]
    return np.select(matches, range(1, len(colours) + 1), IGNORED).astype(np.uint8)
