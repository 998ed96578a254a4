"""Moved to wsseg.models.backbones.timm_models."""

from wsseg.models.backbones.timm_models import is_timm, is_transformer, published_config, timm_backbone

__all__ = ["is_timm", "is_transformer", "published_config", "timm_backbone"]
