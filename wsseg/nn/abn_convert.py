"""Swaps a model's batch norms for ABN layers and back. Parameters, buffers and their names stay."""

import importlib
import itertools
import logging
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from wsseg.nn.abn import ActivatedNorm, InPlaceABN, InPlaceABNSync, PlainABN
from wsseg.nn.abn_blocks import FusedActivation, FusedBlock, GlobalPool, StemConvolution, StemPool, has_hooks
from wsseg.ops.abn.layer import parse_activation
from wsseg.ops.checks import check_choice

Model = TypeVar("Model", bound=nn.Module)
Settings = dict[str, Any]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# A ResNet's layers outside its blocks, by name. Each becomes a subclass of what it was.
_OUTER_LAYERS: dict[str, Any] = {"conv1": StemConvolution, "maxpool": StemPool, "avgpool": GlobalPool}
_ACTIVATIONS: dict[str, Any] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
}
_SWAPPED = ("relu", "leaky_relu", "elu")  # by `activation=`
_NO_ACTIVATION = {"activation": "identity", "exact": True}
_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def convert_batchnorm(
    model: Model,
    *,
    activation: str | None = None,
    activation_param: float = 0.01,
    recompute: bool | None = None,
) -> Model:
    """Fuses a model's batch norms with their activations, in place, and returns the model.

    It knows the ResNets of torchvision and timm, timm's `BatchNormAct2d` (in MobileNets, EfficientNets,
    RegNets, DenseNets and more), and each norm-activation pair in a `Sequential`. Outputs and gradients stay
    the same. One warning counts the batch norms that it left, and says why.

    Args:
        activation: "leaky_relu" or "elu" makes another network: overwriting ABN with that in place of ReLU.
        activation_param: That leaky ReLU's slope.
        recompute: Backward runs the residual blocks' 1x1 convolutions again, which saves much memory for a
            little time. By default it does so on a GPU only.

    Example:
        model = convert_batchnorm(timm.create_model("efficientnet_b0"))
    """
    fuse_norms(model, activation, activation_param, recompute)
    left = _norms_left(model)
    fused = sum(isinstance(module, InPlaceABN) for module in model.modules())
    summary = f"convert_batchnorm: {fused} ABN layers, {sum(map(len, left.values()))} batch norms left."
    logging.getLogger(__name__).info(summary)
    if left:
        reasons = (f"{len(names)}, such as '{names[0]}': {reason}." for reason, names in left.items())
        warnings.warn("\n  ".join([summary, *reasons]), stacklevel=2)
    return model


def fuse_norms(
    model: nn.Module, activation: str | None = None, slope: float = 0.01, recompute: bool | None = None
) -> None:
    """`convert_batchnorm` without its report."""
    if activation is not None:
        check_choice("activation", activation, ("leaky_relu", "elu"))
        parse_activation(activation, slope)

    def settings_for(module: nn.Module | None) -> Settings | None:
        settings = _describe(module)
        if settings is None or activation is None or settings["activation"] not in _SWAPPED:
            return settings
        return {"activation": activation, "activation_param": slope}

    for module in list(model.modules()):
        library = _library_of(module)
        if library and (fused := library.fused_class(module)):
            _convert_block(module, fused, settings_for)
        if isinstance(module, FusedBlock):
            module.recompute = recompute
        for norm_name, activation_name in _neighbours(module):
            norm, after = module._modules[norm_name], module._modules[activation_name]
            if _is_batch_norm(norm) and (settings := settings_for(after)):
                module._modules[norm_name] = _to_abn(norm, settings)
                module._modules[activation_name] = FusedActivation(bool(getattr(after, "inplace", False)))
        for name, child in module._modules.items():
            if _is_norm_act(child):
                module._modules[name] = _convert_norm_act(child, settings_for)
        if _declares_stem(module) or (library and library.has_stem(module)):
            for name, kind in _OUTER_LAYERS.items():
                if type(layer := getattr(module, name, None)) is kind.__base__:
                    layer.__class__ = kind


