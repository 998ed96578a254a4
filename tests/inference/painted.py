"""Photos of red, green and blue boxes, and a network that reads them off, so scores can be worked by hand."""

from dataclasses import dataclass

import torch

from wsseg.config.inference import InferenceSettings
from wsseg.data import Box, Record
from wsseg.inference.predictor import Predictor

CLASSES = ("red", "green", "blue")


@dataclass(frozen=True)
class Painted(Record):
    photo: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    boxes: tuple[Box, ...] | None = None

    @property
    def has_mask(self):
        return self.mask is not None

    def read_photo(self):
        return self.photo

    def read_mask(self):
        return self.mask

    def read_boxes(self):
        return self.boxes

    def photo_digest(self):
        return self.name


def scene(name, objects, seen=None):
    """A 64 x 32 photo labelled with `objects`, {class: box}, that shows `seen` instead if that is given."""
    photo, mask = torch.zeros((3, 32, 64), dtype=torch.uint8), torch.zeros((32, 64), dtype=torch.uint8)
    for label, (x0, y0, x1, y1) in (objects if seen is None else seen).items():
        photo[label, y0:y1, x0:x1] = 255
    for label, (x0, y0, x1, y1) in objects.items():
        mask[y0:y1, x0:x1] = label + 1
    boxes = tuple(Box(label, *box) for label, box in objects.items())
    return Painted(name, tuple(sorted(objects)), photo, mask, boxes)


class ColourReader(torch.nn.Module):
    size_multiple = 4

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(4.0))

    def forward(self, photos):
        logits = self.gain * (photos - 0.5)  # probabilities of 0.12 and 0.88
        return logits, logits.amax(dim=(2, 3))


def colour_reader(classes=CLASSES, **settings):
    return Predictor(ColourReader(), classes, InferenceSettings(size=64, **settings))
