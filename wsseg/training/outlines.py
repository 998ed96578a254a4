"""Masks from a user's boxes and clicks, by SAM 2 (Ravi et al. 2024), which was itself trained on masks.

A box has one answer. A click has three, such as a lesion, its organ and the body, and says nothing of the
objects that were not clicked. So the clicked things of all images are compared with each other.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from wsseg.config.method import MethodSettings
from wsseg.data import IGNORED, Labels, Record
from wsseg.inference.prompts import EmbeddedImage, Prompt
from wsseg.inference.sam import load_sam
from wsseg.method.protocols import draw_balanced
from wsseg.progress import progress

SOURCE = "SAM 2, which was trained on masks"

_GRID = 256  # SAM draws on so many cells a side, stretched over the image. The mask head has fewer.
_RIM = 4  # cells of that grid to one of SAM's features, which blur a thing by as much
_MOST_PROMPTS = 128  # of an image; further boxes and clicks stay what they are
_CPU_DIVISOR = 8  # of `method.outline_images`
_RIDGE = 0.1  # on the covariance of features with unit variance
_ROUNDS = 2  # The first compares with each click's smallest answer, which may be only a part.


class _Answer(NamedTuple):
    value: int  # as in a mask
    cells: Tensor  # bool (_GRID, _GRID)
    quality: float  # the IoU that SAM expects


class _Clicked(NamedTuple):
    tags: tuple[int, ...]
    features: Tensor  # (D, h, w): SAM's
    answers: list[list[_Answer]]  # for each click on a class, those that no other click contradicts


def require_sam(device: torch.device) -> None:
    try:
        load_sam(device)
    except OSError as error:
        raise OSError(
            f"{error} It turns boxes and clicks into masks; to train without it, set method.outline=none."
        ) from error


@torch.no_grad()
def outline(
    records: Sequence[Record], method: MethodSettings, background: bool, device: torch.device
) -> dict[int, Tensor]:
    """Masks for the records that have boxes or clicks and no mask, by index.

    Each is uint8 (256, 256), stretched over its image, and 255 where it is in doubt. They follow from the
    labelled images alone, so every rank and every resumed run makes the same.
    """
    masks, clicked = {}, {}
    most = math.ceil(method.outline_images / (1 if device.type == "cuda" else _CPU_DIVISOR))
    chosen = _choose(records, most)
    for index, labels in progress(chosen.items(), "Outlining with SAM"):
        image = EmbeddedImage(records[index].read_photo(), device)
        if labels.boxes:
            masks[index] = _from_boxes(image, labels, method, background)
        else:
            clicked[index] = _Clicked(records[index].tags, _features(image), _answer_clicks(image, labels))
    if clicked:
        masks |= zip(clicked, _from_clicks(list(clicked.values()), method, background), strict=True)
    return masks


def _choose(records: Sequence[Record], most: int) -> dict[int, Labels]:
    """Up to `most` of the images that SAM can add to, drawn so that rare tags show."""
    found = {}
    for index, record in enumerate(records):
        labels = record.read_labels() if record.label_source and not record.label_source.mask else None
        if labels and _has_prompts(labels):
            found[index] = labels
    if len(found) <= most:
        return found
    indices, shown = list(found), sorted({tag for index in found for tag in records[index].tags} | {0})
    tags = torch.tensor([[tag in records[index].tags for tag in shown] for index in indices]).float()
    rows = draw_balanced(tags, most, torch.Generator().manual_seed(0)).sort().values
    return {indices[row]: found[indices[row]] for row in rows.tolist()}


def _has_prompts(labels: Labels) -> bool:
    return any(point.value for point in labels.points) if labels.boxes is None else len(labels.boxes) > 0


# Boxes


def _from_boxes(image: EmbeddedImage, labels: Labels, method: MethodSettings, background: bool) -> Tensor:
    """Where objects overlap, the smaller box wins. A box with no fitting outline stays unknown."""
    boxes = sorted(labels.boxes or (), key=lambda box: (box.x1 - box.x0) * (box.y0 - box.y1))
    prompts = []
    for label, x0, y0, x1, y1, _ in boxes[:_MOST_PROMPTS]:
        within = [point for point in labels.points if x0 <= point.x < x1 and y0 <= point.y < y1]
        inside = [(x, y) for value, x, y in within if value == label + 1]
        outside = [(x, y) for value, x, y in within if value != label + 1]
        prompts.append(Prompt(inside, outside, (x0, y0, x1, y1)))
    found = [(answer.logits > 0).cpu() for answer, *_ in image.segment(prompts)]

    _, _, width, height = image.window
    mask = torch.full((_GRID, _GRID), 0 if background else IGNORED, dtype=torch.uint8)
    for number, box in enumerate(boxes):
        area = _cells(box.y0, box.y1, height), _cells(box.x0, box.x1, width)
        cells = _fitted(found[number][area], (height, width), method) if number < len(found) else None
        if cells is None:
            mask[area] = IGNORED
        else:
            mask[area][cells] = box.label + 1
    return mask


def _fitted(cells: Tensor, image_size: tuple[int, int], method: MethodSettings) -> Tensor | None:
    """SAM's answer within a box, bool (h, w), as the box's maker would draw it. None if it is only a part.

    SAM draws a crack as a hairline, but the box shows how wide it is meant. So it grows to meet three sides.
    """
    if cells.float().mean() >= method.outline_fill:
        return cells
    if not cells.any():
        return None
    distances = torch.from_numpy(ndimage.distance_transform_edt(~cells.numpy(), sampling=image_size))
    gaps = sorted(float(side.min()) for side in (*distances[[0, -1]], *distances.T[[0, -1]]))
    length = max(count * side for count, side in zip(cells.shape, image_size, strict=True))
    return distances <= gaps[2] if gaps[2] <= method.outline_growth * length else None


def _cells(start: float, end: float, length: int) -> slice:
    """Those that the pixels from `start` to `end` touch, along an image's side of `length`."""
    return slice(int(start * _GRID / length), math.ceil(end * _GRID / length))


