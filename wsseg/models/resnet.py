"""Moved to wsseg.models.backbones.resnet."""

from wsseg.models.backbones.resnet import ResNet

__all__ = ["ResNet"]
