"""Moved to wsseg.models.backbones.probed."""

from wsseg.models.backbones.probed import ProbedBackbone

__all__ = ["ProbedBackbone"]
