"""A folder that any tool made: masks as PNG files, heat maps as .npy files, or both."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsseg.data import ClassList, MaskFile, Record, require_fit, some_of, walk, with_white_unless_numbered
from wsseg.evaluation.matching import find_files, in_model_order
from wsseg.evaluation.scores import Scores
from wsseg.evaluation.scoring import evaluate_results, reading
from wsseg.evaluation.tally import ImageResult


@dataclass(frozen=True)
class Predictions:
    """The records that can be scored, numbered as `classes` are, and their files by record name."""

    classes: tuple[str, ...]
    records: Sequence[Record]
    masks: dict[str, MaskFile]
    heat_maps: dict[str, Path]
    true_tags: bool = False  # the masks were limited to them

    @classmethod
    def find(cls, folder: Path, records: Sequence[Record], classes: Sequence[str]) -> Predictions:
        """Every record with a true mask needs a mask, or every tagged one with true labels needs a map."""
        if not folder.is_dir():
            raise NotADirectoryError(
                f"predictions='{folder}' is not a folder. Give a folder of PNG masks or .npy heat maps."
            )
        if listing := _read_listing(folder):
            records = in_model_order(records, classes, listing.classes, "the classes of predictions.json")
        masked = [record for record in records if record.has_mask]
        heat_maps = {}
        if any(walk(folder, {".npy"})):
            located = [
                record for record in records if record.tags and (record.has_mask or record.read_boxes())
            ]
            heat_maps = find_files(folder, located, ".npy", optional=any(walk(folder, {".png"})))
        classes = listing.classes if listing else tuple(classes)
        masks = {
            name: MaskFile(path, len(classes), white=1 if len(classes) == 1 else None)
            for name, path in find_files(folder, masked, ".png", optional=bool(heat_maps)).items()
        }
        if listing:
            listing.refuse_others([mask.path for mask in masks.values()])
        if len(classes) > 1:
            tags = {record.name: record.tags for record in masked}
            masks = with_white_unless_numbered(masks, tags, may_be_scribbles=False)
        scored = [record for record in records if record.name in masks or record.name in heat_maps]
        if not scored:
            raise ValueError(
                "The split has no true masks to score the predictions against. "
                "Heat maps in .npy files can also be scored against boxes."
            )
        return cls(classes, scored, masks, heat_maps, bool(listing and listing.true_tags))

    def evaluate(
        self, split: str, localization: Collection[str], threshold: float, background: bool
    ) -> Scores:
        scores = evaluate_results(
            reading(self._read),
            self.records,
            self.classes,
            split,
            localization=localization,
            threshold=threshold,
            background=background,
        )
        scores.protocol["true_tags"], scores.target_iou = self.true_tags, None
        by_tag = len(self.classes) > 1 and any(mask.white for mask in self.masks.values())
        if by_tag and scores.tally.confusion[:, 1:].any():
            scores.notes.append(
                "The predicted masks are black and white, so white was taken for the class of each image's "
                "one true tag, and for background on other images. This flatters the scores."
            )
        truths = {file.path.resolve() for record in self.records if (file := record.mask_file)}
        if any(mask.path.resolve() in truths for mask in self.masks.values()):
            scores.notes.append("predictions= holds the true masks themselves, so the scores mean nothing.")
        return scores

    def _read(self, index: int) -> ImageResult:
        record = self.records[index]
        result = ImageResult(index, record, record.read_size())
        if file := self.masks.get(record.name):
            result.mask = file.read().numpy()
            require_fit(file.path, result.mask.shape, result.shape)
        if path := self.heat_maps.get(record.name):
            maps = _read_heat_maps(path, len(self.classes))
            result.class_maps = {label: _min_max_normalised(maps[label]) for label in record.tags}
        return result


class _Listing(NamedTuple):
    """A predictions.json, which `wsseg-predict` writes beside its masks/."""

    path: Path
    classes: tuple[str, ...]
    masks: set[Path] | None  # None: it has no list of images
    true_tags: bool

    def refuse_others(self, masks: Sequence[Path]) -> None:
        if self.masks is not None and (
            others := [path.name for path in masks if path.resolve() not in self.masks]
        ):
            raise ValueError(
                f"{self.path} does not list {some_of(others)}. Such masks may be left from another model, "
                "with other class numbers. Predict all the images again, into an empty folder."
            )


def _read_listing(folder: Path) -> _Listing | None:
    folder = folder.resolve()
    for place in (folder, *(parent.parent for parent in (folder, *folder.parents) if parent.name == "masks")):
        if not (path := place / "predictions.json").is_file():
            continue
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON ({error}), so its class order is unknown.") from error
        if not (isinstance(content, dict) and "classes" in content):
            return None  # another tool's file of that name
        names, images = content["classes"], content.get("photos")
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError(f"'classes' in {path} must be a list of names.")
        masks = None
        if isinstance(images, list):
            masks = {
                (place / str(image.get("mask"))).resolve() for image in images if isinstance(image, dict)
            }
        return _Listing(path, ClassList(names, str(path)).names, masks, content.get("true_tags") is True)
    return None


def _read_heat_maps(path: Path, num_classes: int) -> NDArray[np.number]:
    """(C, h, w). One plane, such as an anomaly map, stands for every class."""
    try:
        maps = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a plain array. Save it with numpy.save, not as a dict.") from error
    if not (isinstance(maps, np.ndarray) and maps.dtype.kind in "fiub" and np.isfinite(maps).all()):
        raise ValueError(f"{path} must hold finite numbers.")
    planes = maps[None] if maps.ndim == 2 else maps[0] if maps.ndim == 4 and len(maps) == 1 else maps
    if planes.ndim == 3 and len(planes) not in (1, num_classes):
        planes = planes.transpose(2, 0, 1)
    if planes.ndim != 3 or len(planes) not in (1, num_classes) or planes.size == 0:
        raise ValueError(
            f"{path} has shape {maps.shape}, but must be (h, w), or ({num_classes}, h, w) with a plane for "
            "each class and none for the background."
        )
    return np.broadcast_to(planes, (num_classes, *planes.shape[1:]))


def _min_max_normalised(heat_map: NDArray[np.number]) -> NDArray[np.float32]:
    """From 0 to 1: tools give logits, distances or grey levels."""
    values = heat_map.astype(np.float64)
    return ((values - values.min()) / (np.ptp(values) or 1)).astype(np.float32)
