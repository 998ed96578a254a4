"""One set of plates, in each layout that `data=folder` reads. A writer adds one plate under a root."""

import json
import random
from typing import NamedTuple

import numpy as np
import scipy.io
from PIL import Image

CLASSES = ("crack", "hole")
SIDE = 24
EXTENTS = {"crack": (2, 3, 20, 7), "hole": (8, 12, 16, 20)}  # x0, y0, x1, y1


class Plate(NamedTuple):
    stem: str
    tags: tuple[str, ...]
    split: str

    @property
    def photo(self):
        return np.frombuffer(random.Random(self.stem).randbytes(3 * SIDE**2), np.uint8).reshape(SIDE, SIDE, 3)

    @property
    def mask(self):
        mask = np.zeros((SIDE, SIDE), np.uint8)
        for tag in self.tags:
            x0, y0, x1, y1 = EXTENTS[tag]
            mask[y0:y1, x0:x1] = CLASSES.index(tag) + 1
        return mask

    @property
    def white(self):
        return (self.mask > 0) * np.uint8(255)

    @property
    def flags(self):
        return [str(int(name in self.tags)) for name in CLASSES]

    def folder(self, untagged="negative"):
        return self.tags[0] if self.tags else untagged


def plates(tag_sets=(("crack",), ("hole",), ())):
    """Each set of tags twice in train, and once in val."""
    splits = [split for split in ("train", "train", "val") for _ in tag_sets]
    return [Plate(f"plate_{n}", tag_sets[n % len(tag_sets)], split) for n, split in enumerate(splits)]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def append(path, *lines, header=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = lines if header is None or path.exists() else (header, *lines)
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in lines)


def masks_beside(root, plate):
    save(root / plate.split / plate.folder() / f"{plate.stem}.jpg", plate.photo)
    save(root / plate.split / plate.folder() / f"{plate.stem}.png", plate.white)


def masks_with_an_ending(root, plate):
    save(root / "unpacked" / plate.folder() / plate.split / f"{plate.stem}.tif", plate.photo)
    save(root / "unpacked" / plate.folder() / plate.split / f"{plate.stem}_mask.tif", plate.mask)


def masks_in_each_class(root, plate):
    save(root / f"{plate.split}_set" / plate.folder() / "img" / f"{plate.stem}.png", plate.photo)
    save(root / f"{plate.split}_set" / plate.folder() / "GT" / f"{plate.stem}.bmp", plate.white)


def masks_in_one_folder(root, plate):
    save(root / plate.folder() / plate.split / f"{plate.stem}.jpg", plate.photo)
    save(root / "annotations" / f"{plate.stem}.png", plate.mask)


def bare_masks(root, plate):
    save(root / f"{plate.split}_images" / f"{plate.stem}.jpg", plate.photo)
    save(root / f"{plate.split}_masks" / f"{plate.stem}.png", plate.mask)
    (root / "classes.txt").write_text("\n".join(CLASSES))


def anomalib(root, plate):
    save(root / plate.split / plate.folder("ok") / f"{plate.stem}.png", plate.photo)
    if plate.tags:
        save(root / "ground_truth" / plate.folder() / f"{plate.stem}_mask.png", plate.white)


def roboflow_masks(root, plate):
    folder = root / plate.split.replace("val", "valid")
    save(folder / f"{plate.stem}.jpg", plate.photo)
    save(folder / f"{plate.stem}_mask.png", plate.mask * 3)
    (folder / "_classes.csv").write_text("Pixel Value, Class\n0, background\n3, crack\n6, hole\n")


def roboflow_tags(root, plate):
    folder = root / plate.split.replace("val", "valid")
    save(folder / f"{plate.stem}.jpg", plate.photo)
    row = ", ".join([f"{plate.stem}.jpg", str(int(not plate.tags)), *plate.flags])
    append(folder / "_classes.csv", row, header="filename, Unlabeled, crack, hole")


def cvat(root, plate):
    colours = np.array([(0, 0, 0), (250, 50, 83), (51, 221, 255)], np.uint8)
    save(root / "JPEGImages" / f"{plate.stem}.jpg", plate.photo)
    for folder in ("SegmentationClass", "SegmentationObject"):
        save(root / folder / f"{plate.stem}.png", colours[plate.mask])
    append(root / "ImageSets/Segmentation" / f"{plate.split}.txt", plate.stem)
    (root / "labelmap.txt").write_text("# label\nbackground:0,0,0::\ncrack:250,50,83::\nhole:51,221,255::\n")


