"""Labels drawn over their images, in which a person sees what no rule can: a shift, a flip, a swap."""

import colorsys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wsseg.data.dataset import PhotoSet
from wsseg.data.faults import unless_faulty
from wsseg.data.files import spread
from wsseg.data.masks import IGNORED, classes_in, mask_names
from wsseg.data.records import Labels, Record
from wsseg.files import replacing
from wsseg.progress import progress

PICTURES = ("to_learn", "to_score")  # the two folders
_SIDE = 640
_LINE = 20  # the height of a line of the legend


def draw_labels(photo_set: PhotoSet, folder: Path, most: int) -> int:
    """Write up to `most` pictures each into `to_learn/` and `to_score/`. Gives how many."""
    splits = map(photo_set.split_with_faults, photo_set.split_names)
    records = {record.name: record for split in splits for record in split.records}.values()
    to_learn = spread([one for one in records if one.has_labels], most)
    to_score = spread([one for one in records if one.has_mask or getattr(one, "boxes", None)], most)
    count = 0
    for purpose, members in zip(PICTURES, (to_learn, to_score), strict=True):
        names = mask_names(record.name for record in members)
        for record, name in progress(list(zip(members, names, strict=True)), "Drawing labels"):
            picture = None
            with unless_faulty():
                labels = record.read_labels() if purpose == "to_learn" else None
                labels = labels or Labels(record.read_mask(), tuple(record.read_boxes() or ()))
                picture = _picture(record, labels, photo_set.classes)
            if picture:
                with replacing((folder / purpose / name).with_suffix(".jpg")) as draft:
                    picture.save(draft, "JPEG", quality=90)
                count += 1
    return count


def _picture(record: Record, labels: Labels, classes: Sequence[str]) -> Image.Image:
    image = Image.fromarray(record.read_photo().permute(1, 2, 0).numpy())
    scale = _SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    pixels = np.array(image.resize(size, Image.Resampling.BILINEAR))
    shown = {box.label for box in labels.boxes or ()} | {value - 1 for value, _, _ in labels.points if value}
    if labels.mask is not None:
        shown.update(classes_in(labels.mask.numpy()))
        mask = np.array(Image.fromarray(labels.mask.numpy()).resize(size, Image.Resampling.NEAREST))
        colours = np.array([_colour(value) for value in range(256)], np.uint8)[mask]
        is_edge = (mask != np.roll(mask, 2, 0)) | (mask != np.roll(mask, 2, 1))
        is_striped = np.indices(mask.shape).sum(axis=0) % 12 < 2  # marks what is unlabelled
        weight = np.select([mask == 0, mask == IGNORED, is_edge], [0, 0.7 * is_striped, 1], 0.4)[..., None]
        pixels = (pixels * (1 - weight) + colours * weight).astype(np.uint8)

    legend = [(f"tags: {', '.join(classes[tag] for tag in record.tags) or 'none'}", IGNORED)]
    legend += [(classes[label], label + 1) for label in sorted(shown)]
    picture = Image.new("RGB", (max(size[0], _SIDE // 2), size[1] + _LINE * len(legend) + 4))
    picture.paste(Image.fromarray(pixels))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(_LINE - 5)
    for box in labels.boxes or ():
        draw.rectangle([edge * scale for edge in box[1:5]], outline=_colour(box.label + 1), width=3)
    for value, x, y in labels.points:
        draw.circle((x * scale, y * scale), 6, _colour(value) if value else "black", "white", width=2)
    for line, (text, value) in enumerate(legend):
        draw.text((6, size[1] + 2 + _LINE * line), text, _colour(value), font)
    return picture


def _colour(value: int) -> tuple[int, ...]:
    """Hues a golden angle apart, so that a set's classes differ most. Unlabelled is white."""
    levels = colorsys.hsv_to_rgb(0.382 * (value - 1) % 1, 0 if value == IGNORED else 0.85, 1)
    return tuple(round(255 * level) for level in levels)
