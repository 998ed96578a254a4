"""What a model sees in one image: as arrays for the rest of wsseg, and by class name for users."""

import dataclasses
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from wsseg.config.inference import InferenceSettings
from wsseg.data import IGNORED, distinct_values
from wsseg.inference.regions import Box, absorb_specks

_NOTEBOOK_SIDE = 1024


class Result(NamedTuple):
    """One image's result, with the C classes in the model's order."""

    number: int  # the image's place in the stream
    mask: NDArray[np.uint8]  # (H, W): 0 is background or no data, and k is the k-th class
    confidence: NDArray[np.uint8]  # (H, W): on objects, their probability times 255
    evidence: NDArray[np.float32]  # (C, 3): what the presence rules read
    allowed: NDArray[np.bool_]  # (C,): the classes that could enter the mask
    present: NDArray[np.bool_]  # (C,)
    no_data: NDArray[np.bool_] | None  # (H, W), if the file declares any
    maps: Tensor | None  # float32 (C, h, w) on the device, if asked for; also of classes that are not allowed

    @property
    def tags(self) -> NDArray[np.float32]:
        """(C,): the tag head's probabilities."""
        return self.evidence[:, 0]

    @property
    def data_pixels(self) -> int:
        """What a share of the image is a share of. At least 1."""
        return max(1, self.mask.size - (0 if self.no_data is None else int(np.count_nonzero(self.no_data))))


def cleaned(draft: Result, settings: InferenceSettings) -> Result:
    """The pipeline's last steps, on the CPU: clear no-data, absorb specks, and call what is left present."""

    def classes_in(mask: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return np.isin(np.arange(1, len(draft.present) + 1), distinct_values(mask))

    mask, present = draft.mask.copy(), draft.present  # a GPU's lies in pinned memory
    if draft.no_data is not None:
        mask[draft.no_data] = IGNORED
        # What was seen only where there is no data is not there.
        present = present & (classes_in(mask) | ~classes_in(draft.mask)) & ~draft.no_data.all()
    mask = absorb_specks(mask, settings.least_region((mask.shape[0], mask.shape[1])))
    if draft.no_data is not None:
        mask[draft.no_data] = 0
    return draft._replace(mask=mask, present=present | classes_in(mask))


def ranked(classes: Sequence[str], probabilities: Sequence[float]) -> dict[str, float]:
    return dict(sorted(zip(classes, probabilities, strict=True), key=lambda tag: -tag[1]))


class Extras(NamedTuple):
    """How to make the parts of a prediction that are too large to keep for every image."""

    probabilities: Callable[[], NDArray[np.float32]]
    overlay: Callable[[NDArray[np.uint8]], Image.Image]


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """What a model sees in one image. In a notebook, it shows as its overlay.

    Attributes:
        mask: uint8 (H, W), of the upright image's size. 0 is background, and k is `classes[k - 1]`.
        tags: Every class's probability of being in the image, the likeliest first.
        boxes: One for each connected region of the mask, the region with the most probability first.
        present: For every class, whether the image shows it. One that is not present is not in the mask.
        area_share: For every class, its share of the image in the mask, from 0 to 1.

    Example:
        >>> prediction = model.predict("plate.jpg")
        >>> if prediction.present["crack"]:
        ...     prediction.overlay().save("cracked.jpg")
    """

    mask: NDArray[np.uint8]
    tags: dict[str, float]
    boxes: list[Box]
    present: dict[str, bool]
    area_share: dict[str, float]
    _extras: dataclasses.InitVar[Extras | None] = None

    def __post_init__(self, _extras: Extras | None) -> None:
        vars(self)["_source"] = _extras

    @functools.cached_property
    def probabilities(self) -> NDArray[np.float32]:
        """float32 (C, H, W): each class's own probability at each pixel, in the order of `classes`.

        Background has no plane. They are made when first asked for: at no cost before the model goes on to
        the next image, and by running it again after that.
        """
        return self._made_by().probabilities()

    def overlay(self) -> Image.Image:
        """The image with its mask painted on, at its own size, above a legend."""
        return self._made_by().overlay(self.mask)

    def _repr_png_(self) -> bytes | None:
        if vars(self)["_source"] is None:
            return None
        picture = self.overlay()
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(content := io.BytesIO(), "PNG")
        return content.getvalue()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}  # a pickle is not to hold the model

    def _made_by(self) -> Extras:
        if (extras := vars(self)["_source"]) is None:
            raise ValueError("A copied or unpickled prediction has neither probabilities nor an overlay.")
        return extras