def revert_batchnorm(model: Model) -> Model:
    """Undoes `convert_batchnorm` in place, and makes every other ABN layer run in torch's own ops too.

    Outputs and state dict keys stay the same, and TorchScript and `torch.fx` take the result.
    """
    for module in list(model.modules()):
        if isinstance(module, FusedBlock):
            _revert_block(module)
        elif type(module) in _OUTER_LAYERS.values():
            module.__class__ = type(module).__bases__[0]
        for norm_name, activation_name in _neighbours(module):
            norm, after = module._modules[norm_name], module._modules[activation_name]
            if _was_converted(norm) and isinstance(after, FusedActivation):
                module._modules[norm_name] = _to_batch_norm(norm)
                module._modules[activation_name] = _to_activation(norm, after.was_inplace)
        children: dict[str, Any] = module._modules
        for name, child in children.items():
            if _was_converted(child) and child.replaced not in _BATCH_NORMS:  # timm's BatchNormAct2d
                children[name] = _to_batch_norm(child)
                children[name].act = _to_activation(child, child.replaced_inplace)
    for module in model.modules():
        if isinstance(module, InPlaceABN):
            module.__class__ = PlainABN  # type: ignore[assignment]
    return model


def convert_sync_abn(model: Model, group: "dist.ProcessGroup | None" = None) -> Model:
    """Makes every `InPlaceABN` in `model` an `InPlaceABNSync`, in place. `group` defaults to all ranks."""
    for module in model.modules():
        if type(module) in (InPlaceABN, InPlaceABNSync):
            module.__class__ = InPlaceABNSync
            module.group = group  # type: ignore[assignment]
    return model


def _norms_left(model: nn.Module) -> dict[str, list[str]]:
    """The names of the model's batch norms, by the reason that they are still there."""
    left = defaultdict(list)
    following: dict[Any, Any] = {}
    for name, module in model.named_modules():
        following |= {
            module._modules[first]: module._modules[second] for first, second in _neighbours(module)
        }
        if not isinstance(module, _BatchNorm):
            continue
        after: Any = module.act if _is_norm_act(module) else following.get(module)
        if any(map(has_hooks, module.modules())) or (after is not None and has_hooks(after)):
            reason = "it or its activation carries a hook"
        elif _is_norm_act(module) and type(module.drop) is not nn.Identity:
            reason = "a dropout stands before its activation"
        elif type(module) not in _BATCH_NORMS and not _is_norm_act(module):
            reason = f"{type(module).__name__} is a subclass that may do more"
        elif after is not None:
            reason = f"it is followed by {type(after).__name__}, which ABN does not offer"
        else:
            reason = "no activation is known to follow it directly, or its block carries a hook"
        left[reason].append(name)
    return left


def _library_of(module: nn.Module | None) -> Any:
    """`abn_timm` or `abn_torchvision` for a module of theirs, else None. Each takes a second to import."""
    for kind in type(module).__mro__:
        if (package := kind.__module__.partition(".")[0]) in ("timm", "torchvision"):
            return importlib.import_module(f"wsseg.nn.abn_{package}")
    return None


def _is_norm_act(module: nn.Module | None) -> bool:
    return bool((library := _library_of(module)) and library.is_norm_act(module))


def _declares_stem(module: nn.Module) -> bool:
    """A promise to call these layers only as maxpool(relu(bn1(conv1(x))))."""
    return getattr(type(module), "has_resnet_stem", False)


def _neighbours(module: nn.Module) -> list[tuple[str, str]]:
    """The pairs of children where the second takes the first's output, and nothing else does."""
    if _declares_stem(module):
        return [("bn1", "relu")]
    if type(module).forward is nn.Sequential.forward:
        return list(itertools.pairwise(module._modules))
    return library.neighbours(module) if (library := _library_of(module)) else []


def _is_batch_norm(module: Any) -> bool:
    return type(module) in _BATCH_NORMS and not has_hooks(module)


def _was_converted(module: Any) -> bool:
    return isinstance(module, InPlaceABN) and module.replaced is not None and not module.abs_weight


