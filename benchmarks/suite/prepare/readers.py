"""For each set, its classes, and its samples from the files of its repository."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.io import loadmat

from benchmarks.suite.prepare.samples import (
    IGNORED,
    Colour,
    Sample,
    Split,
    read_binary,
    read_colours,
    read_image,
    read_indices,
    split_of,
)

TILE_DEFECTS = ("blowhole", "break", "crack", "fray", "uneven")
_GAP_BETWEEN_TILES = 200  # in the files' numbers; the exposures of one tile are closer


def tiles(files: Path) -> Iterator[Sample]:
    for value, kind in enumerate(name.title() for name in ("free", *TILE_DEFECTS)):
        numbered = sorted((_last_number(path.stem), path) for path in files.glob(f"MT_{kind}/Imgs/*.jpg"))
        previous = first_of_tile = -np.inf
        for number, path in numbered:
            if number - previous > _GAP_BETWEEN_TILES:
                first_of_tile = number
            previous, mask = number, read_binary(path.with_suffix(".png")) * np.uint8(value)
            yield Sample(path.stem, split_of(f"{kind}{first_of_tile}"), read_image(path, "L"), mask)


def mri(files: Path) -> Iterator[Sample]:
    """Every second slice, as neighbours are much alike. A folder is a patient."""
    for mask in sorted(files.glob("kaggle_3m/*/*_mask.tif")):
        path = mask.with_stem(mask.stem.removesuffix("_mask"))
        if _last_number(path.stem) % 2:
            yield Sample(path.stem, split_of(path.parent.name), read_image(path), read_binary(mask))


def leaves(files: Path) -> Iterator[Sample]:
    """Symptoms are drawn in red. The rest of the leaf counts as background."""
    root = files / "segmentation/dataset"
    for path in sorted(root.glob("images/*/*.jpg")):
        drawn = np.array(read_image(root / "annotations" / path.parent.name / f"{path.stem}_mask.png"))
        is_red = (drawn[..., 0] > 200) & (drawn[..., 1] < 80)
        yield Sample(path.stem, split_of(path.stem), read_image(path), is_red.astype(np.uint8)).reduced(1024)


LAND_COVER: dict[str, Colour] = {
    "building": (60, 16, 152),
    "land": (132, 41, 246),
    "road": (110, 193, 228),
    "vegetation": (254, 221, 58),
    "water": (226, 169, 41),
}


def aerial(files: Path, side: int = 224) -> Iterator[Sample]:
    """Each scene in crops that do not overlap, without those that are mostly unlabelled."""
    for path in sorted(files.glob("*/Tile */images/*.jpg")):
        tile = path.parents[1]
        scene, image = f"tile{tile.name[-1]}_{path.stem[-1]}", read_image(path)
        mask = read_colours(tile / "masks" / f"{path.stem}.png", list(LAND_COVER.values()))
        rows, columns = (range(0, length - side + 1, side) for length in (image.height, image.width))
        for y, x in itertools.product(rows, columns):
            crop = mask[y : y + side, x : x + side]
            if np.mean(crop != IGNORED) > 0.5:
                yield Sample(
                    f"{scene}_{y}_{x}", split_of(scene), image.crop((x, y, x + side, y + side)), crop
                )


SCENE_CLASSES: dict[str, Colour] = {
    "aeroplane": (192, 0, 0), "bicycle": (192, 0, 128), "bird": (0, 64, 0), "boat": (192, 64, 0),
    "body": (64, 64, 0), "book": (128, 64, 0), "building": (128, 0, 0), "car": (64, 0, 128),
    "cat": (0, 192, 128), "chair": (0, 192, 0), "cow": (0, 0, 128), "dog": (128, 192, 128),
    "face": (192, 128, 0), "flower": (64, 128, 128), "grass": (0, 128, 0), "road": (128, 64, 128),
    "sheep": (0, 128, 128), "sign": (192, 128, 128), "sky": (128, 128, 128), "tree": (128, 128, 0),
    "water": (64, 128, 0),
}  # fmt: skip


def scenes(files: Path) -> Iterator[Sample]:
    for path in sorted(files.glob("*/Images/*.bmp")):
        if path.stem == "9_10_s":  # the same image as 1_26_s
            continue
        truth = path.parents[1] / "GroundTruth" / f"{path.stem}_GT.bmp"
        mask = read_colours(truth, list(SCENE_CLASSES.values()))
        yield Sample(path.stem, split_of(path.stem), read_image(path), mask)


def steel(files: Path) -> Iterator[Sample]:
    """Every third image."""
    for path in sorted(files.glob("images/*/*.jpg"))[::3]:
        mask = read_indices(files / "annotations" / path.parent.name / f"{path.stem}.png")
        yield Sample(path.stem, split_of(path.stem), read_image(path, "L"), mask)


def ultrasound(files: Path) -> Iterator[Sample]:
    """An image has a mask file for each of its lesions."""
    for path in sorted(files.glob("data/*/images/*.png")):
        if path.stem == "benign (433)":  # also filed as malignant
            continue
        lesions = [read_binary(one) for one in path.parents[1].glob(f"mask/{path.stem}_mask*.png")]
        image, mask = read_image(path, "L"), np.max(lesions, axis=0)
        yield Sample(_plain_name(path), split_of(path.stem), image, mask).reduced(560)


def commutators(files: Path) -> Iterator[Sample]:
    """A folder has the sides of one commutator."""
    for path in sorted(files.glob("data/kos*/Part?.jpg")):
        part = path.parent.name
        if part not in ("kos26", "kos34"):  # They repeat other folders.
            mask = read_binary(path.with_name(f"{path.stem}_label.bmp"), above=0)
            yield Sample(f"{part}_{path.stem}", split_of(part), read_image(path, "L"), mask)


GARMENTS = (
    "bag", "blazer", "boots", "coat", "dress", "hat", "jeans", "pants", "shorts", "skirt",
    "sunglasses", "sweater",
)  # fmt: skip


def clothes(files: Path) -> Iterator[Sample]:
    """What nearly every image shows counts as background, and the other garments are ignored."""
    values = dict.fromkeys(("null", "skin", "hair", "shoes"), 0)
    values |= {name: value for value, name in enumerate(GARMENTS, 1)}
    names = [str(name) for (name,) in loadmat(files / "label_list.mat")["label_list"][0]]
    renumbered = np.array([values.get(name, IGNORED) for name in names], np.uint8)
    for path in sorted(files.glob("annotations/pixel-level/*.mat")):
        image, mask = (
            read_image(files / "photos" / f"{path.stem}.jpg"),
            renumbered[loadmat(path)["groundtruth"]],
        )
        yield Sample(path.stem, split_of(path.stem), image, mask).reduced(560)


BREEDS = ("abyssinian", "american_bulldog", "bengal")


def pets(files: Path) -> Iterator[Sample]:
    """A trimap has 1 on the animal, 2 on the background and 3 on the border. Some show no animal."""
    for path in sorted(files.glob("images/*.jpg")):
        breed = 1 + BREEDS.index(path.stem.rpartition("_")[0].lower())
        trimap = read_indices(files / "annotations/trimaps" / f"{path.stem}.png")
        if (trimap == 1).any():
            mask = np.select([trimap == 1, trimap == 3], [breed, IGNORED]).astype(np.uint8)
            yield Sample(path.stem, split_of(path.stem), read_image(path), mask).reduced(500)


def concrete(files: Path) -> Iterator[Sample]:
    """Every second image, unless its mask is of another size or has a third class."""
    for path in sorted(files.glob("JPEGImages/*.jpg"))[::2]:
        image, mask = read_image(path), read_indices(files / "SegmentationClassPNG" / f"{path.stem}.png")
        if mask.shape == (image.height, image.width) and mask.max() <= 2:
            yield Sample(_plain_name(path), split_of(path.stem), image, mask).reduced(512)


CAR_PARTS = (
    "back_bumper", "back_glass", "door", "front_bumper", "front_glass", "hood", "light", "mirror", "wheel",
)  # fmt: skip


def cars(files: Path) -> Iterator[Sample]:
    """The makers' left, right, front and back doors are one class, and so on. Small parts are drawn last."""
    for folder in (files / "trainingset", files / "testset"):
        coco = json.loads((folder / "annotations.json").read_bytes())
        values = {
            category["id"]: value
            for category in coco["categories"]
            for value, part in enumerate(CAR_PARTS, 1)
            if category["name"].endswith(part)
        }
        largest_first = sorted(coco["annotations"], key=lambda part: -part["area"])
        for entry in coco["images"]:
            path = folder / "JPEGImages" / entry["file_name"]
            image = read_image(path)
            mask = Image.new("L", image.size)
            for part in (part for part in largest_first if part["image_id"] == entry["id"]):
                for polygon in (polygon for polygon in part["segmentation"] if len(polygon) >= 6):
                    ImageDraw.Draw(mask).polygon(polygon, fill=values.get(part["category_id"], 0))
            yield Sample(path.stem, split_of(path.name), image, np.array(mask)).reduced(512)


