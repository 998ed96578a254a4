"""What `convert_batchnorm` makes of the parts of a ResNet. Their attributes keep their names."""

import itertools
import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from wsseg.nn.abn import InPlaceABN, InPlaceABNSync
from wsseg.ops.abn.block import residual_block
from wsseg.ops.abn.bottleneck import planned_bottleneck
from wsseg.ops.abn.bottleneck_plan import BottleneckPlan, plan_bottleneck
from wsseg.ops.abn.common import UNFUSED
from wsseg.ops.abn.convolutions import Stage
from wsseg.ops.abn.rebuild import Geometry, convolution_dtype, is_traced, ordinary
from wsseg.ops.abn.stem import stem_convolution, stem_pool, suits_stem_convolution
from wsseg.ops.kernels.backend import uses_kernels

# A block's convolutions and their norms, as torchvision and timm name them.
BASIC_PAIRS = (("conv1", "bn1"), ("conv2", "bn2"))
BOTTLENECK_PAIRS = (*BASIC_PAIRS, ("conv3", "bn3"))

_HOOKS = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# All that a bottleneck's plan depends on, besides addresses and the input.
_CONVOLUTION_SETTINGS = attrgetter("stride", "padding", "dilation", "groups", "padding_mode")
_STEM = (2, 2), (3, 3), (1, 1), 1, "zeros"
_NORM_SETTINGS = attrgetter(
    "training", "momentum", "eps", "activation", "activation_param", "exact", "track_running_stats"
)
_WEIGHT_SETTINGS = attrgetter("dtype", "shape", "device", "requires_grad")
_SIZE = attrgetter("nbytes")
# Each block's latest plans, with what they were made for. Kept here, they are not copied or saved with it.
_PLANS: "weakref.WeakKeyDictionary[nn.Module, list[tuple[Any, BottleneckPlan | None]]]" = (
    weakref.WeakKeyDictionary()
)
_MOST_PLANS = 4


def has_hooks(module: nn.Module) -> bool:
    return any(_HOOKS(module))


class FusedActivation(nn.Identity):
    """Holds the place of an activation that the ABN before it now applies."""

    def __init__(self, inplace: bool) -> None:
        super().__init__()
        self.was_inplace = inplace


class StemConvolution(nn.Conv2d):
    """The stem's 7x7 convolution with stride 2, in a form that suits tensor cores."""

    def forward(self, input: Tensor) -> Tensor:
        if (
            suits_stem_convolution(input, self.weight)
            and self.bias is None
            and _CONVOLUTION_SETTINGS(self) == _STEM
        ):
            return stem_convolution(input, self.weight)
        return super().forward(input)


class GlobalPool(nn.AdaptiveAvgPool2d):
    """The last pooling, whose gradient keeps channels_last. torch's would have to be transposed."""

    def forward(self, input: Tensor) -> Tensor:
        is_global = self.output_size in (1, (1, 1)) and not is_traced(input)
        if is_global and input.is_cuda and input.is_contiguous(memory_format=torch.channels_last):
            return input.permute(0, 2, 3, 1).mean(dim=(1, 2))[:, :, None, None]
        return super().forward(input)


class StemPool(nn.MaxPool2d):
    """The stem's 3x3 pooling with stride 2, which lets the stem's activations go after forward."""

    def forward(self, input: Tensor) -> Tensor:
        if (self.kernel_size, self.stride, self.padding, self.dilation) != (3, 2, 1, 1):
            return super().forward(input)
        return super().forward(input) if self.ceil_mode or self.return_indices else stem_pool(input)