def _describe(activation: Any) -> Settings | None:
    """The ABN settings that equal an activation module, if any do."""
    name = next((name for name, kind in _ACTIVATIONS.items() if type(activation) is kind), None)
    slope = getattr(activation, "negative_slope", 0.01)
    if name is None or has_hooks(activation) or slope < 0 or getattr(activation, "alpha", 1) != 1:
        return None
    return {"activation": name, "activation_param": slope, "exact": True}


def _convert_norm_act(norm: Any, settings_for: Callable[[Any], Settings | None]) -> nn.Module:
    settings = _NO_ACTIVATION if type(norm.act) is nn.Identity else settings_for(norm.act)
    if settings is None or type(norm.drop) is not nn.Identity or any(map(has_hooks, norm.modules())):
        return norm
    layer = _to_abn(norm, settings | {"exact": True})  # it may open a block whose shortcut needs its input
    layer.replaced_inplace = getattr(norm.act, "inplace", False)
    return layer


def _convert_block(
    block: Any, fused: type[FusedBlock], settings_for: Callable[[Any], Settings | None]
) -> None:
    names = [norm for _, norm in fused.pairs]
    settings, *others = (settings_for(block._modules.get(name)) for name in fused.activations)
    if settings is None or any(each != settings for each in others):
        return
    if not all(_is_batch_norm(getattr(block, name)) for name in names):
        return
    for name in names:
        setattr(block, name, _to_abn(getattr(block, name), settings))
    shortcut = block.downsample
    if type(shortcut) is nn.Sequential and len(shortcut) >= 2 and _is_batch_norm(shortcut[-1]):
        exact = settings.get("exact", False) or type(shortcut[-2]) is not nn.Conv2d
        shortcut[-1] = _to_abn(shortcut[-1], {"activation": "identity", "exact": exact})
    for name in set(fused.activations):
        setattr(block, name, FusedActivation(getattr(block, name).inplace))
    block.__class__ = fused


def _revert_block(block: Any) -> None:
    norms = {name: getattr(block, name) for _, name in block.pairs}
    if not all(_was_converted(norm) for norm in norms.values()):
        return  # with the plain layers that its ABNs become, the fused block runs layer by layer
    if len({(norm.activation, norm.activation_param) for norm in norms.values()}) > 1:
        return
    for name in set(block.activations):
        setattr(block, name, _to_activation(block.bn1, getattr(getattr(block, name), "was_inplace", True)))
    for name, norm in norms.items():
        setattr(block, name, _to_batch_norm(norm))
    shortcut = block.downsample
    last: Any = shortcut[-1] if type(shortcut) is nn.Sequential and len(shortcut) >= 2 else None
    if _was_converted(last) and last.activation == "identity" and last.replaced in _BATCH_NORMS:
        shortcut[-1] = _to_batch_norm(last)
    del block.recompute
    block.__class__ = block.plain


def _with_state_of(source: Any, kind: Any, **settings: Any) -> Any:
    shape = (source.num_features, source.eps, source.momentum, source.affine)
    layer = kind(*shape, track_running_stats=source.track_running_stats, **settings)
    for name in _STATE:
        setattr(layer, name, getattr(source, name))
    return layer.train(source.training)


def _to_abn(norm: Any, settings: Settings) -> ActivatedNorm:
    if isinstance(norm, nn.SyncBatchNorm):
        layer = _with_state_of(norm, InPlaceABNSync, group=norm.process_group, **settings)
    else:
        layer = _with_state_of(norm, InPlaceABN, **settings)
    layer.replaced = type(norm)
    return layer


def _to_batch_norm(layer: Any) -> nn.Module:
    if layer.replaced is nn.SyncBatchNorm:
        return _with_state_of(layer, nn.SyncBatchNorm, process_group=layer.group)
    return _with_state_of(layer, layer.replaced)


def _to_activation(layer: Any, inplace: bool) -> nn.Module:
    if layer.activation == "identity":
        return nn.Identity().train(layer.training)
    slope = [layer.activation_param] if layer.activation == "leaky_relu" else []
    return _ACTIVATIONS[layer.activation](*slope, inplace=inplace).train(layer.training)
