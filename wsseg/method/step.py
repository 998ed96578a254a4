"""What one training step hands to its seeds, refiners and losses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from wsseg.models import Features, Network
from wsseg.models.affinity import affinity


@dataclass(frozen=True, eq=False)
class Step:
    """N square crops of the training images, and what the network makes of them, for C classes.

    Features and logits carry gradients. In `fit`, and for static seeds, the images are whole and the heads
    have not run, so the three kinds of logits are None.

    Example:
        >>> def tagged_maps(step):
        ...     return step.class_logits.sigmoid() * step.tags[:, :, None, None]
    """

    images: Tensor  # (N, 3, H, W), from 0 to 1
    tags: Tensor  # (N, C), 0 or 1
    valid: Tensor  # (N, 1, H / 4, W / 4): false on padding
    features: Tensor  # (N, D, h, w): the backbone's last
    class_logits: Tensor  # (N, C, h, w): the tag head's, before pooling
    mask_logits: Tensor  # (N, C, H / 4, W / 4)

    tag_logits: Tensor  # (N, C)
    coarse_valid: Tensor  # (N, 1, h, w): false on padding
    levels: Features  # the backbone's features at every depth that it gives
    network: Network
    background: bool = True  # false where every pixel belongs to a class
    known: Tensor | None = None  # like `pseudo_labels`, from the user's masks, boxes and points alone
    has_boxes: Tensor | None = None  # (N,), with `known`: boxes enclose all of the image's objects
    pseudo_labels: Tensor | None = None  # for losses: like `mask_logits`; 1, 0, or 0.5 for ignored

    @cached_property
    def affinity(self) -> Tensor:
        """(N, hw, hw): how alike any two places look. Rows sum to 1, and padding gets nothing."""
        return affinity(self.levels, self.coarse_valid)

    def select(self, rows: Tensor) -> "Step":
        """The step of these of its images."""
        changes: dict[str, Any] = {
            name: value[rows]
            for name in self.__dataclass_fields__
            if isinstance(value := getattr(self, name), Tensor)
        }
        levels = Features._make(None if maps is None else maps[rows] for maps in self.levels)
        return replace(self, **changes, levels=levels)
