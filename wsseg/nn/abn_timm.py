"""What `convert_batchnorm` knows of timm. `abn_torchvision` has the same four functions."""

import itertools
from typing import Any

from timm.layers import BatchNormAct2d
from timm.models import FeatureDictNet, FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from wsseg.nn.abn_blocks import BASIC_PAIRS, BOTTLENECK_PAIRS, FusedBlock, PlannedBlock


class FusedTimmBasicBlock(FusedBlock, BasicBlock):
    plain, pairs, activations = BasicBlock, BASIC_PAIRS, ("act1", "act2")


class FusedTimmBottleneck(PlannedBlock, Bottleneck):
    plain, pairs, activations = Bottleneck, BOTTLENECK_PAIRS, ("act1", "act2", "act3")


_FUSED = {fused.plain: fused for fused in (FusedTimmBasicBlock, FusedTimmBottleneck)}


def fused_class(block: Any) -> type[FusedBlock] | None:
    """For a residual block with nothing between its convolutions but norms and activations."""
    if type(block) in _FUSED and all(
        _is_absent(block, name) for name in ("drop_block", "aa", "se", "drop_path")
    ):
        return _FUSED[type(block)]
    return None


def neighbours(module: Any) -> list[tuple[str, str]]:
    kind = type(module)
    if kind in (FeatureDictNet, FeatureListNet):  # what features_only=True makes
        return [pair for pair in itertools.pairwise(module) if pair[0] not in module.return_layers]
    if kind is ResNet:
        return [("bn1", "act1")]
    inner = {BasicBlock: [("bn1", "act1")], Bottleneck: [("bn1", "act1"), ("bn2", "act2")]}.get(kind, [])
    return inner if _is_absent(module, "drop_block") else inner[:-1]  # it stands within the last pair


def has_stem(module: nn.Module) -> bool:
    return type(module) in (ResNet, FeatureDictNet, FeatureListNet)


def is_norm_act(module: nn.Module | None) -> bool:
    return type(module) is BatchNormAct2d


def _is_absent(block: nn.Module, name: str) -> bool:
    return type(getattr(block, name, None)) in (type(None), nn.Identity)
