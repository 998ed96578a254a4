"""The masks, boxes and points that a user gave for a few training images, as a step sees them."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.data import IGNORED, Record
from wsseg.method.maps import IGNORE
from wsseg.models.canvas import covered
from wsseg.training.augment import Crop
from wsseg.training.batches import Batch
from wsseg.workers import map_ahead

_POINT_RADIUS = 0.006  # of the canvas: about one pixel of the mask head


class TrueLabels:
    """Only the labelled images take room. Row 0 stands for all the others, of which nothing is known.

    `outlines` are masks that were made from some records' boxes or points, by index.
    """

    def __init__(
        self,
        records: Sequence[Record],
        side: int,
        stretch: bool,
        device: torch.device,
        outlines: Mapping[int, Tensor] | None = None,
    ) -> None:
        outlines = outlines or {}
        labelled = [index for index, record in enumerate(records) if record.has_labels]
        self.images = torch.tensor(labelled)
        self._rows = torch.zeros(len(records), dtype=torch.long, device=device)
        self._rows[labelled] = torch.arange(1, len(labelled) + 1, device=device)
        placed = map_ahead(
            lambda index: _on_canvas(records[index], outlines.get(index), side // 2, stretch), labelled
        )
        masks, boxes, boxed = zip(*placed, strict=True)
        self._tables = {
            "true_mask": torch.stack([torch.full_like(masks[0], IGNORED), *masks]),
            "true_boxes": torch.nn.utils.rnn.pad_sequence([torch.zeros(1, 5), *boxes], batch_first=True),
            "has_boxes": torch.tensor([False, *boxed]),
        }
        self._tables = {name: table.to(device) for name, table in self._tables.items()}

    def of(self, index: Tensor) -> Batch:
        rows = self._rows[index]
        return {name: table[rows] for name, table in self._tables.items()}


def label_kinds(records: Sequence[Record]) -> list[str]:
    """Which of "masks", "boxes" and "points" is the fullest label of each labelled image."""
    return list(filter(None, (record.label_source.kind for record in records if record.label_source)))


def untagged_share(records: Sequence[Record]) -> float:
    return sum(not record.tags for record in records) / max(1, len(records))


def known_pixels(inputs: Batch, crop: Crop, side: int) -> Tensor | None:
    """(N, C, side, side): 1 where the labels put a class, 0 where they rule it out, and elsewhere IGNORE."""
    if "true_mask" not in inputs:
        return None
    boxes = inputs["true_boxes"]  # (N, B, 5)
    classes = torch.arange(inputs["tags"].shape[1], device=boxes.device)
    # By the pixels' centres, or small things would swell. The thinnest box still keeps a pixel.
    starts, ends = boxes[:, :, 1:, None].chunk(2, dim=2)  # (N, B, 2, 1)
    widths = torch.maximum(ends - starts, crop.span.abs()[:, None, :, None] * (1.01 / side))
    within = (2 * crop.centres(side)[:, None] - starts - ends).abs() < widths
    rows, columns = within.float().unbind(dim=2)  # (N, B, side)
    rows = rows[:, :, None] * (boxes[:, :, :1] == classes + 1)[..., None]  # (N, B, C, side)
    in_box = crop.orient(torch.einsum("nbcy,nbx->ncyx", rows, columns) > 0)
    known = torch.where(inputs["has_boxes"][:, None, None, None] & ~in_box, 0, IGNORE)
    mask = crop.labels(inputs["true_mask"][:, None], side)
    known = torch.where(mask == IGNORED, known, (mask == classes[:, None, None] + 1).float())
    return known.masked_fill_(~crop.valid(side), IGNORE)


def _on_canvas(
    record: Record, outline: Tensor | None, side: int, stretch: bool
) -> tuple[Tensor, Tensor, bool]:
    """A mask (side, side), with the points drawn in; boxes (B, 5) as mask value, y0, x0, y1 and
    x1 in fractions of the canvas; and whether the boxes are known."""
    labels, size = record.read_labels(), record.read_size()
    assert labels is not None
    height, width = covered(size, side, stretch)
    mask = torch.full((side, side), IGNORED, dtype=torch.uint8)
    if (drawn := outline if labels.mask is None else labels.mask) is not None:
        mask[:height, :width] = F.interpolate(drawn[None, None], (height, width), mode="nearest-exact")
    reach = max(1, round(_POINT_RADIUS * side))
    for value, x, y in labels.points:
        row, column = int(y * height / size[0]), int(x * width / size[1])
        mask[max(0, row - reach) : row + reach + 1, max(0, column - reach) : column + reach + 1] = value
    scale = torch.tensor([1, *[height / size[0] / side, width / size[1] / side] * 2])
    corners = [(box.label + 1, box.y0, box.x0, box.y1, box.x1) for box in labels.boxes or ()]
    return mask, torch.tensor(corners).view(-1, 5) * scale, labels.boxes is not None