def sbd(root, plate):
    save(root / "dataset/img" / f"{plate.stem}.jpg", plate.photo)
    append(root / "dataset" / f"{plate.split}.txt", plate.stem)
    (root / "dataset/classes.txt").write_text("\n".join(CLASSES))
    values = [CLASSES.index(tag) + 1 for tag in plate.tags]
    objects = {
        "Segmentation": np.searchsorted([0, *values], plate.mask).astype(np.uint8),
        "Categories": values,
    }
    for folder, content in (("cls", {"GTcls": {"Segmentation": plate.mask}}), ("inst", {"GTinst": objects})):
        (root / "dataset" / folder).mkdir(exist_ok=True)
        scipy.io.savemat(root / "dataset" / folder / f"{plate.stem}.mat", content)


def _yolo_lines(plate, polygons):
    for tag in plate.tags:
        x0, y0, x1, y1 = np.array(EXTENTS[tag]) / SIDE
        if polygons:  # through the outermost pixels
            x1, y1 = x1 - 1 / SIDE, y1 - 1 / SIDE
        numbers = (
            (x0, y0, x1, y0, x1, y1, x0, y1) if polygons else ((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0)
        )
        yield " ".join(map(str, (CLASSES.index(tag), *numbers)))


def yolo_polygons(root, plate):
    folder = root / plate.split.replace("val", "valid")
    save(folder / "images" / f"{plate.stem}.jpg", plate.photo)
    if plate.tags:
        append(folder / "labels" / f"{plate.stem}.txt", *_yolo_lines(plate, polygons=True))
    places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    (root / "data.yaml").write_text(places + "names:\n  0: crack\n  1: hole\n")


def darknet(root, plate):
    save(root / "obj_train_data" / f"{plate.stem}.jpg", plate.photo)
    append(root / "obj_train_data" / f"{plate.stem}.txt", *_yolo_lines(plate, polygons=False))
    append(root / f"{plate.split}.txt", f"data/obj_train_data/{plate.stem}.jpg")
    (root / "obj.names").write_text("\n".join(CLASSES))


def imagefolder(root, plate):
    folder = root / "data" / plate.split.replace("val", "validation")
    save(folder / f"{plate.stem}.jpg", plate.photo)
    sizes = [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in map(EXTENTS.get, plate.tags)]
    objects = {"bbox": sizes, "categories": [CLASSES.index(tag) for tag in plate.tags]}
    append(folder / "metadata.jsonl", json.dumps({"file_name": f"{plate.stem}.jpg", "objects": objects}))
    (root / "classes.txt").write_text("\n".join(CLASSES))


def flags_in_names(root, plate):
    (root / "classes.txt").write_text("\n".join(CLASSES))
    if plate.split == "train":
        return save(root / "training" / f"{plate.stem}-[{' '.join(plate.flags)}].png", plate.photo)
    save(root / "val/img" / f"{plate.stem}.png", plate.photo)
    save(root / "val/mask" / f"{plate.stem}.png", plate.mask)


def table_with_masks(root, plate):
    save(root / "scans" / f"{plate.stem}.jpg", plate.photo)
    save(root / "scans" / f"outline of {plate.stem[::-1]}.png", plate.mask)
    row = (
        f"scans/{plate.stem}.jpg,{'|'.join(plate.tags)},{plate.split},scans/outline of {plate.stem[::-1]}.png"
    )
    append(root / "tags.csv", row, header="image,tags,set,mask")


def run_lengths(root, plate):
    save(root / "images" / f"{plate.stem}.jpg", plate.photo)
    for value, name in enumerate(CLASSES, 1):
        edges = np.flatnonzero(np.diff((value == plate.mask.T).ravel(), prepend=False, append=False)) + 1
        edges[1::2] -= edges[::2]
        row = f"{plate.stem}.jpg,{name},{' '.join(map(str, edges))},{plate.split}"
        append(root / "tags.csv", row, header="ImageId,ClassId,EncodedPixels,split")


# Each writer, and what it gives beside tags and splits. Those in ONE_TAG cannot tell an image's second tag.
LAYOUTS = {
    **dict.fromkeys((masks_beside, masks_with_an_ending, masks_in_each_class, masks_in_one_folder), "masks"),
    **dict.fromkeys((bare_masks, anomalib, roboflow_masks, cvat, table_with_masks, run_lengths), "masks"),
    **dict.fromkeys((sbd, yolo_polygons), "masks boxes"),
    **dict.fromkeys((darknet, imagefolder), "boxes"),
    flags_in_names: "masks",
    roboflow_tags: "",
}
ONE_TAG = (masks_beside, masks_with_an_ending, masks_in_each_class, masks_in_one_folder, anomalib)