class FusedBlock(nn.Module):
    """Runs as one autograd node where it can, and layer by layer if one is hooked, foreign or traced."""

    plain: type[nn.Module]  # the class that it was
    pairs: tuple[tuple[str, str], ...]  # the names of each convolution and its ABN
    activations: tuple[str, ...]  # of the module that followed each ABN, which now only serves hooks
    recompute: bool | None
    downsample: Any

    def forward(self, x: Tensor) -> Tensor:
        x = ordinary(x)
        if not is_traced(x) and x.dim() == 4 and (out := self._as_one_node(x)) is not None:
            return out
        out = x
        *inner, (convolution, norm, activation) = (
            [getattr(self, name) for name in (*pair, after)]
            for pair, after in zip(self.pairs, self.activations, strict=True)
        )
        for layer in itertools.chain(*inner):
            out = layer(out)
        return activation(norm(convolution(out), x if self.downsample is None else self.downsample(x)))

    def _as_one_node(self, x: Tensor) -> Tensor | None:
        layers, downsample = self._modules, self.downsample
        pairs = [(layers[convolution], layers[norm]) for convolution, norm in self.pairs]
        if downsample is not None:
            if type(downsample) is not nn.Sequential or len(downsample) != 2 or has_hooks(downsample):
                return None
            pairs.append(tuple(downsample))  # type: ignore[arg-type]
        if torch.nn.modules.module._has_any_global_hook() or not all(map(_can_be_fused, pairs)):
            return None
        if any(has_hooks(layers[name]) for name in self.activations):  # type: ignore[arg-type]
            return None
        recompute = not x.is_cpu if self.recompute is None else self.recompute
        if (out := self._by_plan(x, pairs, recompute)) is not None:
            return out
        if (stages := _as_stages(x, pairs)) is None:
            return None
        shortcut = None if downsample is None else stages.pop()
        return residual_block(x, stages, shortcut, recompute)

    def _by_plan(self, x: Tensor, pairs: list[Any], recompute: bool) -> Tensor | None:
        """The output by a shorter route, where this kind of block has one."""
        return None


def _can_be_fused(pair: Any) -> bool:
    convolution, norm = pair
    is_known = type(convolution) is nn.Conv2d and type(norm) in (InPlaceABN, InPlaceABNSync)
    return is_known and not any(_HOOKS(convolution) + _HOOKS(norm))


def _as_stages(x: Tensor, pairs: list[Any]) -> list[Stage] | None:
    stages = []
    for pair in pairs:
        stage = _as_stage(*pair)
        if stage is None or convolution_dtype(x, stage.weight) != x.dtype:
            return None
        stages.append(stage)
    return stages


def _as_stage(convolution: Any, norm: Any) -> Stage | None:
    if (
        convolution.bias is not None
        or convolution.padding_mode != "zeros"
        or isinstance(convolution.padding, str)
    ):
        return None
    state = norm._norm()
    geometry = Geometry(
        convolution.stride, convolution.padding, convolution.dilation, False, (0, 0), convolution.groups
    )
    weight = convolution.weight
    if state.invert or state.activation.kind in UNFUSED:
        return None
    return Stage(weight, geometry, weight.shape[2:] == (1, 1), state)


class PlannedBlock(FusedBlock):
    """A bottleneck, whose launches are worked out once for each shape of input."""

    def _by_plan(self, x: Tensor, pairs: list[Any], recompute: bool) -> Tensor | None:
        is_usual = x.element_size() == 2 and x.is_contiguous(memory_format=torch.channels_last)
        if not (is_usual and torch.is_grad_enabled() and uses_kernels(x)):
            return None
        key: list[Any] = [x.shape, x.dtype, x.get_device(), recompute]
        parameters: list[Tensor] = []
        vectors: list[Tensor | None] = []
        for convolution, norm in pairs:
            own, affine = convolution._parameters, norm._parameters  # attribute look-ups are far slower
            weight, scale, bias = own.get("weight"), affine.get("weight"), affine.get("bias")
            if weight is None or scale is None or bias is None or own.get("bias") is not None:
                return None
            if type(norm) is not InPlaceABN or norm.abs_weight:
                return None
            key += _CONVOLUTION_SETTINGS(convolution), _NORM_SETTINGS(norm), _WEIGHT_SETTINGS(weight)
            key += weight.data_ptr(), weight.stride()
            parameters += weight, scale, bias
            vectors += scale, bias, *norm._buffers.values()
        present = [each for each in vectors if each is not None]
        key += convolution_dtype(x, parameters[0]), *map(Tensor.data_ptr, present), *map(_SIZE, present)
        plan = self._plan_for(key, x, pairs, recompute)
        return None if plan is None else planned_bottleneck(x, plan, parameters)

    def _plan_for(
        self, key: list[Any], x: Tensor, pairs: list[Any], recompute: bool
    ) -> BottleneckPlan | None:
        plans = _PLANS.setdefault(self, [])
        for known, plan in plans:
            if known == key:
                return plan
        stages = _as_stages(x, pairs)
        plan = None if stages is None else plan_bottleneck(x, stages, recompute)
        plans[:] = [(key, plan), *plans[: _MOST_PLANS - 1]]
        return plan