# Clicks


def _features(image: EmbeddedImage) -> Tensor:
    size = image.levels[-1].shape[2:]
    return torch.cat([F.adaptive_avg_pool2d(level[0], size) for level in image.levels]).half()


def _answer_clicks(image: EmbeddedImage, labels: Labels) -> list[list[_Answer]]:
    """Each click is a prompt of its own, since two clicks on a class need not be on one object."""
    _, _, width, height = image.window
    points = [point for point in labels.points if point.value][:_MOST_PROMPTS]
    places = torch.tensor([(y / height, x / width) for _, x, y in labels.points])
    rows, columns = (places * _GRID).long().clamp(0, _GRID - 1).T
    values = torch.tensor([point.value for point in labels.points])
    answers = []
    for point, segments in zip(points, image.segment([Prompt([(x, y)]) for _, x, y in points]), strict=True):
        offered = (_Answer(point.value, (each.logits > 0).cpu(), each.quality) for each in segments)
        denied = rows[values != point.value], columns[values != point.value]
        answers.append([each for each in offered if each.cells.any() and not each.cells[denied].any()])
    return [each for each in answers if each]


def _from_clicks(images: Sequence[_Clicked], method: MethodSettings, background: bool) -> list[Tensor]:
    """The chosen answers, with background round them and wherever nothing looks like a clicked class.

    An outline's rim always looks like it. Left unknown, it would let a thin thing grow to twice its width.
    """
    likeness = _Likeness([image.features for image in images])
    masks = [_painted(min(each, key=_area) for each in image.answers) for image in images]
    for _ in range(_ROUNDS):
        likeness.fit(masks)
        masks = [_chosen(image, likeness, method) for image in images]
    for image, mask in zip(images, masks, strict=True):
        values = set(mask.unique().tolist()) - {IGNORED}
        # A tagged class with no outline may be anywhere.
        if background and values and values >= {tag + 1 for tag in image.tags}:
            alike = torch.stack([likeness(image.features, value) for value in values]).amax(dim=0)
            is_near = F.max_pool2d((mask != IGNORED)[None].float(), 2 * _RIM + 1, 1, _RIM)[0] > 0
            mask[(mask == IGNORED) & (is_near | (alike < method.outline_doubt))] = 0
    return masks


def _chosen(image: _Clicked, likeness: "_Likeness", method: MethodSettings) -> Tensor:
    """For each click, the best of the answers that look like the class, or else the likest, or none."""
    chosen = []
    for answers in image.answers:
        scores = likeness(image.features, answers[0].value)
        alike = [min(float(scores[each.cells].mean()), 1) for each in answers]
        ranks = [
            (min(share, method.outline_likeness), share * each.quality)
            for share, each in zip(alike, answers, strict=True)
        ]
        if max(alike) >= method.outline_doubt:
            chosen.append(answers[ranks.index(max(ranks))])
    return _painted(chosen)


def _painted(answers: Iterable[_Answer]) -> Tensor:
    mask = torch.full((_GRID, _GRID), IGNORED, dtype=torch.uint8)
    for answer in sorted(answers, key=_area, reverse=True):
        mask[answer.cells] = answer.value
    return mask


def _area(answer: _Answer) -> int:
    return int(answer.cells.sum())


class _Likeness:
    """A linear discriminant for each class: 1 on average in its outlines, and 0 over all of the images."""

    def __init__(self, features: Sequence[Tensor]) -> None:
        self._features, self._axes = features, dict[int, Tensor]()
        self._mean = torch.stack([each.float().mean(dim=(1, 2)) for each in features]).mean(dim=0)
        covariance = sum(rows @ rows.T / rows.shape[1] for rows in map(self._centred, features))
        covariance = torch.as_tensor(covariance).cpu().double() / len(features)
        self._inverse = (covariance + torch.diag(_RIDGE * covariance.diag() + 1e-9)).inverse().to(self._mean)

    def fit(self, masks: Sequence[Tensor]) -> None:
        """To a mask of each image. An image counts once for each of its classes, whatever their areas."""
        means: dict[int, list[Tensor]] = {}
        for features, mask in zip(self._features, masks, strict=True):
            _, height, width = features.shape
            for value in set(mask.unique().tolist()) - {IGNORED}:
                shares = F.adaptive_avg_pool2d((mask == value)[None].to(self._mean), (height, width))
                means.setdefault(value, []).append(self._centred(features) @ shares.flatten() / shares.sum())
        for value, found in means.items():
            mean = torch.stack(found).mean(dim=0)
            self._axes[value] = self._inverse @ mean / (mean @ self._inverse @ mean).clamp(min=1e-9)

    def __call__(self, features: Tensor, value: int) -> Tensor:
        """(D, h, w) -> (_GRID, _GRID), on the CPU."""
        axis = self._axes.get(value, torch.zeros_like(self._mean))  # Smaller answers may hide a class.
        scores = (axis @ self._centred(features)).view(1, 1, *features.shape[1:])
        return F.interpolate(scores, (_GRID, _GRID), mode="bilinear")[0, 0].cpu()

    def _centred(self, features: Tensor) -> Tensor:
        return features.flatten(1) - self._mean[:, None]
