"""Moved to wsseg.models.backbones.dinov2."""

from wsseg.models.backbones.dinov2 import Dinov2, published_name

__all__ = ["Dinov2", "published_name"]
