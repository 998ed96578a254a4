"""Training on large images: windows of them, each a record with tags of its own."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from wsseg.data import IGNORED, Labels, Record
from wsseg.progress import progress
from wsseg.training.tiling.places import Scored, describe_places, score_places

_TAGGED_WINDOWS, _LEAST_PER_IMAGE = 4096, 4  # the most that are trained on, unless there are more images
_SHIFTED_PER_CLASS, _MOST_SHIFTED = 512, 8  # further windows round the finds: in all, and in one image
_UNTAGGED_PER_TAGGED, _LEAST_UNTAGGED = 2, 64
_MARGIN = 1 / 12  # of a tile: how far a thing may reach beyond the place where it was found
_DRAWN = 0.9  # the labelled share of a window from which a class that its mask lacks is absent
_SLIVER = 0.25  # of a box or a window; a smaller overlap need not show the object


@dataclasses.dataclass(frozen=True, eq=False)
class _Large:
    """A record that is its own key in a cache."""

    record: Record


@functools.lru_cache(maxsize=1)
def _pixels(image: _Large) -> Tensor:
    return image.record.read_photo()


@functools.lru_cache(maxsize=1)
def _labels(image: _Large) -> Labels | None:
    return image.record.read_labels()


@dataclasses.dataclass(frozen=True)
class Window(Record):
    """A part of an image. Windows that are read one after another decode their image once."""

    image: _Large
    edges: tuple[int, ...]  # y0, x0, y1 and x1

    def read_photo(self) -> Tensor:
        y0, x0, y1, x1 = self.edges
        return _pixels(self.image)[:, y0:y1, x0:x1].clone()

    def read_size(self) -> tuple[int, int]:
        y0, x0, y1, x1 = self.edges
        return y1 - y0, x1 - x0

    def read_labels(self) -> Labels | None:
        labels = _labels(self.image) if self.has_labels else None
        return labels and _cropped(labels, self.edges)

    def photo_digest(self) -> str:
        return f"{self.image.record.photo_digest()}{self.edges}"


def as_records(table: Tensor, records: Sequence[Record]) -> list[Record]:
    """The rows of `choose_windows`."""
    images = [_Large(record) for record in records]
    return [
        Window(
            records[index].name,
            tuple(label for label, tagged in enumerate(tags) if tagged),
            images[index],
            (y0, x0, y1, x1),
            label_source=records[index].label_source if is_labelled else None,
        )
        for index, y0, x0, y1, x1, is_labelled, *tags in table.tolist()
    ]


def forget_images() -> None:
    _pixels.cache_clear()
    _labels.cache_clear()


@torch.no_grad()
def choose_windows(
    records: Sequence[Record],
    tags: Tensor,
    tile: int,
    encode: Callable[[list[Tensor]], tuple[Tensor, Tensor]],
    background: bool,
    device: torch.device,
    seed: int,
) -> Tensor:
    """The windows to train on, by image: (W, 6 + C) for the image, four edges, "is labelled" and the tags.

    These are the windows in which a tag was found, and some in which surely none is. Half of those are the
    ones most like a class that their image lacks. `tags` are bool (N, C); for `encode`, see `places`.
    """
    generator = torch.Generator().manual_seed(seed)
    described = [
        describe_places(record.read_photo(), _grid(record.read_size(), tile), encode, generator)
        for record in progress(records, "Finding the tags")
    ]
    scored = score_places(described, tags, device, generator)
    shifted = (_SHIFTED_PER_CLASS // tags.sum(dim=0).clamp(min=1)).clamp(1, _MOST_SHIFTED)
    most = max(_LEAST_PER_IMAGE, _TAGGED_WINDOWS // max(1, int(tags.any(dim=1).sum())))
    tagged, untagged, hardness = [], [], []
    for index, (record, places) in enumerate(zip(records, scored, strict=True)):
        windows, scores, is_labelled = _judge_windows(record, places, shifted, tile, generator)
        shown = (scores > 1) & tags[index]
        needed = scores.argmax(dim=0)[tags[index]]  # A tag stays on its image's best window.
        shown[needed, tags[index]] = True
        is_sure = (shown | (scores <= 0) | ~tags[index]).all(dim=1)
        rows = torch.cat(
            [torch.full_like(windows[:, :1], index), windows, is_labelled[:, None], shown], dim=1
        )
        order = (torch.rand(len(rows), generator=generator) + is_labelled).argsort(descending=True)
        tagged.append(rows[torch.cat([needed, order[(is_sure & shown.any(dim=1))[order]][:most]]).unique()])
        is_empty = is_sure & ~shown.any(dim=1) & background
        untagged.append(rows[is_empty])
        hardness.append(scores.masked_fill(tags[index] | ~tags.any(dim=0), -torch.inf).amax(dim=1)[is_empty])

    count = max(_LEAST_UNTAGGED, _UNTAGGED_PER_TAGGED * sum(map(len, tagged)))
    hardest, rest = torch.cat(hardness).argsort(descending=True, stable=True).tensor_split([count // 2])
    drawn = rest[torch.randperm(len(rest), generator=generator)[: count // 2]]
    return torch.cat([*tagged, torch.cat(untagged)[torch.cat([hardest, drawn])]]).unique(dim=0)


def _grid(size: Sequence[int], tile: int) -> Tensor:
    """(W, 4): the fewest evenly spread windows that cover an image."""
    steps = (torch.linspace(0, max(0, length - tile), math.ceil(length / tile)) for length in size)
    return _windows_from(torch.cartesian_prod(*steps), size, tile)


def _windows_from(corners: Tensor, size: Sequence[int], tile: int) -> Tensor:
    """First corners (W, 2) -> windows (W, 4), moved into the image."""
    sides = torch.tensor(size).clamp(max=tile)
    corners = corners.round().long().clamp(min=0).minimum(torch.tensor(size) - sides)
    return torch.cat([corners, corners + sides], dim=1)


def _judge_windows(
    record: Record, places: Scored, shifted: Tensor, tile: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """An image's windows (W, 4), their scores (W, C) as in `Scored`, and which (W,) have labels.

    Besides the grid, each tag has `shifted` (C,) windows that show its finds at random positions.
    """
    size, labels, (at, scores) = record.read_size(), record.read_labels(), places
    windows = _grid(size, tile)
    for label in record.tags:
        column, count = scores[:, label], int(shifted[label])
        if labels is None:
            column[column.argmax()] = torch.inf
        finds = at[(column > 1) | (column == column.max())]
        finds = finds[torch.randint(len(finds), (count,), generator=generator)]
        offsets = tile * (_MARGIN + (1 - 2 * _MARGIN) * torch.rand(count, 2, generator=generator))
        windows = torch.cat([windows, _windows_from(finds - offsets, size, tile)])
    windows = windows.unique(dim=0)

    judged, is_labelled = [], []
    for edges in windows:
        outside = torch.maximum(edges[:2] - at, at - edges[2:]).amax(dim=1)
        near = outside < _MARGIN * tile  # A find just outside makes a window doubtful.
        found = torch.where(outside[near, None] < 0, scores[near], scores[near].clamp(max=1))
        judged.append(torch.cat([found, torch.full_like(scores[:1], -1e9)]).amax(dim=0))
        is_labelled.append(labels is not None and _overrule(judged[-1], labels, edges.tolist()))
    return windows, torch.stack(judged), torch.tensor(is_labelled)


def _overrule(scores: Tensor, whole: Labels, edges: Sequence[int]) -> bool:
    """Put what the labels say of a window into its scores (C,). Returns whether they say anything."""
    labels, area = _cropped(whole, edges), (edges[2] - edges[0]) * (edges[3] - edges[1])
    counts = (
        torch.zeros(IGNORED + 1) if labels.mask is None else labels.mask.flatten().bincount(minlength=256)
    )
    drawn = int(counts[:IGNORED].sum())
    if labels.boxes is not None or drawn >= _DRAWN * area:
        scores.fill_(-1)
    for box in whole.boxes or () if drawn < _DRAWN * area else ():
        height, width = (
            min(box.y1, edges[2]) - max(box.y0, edges[0]),
            min(box.x1, edges[3]) - max(box.x0, edges[1]),
        )
        if height > 0 and width > 0:
            is_sliver = height * width < _SLIVER * min(area, (box.y1 - box.y0) * (box.x1 - box.x0))
            scores[box.label] = scores[box.label].clamp(min=1 if is_sliver else torch.inf)
    scores[counts[1 : len(scores) + 1] > 0] = torch.inf
    scores[[point.value - 1 for point in labels.points if point.value]] = torch.inf
    return bool(drawn or labels.points or labels.boxes is not None)


def _cropped(labels: Labels, edges: Sequence[int]) -> Labels:
    y0, x0, y1, x1 = edges
    boxes = labels.boxes and tuple(
        box._replace(
            x0=max(box.x0, x0) - x0, y0=max(box.y0, y0) - y0, x1=min(box.x1, x1) - x0, y1=min(box.y1, y1) - y0
        )
        for box in labels.boxes
        if box.x0 < x1 and box.x1 > x0 and box.y0 < y1 and box.y1 > y0
    )
    points = (point._replace(x=point.x - x0, y=point.y - y0) for point in labels.points)
    return Labels(
        None if labels.mask is None else labels.mask[y0:y1, x0:x1],
        boxes,
        tuple(point for point in points if 0 <= point.x < x1 - x0 and 0 <= point.y < y1 - y0),
    )
