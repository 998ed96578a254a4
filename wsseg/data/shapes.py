"""`data=shapes`: textured objects on cluttered backgrounds, drawn on demand from a fixed seed."""

from __future__ import annotations

import colorsys
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wsseg.config.data import ShapesData
from wsseg.data.dataset import PhotoSet
from wsseg.data.images import as_tensor
from wsseg.data.records import Box, MaskSource, Record, Split

if TYPE_CHECKING:
    from torch import Tensor

Outline = Callable[[np.ndarray], np.ndarray]
Texture = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _polygon(sides: int) -> Outline:
    half = math.pi / sides
    return lambda angle: math.cos(half) / np.cos(angle % (2 * half) - half)


def _lobes(count: int, depth: float) -> Outline:
    return lambda angle: 1 - depth + depth * np.abs(np.cos(count * angle / 2))


# An outline maps an angle to the distance of the edge from the centre. All have about the same area.
_OUTLINES: dict[str, Outline] = {
    "disc": lambda angle: np.full_like(angle, 0.9),
    "square": lambda angle: 1.1 * _polygon(4)(angle),
    "triangle": lambda angle: np.minimum(1.35 * _polygon(3)(angle), 1.2),
    "flower": lambda angle: 1.05 * _lobes(5, 0.4)(angle),
    "hexagon": _polygon(6),
    "star": lambda angle: 1.2 - 0.48 * np.abs(np.sin(2.5 * angle)),
    "oval": lambda angle: 1 / np.hypot(np.cos(angle) / 1.15, np.sin(angle) / 0.7),
    "clover": lambda angle: 1.05 * _lobes(3, 0.45)(angle),
    "gear": lambda angle: 0.9 + 0.1 * np.clip(3 * np.cos(8 * angle), -1, 1),
    "pentagon": lambda angle: 1.03 * _polygon(5)(angle),
}
# A texture maps coordinates, 2 pi to a period, to a level that is positive where it is light.
# Seven textures and ten outlines have no common factor, so the first 70 classes are all different pairs.
_TEXTURES: tuple[Texture, ...] = (
    lambda u, v: np.cos(np.hypot(u, v)),
    lambda u, v: 2 * np.sin(0.7 * u) * np.sin(0.7 * v),
    lambda u, v: np.sin(u),
    lambda u, v: np.cos(u) + np.cos(v) - 0.6,
    lambda u, v: np.sin(u + 1.6 * np.sin(0.8 * v)),
    lambda u, v: np.maximum(np.cos(u), np.cos(v)) - 0.7,
    lambda u, v: np.sin(7 * np.arctan2(v, u)),
)
_FIRST_HUES = (0.99, 0.36, 0.12, 0.6)  # Red, green, yellow, blue, as in the masks' palette.
_GOLDEN_RATIO = 0.618034


class _Figure(NamedTuple):
    """Lengths are fractions of the image's side."""

    label: int
    x: float
    y: float
    radius: float
    turn: float


@dataclass(frozen=True)
class ShapesRecord(Record):
    size: int
    figures: tuple[_Figure, ...]
    mask: MaskSource | None = field(default=None, kw_only=True)  # a person's, in place of the exact one

    @property
    def has_mask(self) -> bool:
        return True

    def read_photo(self) -> Tensor:
        rng = random.Random(f"paint {self.name}")
        pixels = _background(self.size, rng)
        for figure in self.figures:
            cover, u, v = _trace(figure, self.size)
            pixels += cover[..., None] * (_surface(figure.label, u, v, rng) - pixels)
        grain = np.frombuffer(rng.randbytes(self.size**2), np.uint8).reshape(self.size, self.size, 1)
        pixels += grain * np.float32(12 / 255) - 6
        return as_tensor(pixels.clip(0, 255).astype(np.uint8))

    def read_size(self) -> tuple[int, int]:
        return self.size, self.size

    def read_mask(self) -> Tensor:
        values = np.array([0, *(figure.label + 1 for figure in self.figures)], np.uint8)
        return as_tensor(self.mask.draw(self.read_size) if self.mask else values[self.instances()])

    def read_boxes(self) -> list[Box]:
        instances = self.instances()
        boxes = []
        for number, figure in enumerate(self.figures, 1):
            ys, xs = np.nonzero(instances == number)
            boxes.append(
                Box(figure.label, int(xs.min()), int(ys.min()), int(xs.max()) + 1, int(ys.max()) + 1)
            )
        return boxes

    def instances(self) -> np.ndarray:
        """(H, W): which figure, counted from 1, is on top at each pixel."""
        instances = np.zeros((self.size, self.size), np.uint8)
        for number, figure in enumerate(self.figures, 1):
            instances[_trace(figure, self.size)[0] > 0.5] = number
        return instances

    def photo_digest(self) -> str:
        return f"{self.name} at {self.size}"


