"""What `convert_batchnorm` knows of torchvision. `abn_timm` has the same four functions."""

from typing import Any

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from wsseg.nn.abn_blocks import BASIC_PAIRS, BOTTLENECK_PAIRS, FusedBlock, PlannedBlock


class FusedBasicBlock(FusedBlock, BasicBlock):
    plain, pairs, activations = BasicBlock, BASIC_PAIRS, ("relu",) * 2


class FusedBottleneck(PlannedBlock, Bottleneck):
    plain, pairs, activations = Bottleneck, BOTTLENECK_PAIRS, ("relu",) * 3


_FUSED = {fused.plain: fused for fused in (FusedBasicBlock, FusedBottleneck)}


def fused_class(block: nn.Module) -> type[FusedBlock] | None:
    return _FUSED.get(type(block))


def neighbours(module: nn.Module) -> list[tuple[str, str]]:
    return [("bn1", "relu")] if has_stem(module) else []


def has_stem(module: nn.Module) -> bool:
    """A subclass with its own forward might call `relu` in more places than the stem."""
    kind: Any = type(module)
    is_resnet = issubclass(kind, ResNet)
    return is_resnet and kind.forward is ResNet.forward and kind._forward_impl is ResNet._forward_impl


def is_norm_act(module: nn.Module | None) -> bool:
    return False