GLAS_CROP, GLAS_STRIDE = 112, 56
_GLAS_HELD_OUT_EVERY = 4


def glas(files: Path, development: bool = False) -> Iterator[Sample]:
    """OEEM's protocol: overlapping crops to train on, and whole images to score.

    For `development`, every fourth training image takes the place of the test images, which are not read.
    """
    paths = files.glob("UAGlandSeg/train_out/glas/uagland/splits/*_images/*.png")
    for path in sorted(paths, key=lambda path: path.name):
        is_test = not path.stem.startswith("train_")
        if development and is_test:
            continue
        is_held_out = development and _last_number(path.stem) % _GLAS_HELD_OUT_EVERY == 0
        split: Split = "val" if is_test or is_held_out else "train"
        is_gland = read_binary(files / "UAGlandSeg/labels" / path.name)
        whole = Sample(path.stem, split, read_image(path), np.where(is_gland, 1, 2).astype(np.uint8))
        yield from [whole] if split == "val" else _overlapping_crops(whole)


def _overlapping_crops(whole: Sample) -> Iterator[Sample]:
    """The last row and the last column lie at the edge."""
    ends = (length - GLAS_CROP for length in whole.mask.shape)
    for y, x in itertools.product(*([*range(0, end, GLAS_STRIDE), end] for end in ends)):
        image = whole.image.crop((x, y, x + GLAS_CROP, y + GLAS_CROP))
        yield Sample(f"{whole.name}_{y}_{x}", whole.split, image, whole.mask[y:, x:][:GLAS_CROP, :GLAS_CROP])


def _last_number(stem: str) -> int:
    return int(stem.rpartition("_")[2])


def _plain_name(path: Path) -> str:
    return re.sub(r"\W", "", path.stem)