def open_shapes(settings: ShapesData) -> PhotoSet:
    size, num_classes = settings.size, settings.num_classes
    counts = {"train": settings.num_train, "val": settings.num_val}

    def read_split(split: str) -> Split:
        if split not in counts:
            raise ValueError(f"data=shapes has the splits train and val, not {split!r}.")
        records: list[Record] = []
        for index in range(counts[split]):
            name = f"{split}_{index:05d}.png"
            figures = _lay_out(index, num_classes, random.Random(f"layout {name}"))
            records.append(
                ShapesRecord(name, tuple(sorted({figure.label for figure in figures})), size, figures)
            )
        return Split(records=records)

    classes = [_class_name(label) for label in range(num_classes)]
    return PhotoSet(classes, read_split, origin={"Data": "generated shapes"})


def _class_name(label: int) -> str:
    series, outline = divmod(label, len(_OUTLINES))
    return list(_OUTLINES)[outline] + (f" {series + 1}" if series else "")


def _lay_out(index: int, num_classes: int, rng: random.Random) -> tuple[_Figure, ...]:
    # Every tenth image is empty. The others lead with each class in turn, so a tiny split has them all.
    count = 0 if index % 10 == 9 else 1 + int(rng.random() * 2.6)
    figures: list[_Figure] = []
    for _ in range(40):
        if len(figures) == count:
            break
        radius = rng.uniform(0.25, 0.35) - 0.035 * (count - 1)
        x, y = (rng.uniform(0.85 * radius, 1 - 0.85 * radius) for _ in "xy")
        # Figures may overlap a little, but never hide another's centre: every tag is visible.
        if all(math.hypot(x - other.x, y - other.y) > 0.85 * (radius + other.radius) for other in figures):
            label = int(rng.random() * num_classes) if figures else (index - index // 10) % num_classes
            figures.append(_Figure(label, x, y, radius, rng.uniform(0, math.tau)))
    return tuple(figures)


def _trace(figure: _Figure, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(H, W) each: the share of each pixel that the figure covers, and coordinates that turn with it."""
    centres = (np.arange(size, dtype=np.float32) + 0.5) / size
    dx, dy = centres[None] - figure.x, centres[:, None] - figure.y
    cos, sin = math.cos(figure.turn), math.sin(figure.turn)
    u, v = cos * dx + sin * dy, cos * dy - sin * dx
    outline = list(_OUTLINES.values())[figure.label % len(_OUTLINES)]
    depth = figure.radius * outline(np.arctan2(v, u)) - np.sqrt(u * u + v * v)
    return (depth * size + 0.5).clip(0, 1), u, v


def _colour(hue: float, saturation: float, value: float) -> np.ndarray:
    return 255 * np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value), np.float32)


def _surface(label: int, u: np.ndarray, v: np.ndarray, rng: random.Random) -> np.ndarray:
    """(H, W, 3): the class's texture, in two tones of a hue near the class's own."""
    hue = (_FIRST_HUES[label] if label < len(_FIRST_HUES) else label * _GOLDEN_RATIO) + rng.uniform(
        -0.06, 0.06
    )
    dark = _colour(hue, rng.uniform(0.7, 0.95), rng.uniform(0.55, 0.8))
    light = _colour(hue + rng.uniform(-0.03, 0.03), rng.uniform(0.35, 0.6), rng.uniform(0.9, 1))
    frequency = math.tau * rng.uniform(9, 11.5)
    level = (1.2 * _TEXTURES[label % len(_TEXTURES)](frequency * u, frequency * v) + 0.5).clip(0, 1)
    return dark + level[..., None] * (light - dark)


def _background(size: int, rng: random.Random) -> np.ndarray:
    """(H, W, 3): soft patches of colour, strewn with sticks, specks and hoops of every hue."""
    hue, value = rng.random(), rng.uniform(0.3, 0.85)

    def shade(hue_spread: float, saturation: float, value_spread: float) -> tuple[int, ...]:
        level = min(1, max(0, value + rng.uniform(-value_spread, value_spread)))
        colour = colorsys.hsv_to_rgb((hue + hue_spread * rng.random()) % 1, saturation * rng.random(), level)
        return tuple(int(255 * channel) for channel in colour)

    side = 2 * size  # Drawn large and reduced, for smooth edges.
    patches = bytes(channel for _ in range(9) for channel in shade(0.3, 0.35, 0.12))
    image = Image.frombytes("RGB", (3, 3), patches).resize((side, side), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    for item in range(15):
        x, y, reach = side * rng.random(), side * rng.random(), side * rng.uniform(0.015, 0.05)
        colour = shade(1, 0.6, 0.3)
        if item % 3 == 0:
            end = (x + side * rng.uniform(-0.3, 0.3), y + side * rng.uniform(-0.3, 0.3))
            draw.line(((x, y), end), colour, width=side // 64 + 1)
        elif item % 6 == 1:
            draw.ellipse((x, y, x + 4 * reach, y + 4 * reach), outline=colour, width=side // 64 + 1)
        elif item % 2:
            draw.rectangle((x, y, x + 2 * reach, y + reach), colour)
        else:
            draw.ellipse((x, y, x + 2 * reach, y + 2 * reach), colour)
    return np.asarray(image.reduce(2)).astype(np.float32)
