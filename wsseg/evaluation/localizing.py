"""Running totals of the localization scores, which take the map of each true tag."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsseg.evaluation.tally import ImageResult
from wsseg.metrics import localization
from wsseg.metrics.counts import Counts, average_precision, mean_of_defined, percent

LOCALIZATION_SCORES = ("corloc", "pointing_game", "max_box_acc", "pxap")

Increment = tuple[str, Any, Any]  # a table's name, a row of it, and an amount


class Localization:
    """Integer tables of fixed size, for the `wanted` scores. CorLoc cuts at `threshold` times the peak."""

    def __init__(self, num_classes: int, wanted: Collection[str] = (), threshold: float = 0.5) -> None:
        for name in wanted:
            if name not in LOCALIZATION_SCORES:
                choices = ", ".join(LOCALIZATION_SCORES)
                raise ValueError(f"There is no localization score {name!r}. Choose from {choices}.")
        self.num_classes, self.wanted, self.threshold = num_classes, wanted, threshold
        shapes = {
            "corloc": (num_classes, 2),  # hits and tries
            "pointing": (num_classes, 2),
            "box_hits": (localization.BOX_CRITERIA, localization.LEVELS),
            "boxed_maps": (1,),
            "pixels": (2, localization.PIXEL_BINS),
        }
        self.tables: dict[str, Counts] = {name: np.zeros(shape, np.int64) for name, shape in shapes.items()}

    def count(self, result: ImageResult, truth: NDArray[np.uint8] | None) -> list[Increment]:
        """What one image adds. Touches nothing shared, so threads may run it."""
        found: list[Increment] = []
        boxes = (result.record.read_boxes() or ()) if result.class_maps else ()
        for label, class_map in result.class_maps.items():
            own = [box for box in boxes if box.label == label]
            if own and all(box.difficult for box in own):
                continue
            corners = np.array([(box.x0, box.y0, box.x1, box.y1) for box in own], dtype=np.float64)
            outlined = truth if truth is not None and (truth == label + 1).any() else None
            found += self._count_map(label, class_map, result.shape, corners, outlined)
        return found

    def add(self, increments: list[Increment]) -> None:
        for name, row, amount in increments:
            self.tables[name][row] += amount

    @property
    def corloc(self) -> NDArray[np.float64]:
        """(C,)."""
        return percent(*self.tables["corloc"].T)

    def scores(self) -> dict[str, float]:
        """By their keys in metrics.json."""
        tables = self.tables
        largest, any_contour = localization.max_box_accuracies(
            tables["box_hits"], int(tables["boxed_maps"][0])
        )
        return {
            "corloc_true_tags": mean_of_defined(self.corloc),
            "pointing_game_true_tags": mean_of_defined(percent(*tables["pointing"].T)),
            "max_box_acc_true_tags_best_threshold": largest,
            "max_box_acc_v2_true_tags_best_threshold": any_contour,
            "pxap_true_tags": average_precision(tables["pixels"]),
        }

    def _count_map(
        self,
        label: int,
        class_map: NDArray[np.float32],
        shape: tuple[int, int],
        boxes: NDArray[np.float64],
        truth: NDArray[np.uint8] | None,
    ) -> list[Increment]:
        found: list[Increment] = []
        if "corloc" in self.wanted and len(boxes):
            hit = localization.corloc_hit(class_map, shape, boxes, self.threshold)
            found.append(("corloc", label, (hit, 1)))
        if "pointing_game" in self.wanted and truth is not None:
            found.append(("pointing", label, (localization.points_at_mask(class_map, truth, label + 1), 1)))
        elif "pointing_game" in self.wanted and len(boxes):
            found.append(("pointing", label, (localization.points_at_boxes(class_map, shape, boxes), 1)))
        if "max_box_acc" in self.wanted and len(boxes):
            hits = localization.box_hits(localization.score_map(class_map), shape, boxes)
            found += [("box_hits", ..., hits), ("boxed_maps", 0, 1)]
        if "pxap" in self.wanted and truth is not None:
            histogram = localization.pixel_histogram(localization.score_map(class_map), truth, label + 1)
            found.append(("pixels", ..., histogram))
        return found
