"""A scripted user of the page's SAM tool, who knows the true mask but can only click and drag boxes.

The user goes to the error that costs the most IoU. An object is first given a box, whose edges are off by
about 3% of its size, and then clicks in the middle of its errors. A prompt that makes the mask worse is
undone, and still counts. There is no brush.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from wsseg.data import IGNORED
from wsseg.labelling.outlining import Outliner, Prompts, Region, superseded
from wsseg.labelling.spans import Mask

_BOX_ERROR, _MOST_BOX_ERROR = 0.03, 6  # of its side; in pixels
_FAIR_START = 0.2  # the IoU of a first outline that is worth improving, for an object that the mask lacks
_CORNERS = np.ones((3, 3))


@dataclass(frozen=True)
class _Object:
    value: int  # 0 erases
    meant: Region  # the true object, or the drawn region to erase in
    base: Mask  # the edits before it
    prompts: Prompts
    region: Region | None = None


class User:
    """Corrects one image after another. The page's static/sam.js applies SAM's answers in the same way."""

    def __init__(self, prompts: int, background: bool = True, seed: int = 0) -> None:
        self._prompts, self._background = prompts, background
        self._random = np.random.default_rng(seed)
        self._areas: dict[int, int] = {}

    def correct(self, outliner: Outliner, draft: Mask, truth: Mask) -> Mask:
        """The mask that the user would accept."""
        if not self._background:
            truth = np.where(truth, truth, IGNORED)
        edits, current = np.full_like(truth, IGNORED), None
        failures = np.zeros(truth.shape, np.uint8)  # Where a box fails, a click is tried, and then nothing.
        for _ in range(self._prompts):
            shown = _shown(edits, draft)
            if (error := _worst_error(shown, truth, failures < 2)) is None:
                break
            x, y = _middle(error)
            pixel = int(y), int(x)
            if current and current.value and not failures[pixel] and _belongs(current, pixel, truth):
                click = (x, y, int(truth[pixel] == current.value))
                tried = replace(
                    current, prompts=current.prompts._replace(clicks=(*current.prompts.clicks, click))
                )
            else:
                tried = self._new_object(edits, shown, truth, (x, y), bool(failures[pixel]))
            outliner.look_closer(tried.prompts)
            region = outliner.outline(tried.prompts)
            tried = replace(tried, region=region)
            changed = self._applied(tried, draft)
            is_better = _errors(_shown(changed, draft), truth).sum() < _errors(shown, truth).sum()
            is_a_start = (region & tried.meant).sum() > _FAIR_START * (region | tried.meant).sum()
            if is_better or (is_a_start and not tried.prompts.clicks and not shown[tried.meant].any()):
                edits, current = changed, tried
                self._areas[tried.value] = int(region.sum())
            else:
                failures[error] += 1
        return _shown(edits, draft)

    def _new_object(
        self, edits: Mask, shown: Mask, truth: Mask, point: tuple[float, float], has_failed: bool
    ) -> _Object:
        pixel = int(point[1]), int(point[0])
        if value := int(truth[pixel]):
            meant = _region_at(truth, pixel)
            is_drawn = (edits[meant] == value).mean() > 0.5
        else:  # Spill is cured by redrawing the object that it comes from, if there is one.
            blob, value = _region_at(shown, pixel), int(shown[pixel])
            source = blob & (truth == value) & (edits == IGNORED)
            if has_failed or not source.any():
                return _Object(0, blob, edits, Prompts(((*point, 1),)))
            x, y = _middle(source)
            meant, is_drawn = _region_at(truth, (int(y), int(x))), False
        if has_failed or is_drawn:
            return _Object(value, meant, edits, Prompts(((*point, 1),), usual_area=self._areas.get(value)))
        [(rows, columns)] = ndimage.find_objects(meant.view(np.uint8))
        box = np.array([columns.start, rows.start, columns.stop, rows.stop])
        spread = np.minimum(_BOX_ERROR * np.tile(box[2:] - box[:2], 2), _MOST_BOX_ERROR)
        x0, y0, x1, y1 = self._random.normal(box, spread).tolist()
        return _Object(value, meant, edits, Prompts(box=(x0, y0, x1, y1)))

    def _applied(self, drawn: _Object, draft: Mask) -> Mask:
        assert drawn.region is not None
        edits = drawn.base.copy()
        spill = superseded(draft, drawn.value, drawn.region) if drawn.value and self._background else None
        if spill is not None:
            edits[spill & (edits == IGNORED)] = 0
        edits[drawn.region if drawn.value else drawn.region & drawn.meant] = drawn.value
        return edits


def _errors(mask: Mask, truth: Mask) -> Region:
    return (mask != truth) & (truth != IGNORED)


def _worst_error(shown: Mask, truth: Mask, is_open: Region) -> Region | None:
    """The connected error that is the largest share of its class."""
    wrong, worst, cost = _errors(shown, truth) & is_open, None, 0.0
    for value in {*np.unique(truth[wrong]), *np.unique(shown[wrong])} - {0}:
        is_true = truth == value
        # A class that is not there at all is weighed against all the objects.
        scale = np.count_nonzero(is_true | (shown == value) if is_true.any() else shown)
        for errors in (wrong & is_true, wrong & (truth == 0) & (shown == value)):
            numbers, count = ndimage.label(errors, _CORNERS)
            areas = np.bincount(numbers.ravel())[1:]
            if count and areas.max() / scale > cost:
                worst, cost = numbers == areas.argmax() + 1, areas.max() / scale
    return worst


def _belongs(current: _Object, pixel: tuple[int, int], truth: Mask) -> bool:
    """Whether the object lacks this pixel, or holds it wrongly."""
    assert current.region is not None
    return bool(current.meant[pixel] or (current.region[pixel] and truth[pixel] != current.value))


def _shown(edits: Mask, draft: Mask) -> Mask:
    return np.where(edits == IGNORED, draft, edits)


def _region_at(mask: Mask, pixel: tuple[int, int]) -> Region:
    numbers, _ = ndimage.label(mask == mask[pixel], _CORNERS)
    return numbers == numbers[pixel]


def _middle(region: Region) -> tuple[float, float]:
    """x and y of the pixel that is furthest from its edge."""
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    y, x = divmod(int(depth.argmax()), region.shape[1])
    return x + 0.5, y + 0.5
